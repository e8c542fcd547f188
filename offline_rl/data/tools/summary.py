"""What a dataset holds, found in one pass over it."""

import collections
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from PIL import Image

from offline_rl.core import frames
from offline_rl.core.batch import named_leaves
from offline_rl.data.episode_set import EpisodeSet
from offline_rl.data.schema import layout, objects
from offline_rl.data.statistics.tally import Tally, first_tasks


def _moments(column: np.ndarray) -> Iterator[tuple[float, ...]]:
    """Of the finite numbers, a block at a time, since images grow eightfold as float64."""
    for block in (x for piece in frames.pieces(column) for x in np.array_split(piece.ravel(), piece.size // 2**20 + 1)):
        if block.dtype == np.uint8 and block.size:  # counting bytes is many times faster
            counts, levels = Image.fromarray(block[None]).histogram(), np.arange(256)
            mean, seen = np.average(levels, weights=counts), np.flatnonzero(counts)
            yield block.size, seen[0], mean, np.average((levels - mean) ** 2, weights=counts), seen[-1]
        elif (x := block[np.isfinite(block)].astype(np.float64)).size:
            yield x.size, x.min(), x.mean(), x.var(), x.max()


def _pooled(moments: list[tuple[float, ...]]) -> dict[str, float]:
    sizes, lows, means, variances, highs = np.array(moments).T
    mean = np.average(means, weights=sizes)
    std = np.average(variances + (means - mean) ** 2, weights=sizes) ** 0.5
    return {"min": float(lows.min()), "mean": float(mean), "std": float(std), "max": float(highs.max())}


def summarize(chunks: Iterable[tuple[EpisodeSet, np.ndarray]], lists_episodes: bool = False) -> dict[str, Any]:
    """Sizes, spaces, tasks, returns and column statistics, as `inspect --json` prints them.

    Args:
        chunks: Episodes, with their places in the data.
        lists_episodes: Whether to add `episode_list`, with a row for each episode.
    """
    tally, moments = Tally(), collections.defaultdict[str, list[tuple[float, ...]]](list)
    places, rows = list[int](), list[dict[str, Any]]()
    for dataset, own_places in chunks:
        tally.add(dataset)
        places += own_places.tolist()
        rows += _episode_rows(dataset, own_places) if lists_episodes else []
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
        "unfinished": len(lengths) - tally.terminated - tally.truncated if tally.header.has_end_flags else 0,
        "env_id": tally.header.env_id,
        "observation_space": str(observation_space),
        "action_space": str(action_space),
        "spaces_inferred": tally.header.observation_space is None,
        "names": tally.header.names.to_json(),
        "rate": tally.header.rate,
        "tasks": [row | {"places": [places[i] for i in row["places"]]} for row in tally.by_task()],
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
    return result | ({"episode_list": rows} if lists_episodes else {})


def _episode_rows(dataset: EpisodeSet, places: np.ndarray) -> list[dict[str, Any]]:
    terminated, truncated = (dataset[name][dataset.last_rows] for name in ("terminateds", "truncateds"))
    columns = {
        "episode": places.tolist(),
        "eps_id": dataset["eps_id"][dataset.first_rows].tolist(),
        "steps": dataset.lengths.tolist(),
        "return": dataset.returns.tolist() if "rewards" in dataset else [None] * dataset.episodes,
        "end": ["terminated" if one else "truncated" if other else None for one, other in zip(terminated, truncated)],
        "task": first_tasks(dataset),
    }
    return [dict(zip(columns, row)) for row in zip(*columns.values())]


def histogram(values: np.ndarray, bins: int = 10) -> dict[str, list[float]]:
    low, high = float(values.min()), float(values.max())
    if high - low <= 1e-9 * max(abs(low), abs(high)):
        return {"edges": [low, high], "counts": [len(values)]}
    counts, edges = np.histogram(values, min(bins, len(values)))
    return {"edges": edges.tolist(), "counts": counts.tolist()}
