"""Sampling in proportion to priorities (Schaul et al. 2016, appendix B.2.1)."""

import numpy as np

_FAN_OUT = 16  # a wide tree needs few NumPy calls to reach a leaf


class Priorities:
    """A tree of sums over non-negative weights, and one of minima over the positive ones."""

    def __init__(self, capacity: int) -> None:
        sizes = [-(-capacity // _FAN_OUT) * _FAN_OUT]
        while sizes[-1] > _FAN_OUT:
            sizes.append(-(-sizes[-1] // _FAN_OUT**2) * _FAN_OUT)
        self.sums = [np.zeros(size) for size in sizes]
        self.minima = [np.full(size, np.inf) for size in sizes]

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return self.sums[0][rows]

    def __setitem__(self, rows: np.ndarray, weights: np.ndarray) -> None:
        self.sums[0][rows] = weights
        self.minima[0][rows] = np.where(weights > 0, weights, np.inf)
        for level in range(1, len(self.sums)):
            rows = rows // _FAN_OUT
            self.sums[level][rows] = self.sums[level - 1].reshape(-1, _FAN_OUT)[rows].sum(axis=1)
            self.minima[level][rows] = self.minima[level - 1].reshape(-1, _FAN_OUT)[rows].min(axis=1)

    @property
    def least(self) -> float:
        return float(self.minima[-1].min())

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        rows = np.zeros(count, np.int64)
        for sums in reversed(self.sums):
            cumulative = sums.reshape(-1, _FAN_OUT)[rows].cumsum(axis=1)
            draws = rng.random((count, 1)) * cumulative[:, -1:]
            rows = rows * _FAN_OUT + (cumulative <= draws).sum(axis=1)
        return rows
