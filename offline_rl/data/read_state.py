"""The state of one pass over a dataset, and what a reader does when it meets damage."""

import collections
import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, SupportsInt

from offline_rl.core.errors import DataError, warn
from offline_rl.core.names import Names
from offline_rl.core.pictures import Shrinker
from offline_rl.data.checks.agreement import Agreement
from offline_rl.data.checks.check import Check
from offline_rl.data.read_options import ReadOptions


class Place(NamedTuple):
    """A position in a file, for messages.

    Attributes:
        file: The name of the file, which is `source.name` in a format's `read`.
        unit: What `number` counts: `"line"`, `"row"` or `"episode"`. Leave it empty to mean the whole file.
        number: The number of that line, row or episode.

    Example:
        ```python
        from offline_rl.data.formats import Place

        print(Place("valve.log", "line", 12))
        ```
    """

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
    """The state of one pass over a dataset. The package makes it, and gives it to a format's `read`.

    A format uses four of its members. `options` has the reading options of `load` as attributes. `limits` has the size
    limits, `part_bytes` says how much of a file to take at a time, and `note` gives a warning.

    Args:
        options: The reading options.
        tolerates: Whether to collect damage and failed checks, as `validate` does, instead of raising the first.
        quiet: Whether to collect notes without issuing them as warnings.
        lazy_frames: Whether large pictures are kept in a temporary file instead of memory.
        shrinker: What resizes pictures as they are read, if anything does.

    Example:
        ```python
        def read(source, reading):
            with source.open() as file:
                while lines := file.readlines(reading.part_bytes):
                    for states, actions in (line.split(b"|") for line in lines):
                        yield {"state": list(map(float, states.split())), "action": list(map(float, actions.split()))}
        ```
    """

    def __init__(
        self,
        options: ReadOptions,
        tolerates: bool = False,
        quiet: bool = False,
        lazy_frames: bool = False,
        shrinker: Shrinker | None = None,
    ) -> None:
        self.options, self.limits, self.quiet, self.shrinker = options, options.limits, quiet, shrinker
        self.lazy_frames = lazy_frames or shrinker is not None
        """Whether large pictures wait in a temporary file, as `Frames`. Those that the `shrinker` changes do too."""
        self.tolerates = tolerates or options.salvage
        self.lists_failed_checks = tolerates
        """Instead of raising the first. Salvaging does not: leaving episodes out resolves no ambiguity."""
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
        """Warn of something that is worth knowing, though the result is correct. For damage, raise `DataError`.

        Args:
            place: Where in the data it was found.
            kind: A short name for it. Only the first note of each kind in a pass is issued.
            message: The text of the warning.

        Example:
            ```python
            from offline_rl.data.formats import Place


            def read(source, reading):
                reading.note(Place(source.name), "audio", "the audio track is left out")
                yield {"state": [0.5, 0.7], "action": [0.1, 0.2]}
            ```
        """
        if all(note.kind != kind for note in self.notes):
            self.notes.append(Problem(place, kind, message))
            if not self.quiet:
                warn(str(self.notes[-1]))
