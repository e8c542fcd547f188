"""Which files continue each other's log, and in what order. They wait on disk until all have been seen."""

import collections
import dataclasses
import itertools
import re
import tempfile
from collections.abc import Iterator, Mapping
from typing import IO, NamedTuple

import numpy as np

from offline_rl.core.frames import Pickles
from offline_rl.data.checks.tables import CONFLICTING_FILES
from offline_rl.data.decoding.cells.times import Clock
from offline_rl.data.decoding.fragments import Fragment
from offline_rl.data.read_state import Place, Reading
from offline_rl.data.reading.logs import timeline
from offline_rl.data.reading.logs.log_table import LogTable, clock_cells, reporting
from offline_rl.data.schema import column_names

_ELAPSED = 1e8  # smaller times count from the start of a recording, a day or a calendar, not from 1970
_ROWS_COMPARED = 500
_WORD = r"[0-9]+|[^\W\d_]+"


class Portion(NamedTuple):
    """The rows of one file, and their size in bytes."""

    parts: list[Fragment]
    size: int = 0
    next_start: float | None = None
    """The first time of the log's next file."""
    later_ids: Mapping[str, int] = {}
    """How many of the log's later files hold each id."""


@dataclasses.dataclass(eq=False)
class _File:
    name: str
    offset: int
    size: int
    spans: dict[str, tuple[float, float]] = dataclasses.field(default_factory=dict)
    """By id, its first time and its last."""
    start: float = 0


def in_order(files: Iterator[list[Fragment]], clock: Clock, reading: Reading) -> Iterator[Portion]:
    """Log by log, and the files of each by their first time."""
    first = list(itertools.islice(files, 2))
    if len(first) < 2:
        yield from map(Portion, first)
        return
    with tempfile.SpooledTemporaryFile(reading.part_bytes) as waiting:
        folder = _Folder(clock, reading, waiting)
        for parts in itertools.chain((first.pop(0) for _ in range(2)), files):
            if parts[0].is_episode:
                yield Portion(parts)
            else:
                folder.add(parts)
        for log in folder.logs():
            ids = collections.Counter(name for file in log for name in file.spans)
            for file, following in itertools.zip_longest(log, log[1:]):
                ids.subtract(list(file.spans))
                yield Portion(folder.parts(file), file.size, following.start if following else None, ids)


class _Folder:
    def __init__(self, clock: Clock, reading: Reading, waiting: IO[bytes]) -> None:
        self.clock, self.reading, self._waiting = clock, reading, waiting
        self.files: list[_File] = []
        self._pickles = Pickles()

    def add(self, parts: list[Fragment]) -> None:
        with reporting(parts, self.reading):
            names = column_names.find_all(self.reading.options.time, list(parts[0].batch), "--time")
            self.clock.see(clock_cells(parts, names))
            offset = self._waiting.seek(0, 2)
            self._waiting.write(self._pickles.dumps(parts))
            self.files.append(_File(parts[0].place.file, offset, self._waiting.tell() - offset))

    def parts(self, file: _File) -> list[Fragment]:
        self._waiting.seek(file.offset)
        return self._pickles.loads(self._waiting.read(file.size))  # only what `add` wrote, to a file that has no name

    def logs(self) -> Iterator[list[_File]]:
        alike = collections.defaultdict(list)
        names = collections.Counter(file.name for file in self.files)
        for file in self.files:
            with reporting(parts := self.parts(file), self.reading):
                table = LogTable(parts, self.reading, self.clock)
                file.spans = table.spans()
                file.start = min(start for start, _ in file.spans.values())
                recipes = {role: table.recipes.get(role) for role in column_names.ALIASES}
                header, is_alone = parts[0].header, self.reading.options.episode_per_file or names[file.name] > 1
                facts = recipes, table.times[1:3], header.names, header.observation_space, header.action_space
                alike[file if is_alone else repr((facts, parts[0].is_ours))].append(file)
        for files in alike.values():
            yield from self._by_unit(sorted(files, key=lambda file: file.start))

    def _by_unit(self, files: list[_File]) -> Iterator[list[_File]]:
        """Files that cover one period with other values are of different units. Their names show which is whose."""
        words = {file: dict(enumerate(re.findall(_WORD, file.name))) for file in files}
        differences = [
            {i for i in words[a].keys() | words[b].keys() if words[a].get(i) != words[b].get(i)} or {-1}
            for a, b, name in _overlaps(files)
            if self._are_different_units(a, b, name)
        ]
        telling: set[int] = set()
        for places in sorted(differences, key=len):
            telling |= set() if places & telling else places
        units = collections.defaultdict(list)
        for file in files:
            units[tuple(words[file].get(i) if i >= 0 else file.name for i in telling)].append(file)
        yield from sorted(units.values(), key=lambda log: min(file.offset for file in log))

    def _are_different_units(self, first: _File, second: _File, name: str) -> bool:
        (a, b), (c, d) = first.spans[name], second.spans[name]
        if a == c and max(b, d) < _ELAPSED:
            return True
        table = LogTable(self.parts(first) + self.parts(second), self.reading, self.clock)
        times = table.times.values
        shared = (table.ids == table.id_names.index(name)) & (max(a, c) <= times) & (times <= min(b, d))
        rows = np.flatnonzero(shared)[np.argsort(times[shared], kind="stable")[: 2 * _ROWS_COMPARED]]
        fewer, twins = np.bincount(table.file[rows], minlength=2).min(), timeline.same_time(rows * 0, times[rows])
        repeats = timeline.repeats(twins, lambda at: table.content(rows[at])).sum() if twins.any() else 0
        if fewer < 3 or 2 * repeats >= fewer:
            return False
        is_partial = min(b, d) - max(a, c) < 0.75 * min(b - a, d - c) and max(b, d) >= _ELAPSED
        pairs = rows[np.flatnonzero(twins) - 1], rows[twins]
        if is_partial or (2 * twins.sum() >= fewer and _may_be_corrected(table, *pairs, (first.name, second.name))):
            self.reading.refuse(CONFLICTING_FILES, Place(second.name), other=first.name)
        return True


def _may_be_corrected(table: LogTable, rows: np.ndarray, twins: np.ndarray, names: tuple[str, str]) -> bool:
    """Whether the `twins`, which have the times of the `rows` in another file, may be a second export of those."""
    if any((column[rows] != column[twins]).all() for column in table.unit_columns()):
        return False
    shorter, longer = sorted((re.findall(_WORD, name.rpartition(".")[0]) for name in names), key=len)
    if len(shorter) < len(longer) and not collections.Counter(shorter) - collections.Counter(longer):
        return True
    alike = []
    for ours, theirs in zip(*np.split(np.nan_to_num(table.content(np.append(rows, twins)).T), 2, axis=1)):
        changes = np.diff([ours, theirs])
        if (is_equal := np.array_equal(ours, theirs) and changes.any()) or changes.std(axis=1).all():
            alike.append(is_equal or np.corrcoef(changes)[0, 1] > 0.99)  # a new calibration keeps the changes
    return bool(alike and 2 * sum(alike) >= len(alike))


def _overlaps(files: list[_File]) -> Iterator[tuple[_File, _File, str]]:
    """Each file with those just before it in which one of its ids has some of the same times."""
    recent: dict[str, collections.deque[_File]] = collections.defaultdict(lambda: collections.deque(maxlen=3))
    for file in files:
        others: dict[_File, str] = {}
        for name, (start, end) in file.spans.items():
            others |= {x: name for x in recent[name] if x.spans[name][0] <= end and start < x.spans[name][1]}
            recent[name].append(file)
        yield from ((other, file, name) for other, name in others.items())
