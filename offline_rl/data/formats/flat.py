"""Named arrays with a row per step, as in D4RL's HDF5 files and in NPZ files."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from offline_rl.core.batch import Batch, as_column, take
from offline_rl.core.errors import DataError
from offline_rl.data import column_names
from offline_rl.data.formats import offsets, records
from offline_rl.data.formats.fragments import Fragment
from offline_rl.data.formats.limited import nested
from offline_rl.data.read_options import Place, Reading


class Column(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[int], np.ndarray]
    """Gives the next so many rows."""

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize


def _episode_columns(columns: dict[str, Column], role: dict[str, str], steps: int) -> dict[str, Column]:
    name = next((name for name in offsets.NAMES if name in columns and columns[name].shape[0] != steps), None)
    if name is None or "eps_id" in role.values():
        return {}
    lengths = offsets.lengths(name, columns[name].read(columns[name].shape[0]), steps)
    role["eps_id"] = "eps_id"
    ids = iter(np.repeat(np.arange(len(lengths)), lengths))
    return {"eps_id": Column((steps,), np.dtype(np.int64), lambda rows: np.fromiter(ids, np.int64, rows))}


def read(columns: dict[str, Column], file: str, reading: Reading) -> Iterator[Fragment]:
    columns = {name: column for name, column in columns.items() if column.shape and not name.startswith("metadata/")}
    roles = column_names.roles(list(nested(columns)), reading.options.columns)
    role = {name: roles[name.partition("/")[0]] for name in columns}
    for needed in ("obs", "actions"):
        if needed not in role.values():
            raise DataError(
                f"no array holds {needed}. Name it with --map {needed}=NAME. The arrays: {', '.join(columns)}"
            )
    steps, observations = (
        next(columns[name].shape[0] for name in columns if role[name] == ours) for ours in ("actions", "obs")
    )
    if observations == steps + 1:  # one episode, with its final observation
        whole = nested({name: column.read(column.shape[0]) for name, column in columns.items()})
        yield records.episode_fragment(whole, Place(file), reading, alone=True)
        return
    columns |= _episode_columns(columns, role, steps)
    for name in [name for name, column in columns.items() if column.shape[0] != steps]:
        if name in offsets.NAMES:
            del columns[name]
            continue
        if role[name] in column_names.ALIASES and role[name] != "infos":
            raise DataError(f"the arrays are ragged: {name} has {columns[name].shape[0]} rows, and the actions {steps}")
        if name != "episode_returns":
            reading.doubt(Place(file), f"left out {name}", f"{name} does not have a row per step, and is left out")
        del columns[name]
    row_bytes = max(sum(column.row_bytes for column in columns.values()), 1)
    reading.limits.check("unpacked_bytes", row_bytes, "the size of a row")
    by_episode = any(role[name] == "rewards" and len(x.shape) > 1 and x.shape[1] > 1 for name, x in columns.items())
    size = min(max(reading.part_bytes // row_bytes, 1), 50_000)
    for start in range(0, steps, size):
        count = min(size, steps - start)
        batch = nested({name: column.read(count) for name, column in columns.items()})
        if by_episode:  # [episodes, T, ...]
            for row in range(count):
                yield records.episode_fragment(take(batch, row), Place(file, "episode", start + row), reading)
        else:
            yield Fragment(Batch(as_column(batch)), Place(file, "row", start), np.arange(start, start + count))
