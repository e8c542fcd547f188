"""Pictures in our Parquet files and journals: as bytes, and each frame once. `docs/format.md` specifies the cells.

The pictures of one camera form a chain, `obs`, `new_obs`, the next row's `obs`, and so on. A cell holds only what its
picture adds to the one before it.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from offline_rl.core.batch import Batch, Tree, leaves, named_leaves, with_leaves
from offline_rl.core.errors import DataError
from offline_rl.core.frames import loaded
from offline_rl.data.decoding import arrow
from offline_rl.data.read_state import Reading
from offline_rl.data.schema import header, layout
from offline_rl.data.schema.layout import Layout, Leaf

_DEEPEST_STACK = 64
_REARRANGED = (
    "another program has removed or reordered rows or columns, on which its pictures depend. "
    "Use the original file, and reshape it with `offline-rl filter` or with `load` and `to_pandas`"
)


def _chains(columns: Layout) -> list[tuple[str, ...]]:
    """The columns that hold pictures, with those together whose pictures follow each other."""
    names = [name for name in columns if name != "actions" and any(leaf.is_picture for leaf in leaves(columns[name]))]
    if "obs" in names and columns["obs"] == columns.get("new_obs"):
        return [("obs", "new_obs"), *((name,) for name in names if name not in ("obs", "new_obs"))]
    return [(name,) for name in names]


def _follows(ids: np.ndarray, t: np.ndarray) -> np.ndarray:
    """Whether each row but the first is the step after the row before it."""
    return (ids[1:] == ids[:-1]) & (t[1:] == t[:-1] + 1)


def are_in(schema: pa.Schema) -> bool:
    return any(_has_bytes(field.type) for field in schema)


def _has_bytes(kind: pa.DataType) -> bool:
    return any(_has_bytes(member.type) for member in kind) if pa.types.is_struct(kind) else kind == pa.large_binary()


def to_table(batch: Batch, description: dict[str, Any]) -> pa.Table:
    """As `arrow.to_table`, with any pictures as cells."""
    columns, batch = layout.from_json({"dict": description["columns"]}), loaded(batch)
    if not (chains := _chains(columns)):
        return arrow.to_table(batch, description)
    follows = np.append(False, _follows(batch["eps_id"], batch["t"]))
    batch = _converted(batch, columns, chains, lambda path, leaf, arrays: _cells(arrays, follows))
    return arrow.to_table(batch, description | {"format_version": header.PICTURES_VERSION})


def to_tables(batch: Batch, description: dict[str, Any], rows: int) -> Iterator[pa.Table]:
    """`to_table`, and where there are pictures, so many rows at a time."""
    if all(leaf.ndim <= 2 for leaf in leaves(batch)):
        yield to_table(batch, description)
        return
    for start in range(0, batch.count, rows):
        before = min(start, 1)  # the first cell goes on from the row before
        yield to_table(batch.rows(slice(start - before, start + rows)), description).slice(before)


def _converted(batch: Batch, columns: Layout, chains: list[tuple[str, ...]], convert: Callable[..., list]) -> Batch:
    """`convert` is given each camera's path and `Leaf`, and its array in each column of its chain."""
    batch = Batch(batch)
    for names in chains:
        by_leaf = zip(named_leaves(columns[names[0]], names[0]), *(leaves(batch[name]) for name in names), strict=True)
        found = [convert(path, leaf, arrays) if leaf.is_picture else arrays for (path, leaf), *arrays in by_leaf]
        for name, members in zip(names, zip(*found)):
            batch[name] = with_leaves(batch[name], iter(members))
    return batch


def _cells(arrays: list[np.ndarray], follows: np.ndarray) -> list[pa.Array]:
    cells, before = [], None
    for row, pictures in enumerate(zip(*arrays)):
        before = before if follows[row] else None
        for picture in pictures:
            cells.append(_cell(picture, before))
            before = picture
    return [pa.array(cells[i :: len(arrays)], pa.large_binary()) for i in range(len(arrays))]


def _cell(picture: np.ndarray, before: np.ndarray | None) -> bytes:
    whole = picture.tobytes()
    if before is not None:
        if whole == before.tobytes():
            return b""
        for axis, count in _stackings(picture.shape):
            if _same(picture[_along(axis, None, -count)], before[_along(axis, count, None)]):
                return bytes([axis]) + picture[_along(axis, -count, None)].tobytes()
    return b"\0" + whole


@functools.lru_cache(64)
def _stackings(shape: tuple[int, ...]) -> list[tuple[int, int]]:
    """The axes along which frames may be stacked, each with the layers that one frame may take."""
    axes = [axis for axis in (0, len(shape) - 1) if shape[axis] <= _DEEPEST_STACK and len(shape) > 2]
    return [(axis, count) for axis in axes for count in range(1, min(shape[axis], 5)) if shape[axis] % count == 0]


def _along(axis: int, start: int | None, stop: int | None) -> tuple[slice, ...]:
    return (*[slice(None)] * axis, slice(start, stop))


def _same(a: np.ndarray, b: np.ndarray) -> bool:
    """Bit for bit. A sample tells most pairs apart at once."""
    return a.flat[::97].tobytes() == b.flat[::97].tobytes() and a.tobytes() == b.tobytes()


class Restorer:
    """Turns the cells of a file's rows, given in order, back into pictures."""

    def __init__(self, columns: Layout) -> None:
        self.columns, self.chains = columns, _chains(columns)
        self.last_step: Batch | None = None
        self.last_pictures: dict[str, np.ndarray] = {}

    def parts(self, table: pa.Table | pa.RecordBatch, reading: Reading) -> Iterator[pa.Table | pa.RecordBatch]:
        """The table in parts that will fit in memory, since a repeated picture takes no room until it is restored."""
        pictures = [leaf for leaf in leaves(self.columns) if leaf.is_picture]
        row_bytes = sum(math.prod(leaf.shape) * np.dtype(leaf.dtype).itemsize for leaf in pictures)
        reading.limits.check("unpacked_bytes", row_bytes, "the size of a row's pictures")
        rows = max(reading.part_bytes // row_bytes, 1) if row_bytes else table.num_rows
        return (table.slice(start, rows) for start in range(0, table.num_rows, rows))

    def __call__(self, batch: Batch) -> Batch:
        chains = [names for names in self.chains if any(map(_holds_cells, leaves(batch.select(*names))))]
        if not chains:
            return batch
        if not {"eps_id", "t"}.union(*chains) <= batch.keys():
            raise DataError(_REARRANGED)
        steps = batch.select("eps_id", "t")
        steps = layout.join([self.last_step or steps.rows(slice(1)), steps])
        follows, self.last_step = _follows(steps["eps_id"], steps["t"]), steps.rows(slice(-1, None))
        return _converted(batch, self.columns, chains, functools.partial(self._pictures, follows=follows))

    def _pictures(self, path: str, leaf: Leaf, columns: list[np.ndarray], follows: np.ndarray) -> list[np.ndarray]:
        arrays = [np.empty((len(follows), *leaf.shape), leaf.dtype) for _ in columns]
        before = self.last_pictures.get(path)
        for row, cells in enumerate(zip(*columns)):
            before = before if follows[row] else None
            for array, cell in zip(arrays, cells):
                _restore(array[row], cell, before)
                before = array[row]
        self.last_pictures[path] = arrays[-1][-1].copy()
        return arrays


def _holds_cells(column: Tree) -> bool:
    return column.dtype == object and isinstance(column[0], bytes)


def _restore(picture: np.ndarray, cell: bytes, before: np.ndarray | None) -> None:
    if before is None and len(cell) != picture.nbytes + 1:
        raise DataError(_REARRANGED)
    if not cell:
        picture[...] = before
        return
    axis = cell[0]
    newest = np.frombuffer(cell, picture.dtype, offset=1).reshape(*picture.shape[:axis], -1, *picture.shape[axis + 1 :])
    count = newest.shape[axis]
    picture[_along(axis, -count, None)] = newest
    if before is not None:
        picture[_along(axis, None, -count)] = before[_along(axis, count, None)]
