"""How to read a dataset, and what a reader does when it meets damage."""

import collections
import dataclasses
import datetime
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, SupportsInt, TypedDict

from offline_rl.core import durations
from offline_rl.core.environments import EnvLike
from offline_rl.core.errors import DataError, suggestion, warn
from offline_rl.core.names import Names
from offline_rl.data.checks.agreement import Agreement
from offline_rl.data.checks.check import Check
from offline_rl.data.schema.formula import Formula

MIB = 2**20
CHOICES = {
    "action_units": ("env", "normalized"),
    "dates": ("day-first", "month-first", "year-first"),
    "missing": ("refuse", "cut", "hold"),
    "actions": ("continuous", "discrete"),
}
_AXES = ("time-first", "time-second")
ASSUMPTIONS = (*_AXES, "padded", "autoreset", "previous-action", "reused-ids", "terminal", "gymnasium-order", "as-is")
"""What a user may state about a file's layout. `docs/checks.md` explains each."""
NO_ACTIONS = "lacks_actions"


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
    time: str | None
    dates: Literal["day-first", "month-first", "year-first"] | None
    every: str | float | None
    missing: Literal["refuse", "cut", "hold"]
    reward: str | None
    actions: Literal["continuous", "discrete"] | None
    encoding: str | None
    salvage: bool
    limits: Limits | Mapping[str, int]
    assume: str | Sequence[str]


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
    time: str | None = None
    """Order rows by this column, drop exact repeats, and truncate wherever the usual interval is missed."""
    dates: Literal["day-first", "month-first", "year-first"] | None = None
    """How to read 01/02/03, where the column does not show it."""
    every: str | float | None = None
    """Resample to this interval, such as `5min`."""
    missing: Literal["refuse", "cut", "hold"] = "refuse"
    """For a cell that is not a number: fail, drop its row and truncate there, or repeat the last value."""
    reward: str | None = None
    """A formula over the row's columns."""
    actions: Literal["continuous", "discrete"] | None = None
    """Their kind, where the values leave it open."""
    encoding: str | None = None
    """Of text files that are not UTF-8 and have no byte order mark, such as `cp1251`."""
    salvage: bool = False
    """Leave out damaged episodes with a warning, instead of failing."""
    limits: Limits = Limits()
    assume: tuple[str, ...] = ()
    """What the file leaves open about its layout, from `ASSUMPTIONS`."""
    needs_actions: bool = True
    """Otherwise a file may lack them. It then gets zeros, and the column `NO_ACTIONS`."""
    observes_cameras: bool = True
    """Otherwise a robot's pictures are left out, unless `columns` names them."""

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "ReadOptions":
        limits = options.get("limits") or {}
        if isinstance(limits, Mapping):
            _check_names(limits, Limits, "limit")
            limits = Limits(**limits)
        _check_names(options, cls, "option")
        given = options.get("columns") or {}
        columns = {ours: x if isinstance(x, str) else [str(name) for name in x] for ours, x in given.items()}
        if isinstance(ids := columns.get("eps_id"), list):
            columns["eps_id"] = ",".join(ids)
        settled = {"columns": columns, "limits": limits, "missing": options.get("missing") or "refuse"}
        if isinstance(every := options.get("every"), datetime.timedelta):
            settled["every"] = f"{every.total_seconds():f}s"
        result = cls(**{**options, **settled, "assume": _assumptions(options)})
        for name, choices in CHOICES.items():
            if (value := getattr(result, name)) not in (None, *choices):
                raise DataError(f"{name} is {' or '.join(map(repr, choices))}, not {value!r}.")
        if not result.time and (result.every is not None or result.dates):
            raise DataError("--every and --dates need the column of times. Name it with --time.")
        if result.every is not None and not result.interval[0]:
            raise DataError(f"--every {result.every} is not a duration above 0, such as 500ms, 30s, 5min, 1h or 1d.")
        if result.every is not None and result.horizon:
            raise DataError("--horizon counts the file's rows, which --every merges. Convert with one, then the other.")
        if result.reward is not None and Formula(result.reward) and "rewards" in columns:
            raise DataError("--reward and --map rewards= both give the rewards. Choose one.")
        if result.env_args and result.env is None:
            raise DataError("--env-arg is for an environment. Name one with --env.")
        if result.horizon is not None and result.horizon < 1:
            raise DataError("--horizon must be at least 1.")
        try:
            "".encode(result.encoding or "utf-8")
        except LookupError:
            raise DataError(f"--encoding {result.encoding} is unknown. Give a name such as cp1252 or gbk.") from None
        return result

    @property
    def takes_whole_files(self) -> bool:
        return bool(self.time) or self.missing != "refuse"

    @property
    def interval(self) -> tuple[float | None, bool]:
        """`every` as a number, and whether it had a unit and so is in seconds."""
        return durations.parse(str(self.every))

    @property
    def formula(self) -> Formula:
        return Formula(self.reward or "0")

    @property
    def reward_names(self) -> list[str]:
        return self.formula.names


def _assumptions(options: Mapping[str, Any]) -> tuple[str, ...]:
    given = options.get("assume") or ()
    words = set((given if isinstance(given, str) else ",".join(given)).replace(",", " ").split())
    for word in words.difference(ASSUMPTIONS):
        hint = f"{suggestion(word, ASSUMPTIONS)} Choose from {', '.join(ASSUMPTIONS)}."
        raise DataError(f"Unknown --assume '{word}'.{hint}")
    if words.issuperset(_AXES):
        raise DataError("--assume time-first and --assume time-second contradict each other. Choose one.")
    return tuple(sorted(words))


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


class FailedCheck(DataError):
    """A refusal that already names its place and its remedy, and is no damage that salvaging could leave out."""


class Changes:
    """Counts what was done to rows, to tell it in one line."""

    def __init__(self) -> None:
        self._counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)

    def add(self, change: str, count: SupportsInt, column: str = "") -> None:
        if int(count):
            self._counts[change][column] += int(count)

    def __str__(self) -> str:
        told = []
        for change, counts in self._counts.items():
            columns = ", ".join(f"{count:,} in {column}" for column, count in counts.most_common(6) if column)
            told.append(f"{change}: {counts.total():,}" + (f" ({columns})" if columns else ""))
        return "; ".join(told)


class Reading:
    """One pass over a dataset. Unless it `tolerates` damage and notes it, the first ends the pass."""

    def __init__(self, options: ReadOptions, tolerates: bool = False, quiet: bool = False) -> None:
        self.options, self.limits, self.quiet = options, options.limits, quiet
        self.tolerates = tolerates or options.salvage
        self.lists_failed_checks = tolerates
        """Instead of raising the first. Salvaging does not: leaving episodes out settles no ambiguity."""
        self.failed_checks: dict[str, Problem] = {}
        self.problems: list[Problem] = []
        self.notes: list[Problem] = []
        """What is worth knowing about a result that is right."""
        self.dropped_episodes = 0
        self.part_bytes = max(self.limits.memory_bytes // 4, 1)
        """How much of a file a reader should take at a time."""
        self.policies_seen: set[str] = set()
        self.changes = Changes()
        """To the rows of the path that is being read."""
        self.assumptions_asked: set[str] = set()
        self.names = Names()
        """To which all that is read is aligned."""
        self.agreement = Agreement()
        self.labels: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        """By text column, how often each label has occurred so far."""
        self.survey: Callable[[], Names] | None = None
        """Finds every label in a pass of its own, since the first chunk already needs their codes."""

    def assumes(self, *words: str) -> bool:
        """Whether the user has stated any of these."""
        self.assumptions_asked.update(words)
        return any(word in self.options.assume for word in words)

    def damage(self, place: Place, message: str, kind: str = "damaged") -> None:
        if isinstance(caught := sys.exception(), FailedCheck):  # readers report every DataError that they catch
            raise caught
        problem = Problem(place, kind, message)
        if not self.tolerates:
            hint = " To keep the sound episodes, use `convert --salvage`." if place.unit and "--" not in message else ""
            if self.options.missing == "refuse" and re.search("is not (a number|a time|finite)", message):
                hint = f" To drop such rows or fill them in, use --missing cut or --missing hold.{hint}"
            raise DataError(f"{problem}{hint}") from None
        self.problems.append(problem)

    def refuse(self, check: Check, place: Place, **facts: Any) -> None:
        """Fail a check. This returns only under `--assume as-is`, or where failed checks are listed."""
        if "as-is" in self.options.assume:
            return
        problem = Problem(place, check.name, check.refusal(**facts))
        if not self.lists_failed_checks:
            raise FailedCheck(str(problem)) from None
        self.failed_checks.setdefault(check.name, problem)

    def note(self, place: Place, kind: str, message: str) -> None:
        """Warn, once for each kind, of something that leaves the result right."""
        if all(note.kind != kind for note in self.notes):
            self.notes.append(Problem(place, kind, message))
            if not self.quiet:
                warn(str(self.notes[-1]))
