"""Arrays with two leading axes: `[episodes, time]`, `[envs, time]` or `[time, envs]`."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from offline_rl.core.batch import Batch, as_column, take
from offline_rl.core.errors import DataError
from offline_rl.data.checks import layouts, motion
from offline_rl.data.decoding.array_columns import Column, parts, rows_per_part
from offline_rl.data.decoding.fragments import Fragment, nested
from offline_rl.data.decoding.rows import offsets, records
from offline_rl.data.read_state import Place, Reading
from offline_rl.data.schema import column_names
from offline_rl.data.schema.column_names import ENDS

_MARKERS = (*ENDS, "episode_starts", "t", "eps_id")


class Grid:
    """`role` gives our name for each of the columns."""

    def __init__(self, columns: dict[str, Column], role: dict[str, str], file: str, reading: Reading) -> None:
        self.columns, self.role, self.file, self.reading = dict(columns), role, file, reading
        self.obs, self.actions = (self._named(ours)[0] for ours in ("obs", "actions"))
        self.lengths = next((name for name in columns if name in offsets.LENGTHS and self._rank(name) == 1), None)
        self.masks = [name for name in columns if column_names.is_mask(role[name]) and self._rank(name) > 1]

    def _named(self, *ours: str) -> list[str]:
        return [name for name in self.columns if self.role[name] in ours]

    def _rank(self, name: str) -> int:
        return len(self.columns[name].shape)

    def _width(self, name: str) -> int:
        return self.columns[name].shape[1] if self._rank(name) > 1 else 0

    def exists(self) -> bool:
        """Whether the arrays have a second axis of steps."""
        if self.reading.assumes("time-first") or self.reading.assumes("time-second"):
            if not self._width(self.actions) or self._width(self.obs) - self._width(self.actions) not in (0, 1):
                raise DataError("its observations and actions do not share two leading axes, as --assume says")
            return True
        if any(self._width(name) > 1 for name in self._named("rewards")):
            return True
        width = self._width(self.actions)
        if not width or self._width(self.obs) - width not in (0, 1):
            return False
        if width == 1:  # one environment
            is_doubled = self._rank(self.actions) > 2 or self.columns[self.actions].dtype.kind != "f"
            scalars = [self._width(name) for name in self._named("rewards", *ENDS)]
            is_vector = self._rank(self.obs) == 3 or self._rank(self.actions) > 2
            return self._width(self.obs) == 1 and is_doubled and is_vector and set(scalars) == {1}
        if any(self._width(name) == width for name in self._named(*_MARKERS)):
            return True
        has_masks = any(self._width(name) == width for name in self.masks)
        return self._rank(self.obs) > 2 and bool(has_masks or self.lengths) and not self._named("eps_id", *ENDS)

    def fragments(self, is_ring: bool) -> Iterator[Fragment]:
        return self._by_environment() if self._has_time_first(is_ring) else self._by_row()

    def _has_time_first(self, is_ring: bool) -> bool:
        obs, actions = self.columns[self.obs].shape, self.columns[self.actions].shape
        if self.reading.assumes("time-second"):
            return False
        if self.reading.assumes("time-first") or is_ring or obs[0] > actions[0] or actions[1:2] == obs[1:2] == (1,):
            return True
        if actions[0] == 1 or obs[1:2] != actions[1:2] or self.lengths or self.masks:
            return False
        if len(telling := self._telling()) == 1:
            return telling.pop()
        self.reading.refuse(layouts.AXES, Place(self.file), rows=actions[0], columns=actions[1])
        return False

    def _telling(self) -> set[bool]:
        """Whether time comes first, by each kind of evidence that the first rows hold."""
        rows = self.columns[self.actions].shape[0]
        rows = min(max(rows_per_part(self.columns, self.reading), 2), rows)
        first: dict[str, np.ndarray] = {}
        roles = {name: self.role[name] for name in self._named("obs", "new_obs", *_MARKERS)}
        for name, ours in ({f"next.{self.obs}": "new_obs"} | roles).items():
            if name in self.columns and self._rank(name) > 1 and ours not in first:
                first[ours] = self.columns[name].read(rows)
                self.columns[name] = self.columns[name].buffered(first[ours])
        sequels = [(first["new_obs"], first["obs"])] if {"obs", "new_obs"} <= first.keys() else []
        for before, after in sequels + ([(first["t"] + 1, first["t"])] if "t" in first else []):
            if before.shape == after.shape:
                down, across = _share_equal(before[:-1], after[1:]), _share_equal(before[:, :-1], after[:, 1:])
                if max(down, across) > 0.5 and down != across:
                    return {down > across}
        flags = [first[name].reshape(rows, -1) != 0 for name in ENDS if name in first]
        ended = np.logical_or.reduce(flags) if flags else np.zeros((rows, 2), bool)
        is_whole = rows == self.columns[self.actions].shape[0]
        # Where every lane is whole episodes, each ends in a flag.
        by_flags = {*([False] if ended[:, -1].all() else []), *([True] if is_whole and ended[-1].all() else [])}
        obs = first["obs"][:200, :200] if len(by_flags) != 1 else first["obs"][:0]
        if obs.size and obs.dtype.kind in "iuf":
            vectors = motion.entries(obs.reshape(len(obs) * obs.shape[1], -1), slice(None)).reshape(*obs.shape[:2], -1)
            return _by_observations(vectors, obs.dtype.kind == "f") or by_flags
        return by_flags

    def _by_row(self) -> Iterator[Fragment]:
        for numbers, part in parts(self.columns, self.reading):
            for row, number in enumerate(numbers.tolist()):
                record, place = nested(self._cut(take(part, row))), Place(self.file, "episode", number)
                yield self._with_its_ends(records.episode_fragment(record, place, self.reading))

    def _cut(self, row: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """To the length that the file states for it."""
        if not self.lengths:
            return row
        width, length = self._width(self.actions), int(row[self.lengths])
        if not 0 <= length <= width:
            raise DataError(f"{self.lengths} holds {length}, but the arrays have {width} steps for each episode")
        spare = {name: self._width(name) - width for name in row}
        return {name: x[: length + spare[name]] if spare[name] in (0, 1) else x for name, x in row.items()}

    def _with_its_ends(self, fragment: Fragment) -> Fragment:
        """A row in which steps follow an end is an environment's, and holds several episodes."""
        ends = [fragment.batch[name] for name in self._named(*ENDS) if name in fragment.batch]
        ended = np.logical_or.reduce([flags.any(axis=tuple(range(1, flags.ndim))) for flags in ends])
        if not ends or not ended[:-1].any():
            return fragment
        if not ended[ended.argmax() :].all() or (ended.all() and not self.masks and not self.reading.assumes("padded")):
            return dataclasses.replace(fragment, is_episode=False, starts_anew=True)
        if not self.masks and not self.reading.assumes("padded"):
            self.reading.refuse(layouts.PADDING, fragment.place)
        return fragment

    def _by_environment(self) -> Iterator[Fragment]:
        steps, envs = self.columns[self.actions].shape[:2]
        arrays = {}
        for name, column in self.columns.items():
            if column.shape[1:2] == (envs,):
                arrays[name] = column.spooled(self.reading)
            else:
                message = f"{name} does not have an entry per step and environment, and is left out"
                self.reading.note(Place(self.file), f"left out {name}", message)
        is_marked = bool(self._named(*_MARKERS) or self.reading.options.horizon)
        for env in range(envs):
            lane = {name: array[:, env] for name, array in arrays.items()}
            if len(lane[self.obs]) > steps or not is_marked:
                record = nested({name: np.array(array) for name, array in lane.items()})
                fragments = iter([records.episode_fragment(record, Place(self.file), self.reading, alone=is_marked)])
            else:
                fragments = (
                    Fragment(Batch(as_column(nested(part))), Place(self.file, "row", int(numbers[0])), numbers)
                    for numbers, part in parts({name: Column.of(x) for name, x in lane.items()}, self.reading)
                )
            for number, fragment in enumerate(fragments):
                if self._named("eps_id"):  # environments may count their episodes alike
                    fragment.batch.setdefault("agent_index", np.full(fragment.batch.count, env))
                yield dataclasses.replace(fragment, starts_anew=not number)


def _by_observations(vectors: np.ndarray, are_real: bool) -> set[bool]:
    """Padding trails along time, and observations drift along it."""
    lanes = {True: vectors, False: vectors.swapaxes(0, 1)}
    blank = {first: np.count_nonzero(x, axis=2) == 0 for first, x in lanes.items()}
    trails = {first for first, x in blank.items() if x.sum() > 1 and not x[0].any() and (x[1:] >= x[:-1]).all()}
    if are_real and len(trails) == 1:
        return trails
    return {first for first, x in lanes.items() if motion.drifts(x)}


def _share_equal(a: np.ndarray, b: np.ndarray) -> float:
    return float((a == b).all(axis=tuple(range(2, a.ndim))).mean()) if a.size else 0.0
