"""From a log's rows to unbroken segments: what `--time`, `--every`, `--missing` and `--reward` do."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from offline_rl.core.batch import Batch, take
from offline_rl.core.errors import DataError
from offline_rl.data.checks.tables import REPEATED_HOUR
from offline_rl.data.decoding.cells.times import HOUR, Clock
from offline_rl.data.decoding.fragments import CUT, Fragment
from offline_rl.data.read_state import Changes, Place, Reading
from offline_rl.data.reading import dialects, labels, picture_files
from offline_rl.data.reading.logs import folders, timeline
from offline_rl.data.reading.logs.log_table import LogTable, reporting
from offline_rl.data.schema import column_names
from offline_rl.data.schema.column_names import ENDS


def prepared(fragments: Iterable[Fragment], reading: Reading, name: str) -> Iterator[Fragment]:
    """Passes fragments on, changed as the options ask. One line then tells of all that was dropped or cut."""
    options, kept = reading.options, collections.Counter[str]()
    fragments = (part for fragment in fragments for part in picture_files.loaded(fragment, reading))
    for are_resampled, group in itertools.groupby(fragments, lambda fragment: fragment.is_resampled):
        if not are_resampled and options.every is not None and not options.time:
            raise DataError("--every needs the column of times. Name it with --time.")
        if not are_resampled and (options.takes_whole_files or options.reward):
            group = _logs((dialects.translate(part, reading) for part in group), reading, kept)
        for fragment in group:
            yield from labels.in_parts(fragment, reading)
    labels.check_recurrence(Place(name), reading)
    if changes := str(reading.changes):
        is_cut_up = kept and options.takes_whole_files
        total = f"kept {kept['rows']:,} rows in {kept['segments']:,} segments. " if is_cut_up else ""
        reading.note(Place(name), f"changes to {name}", total + changes[0].upper() + changes[1:])
    reading.changes = Changes()


def _logs(fragments: Iterable[Fragment], reading: Reading, kept: collections.Counter[str]) -> Iterator[Fragment]:
    """Files are gathered up to the memory limit. Rows that a later file may continue wait for the next round."""
    clock, files = Clock(reading), _groups(fragments, reading.options.takes_whole_files)
    held, size, threshold = list[Fragment](), 0.0, float(reading.part_bytes)
    for portion in folders.in_order(files, clock, reading) if reading.options.time else map(folders.Portion, files):
        held, size = held + portion.parts, size + portion.size
        if portion.next_start is not None and size < threshold:
            continue
        parts, held, found = held, [], []
        with reporting(parts, reading):
            log = _Log(LogTable(parts, reading, clock), reading)
            fragment, held = log.finished(kept["segments"], portion), log.waiting
            kept.update(rows=len(log.rows), segments=int(log.starts.sum()))
            found = [fragment] if len(log.rows) else []
        size *= sum(part.batch.count for part in held) / sum(part.batch.count for part in parts)
        threshold = max(reading.part_bytes, 2 * size)  # so that the cost of one long episode stays linear
        yield from found


def _groups(fragments: Iterable[Fragment], whole_files: bool) -> Iterator[list[Fragment]]:
    held: list[Fragment] = []
    for part in (fragment for fragment in fragments if fragment.batch and fragment.batch.count):
        follows = held and part.place.file == held[0].place.file and not part.starts_anew
        if held and not (whole_files and follows and not part.is_episode and not held[0].is_episode):
            yield held
            held = []
        held.append(part)
    if held:
        yield held


class _Log:
    """The rows of a table that are kept so far, in their order. `starts` marks the first row of each segment."""

    def __init__(self, table: LogTable, reading: Reading) -> None:
        self.table, self.reading, self.options = table, reading, reading.options
        self.rows = np.arange(table.batch.count)
        self.starts = np.zeros(len(self.rows), bool)
        self.truncated = np.zeros(len(self.rows), bool)
        """By row of the table."""
        self.steady = table.times.values if self.options.time else np.zeros(0)
        """By row of the table: its time on a clock that is never put back."""
        self.usual, self.is_cut = np.inf, False
        self.intervals = np.full(len(self.rows), np.inf)
        """By row of the table: the usual one of its file."""
        self.waiting: list[Fragment] = []

    def finished(self, first_id: int, portion: folders.Portion) -> Fragment:
        table, options = self.table, self.options
        self._drop(self._tolerated(table.unplaced, "rows dropped for lack of a time or an id"))
        if options.time and len(self.rows):
            self._order_by_time()
        elif options.takes_whole_files:
            self._order_by_id()
        if len(self.rows):
            self._find_starts(portion)
        if options.missing == "hold":
            self._hold()
        self._drop_missing()
        if len(self.rows) and options.every is not None:
            self._resample()
        if not (len(self.rows) or self.waiting or self.reading.problems or table.fragment.is_episode):
            empty = [name for name, missing in table.missing.items() if missing.all()]
            raise DataError(f"no row is left. {f'{empty[0]} holds no number. ' if empty else ''}Check --map and --time")
        batch = table.batch if np.array_equal(self.rows, np.arange(table.batch.count)) else table.batch.rows(self.rows)
        batch, is_episode = table.with_rewards(batch), table.fragment.is_episode
        if len(self.rows) and (options.time or (self.is_cut and table.marks_episodes)):
            batch, is_episode = self._as_episodes(batch, first_id), False
        first, last = table.files[0][0].place, table.files[-1][0].place
        place = first if first.file == last.file else first._replace(file=f"{first.file} to {last.file}")
        header, numbers = table.fragment.header, table.numbers[self.rows]
        if options.reward:
            header = dataclasses.replace(header, metadata=header.metadata | {"reward_formula": options.reward})
        return dataclasses.replace(
            table.fragment, batch=batch, place=place, numbers=numbers, is_episode=is_episode, header=header
        )

    def _drop(self, dropped: np.ndarray) -> None:
        self.rows, self.starts = self.rows[~dropped], self.starts[~dropped]

    def _tolerated(self, missing: dict[str, np.ndarray], change: str) -> np.ndarray:
        """Which of the kept rows lack a value. Unless `--missing` allows for that, each is damage."""
        lacking = np.zeros(len(self.rows), bool)
        for name, mask in missing.items():
            new = mask[self.rows] & ~lacking
            lacking |= new
            if self.options.missing != "refuse":
                self.reading.changes.add(change, new.sum(), name)
            for row in self.rows[new] if self.options.missing == "refuse" else ():
                self.reading.damage(self.table.place_of(row), self.table.complaint(name, row))
        return lacking

    def _order_by_id(self) -> None:
        ids, steps = self.table.ids[self.rows], self.table.steps
        order = np.argsort(ids, kind="stable")
        if steps is not None and "eps_id" in self.table.named:
            by_step = timeline.order_of(ids, steps[self.rows])
            order = order if timeline.same_time(ids[by_step], steps[self.rows][by_step]).any() else by_step
        self.rows = self.rows[order]

    def _order_by_time(self) -> None:
        table, changes = self.table, self.reading.changes
        twins = self._sort()
        if twins.any():
            repeated = timeline.repeats(twins, lambda positions: table.content(self.rows[positions]))
            changes.add("exact repeats dropped", repeated.sum())
            self._drop(repeated)
            twins = self._sort()
        if table.times.is_local:
            twins = self._steady_clock()
        if twins.any():
            clashing = twins | np.append(twins[1:], False)
            if self.options.missing == "refuse" or clashing.mean() > 0.5:
                first, second = (table.place_of(self.rows[twins.argmax() - back]) for back in (1, 0))
                other = f"{first.unit} {first.number}" if first.file == second.file else first
                raise DataError(
                    f"{second}: it has the same time as {other}, but other values. If the rows "
                    "are of several units, name their column with --map eps_id=COLUMN. If the date and the time have "
                    "a column each, give --time DATE,TIME. If the clock was put back, export the times in UTC; if "
                    "they are rounded, with more digits. A few such rows can be dropped with --missing cut."
                )
            changes.add("rows dropped for sharing their time with a different row", clashing.sum())
            self._drop(clashing)
        self.usual = timeline.usual_interval(*self._ids_and_times())
        if table.times.is_local and (twice := timeline.in_repeated_hour(*self._ids_and_times(), self.usual)).any():
            if self.options.missing == "refuse":
                self.reading.refuse(REPEATED_HOUR, table.place_of(self.rows[twice.argmax()]))
            else:
                changes.add("rows dropped from an hour that came twice", twice.sum())
                self._drop(twice)
        self.intervals[self.rows] = timeline.usual_by_file(*self._ids_and_times(), table.file[self.rows], self.usual)

    def _steady_clock(self) -> np.ndarray:
        """Takes the changes of summer time out of `steady`, and sorts again."""
        ids, times = self._ids_and_times()
        order = timeline.as_written(ids, times, self.table.file[self.rows], self.rows)
        usual = timeline.usual_interval(ids[order], times[order])
        if (changes := timeline.clock_changes(ids[order], times[order], usual)).any():
            self.steady = self.steady.copy()
            self.steady[self.rows[order]] += HOUR * changes.cumsum()
            self.reading.changes.add("times that the clock was put back", (changes > 0).sum())
            self.reading.changes.add("times that the clock was put forward", (changes < 0).sum())
        return self._sort()

    def _ids_and_times(self) -> tuple[np.ndarray, np.ndarray]:
        return self.table.ids[self.rows], self.steady[self.rows]

    def _sort(self) -> np.ndarray:
        self.rows = self.rows[timeline.order_of(*self._ids_and_times())]
        return timeline.same_time(*self._ids_and_times())

    def _find_starts(self, portion: folders.Portion) -> None:
        table, rows, options = self.table, self.rows, self.options
        starts = np.append(True, (np.diff(table.ids[rows]) != 0) | table.flagged(*ENDS)[rows[:-1]])
        starts |= table.flagged("episode_starts")[rows]
        if table.steps is not None and not options.time:
            starts[1:] |= np.diff(table.steps[rows]) <= 0
        cuts = self._cuts(starts) if options.time and self.usual < np.inf else {}
        starts = np.any([starts, *cuts.values()], axis=0)
        waits = self._may_go_on(starts, portion)
        for change, cut in cuts.items():
            self.reading.changes.add(change, (cut & ~waits).sum())
        self._keep_reset_rows(starts)
        if options.horizon and "truncateds" not in table.named and options.every is None:
            index = np.arange(len(rows))
            position = index - np.maximum.accumulate(np.where(starts, index, 0))
            at_limit = position % options.horizon == options.horizon - 1
            self.truncated[rows] = at_limit & ~table.flagged("terminateds")[rows]
            starts |= (position % options.horizon == 0) & ("eps_id" not in table.named)
        self.starts = starts
        if waits.any():
            self.waiting = table.parts_with(rows[waits])
            self._drop(waits)

    def _cuts(self, starts: np.ndarray) -> dict[str, np.ndarray]:
        clock, times, every = self.table.times, self.steady[self.rows], self._every()
        gaps = timeline.misses(times, self.intervals[self.rows], every) & ~starts
        gaps &= ~timeline.rounded_up(times, self.usual, starts, clock.shows_seconds) if gaps.any() else False
        advice = " (--every makes it regular)" if gaps.mean() > 0.25 and not every else ""
        return {
            f"cuts at a gap in the usual {self.usual:.5g}{'' if clock.is_count else ' s'}{advice}": gaps,
            "cuts where another unit's rows begin": self.table.unit_changes(self.rows, starts | gaps),
        }

    def _may_go_on(self, starts: np.ndarray, portion: folders.Portion) -> np.ndarray:
        """The rows of the segments that a later file may continue or repeat."""
        if portion.next_start is None:
            return np.zeros(len(starts), bool)
        table, lasts = self.table, self.rows[np.append(starts[1:], True)]
        reach = 2 * self.intervals[lasts] + (self._every() or 0) + HOUR * table.times.is_local
        recurs = np.array([portion.later_ids[name] > 0 for name in table.id_names])
        return (recurs[table.ids[lasts]] & (table.times.values[lasts] + reach >= portion.next_start))[
            starts.cumsum() - 1
        ]

    def _keep_reset_rows(self, starts: np.ndarray) -> None:
        """A reward that is blank on just each episode's first row is no missing value, but shows the layout."""
        missing = self.table.missing.get(self.table.named.get("rewards", ""))
        if missing is not None and starts.sum() > 1 and np.array_equal(missing[self.rows], starts):
            for name in (self.table.named["rewards"], *column_names.sources(self.table.recipes["actions"])):
                self.table.missing.get(name, missing)[self.rows[starts]] = False

    def _every(self) -> float | None:
        every, has_unit = self.options.interval
        if every and not has_unit and not self.table.times.is_count:
            raise DataError(f"--every {self.options.every} needs a unit, as in 30s or 5min")
        latest = self.steady[self.rows].max()
        may_be_days = 20_000 < latest < 80_000 and self.usual < 1  # as a spreadsheet counts them
        if every and has_unit and self.table.times.is_count and (latest > 1e11 or may_be_days):
            raise DataError("its times are numbers that may not be seconds. Give --every as a number of their own unit")
        if every and every < 0.9 * (usual := self.intervals[self.rows].max()) < np.inf:
            raise DataError(f"--every {self.options.every} is shorter than the usual interval of its rows, {usual:g}")
        return every

    def _hold(self) -> None:
        """Within a segment only. What it lacks at its start stays missing."""
        index, table = np.arange(len(self.rows)), self.table
        first = np.maximum.accumulate(np.where(self.starts, index, 0))
        for name, missing in table.missing.items():
            latest = np.maximum.accumulate(np.where(missing[self.rows], -1, index))
            held = missing[self.rows] & (latest >= first)
            if held.any() and name not in table.flags:
                source = np.arange(len(missing))
                source[self.rows[held]] = self.rows[latest[held]]
                table.batch[name], table.missing[name] = take(table.batch[name], source), missing[source]
                self.reading.changes.add("missing values held", held.sum(), name)

    def _drop_missing(self) -> None:
        dropped = self._tolerated(self.table.missing, "rows dropped for lack of a value")
        if self.options.every is None and (self.options.missing != "refuse" or self.options.time):
            self.truncated[self.rows[:-1][dropped[1:] & ~self.starts[1:]]] = True
            self.starts[1:] |= dropped[:-1]
            self.is_cut = bool(dropped.any())
        segments = self.starts.cumsum()[~dropped]
        self.rows, self.starts = self.rows[~dropped], np.diff(segments, prepend=0) != 0

    def _resample(self) -> None:
        """Each interval is its first row, with the sum of the logged rewards and the end flags of all."""
        table, every, times = self.table, self._every(), self.steady[self.rows]
        assert every
        slots = timeline.slots(times, self.usual, every)
        skips = np.diff(slots, prepend=slots[0])
        gaps = ((skips > 1) | timeline.misses(times, self.intervals[self.rows], every)) & ~self.starts
        self.reading.changes.add("cuts at an interval without a whole row", gaps.sum())
        starts = self.starts | gaps
        firsts = np.flatnonzero(starts | (skips != 0))
        for role in table.named.keys() & {"rewards", *ENDS}:
            column = table.batch[name := table.named[role]]
            merged = (np.add if role == "rewards" else np.logical_or).reduceat(column[self.rows], firsts)
            table.batch[name] = column.astype(merged.dtype)
            table.batch[name][self.rows[firsts]] = merged
        table.batch = table.batch.without(*column_names.sources(table.recipes.get("new_obs", [])), "has_new_obs")
        self.reading.changes.add(f"rows merged into steps of {self.options.every}", len(self.rows) - len(firsts))
        self.rows, self.starts = self.rows[firsts], starts[firsts]

    def _as_episodes(self, batch: Batch, first_id: int) -> Batch:
        """Each segment gets an id, and is truncated where it is cut."""
        table, named, batch = self.table, self.table.named, Batch(batch)
        truncated = self.truncated[self.rows] | table.flagged("truncateds")[self.rows]
        if self.options.time:
            truncated |= np.append(self.starts[1:], True) & ~table.flagged(*ENDS)[self.rows]
            if "t" in named and named["t"] not in self.options.columns.values():
                batch[f"source_{named['t']}"] = batch.pop(named["t"])
            elif "t" in named:
                batch[named["t"]] = np.arange(len(self.rows))
        if "eps_id" in named:
            batch[f"source_{named['eps_id']}"] = batch[named["eps_id"]]
        batch[named.get("eps_id", "eps_id")] = first_id + self.starts.cumsum() - 1
        is_lone_done = named.keys() & set(ENDS) == {"dones"}  # which may hide a time limit
        batch[CUT if is_lone_done else named.get("truncateds", "truncateds")] = truncated
        return batch
