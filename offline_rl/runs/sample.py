"""What a run keeps of its logs, so that its policy can tell an unusual input: ranges, and no row."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from offline_rl.acting.inputs import Ranges
from offline_rl.core import spaces
from offline_rl.core.batch import named_leaves
from offline_rl.core.tasks import without_task
from offline_rl.data.dataset import Dataset
from offline_rl.data.demos.gathering import Demos, pools

_ROWS, _MOST_NUMBERS = 1000, 200_000
_MOST_ENTRIES = 10_000


def random_steps(demos: Demos) -> Iterator[tuple[Dataset, np.ndarray]]:
    """Each pool, with its part of up to a thousand steps drawn from all."""
    count = min(max(_MOST_NUMBERS // spaces.flat_size(demos.observation_space), 50), _ROWS, demos.steps)
    chosen, start = np.random.default_rng(0).choice(demos.steps, count, replace=False), 0
    for pool in pools(demos):
        yield pool, np.sort(chosen[(start <= chosen) & (chosen < start + pool.steps)]) - start
        start += pool.steps


def sample_of(demos: Demos, earlier: Ranges) -> dict[str, Any]:
    """The `ranges` of the inputs, which include the `earlier` ones."""
    watched = [
        path
        for path, leaf in named_leaves(spaces.space_tree(without_task(demos.observation_space)), "obs")
        if not spaces.is_picture(leaf) and math.prod(leaf.shape) <= _MOST_ENTRIES
    ]
    extremes: dict[str, list[np.ndarray]] = {path: [] for path in watched}
    rows: dict[str, list[np.ndarray]] = {name: [] for name in watched}
    for pool, own in random_steps(demos) if watched else ():
        for path, column in named_leaves(without_task(pool["obs"]), "obs"):
            if path in extremes:
                extremes[path] += [column.min(0), column.max(0)]
                rows[path].append(column[own])
    ranges = {
        path: _range(np.array(extremes[path], float), np.concatenate(rows[path], dtype=float)) for path in watched
    }
    for path in ranges.keys() & earlier.keys():
        for name, wider in (("min", np.minimum), ("low", np.minimum), ("max", np.maximum), ("high", np.maximum)):
            ranges[path][name] = wider(ranges[path][name], earlier[path][name])
    return {"ranges": ranges}


def _range(extremes: np.ndarray, rows: np.ndarray) -> dict[str, np.ndarray]:
    """Far is well beyond the extremes, which spares rare flags, and four deviations out, which spares small logs."""
    least, most, mean, std = extremes.min(0, keepdims=True), extremes.max(0, keepdims=True), rows.mean(0), rows.std(0)
    margin = np.maximum(std / 2, (most - least) / 20) + 1e-6 * np.abs(mean)
    low, high = np.minimum(least - margin, mean - 4 * std), np.maximum(most + margin, mean + 4 * std)
    unit = 10.0 ** (np.floor(np.log10(np.where(most > least, most - least, np.abs(most) + 1e-9))) - 2)
    least, most = np.floor(least / unit) * unit, np.ceil(most / unit) * unit  # the extremes may be a logged row
    return {"min": least, "max": most, "low": low, "high": high}
