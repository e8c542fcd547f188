"""Keeping a learner inside its logs where they pay best at their edge, and so do not show where that ends."""

import dataclasses
from typing import Self

import numpy as np
from gymnasium.spaces import Box, Space

from offline_rl.core import spaces
from offline_rl.core.batch import Tree, leaves
from offline_rl.data.dataset import Dataset

_TAIL = 0.05


@dataclasses.dataclass(frozen=True)
class Edges:
    """For each entry of the observation, and then for its negative: where its tail starts, and what lies in it."""

    space: Space
    starts: np.ndarray
    slopes: np.ndarray
    """By how much the tail's rewards exceed the mean, per standard deviation of the entry. 0 where they do not."""

    @classmethod
    def of(cls, logs: Dataset) -> Self:
        space, rewards = logs.observation_space, logs["rewards"].astype(np.float64)
        values = _both_ways(space, leaves(logs["new_obs"]))
        starts, outer, outermost, most = np.quantile(values, [1 - _TAIL, 0.98, 0.99, 1], axis=0)
        in_tail = values > starts
        gains = (rewards - rewards.mean()) @ in_tail / in_tail.sum(0).clip(min=1)
        # Nothing lies beyond a bound, or beyond a value at which the logs pile up, as a cosine does at 1.
        bounds = _both_ways(space, [np.stack(spaces.bounds(leaf)) for leaf in spaces.leaf_spaces(space)]).max(0)
        deviations = values.std(0).clip(min=1e-30)
        is_open = (most - outermost > (outermost - outer) / 2) & (bounds - most > 0.01 * deviations)
        return cls(space, starts, is_open * gains.clip(min=0) / deviations)

    def cost(self, obs: Tree) -> np.ndarray:
        """In the rewards' units. It is 0 outside the tails, and grows with the way into them."""
        return ((_both_ways(self.space, leaves(obs)) - self.starts) * self.slopes).max(1, initial=0)


def _both_ways(space: Space, columns: list[np.ndarray]) -> np.ndarray:
    parts = zip(spaces.leaf_spaces(space), columns)
    vectors = [x.reshape(len(x), -1) for leaf, x in parts if isinstance(leaf, Box) and not spaces.is_picture(leaf)]
    joined = np.hstack([np.zeros((len(columns[0]), 0)), *vectors])
    return np.hstack([joined, -joined])
