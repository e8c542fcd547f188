"""Replay buffers, which are saved whole: with the rows that were never filled, and oldest wherever the ring began."""

from collections.abc import Mapping

import numpy as np

from offline_rl.data.checks import layouts
from offline_rl.data.decoding.array_columns import Column, rows_per_part
from offline_rl.data.read_state import Place, Reading

_POINTERS = ("pos", "ptr", "idx", "position", "pointer", "cursor", "top", "next_idx", "insert_index")
_COUNTS = ("size", "count", "length", "len", "n", "current_size", "num_steps", "n_steps", "num_transitions")
NAMES = tuple(f"{mark}{name}" for name in (*_POINTERS, *_COUNTS, "full") for mark in ("", "_"))


def counters(columns: Mapping[str, Column]) -> dict[str, int]:
    """The single numbers in which a buffer says how far it is filled."""
    return {
        name: int(column.read(1)[0].item())
        for name, column in columns.items()
        if column.shape in ((), (1,)) and column.dtype.kind in "biu" and name in NAMES
    }


def filled(
    columns: dict[str, Column], core: list[str], counters: dict[str, int], place: Place, reading: Reading
) -> dict[str, Column]:
    """The rows in use, oldest first. `core` names the observations and actions."""
    rows = columns[core[0]].shape[0]
    counters = {name.lstrip("_"): value for name, value in counters.items()}
    pointer = next((counters[name] for name in _POINTERS if name in counters), None)
    count = next((counters[name] for name in _COUNTS if name in counters), None)
    stated = pointer if count is None else count
    is_full = counters.get("full", count == rows)
    if stated is None or (not pointer if is_full else not 0 <= stated < rows):
        return columns
    arrays = {name: column.spooled(reading) for name, column in columns.items()}
    if is_full and pointer:
        return {name: _rotated(array, pointer) for name, array in arrays.items()}
    # A lone `size` could count anything, so the rows have to bear it out.
    size = rows_per_part(columns, reading)
    unused = (arrays[name][start : start + size] for name in core for start in range(stated, rows, size))
    is_lone = "full" not in counters and pointer != count and not reading.assumes("padded")
    if is_lone and any(np.nan_to_num(part).any() for part in unused):
        is_another_size = any(stated in columns[name].shape[1:] for name in core) or (stated and rows % stated == 0)
        if not is_another_size or counters.keys() & {"size", *_POINTERS}:
            reading.refuse(layouts.UNFILLED, place, counters=", ".join(counters), filled=stated, rows=rows)
        stated = rows
    return {name: Column.of(array[:stated]) for name, array in arrays.items()}


def _rotated(array: np.ndarray, oldest: int) -> Column:
    """Without a copy of the whole."""
    order = Column.of(np.roll(np.arange(len(array)), -oldest))
    return Column(array.shape, array.dtype, lambda rows: np.asarray(array[order.read(rows)]))
