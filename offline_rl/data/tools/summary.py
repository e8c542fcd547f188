"""What a dataset holds, found in one pass over it."""

import collections
from typing import Any, Unpack

import numpy as np

from offline_rl.core.batch import named_leaves
from offline_rl.data import layout, objects
from offline_rl.data.loading import Sources, datasets_of
from offline_rl.data.read_options import ReadKeywords
from offline_rl.data.tally import Tally


class _Moments:
    """Over all the finite numbers of a column."""

    def __init__(self) -> None:
        self.count, self.mean, self.squares, self.min, self.max = 0, 0.0, 0.0, np.inf, -np.inf

    def add(self, column: np.ndarray) -> None:
        flat = column.reshape(-1)
        for start in range(0, len(flat), 2**20):  # a block at a time, since images grow eightfold as float64
            block = flat[start : start + 2**20].astype(np.float64)
            if (block := block[np.isfinite(block)]).size:
                total, shift = self.count + block.size, block.mean() - self.mean
                self.squares += block.var() * block.size + shift**2 * self.count * block.size / total
                self.mean, self.count = self.mean + shift * block.size / total, total
                self.min, self.max = min(self.min, block.min()), max(self.max, block.max())

    def as_dict(self) -> dict[str, float]:
        if not self.count:
            return {}
        values = {"min": self.min, "mean": self.mean, "std": (self.squares / self.count) ** 0.5, "max": self.max}
        return {name: float(value) for name, value in values.items()}


def inspect(path: Sources, **options: Unpack[ReadKeywords]) -> dict[str, Any]:
    """Sizes, spaces, returns and column statistics, as `inspect --json` prints them. Takes the options of `load`."""
    tally, moments = Tally(), collections.defaultdict[str, _Moments](_Moments)
    for dataset in tally.counting(datasets_of(path, options)):
        for name, leaf in named_leaves(dataset.batch):
            if leaf.dtype != object:
                moments[name].add(leaf)
    assert tally.header
    lengths, returns, (observation_space, action_space) = tally.lengths, tally.returns, tally.spaces
    result = tally.totals()
    for name, statistic in (("std", np.std), ("min", np.min), ("max", np.max)):
        result[f"return_{name}"] = None if returns is None else float(statistic(returns))
    result |= {
        "length_mean": float(lengths.mean()),
        "length_min": int(lengths.min()),
        "length_max": int(lengths.max()),
        "terminated": tally.terminated,
        "truncated": tally.truncated,
        "unfinished": len(lengths) - tally.terminated - tally.truncated,
        "env_id": tally.header.env_id,
        "observation_space": str(observation_space),
        "action_space": str(action_space),
        "spaces_inferred": tally.header.observation_space is None,
        "metadata": objects.encode(tally.header.metadata),
        "columns": list(tally.layout),
        "column_statistics": {
            name: {
                "dtype": leaf.dtype,
                "shape": list(leaf.shape),
                **(moments[name].as_dict() if leaf.dtype not in (layout.TEXT, layout.OBJECT) else {}),
            }
            for column, tree in tally.layout.items()
            for name, leaf in named_leaves(tree, column)
        },
        "return_histogram": None if returns is None else histogram(returns),
    }
    return result


def histogram(values: np.ndarray, bins: int = 10) -> dict[str, list[float]]:
    low, high = float(values.min()), float(values.max())
    if high - low <= 1e-9 * max(abs(low), abs(high)):
        return {"edges": [low, high], "counts": [len(values)]}
    counts, edges = np.histogram(values, min(bins, len(values)))
    return {"edges": edges.tolist(), "counts": counts.tolist()}
