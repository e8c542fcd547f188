"""How to read a dataset, and what a reader does when it meets damage."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypedDict

from offline_rl.core.environments import EnvLike
from offline_rl.core.errors import DataError, suggestion, warn
from offline_rl.core.names import Names

MIB = 2**20


@dataclass(frozen=True)
class Limits:
    line_bytes: int = 512 * MIB
    """A line of text, or a JSON document that is not split into lines."""
    unpacked_bytes: int = 1024 * MIB
    """Anything unpacked in one piece. A stream may go on past it while it has grown less than 200-fold."""
    depth: int = 32
    """Levels of nesting in one value."""
    memory_bytes: int = 64 * MIB
    """Steps held at a time when streaming."""

    def check(self, name: str, amount: int, what: str) -> None:
        if amount > getattr(self, name):
            raise self.exceeded(name, what)

    def exceeded(self, name: str, what: str) -> DataError:
        limit = getattr(self, name)
        return DataError(
            f"{what} is over the limit of {limit:,}. If you trust the file, raise it with --limit {name}=N"
        )


class ReadKeywords(TypedDict, total=False):
    """`ReadOptions` as the keyword arguments of `load`, `stream` and the dataset tools."""

    env: EnvLike | None
    env_args: Mapping[str, Any] | None
    columns: Mapping[str, str | Sequence[str]]
    policy: str | None
    action_units: Literal["env", "normalized"] | None
    horizon: int | None
    episode_per_file: bool
    salvage: bool
    limits: Limits | Mapping[str, int]


@dataclass(frozen=True)
class ReadOptions:
    env: EnvLike | None = None
    """Take the spaces from this environment, and fit the data to them."""
    env_args: Mapping[str, Any] | None = None
    """Keywords for making it."""
    columns: Mapping[str, str | Sequence[str]] = field(default_factory=dict)
    """Our column names to the file's. A list, names with commas, or a pattern such as `joint_*`, make a vector."""
    policy: str | None = None
    """Which policy's steps to take from a multi-agent RLlib file."""
    action_units: Literal["env", "normalized"] | None = None
    """`normalized` actions are clipped to [-1, 1] and stretched over the bounds of `env`, as RLlib does."""
    horizon: int | None = None
    """The time limit: an episode of this length is truncated, not terminated, where the file does not say."""
    episode_per_file: bool = False
    """Take each file as one episode, where nothing else marks the ends."""
    salvage: bool = False
    """Leave out damaged episodes with a warning, instead of failing."""
    limits: Limits = Limits()

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "ReadOptions":
        limits = options.get("limits") or {}
        if isinstance(limits, Mapping):
            _check_names(limits, Limits, "limit")
            limits = Limits(**limits)
        _check_names(options, cls, "option")
        given = options.get("columns") or {}
        columns = {ours: x if isinstance(x, str) else [str(name) for name in x] for ours, x in given.items()}
        result = cls(**{**options, "columns": columns, "limits": limits})
        if result.action_units not in (None, "env", "normalized"):
            raise DataError(f"action_units is 'env' or 'normalized', not {result.action_units!r}.")
        if result.env_args and result.env is None:
            raise DataError("--env-arg is for an environment. Name one with --env.")
        if result.horizon is not None and result.horizon < 1:
            raise DataError("--horizon must be at least 1.")
        return result


def _check_names(given: Mapping[str, Any], kind: type, noun: str) -> None:
    known = [item.name for item in dataclasses.fields(kind)]
    for name in given.keys() - known:
        raise DataError(f"Unknown {noun} '{name}'.{suggestion(name, known)} Choose from {', '.join(known)}.")


class Place(NamedTuple):
    """Where something lies: a file and, if known, a `line`, `row` or `episode` in it."""

    file: str
    unit: str = ""
    number: int = 0

    def __str__(self) -> str:
        return f"{self.file}, {self.unit} {self.number}" if self.unit else self.file


class Problem(NamedTuple):
    place: Place
    kind: str
    message: str

    def __str__(self) -> str:
        return f"{self.place}: {self.message.rstrip('.')}."


class Reading:
    """One pass over a dataset. Unless it `tolerates` damage and notes it, the first ends the pass."""

    def __init__(self, options: ReadOptions, tolerates: bool = False, quiet: bool = False) -> None:
        self.options, self.limits, self.quiet = options, options.limits, quiet
        self.tolerates = tolerates or options.salvage
        self.problems: list[Problem] = []
        self.doubts: list[Problem] = []
        """What had to be assumed or left out, though the file is not damaged."""
        self.dropped_episodes = 0
        self.part_bytes = max(self.limits.memory_bytes // 4, 1)
        """How much of a file a reader should take at a time."""
        self.policies_seen: set[str] = set()
        self.names = Names()
        """To which all that is read is aligned."""
        self.survey: Callable[[], Names] | None = None
        """Finds every label in a pass of its own, since the first chunk already needs their codes."""

    def damage(self, place: Place, message: str, kind: str = "damaged") -> None:
        problem = Problem(place, kind, message)
        if not self.tolerates:
            hint = " To keep the sound episodes, use `convert --salvage`." if place.unit and "--" not in message else ""
            raise DataError(f"{problem}{hint}") from None
        self.problems.append(problem)

    def doubt(self, place: Place, kind: str, message: str) -> None:
        """Warn, once for each kind of doubt."""
        if all(doubt.kind != kind for doubt in self.doubts):
            self.doubts.append(Problem(place, kind, message))
            if not self.quiet:
                warn(str(self.doubts[-1]))
