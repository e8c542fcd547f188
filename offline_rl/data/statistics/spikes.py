"""Finding single values that a fault in a sensor, a controller or a logger put into the data."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

NEIGHBOURS = 5
FACTORS = {"obs": 4, "actions": 4, "rewards": 20}
"""How many times the largest recurring change a spike is at least. Rewards may rightly be far more uneven."""
_FEWEST_CHANGES = 40  # an entry that moves less often is a switch, and has no usual change to compare with


class Spike(NamedTuple):
    row: int
    usual: float
    """The median of the steps around it."""
    excess: float
    """Its distance from that, as a multiple of the largest that is plausible. It is above 1."""


def find_spikes(values: np.ndarray, offsets: np.ndarray, factor: float) -> Iterator[Spike]:
    """The values of one entry that lie far from the steps before and after them.

    Args:
        values: One number for each step.
        offsets: The first row of each unbroken sequence of steps, and then the number of rows.
        factor: One of `FACTORS`.

    Returns:
        The spikes, in order.
    """
    values = values.astype(np.float64)
    changes = np.abs(np.diff(values))
    changes[offsets[1:-1] - 1] = 0
    limit = _largest_plausible(changes[changes > 0], factor)
    leaps = np.flatnonzero(changes > limit)
    for row in np.union1d(leaps, leaps + 1).tolist():
        start, stop = offsets[np.searchsorted(offsets, row, "right") - 1 :][:2]
        first = max(min(row - NEIGHBOURS // 2, stop - NEIGHBOURS), start)
        usual = np.median(values[first : min(first + NEIGHBOURS, stop)])
        if stop - start > 2 and (excess := abs(values[row] - usual) / limit) > 1:
            yield Spike(row, usual, excess)


def _largest_plausible(changes: np.ndarray, factor: float) -> float:
    """A multiple of the largest change that recurs. It is higher where the changes have a heavy tail."""
    if len(changes) < _FEWEST_CHANGES:
        return math.inf
    rank = 7 + math.isqrt(len(changes)) // 10  # a spike makes two changes
    ranks = [-min(10 * rank, len(changes) // 2), -rank]
    common, recurring = np.partition(changes, ranks)[ranks]
    return recurring * min(factor * (recurring / common) ** 2, 100)
