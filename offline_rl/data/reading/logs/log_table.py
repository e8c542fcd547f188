"""A log's rows in one table, with the columns that learning uses as numbers or labels, and their gaps known."""

import contextlib
import functools
import itertools
import reprlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offline_rl.core.batch import Batch, Tree, leaves, object_column
from offline_rl.core.errors import DataError
from offline_rl.core.frames import by_pieces
from offline_rl.data.checks.tables import MISSING_CODE
from offline_rl.data.decoding.cells import missing_codes, numerals, times, values
from offline_rl.data.decoding.fragments import BadRows, Fragment
from offline_rl.data.read_state import Place, Reading
from offline_rl.data.reading.dialects import FINAL
from offline_rl.data.reading.ordering import UNIT_TITLE
from offline_rl.data.schema import column_names, layout
from offline_rl.data.schema.formula import Formula

_NUMBER = "$number"
_FEWEST_STEPS = 20


class LogTable:
    """Its columns keep the file's names."""

    def __init__(self, parts: list[Fragment], reading: Reading, clock: times.Clock) -> None:
        self.fragment, self.options, self._parts = parts[0], reading.options, parts
        self.files = [list(group) for _, group in itertools.groupby(parts, lambda part: part.place.file)]
        self.file = np.repeat(np.arange(len(self.files)), [sum(p.batch.count for p in file) for file in self.files])
        """By row, its position in `files`."""
        titles = list(dict.fromkeys(title for part in parts for title in part.batch))
        self.recipes = column_names.recipes(titles, self.options.columns)
        column_names.require_steps(self.recipes, titles)
        self.named = {role: name for role, name in self.recipes.items() if isinstance(name, str)}
        """By our name, the file's."""
        self._entries = self._named_entries()
        self._formula = Formula(self.options.reward or "0")
        known = [*titles, *self._entries]
        self._inputs = {name: column_names.find(name, known, "--reward") for name in self._formula.names}
        roles = ("obs", "actions", "new_obs", *(() if self.options.reward else ("rewards",)))
        measured = [self.recipes[role] for role in roles if role in self.recipes]
        used = [*(name for recipe in measured for name in column_names.sources(recipe)), *self._inputs.values()]
        self._clock = column_names.find_all(self.options.time, titles, "--time") if self.options.time else []
        used = [name for name in dict.fromkeys(used) if name in titles and name not in self._clock]
        self.batch = layout.join([Batch(p.batch.without(*used, *self._clock) | {_NUMBER: _numbers(p)}) for p in parts])
        self.numbers = self.batch.pop(_NUMBER)
        self.batch.update({name: _joined(_pieces(parts, name)) for name in used})
        self.missing = {name: _lacking(self.batch[name]) for name in used}
        for name in used if not parts[0].is_ours and self.options.takes_whole_files else ():
            if name != self.named.get("rewards") and (coded := missing_codes.find(self.batch[name])):
                if self.options.missing == "refuse":
                    reading.refuse(MISSING_CODE, self.place_of(int(coded[0].argmax())), column=name, **coded[1])
                elif "as-is" not in self.options.assume:
                    self.missing[name] |= coded[0]
        if FINAL in self.batch:  # such a row has only an observation
            for name in self.missing.keys() - column_names.sources(self.recipes["obs"]):
                self.missing[name] &= ~self.batch[FINAL]
        self.unplaced: dict[str, np.ndarray] = {}
        """Like `missing`, for the time and the id, without which a row belongs nowhere."""
        self.flags = [self.named[role] for role in column_names.FLAGS if role in self.named]
        if self._clock:
            self.times = self._times(clock)
        for name in self.flags:
            self.batch[name], self.missing[name] = _tolerating(values.flags, self.batch[name], name)
        self.ids, self.steps = np.zeros(len(self.numbers), np.int64), None
        self.id_names = [""]
        if name := self.named.get("eps_id", ""):
            ids, self.unplaced[name] = _tolerating(values.ids, self.batch[name], name)
            self.ids = codes(ids)
            self.id_names = [str(each) for each in ids[np.unique(self.ids, return_index=True)[1]]]
        if (name := self.named.get("t", "")) and name not in self._clock:
            self.steps = _joined([self.batch[name]]).reshape(-1)

    @property
    def marks_episodes(self) -> bool:
        stated = self.fragment.is_episode or self.options.horizon or self.options.episode_per_file
        return bool(stated or self.flags or {"eps_id", "t"} & self.named.keys())

    def flagged(self, *roles: str) -> np.ndarray:
        flags = (self.batch[self.named[role]] for role in roles if role in self.named)
        return functools.reduce(np.logical_or, flags, np.zeros(len(self.numbers), bool))

    def place_of(self, row: int) -> Place:
        return self.files[self.file[row]][0].place._replace(number=int(self.numbers[row]))

    def spans(self) -> dict[str, tuple[float, float]]:
        """By id, its first time and its last."""
        bounds = np.full((2, len(self.id_names)), np.nan)
        np.fmin.at(bounds[0], self.ids, self.times.values)
        np.fmax.at(bounds[1], self.ids, self.times.values)
        return {name: (a, b) for name, a, b in zip(self.id_names, *bounds.tolist()) if a <= b}

    def unit_columns(self) -> list[np.ndarray]:
        titled = (x for name, x in self.batch.items() if UNIT_TITLE.fullmatch(column_names.simplified(name)))
        return [column for column in titled if np.ndim(column) == 1]

    def unit_changes(self, rows: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """The files' first rows where a unit's name changes, the step count restarts, or half the readings jump."""
        is_seam = np.diff(self.file[rows]) != 0
        found, seams = np.zeros(len(rows), bool), np.flatnonzero(is_seam & ~starts[1:])
        before, after = rows[seams], rows[seams + 1]
        for column in self.unit_columns():
            found[seams + 1] |= (column[before] != column[after]) & (column[before] == column[rows[seams - 1]])
        if self.steps is not None:
            found[seams + 1] |= self.steps[after] <= self.steps[before]
        if seams.size and (inner := ~is_seam & ~starts[1:]).sum() >= _FEWEST_STEPS:
            observed = leaves(self.batch.select(*column_names.sources(self.recipes["obs"])))
            vectors = (x[rows].reshape(len(rows), -1) for x in observed if x.dtype.kind in "iuf" and x.ndim <= 2)
            steps = (np.nan_to_num(np.abs(np.diff(entry.astype(float)))) for vector in vectors for entry in vector.T)
            jumps = [step[seams] > 2 * largest for step in steps if (largest := step[inner].max())]
            found[seams + 1] |= np.mean(jumps or [0], axis=0) >= 0.5
        return found

    def parts_with(self, rows: np.ndarray) -> list[Fragment]:
        """Those rows as they were read."""
        starts = np.cumsum([0, *(part.batch.count for part in self._parts)])
        chosen = np.split(rows := np.sort(rows), np.searchsorted(rows, starts[1:-1]))
        return [p.rows(own - start) for p, own, start in zip(self._parts, chosen, starts) if len(own)]

    def complaint(self, name: str, row: int) -> str:
        for piece in _pieces(self._parts, name):
            if row < (count := len(piece if hasattr(piece, "type") else leaves(piece)[0])):
                break
            row -= count
        cell = piece[row].as_py() if hasattr(piece, "type") else layout.as_objects(piece)[row]
        shown = "nothing" if cell is None or (isinstance(cell, str) and not cell) else reprlib.repr(cell)
        wanted = "a time" if name in self._clock else "an id" if name in self.unplaced else "a number"
        return f"{name} holds {shown}, which is not {'true or false' if name in self.flags else wanted}"

    def content(self, rows: np.ndarray) -> np.ndarray:
        """The values that learning uses, as numbers."""
        columns = leaves(self.batch.select(*self.missing).rows(rows))
        return np.column_stack([codes(x) if x.dtype == object else x.reshape(len(x), -1) for x in columns])

    def with_rewards(self, batch: Batch) -> Batch:
        if not self.options.reward:
            return batch
        inputs = {name: self._input(batch, found) for name, found in self._inputs.items()}
        logged = {"source_rewards": batch["rewards"]} if "rewards" in batch else {}
        return Batch(batch | logged | {"rewards": self._formula(inputs, batch.count)})

    def _input(self, batch: Batch, name: str) -> np.ndarray:
        if name in batch:
            column = values.scalars(batch[name], name)
            return object_column([cell.strip() for cell in column]) if values.categories(column) else column
        part, positions = self._entries[name]
        entries = batch[part].reshape(batch.count, -1)[:, positions]
        labels = self.fragment.header.names.labels.get(name)
        codes = entries[:, 0] if part == "actions" else entries.argmax(axis=1)
        return object_column(labels)[codes] if labels else entries[:, 0]

    def _named_entries(self) -> dict[str, tuple[str, list[int]]]:
        """In our own files, a formula finds the columns of which observations and actions were made."""
        names = self.fragment.header.names
        entries = {name: ("actions", [i]) for i, name in enumerate(names.actions)}
        for i, (name, _) in enumerate(names.obs_sources):
            entries[name] = ("obs", [*entries[name][1], i] if entries.get(name, " ")[0] == "obs" else [i])
        return entries

    def _times(self, clock: times.Clock) -> times.Times:
        name = self._clock[0]
        found = [clock.parse(clock_cells(file, self._clock), Place(file[0].place.file)) for file in self.files]
        self.batch[name] = np.concatenate([each.values for each in found])
        self.unplaced[name] = ~np.isfinite(self.batch[name])
        if self.unplaced[name].mean() > 0.5:
            row = int(self.unplaced[name].argmax())
            raise DataError(f"{self.place_of(row)}: {self.complaint(name, row)}. Check --time and --dates.")
        return found[0]._replace(values=self.batch[name])


@contextlib.contextmanager
def reporting(parts: list[Fragment], reading: Reading) -> Iterator[None]:
    """What goes wrong is damage to the first file, unless it names its place."""
    try:
        yield
    except DataError as error:
        if str(error).startswith(tuple({part.place.file for part in parts})):
            raise
        reading.damage(Place(parts[0].place.file), str(error))


def clock_cells(parts: list[Fragment], names: list[str]) -> numerals.Cells:
    columns = [pa.chunked_array(_as_arrow(_pieces(parts, name))) for name in names]
    if len(columns) == 1:
        return columns[0]
    date, *others = (column.cast(pa.string()) for column in columns)
    return pc.binary_join_element_wise(pc.replace_substring_regex(date, r" 00:00:00(\.0+)?$", ""), *others, " ")


def _numbers(part: Fragment) -> np.ndarray:
    return np.full(part.batch.count, part.place.number) if part.numbers is None else part.numbers


def _pieces(parts: list[Fragment], name: str) -> list[Any]:
    return [part.batch[name] if name in part.batch else np.full(part.batch.count, None) for part in parts]


def _as_arrow(pieces: list[Any]) -> list[pa.Array]:
    if all(isinstance(piece, pa.ChunkedArray | pa.Array) for piece in pieces):
        return [chunk for piece in pieces for chunk in getattr(piece, "chunks", [piece])]
    column = np.concatenate([np.asarray(piece) for piece in pieces]).reshape(-1)
    return [pa.array([str(cell) for cell in column], pa.string()) if column.dtype == object else pa.array(column)]


def _joined(pieces: list[Tree]) -> Tree:
    """One column. If any cell is a number, those that are not become NaN."""
    if not all(isinstance(piece, np.ndarray) for piece in pieces):
        return layout.join([Batch(column=piece) for piece in pieces])["column"]
    if all(piece.dtype != object for piece in pieces):
        return np.concatenate(pieces)
    if all(piece.dtype == object or piece.ndim > 1 for piece in pieces):
        cells = np.concatenate([layout.as_objects(piece) for piece in pieces])
        if values.categories(cells) or any(isinstance(cell, list | tuple | dict | np.ndarray) for cell in cells):
            return cells
    return np.concatenate([_scalars(piece) if piece.dtype == object else piece for piece in pieces])


def _scalars(cells: np.ndarray) -> np.ndarray:
    is_text = np.array([isinstance(cell, str) for cell in cells])
    text, numbers = pa.array(cells[is_text].tolist(), pa.string()), np.full(len(cells), np.nan)
    if is_text.any():
        numbers[is_text] = numerals.numbers_or_nan(text, numerals.decimal_mark([text]))
    numbers[~is_text] = [cell if hasattr(cell, "__float__") else np.nan for cell in cells[~is_text]]
    return numbers


def _lacking(column: Tree) -> np.ndarray:
    def of_leaf(leaf: np.ndarray) -> np.ndarray:
        if leaf.dtype.kind in "biu":
            return np.zeros(len(leaf), bool)
        if leaf.dtype != object:
            return by_pieces(lambda x: ~np.isfinite(x).reshape(len(x), -1).all(axis=1), leaf)
        if found := values.categories(leaf):
            return found[1] < 0
        arrays = (np.zeros(0) if isinstance(cell, dict) else values.numeric_array(cell) for cell in leaf)
        return np.array([array is None or not np.isfinite(array).all() for array in arrays])

    return functools.reduce(np.logical_or, map(of_leaf, leaves(column)))


def _tolerating(convert: Any, column: np.ndarray, name: str) -> tuple[np.ndarray, np.ndarray]:
    """A converted column, and the rows that could not be."""
    failed = np.zeros(len(column), bool)
    try:
        return convert(column, name), failed
    except BadRows as bad:
        failed[list(bad.messages)] = True
        return convert(object_column([0 if gap else cell for cell, gap in zip(column.tolist(), failed)]), name), failed


def codes(column: np.ndarray) -> np.ndarray:
    """Equal values get equal numbers, in order of first appearance."""
    numbers: dict[str, int] = {}
    if column.dtype != object:
        _, firsts, inverse = np.unique(column, return_index=True, return_inverse=True)
        return firsts.argsort().argsort()[inverse]
    return np.array([numbers.setdefault(repr(cell), len(numbers)) for cell in column], np.int64)
