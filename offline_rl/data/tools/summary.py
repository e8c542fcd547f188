"""What a dataset holds, found in one pass over it."""

import collections
from collections.abc import Iterator
from typing import Any, Unpack

import numpy as np

from offline_rl.core.batch import named_leaves
from offline_rl.data.loading import Sources, datasets_of
from offline_rl.data.read_options import ReadKeywords
from offline_rl.data.schema import layout, objects
from offline_rl.data.statistics.tally import Tally


def _moments(column: np.ndarray) -> Iterator[tuple[float, ...]]:
    """Of the finite numbers, a block at a time, since images grow eightfold as float64."""
    for block in np.array_split(column.reshape(-1), column.size // 2**20 + 1):
        if (x := block[np.isfinite(block)].astype(np.float64)).size:
            yield x.size, x.min(), x.mean(), x.var(), x.max()


def _pooled(moments: list[tuple[float, ...]]) -> dict[str, float]:
    sizes, lows, means, variances, highs = np.array(moments).T
    mean = np.average(means, weights=sizes)
    std = np.average(variances + (means - mean) ** 2, weights=sizes) ** 0.5
    return {"min": float(lows.min()), "mean": float(mean), "std": float(std), "max": float(highs.max())}


def inspect(path: Sources, **options: Unpack[ReadKeywords]) -> dict[str, Any]:
    """Sizes, spaces, returns and column statistics, as `inspect --json` prints them. Takes the options of `load`."""
    tally, moments = Tally(), collections.defaultdict[str, list[tuple[float, ...]]](list)
    for dataset in tally.counting(datasets_of(path, options)):
        for name, leaf in named_leaves(dataset.batch):
            if leaf.dtype != object:
                moments[name] += _moments(leaf)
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
        "names": tally.header.names.to_json(),
        "rate": tally.header.rate,
        "metadata": objects.encode(tally.header.metadata),
        "columns": list(tally.layout),
        "column_statistics": {
            name: {
                "dtype": leaf.dtype,
                "shape": list(leaf.shape),
                **(_pooled(moments[name]) if moments[name] and leaf.dtype not in (layout.TEXT, layout.OBJECT) else {}),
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
