"""The options for reading a dataset. The keywords, the flags and the manual's table all come from `ReadKeywords`.

`--help` imports this module, so it must not import NumPy.
"""

import contextlib
import datetime
import math
import re
import types
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple, TypedDict, get_args, get_origin

from offline_rl.core.errors import DataError, suggestion

MIB = 2**20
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


class Option(NamedTuple):
    usage: str
    """The flag, and what stands for its value unless it has `choices` or takes none."""
    help: str
    default: Any = None
    choices: tuple[str, ...] = ()


class ReadKeywords(TypedDict, total=False):
    """The reading options, which are the keyword arguments of `load`, `stream` and the dataset tools."""

    env: Annotated[
        str | Callable[[], Any] | None,
        Option(
            "--env ENV",
            "A Gymnasium id, or module:name of a function that makes an environment. The data is converted to that "
            "environment's spaces, and its time limit is used to find truncations.",
        ),
    ]
    env_args: Annotated[
        Mapping[str, Any] | None,
        Option(
            "--env-arg KEY=VALUE",
            "A keyword argument for making the environment, such as g=9.81. The value is read as TOML. May be "
            "repeated.",
        ),
    ]
    columns: Annotated[
        Mapping[str, str | Sequence[str]],
        Option(
            "--map OURS=THEIRS",
            "Say which of the file's columns holds obs, actions, rewards, eps_id or another standard column. Several "
            "columns or a pattern make a vector, as in obs=x,y or actions=motor_*. May be repeated.",
            {},
        ),
    ]
    policy: Annotated[
        str | None, Option("--policy NAME", "The id of the policy whose steps are read from a multi-agent RLlib file.")
    ]
    action_units: Annotated[
        Literal["env", "normalized", None],
        Option(
            "--action-units",
            "The units of the stored actions. With env they are used as they are. With normalized they are rescaled "
            "from [-1, 1] to the bounds of the environment given by --env.",
        ),
    ]
    actions: Annotated[
        Literal["continuous", "discrete", None],
        Option(
            "--actions",
            "Whether the actions are continuous values or discrete choices. By default, whole numbers and text are "
            "discrete and other numbers are continuous.",
        ),
    ]
    horizon: Annotated[
        int | None,
        Option("--horizon N", "The time limit of an episode in steps, for files that do not mark truncations."),
    ]
    episode_per_file: Annotated[
        bool,
        Option(
            "--episode-per-file",
            "Read each file as one episode, for files without episode ids or end flags. With --time, read each file "
            "as a separate log.",
            False,
        ),
    ]
    time: Annotated[
        str | None,
        Option(
            "--time COLUMN",
            "The column of timestamps in a continuous log. Rows are sorted by it, repeated rows are dropped, and a "
            "gap in time truncates the episode.",
        ),
    ]
    dates: Annotated[
        Literal["day-first", "month-first", "year-first", None],
        Option(
            "--dates", "The order of day, month and year in the --time column, for ambiguous dates such as 01/02/2026."
        ),
    ]
    every: Annotated[
        str | float | None,
        Option(
            "--every DURATION",
            "Resample the data to one step per interval, such as 50ms or 15min. Needs --time, except for ROS bags.",
        ),
    ]
    missing: Annotated[
        Literal["refuse", "cut", "hold"],
        Option(
            "--missing",
            "What to do with a missing value in a table: stop with an error (refuse, the default), drop the row and "
            "truncate the episode there (cut), or repeat the column's last value (hold).",
            "refuse",
        ),
    ]
    reward: Annotated[
        str | None,
        Option(
            "--reward FORMULA",
            "Compute each step's reward from the columns of its row, as in '-abs(T - 70)'. It replaces any logged "
            "reward.",
        ),
    ]
    encoding: Annotated[
        str | None,
        Option("--encoding NAME", "The character encoding of text files that are not UTF-8, such as cp1251."),
    ]
    assume: Annotated[
        str | Sequence[str],
        Option(
            "--assume LAYOUT",
            "State how an ambiguous file is laid out, as its error message suggests. May be repeated. "
            f"One of {', '.join(ASSUMPTIONS)}.",
            (),
        ),
    ]
    salvage: Annotated[
        bool,
        Option(
            "--salvage", "Skip damaged episodes and list them in a warning, instead of stopping with an error.", False
        ),
    ]
    limits: Annotated[
        Limits | Mapping[str, int],
        Option(
            "--limit NAME=SIZE",
            "Change a size limit on reading, as in memory_bytes=1G. May be repeated. "
            f"The limits are {', '.join(vars(Limits()))}.",
            Limits(),
        ),
    ]


OPTIONS: dict[str, Option] = {
    name: option._replace(choices=tuple(filter(None, get_args(kind))) if get_origin(kind) is Literal else ())
    for name, (kind, option) in zip(ReadKeywords.__annotations__, map(get_args, ReadKeywords.__annotations__.values()))
}
_DEFAULTS = {name: option.default for name, option in OPTIONS.items()} | {
    # Training sets these two.
    "needs_actions": True,  # otherwise a file that lacks them gets zeros, and the column `NO_ACTIONS`
    "observes_cameras": True,  # otherwise a robot's pictures are left out, unless `columns` names them
    "minari_episodes": None,  # the numbers of those that a filtered or split `MinariDataset` has
}


class ReadOptions(types.SimpleNamespace):
    """The keywords as attributes: checked, in one form, and with their defaults."""

    def __init__(self, **options: Any) -> None:
        _check_names(options, _DEFAULTS, "option")
        super().__init__(**_DEFAULTS | {name: value for name, value in options.items() if value is not None})
        if isinstance(limits := options.get("limits"), Mapping):
            _check_names(limits, vars(Limits()), "limit")
            self.limits = Limits(**limits)
        columns = (options.get("columns") or {}).items()
        self.columns = {ours: x if isinstance(x, str) else [str(name) for name in x] for ours, x in columns}
        if isinstance(ids := self.columns.get("eps_id"), list):
            self.columns["eps_id"] = ",".join(ids)
        if isinstance(every := options.get("every"), datetime.timedelta):
            self.every: Any = f"{every.total_seconds():f}s"
        words = options.get("assume") or ()
        self.assume = tuple(sorted({*(words if isinstance(words, str) else ",".join(words)).replace(",", " ").split()}))
        self._check()

    def _check(self) -> None:
        from offline_rl.data.schema.formula import Formula

        _check_names(self.assume, ASSUMPTIONS, "--assume")
        for name, option in OPTIONS.items():
            if option.choices and (value := getattr(self, name)) not in (None, *option.choices):
                raise DataError(f"{name} is {' or '.join(map(repr, option.choices))}, not {value!r}.")
        if set(_AXES) <= set(self.assume):
            raise DataError("--assume time-first and --assume time-second contradict each other. Choose one.")
        if self.dates and not self.time:
            raise DataError("--dates needs the column of times. Name it with --time.")
        if self.every is not None and not self.interval[0]:
            raise DataError(f"--every {self.every} is not a duration above 0, such as 500ms, 30s, 5min, 1h or 1d.")
        if self.every is not None and self.horizon:
            raise DataError("--horizon counts the file's rows, which --every merges. Convert with one, then the other.")
        if self.reward is not None and Formula(self.reward) and "rewards" in self.columns:
            raise DataError("--reward and --map rewards= both give the rewards. Choose one.")
        if self.env_args and self.env is None:
            raise DataError("--env-arg is for an environment. Name one with --env.")
        if self.horizon is not None and self.horizon < 1:
            raise DataError("--horizon must be at least 1.")
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise DataError(f"--encoding {self.encoding} is unknown. Give a name such as cp1252 or gbk.") from None

    def replace(self, **changes: Any) -> "ReadOptions":
        return ReadOptions(**vars(self) | changes)

    @property
    def given(self) -> dict[str, Any]:
        """The keywords that differ from their defaults, as plain values for a run to store."""
        given = dict(item for item in vars(self).items() if item not in _DEFAULTS.items())
        limits = dict(item for item in vars(self.limits).items() if item not in vars(Limits()).items())
        return given | ({"limits": limits} if limits else {})

    @property
    def takes_whole_files(self) -> bool:
        return bool(self.time) or self.missing != "refuse"

    @property
    def interval(self) -> tuple[float | None, bool]:
        """`every` as a number if it is above 0, and whether it had a unit and so is in seconds."""
        try:
            size, has_unit = float("nan" if self.every is None else str(self.every)), False
        except ValueError:
            size, has_unit = _seconds(str(self.every).strip().lower()), True
        return size if 0 < size < math.inf else None, has_unit


def _seconds(text: str) -> float:
    import pandas as pd

    text = re.sub(r"(?<=hr|in|ec)s\b", "", re.sub(r"(?<![a-z])d(?![a-z])", "days", text))  # as pandas spells them
    with contextlib.suppress(ValueError, OverflowError):
        if "," not in text:  # pandas would read 1,5h as 15 hours
            return pd.Timedelta("1" * text[:1].isalpha() + text.replace("w", "W")) / pd.Timedelta(seconds=1)
    return math.nan


def _check_names(given: Iterable[str], known: Collection[str], noun: str) -> None:
    for name in (name for name in given if name not in known):
        raise DataError(f"Unknown {noun} '{name}'.{suggestion(name, known)} Choose from {', '.join(known)}.")
