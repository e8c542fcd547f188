"""Whether sets of steps that are to be joined have one rate, and their entries in one order."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from offline_rl.core.batch import Batch
from offline_rl.core.names import Names
from offline_rl.data.checks.check import Check
from offline_rl.data.checks.formats import ORDER, RATES

RATE_TOLERANCE = 0.01
"""29.97 and 30 frames a second are one rate."""
_FEWEST_ROWS, _ENOUGH_ROWS, _MOST_ENTRIES, _MOST_SOURCES = 8, 256, 512, 64

Conflict = tuple[Check, dict[str, Any]]


class Agreement:
    """Compares each set of steps with those before it."""

    def __init__(self) -> None:
        self.rate: float | None = None
        self.orders = {part: _Order(part) for part in ("obs", "actions")}

    def conflicts(self, batch: Batch, rate: float | None, own: Names, names: Names, source: str) -> Iterator[Conflict]:
        """`batch` is already in the order of `names`, and `own` are those that the source gave."""
        self.rate = self.rate or rate
        if self.rate and rate and not math.isclose(self.rate, rate, rel_tol=RATE_TOLERANCE):
            yield RATES, {"rate": rate, "other": self.rate, "slowest": 1 / min(self.rate, rate)}
        for part, order in self.orders.items():
            if isinstance(rows := batch[part], np.ndarray) and rows.ndim == 2 and 1 < rows.shape[1] <= _MOST_ENTRIES:
                yield from order.conflicts(rows, getattr(own, part) and getattr(names, part), source)


class _Order:
    """A sample of the named rows, and one of each source's rows without names."""

    def __init__(self, part: str) -> None:
        self.part, self.names = part, tuple[str, ...]()
        self.samples: dict[str | None, np.ndarray] = {}

    def conflicts(self, rows: np.ndarray, names: tuple[str, ...], source: str) -> Iterator[Conflict]:
        key, self.names = None if names else source, names or self.names
        held = self.samples.get(key, rows[:0])
        if len(held) >= _ENOUGH_ROWS or held.shape[1] != rows.shape[1] or rows.dtype == object:
            return
        if key not in self.samples and not names and len(self.samples) > _MOST_SOURCES:
            del self.samples[next(other for other in self.samples if other is not None)]
        self.samples[key] = np.concatenate([held, rows[:: len(rows) // _ENOUGH_ROWS + 1]])
        for other in (self.samples if names else [source]) if self.names else ():
            if other is not None and (facts := self._misplaced(self.samples[other], self.samples.get(None, rows[:0]))):
                yield ORDER, facts | {"part": self.part, "source": other, "names": ", ".join(self.names)}

    def _misplaced(self, unnamed: np.ndarray, named: np.ndarray) -> dict[str, Any] | None:
        """Whether most entries that are far from their own place are explained by exchanging them."""
        if min(len(unnamed), len(named)) < _FEWEST_ROWS or unnamed.shape[1] != named.shape[1]:
            return None
        (median, spread), (named_median, named_spread) = _ranges(unnamed), _ranges(named)
        distance = np.abs(median[:, None] - named_median)
        shift = 2 * distance / (spread[:, None] + named_spread)
        ratio = np.exp(np.abs(np.log(spread[:, None]) - np.log(named_spread)))
        disjoint = np.diag(shift) > 1
        if len(far := np.flatnonzero(disjoint | (np.diag(ratio) > 20))) < 2:
            return None
        from scipy.optimize import linear_sum_assignment

        much_nearer = disjoint[:, None] & (20 * distance < np.diag(distance)[:, None])
        fits = (((shift < 0.5) & (ratio < 2.5)) | much_nearer)[np.ix_(far, far)]
        places = far[linear_sum_assignment(np.where(np.eye(len(far)), 1, np.where(fits, 0, np.inf)))[1]]
        if 2 * (moved := places != far).sum() <= len(far):
            return None
        entry, place = far[moved][0], places[moved][0]
        return {"entry": entry, "median": median[entry], "like": self.names[place], "unlike": self.names[entry]}


def _ranges(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each entry's median, and the width of its middle 90%."""
    low, median, high = np.quantile(np.nan_to_num(rows.astype(np.float64), posinf=0, neginf=0), [0.05, 0.5, 0.95], 0)
    return median, high - low + 1e-12
