"""A reward for being near demonstrated states."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from gymnasium.spaces import Space

from offline_rl.core import spaces
from offline_rl.core.batch import Tree, leaves, take
from offline_rl.core.errors import OfflineRLError
from offline_rl.data.dataset import Dataset

_MOST_STATES = 8192
_ROWS_AT_A_TIME = 512


@dataclass(frozen=True)
class NearestReward:
    """`exp(-2 D)`, for the root mean square distance D from a standardised observation to the nearest demonstrated one.

    That is positive, and so pays for surviving. Where ending is the aim it is lowered by 2, so that every step costs.
    """

    space: Space
    states: np.ndarray
    """Standardised, with half their squared length as a last entry."""
    mean: np.ndarray
    scale: np.ndarray
    shift: float

    @classmethod
    def of(cls, examples: Dataset, ending_is_good: bool) -> Self:
        space = examples.observation_space
        vectors = _vectors(space, take(examples["new_obs"], slice(None, None, -(-examples.steps // _MOST_STATES))))
        mean, std = vectors.mean(0), vectors.std(0)
        scale = 1 / np.where(std > 1e-12 + 1e-7 * np.abs(mean), std, np.maximum(np.abs(mean), 1))
        states = (vectors - mean) * scale
        states = np.column_stack([states, 0.5 * np.square(states).sum(1)]).astype(np.float32)
        return cls(space, states, mean, scale, -2.0 * ending_is_good)

    def __call__(self, obs: Tree) -> np.ndarray:
        points = (_vectors(self.space, obs) - self.mean) * self.scale
        queries = np.column_stack([points, np.full(len(points), -1)]).astype(np.float32)
        blocks = np.split(queries, range(_ROWS_AT_A_TIME, len(queries), _ROWS_AT_A_TIME))
        nearest = np.concatenate([(block @ self.states.T).argmax(1) for block in blocks])
        distances = np.sqrt(np.square(points - self.states[nearest, :-1]).mean(1))
        return (np.exp(-2 * distances) + self.shift).astype(np.float32)


def _vectors(space: Space, obs: Tree) -> np.ndarray:
    """Flat, with categories one-hot. Pictures are left out: their pixels say little of how near two states are."""
    parts = []
    for leaf, column in zip(spaces.leaf_spaces(space), leaves(obs)):
        rows = column.reshape(len(column), -1)
        if spaces.is_categorical(leaf):
            ranges = zip(*map(np.ravel, spaces.bounds(leaf)))
            parts += [rows[:, [i]] == np.arange(low, high + 1) for i, (low, high) in enumerate(ranges)]
        elif not spaces.is_picture(leaf):
            parts.append(rows)
    if not parts:
        raise OfflineRLError("imitation.reward=nearest compares numbers, and the observations hold only pictures.")
    return np.concatenate(parts, 1, dtype=float)
