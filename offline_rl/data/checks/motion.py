"""How far observations move between rows. A leap shows where one row does not follow from the other."""

from typing import Any

import numpy as np

from offline_rl.core.batch import Tree, leaves

SAMPLE = 20_000
"""Rows enough to tell what is usual."""
_ENTRIES = 64


def entries(column: Tree, rows: Any = slice(SAMPLE)) -> np.ndarray:
    """A vector for each row. A large leaf gives only some of its entries, evenly spread."""
    parts = []
    for leaf in leaves(column):
        flat = leaf.reshape(len(leaf), leaf[:1].size)
        parts.append(flat[rows, :: flat.shape[1] // _ENTRIES + 1])
    return np.nan_to_num(np.concatenate(parts, axis=1, dtype=np.float64), posinf=0, neginf=0)


def is_real(column: Tree) -> bool:
    """Whether it holds real numbers or pictures, which are equal only for a reason."""
    return any(leaf.dtype.kind == "f" or leaf.ndim > 2 for leaf in leaves(column))


class Ruler:
    """Measures changes of a vector, with each entry in units of its mean change in `usual`."""

    def __init__(self, usual: np.ndarray) -> None:
        scale = np.abs(usual).mean(axis=0)
        self.moving, self.scale = scale > 0, scale[scale > 0]

    def _scaled(self, changes: np.ndarray) -> np.ndarray:
        return np.abs(changes[:, self.moving]) / self.scale if self.moving.any() else np.zeros((len(changes), 1))

    def mean(self, changes: np.ndarray) -> np.ndarray:
        return self._scaled(changes).mean(axis=1)

    def of_most(self, changes: np.ndarray) -> np.ndarray:
        """What over half of the entries reach. A new goal or a wrapping angle moves only a few."""
        return np.quantile(self._scaled(changes), 0.5, axis=1, method="lower")


def drifts(vectors: np.ndarray) -> bool:
    """Whether neighbours along the first axis are much closer than rows that lie further apart."""
    if len(vectors) < 6:
        return False
    lag = min(len(vectors) // 2, 20)
    near, far = ((vectors[n:] - vectors[:-n]).reshape(-1, vectors.shape[-1]) for n in (1, lag))
    ruler = Ruler(far)
    return bool(np.median(ruler.mean(near)) < 0.6 * np.median(ruler.mean(far)))
