"""What a run keeps of its logs, so that its policy and its report can do without them."""

import math
from typing import Any

import numpy as np

from offline_rl.acting.inputs import Ranges
from offline_rl.core import spaces
from offline_rl.core.batch import named_leaves
from offline_rl.data.demos import Demos, pools

_ROWS, _MOST_NUMBERS = 1000, 200_000
_MOST_ENTRIES = 10_000


def sample_of(demos: Demos, with_steps: bool, earlier: Ranges) -> dict[str, Any]:
    """The `ranges` of the inputs, which include the `earlier` ones, and `with_steps` some `obs` and `actions`."""
    watched = [
        path
        for path, leaf in named_leaves(spaces.space_tree(demos.observation_space), "obs")
        if not spaces.is_picture(leaf) and math.prod(leaf.shape) <= _MOST_ENTRIES
    ]
    with_steps = with_steps and watched == ["obs"] and demos.action_space.shape is not None  # both are plain arrays
    count = min(max(_MOST_NUMBERS // spaces.flat_size(demos.observation_space), 50), _ROWS, demos.steps)
    chosen, start = np.random.default_rng(0).choice(demos.steps, count, replace=False), 0
    extremes: dict[str, list[np.ndarray]] = {path: [] for path in watched}
    rows: dict[str, list[np.ndarray]] = {name: [] for name in (*watched, "actions")}
    for pool in pools(demos) if watched else ():
        own = np.sort(chosen[(start <= chosen) & (chosen < start + pool.steps)]) - start
        start += pool.steps
        for path, column in named_leaves(pool["obs"], "obs"):
            if path in extremes:
                extremes[path] += [column.min(0), column.max(0)]
                rows[path].append(column[own])
        if with_steps:
            rows["actions"].append(pool["actions"][own])
    ranges = {
        path: _range(np.array(extremes[path], float), np.concatenate(rows[path], dtype=float)) for path in watched
    }
    for path in ranges.keys() & earlier.keys():
        for name, wider in (("min", np.minimum), ("low", np.minimum), ("max", np.maximum), ("high", np.maximum)):
            ranges[path][name] = wider(ranges[path][name], earlier[path][name])
    steps = {name: np.concatenate(rows[name]) for name in ("obs", "actions")} if with_steps else {}
    return {"ranges": ranges, **steps}


def _range(extremes: np.ndarray, rows: np.ndarray) -> dict[str, np.ndarray]:
    """Far is well beyond the extremes, which spares rare flags, and four deviations out, which spares small logs."""
    least, most, mean, std = extremes.min(0, keepdims=True), extremes.max(0, keepdims=True), rows.mean(0), rows.std(0)
    margin = np.maximum(std / 2, (most - least) / 20) + 1e-6 * np.abs(mean)
    low, high = np.minimum(least - margin, mean - 4 * std), np.maximum(most + margin, mean + 4 * std)
    return {"min": least, "max": most, "low": low, "high": high}
