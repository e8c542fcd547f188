"""Whether a file whose times continue another's is of the same tank, room or machine."""

import numpy as np

from offline_rl.core.batch import leaves
from offline_rl.data.reading.logs.log_table import LogTable
from offline_rl.data.reading.ordering import UNIT_TITLE
from offline_rl.data.schema import column_names

_FEWEST_STEPS = 20


def unit_columns(table: LogTable) -> list[np.ndarray]:
    return [
        x for name, x in table.batch.items() if UNIT_TITLE.fullmatch(column_names.simplified(name)) and np.ndim(x) == 1
    ]


def broken(table: LogTable, rows: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """The first rows of files at which a unit's name changes, the step count restarts, or half the readings jump."""
    is_seam = np.diff(table.file[rows]) != 0
    found, seams = np.zeros(len(rows), bool), np.flatnonzero(is_seam & ~starts[1:])
    if not seams.size:
        return found
    before, after = rows[seams], rows[seams + 1]
    for column in unit_columns(table):
        found[seams + 1] |= (column[before] != column[after]) & (column[before] == column[rows[seams - 1]])
    if table.steps is not None:
        found[seams + 1] |= table.steps[after] <= table.steps[before]
    if (inner := ~is_seam & ~starts[1:]).sum() >= _FEWEST_STEPS:
        observed = leaves(table.batch.select(*column_names.sources(table.recipes["obs"])))
        vectors = (x[rows].reshape(len(rows), -1) for x in observed if x.dtype.kind in "iuf" and x.ndim <= 2)
        steps = (np.nan_to_num(np.abs(np.diff(entry.astype(float)))) for vector in vectors for entry in vector.T)
        jumps = [step[seams] > 2 * largest for step in steps if (largest := step[inner].max())]
        found[seams + 1] |= np.mean(jumps or [0], axis=0) >= 0.5
    return found
