"""A reward for being near demonstrated states."""

from typing import Literal

import numpy as np
from gymnasium.spaces import Space

from offline_rl.core import spaces
from offline_rl.core.batch import Tree, leaves, take
from offline_rl.core.errors import OfflineRLError
from offline_rl.data.dataset import Dataset

Ending = Literal["good", "bad", "demonstrated"]

_MOST_STATES = 8192
_ROWS_AT_A_TIME = 512
_STEP_COST = 2.0
_HORIZON = 200  # steps; later costs are discounted away


class Neighbours:
    """Finds the nearest of some points, by root mean square distance."""

    def __init__(self, points: np.ndarray) -> None:
        self.points = np.column_stack([points, 0.5 * np.square(points).sum(1)]).astype(np.float32)

    def __call__(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each row, the index of the nearest and the distance to it."""
        queries = np.column_stack([points, np.full(len(points), -1)]).astype(np.float32)
        blocks = np.split(queries, range(_ROWS_AT_A_TIME, len(queries), _ROWS_AT_A_TIME))
        nearest = np.concatenate([(block @ self.points.T).argmax(1) for block in blocks])
        return nearest, np.sqrt(np.square(points - self.points[nearest, :-1]).mean(1))


class NearestReward:
    """`exp(-2 D)`, for the root mean square distance D from a standardised observation to the nearest demonstrated one.

    That is positive, and so rewards surviving. Where ending is the aim it is lowered by 2, so that every step costs.
    Where only the demonstrated endings are, any other costs as much as a whole demonstration could.
    """

    def __init__(self, examples: Dataset, ending: Ending) -> None:
        self.space, reached = examples.observation_space, examples["new_obs"]
        vectors = as_vectors(self.space, take(reached, slice(None, None, -(-examples.steps // _MOST_STATES))))
        self.mean, self.scale = standardizing(vectors)
        self.states, self.shift = Neighbours((vectors - self.mean) * self.scale), -_STEP_COST * (ending != "bad")
        self.failure_cost = _STEP_COST * min(int(examples.lengths.max()), _HORIZON) * (ending == "demonstrated")
        self.goals, self.goal_radius = None, 0.0  # the states in which demonstrations terminated, and how far apart
        if (ends := np.flatnonzero(examples["terminateds"])[:_MOST_STATES]).size:
            self.goals = Neighbours(finals := self._points(take(reached, ends)))
            if len(finals) > 1:
                self.goal_radius = float(np.quantile(Neighbours(finals[::2])(finals[1::2])[1], 0.9))

    def __call__(self, obs: Tree, terminateds: np.ndarray | None = None) -> np.ndarray:
        rewards = np.exp(-2 * self.states(self._points(obs))[1]) + self.shift
        if self.failure_cost and terminateds is not None and (ends := np.flatnonzero(terminateds)).size:
            rewards[ends] -= self.failure_cost * (1 - np.exp(-2 * self.beyond_goals(take(obs, ends))))
        return rewards.astype(np.float32)

    def beyond_goals(self, obs: Tree) -> np.ndarray:
        """How far these lie outside the region in which demonstrations terminated."""
        points = self._points(obs)
        return np.maximum(self.goals(points)[1] - self.goal_radius, 0) if self.goals else np.full(len(points), np.inf)

    def _points(self, obs: Tree) -> np.ndarray:
        return (as_vectors(self.space, obs) - self.mean) * self.scale


def standardizing(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean to subtract and the factor to apply. A few glitches move neither."""
    usual = np.clip(vectors, *np.quantile(vectors, [0.001, 0.999], axis=0, method="nearest"))
    mean, std = usual.mean(0), usual.std(0)
    return mean, 1 / np.where(std > 1e-12 + 1e-7 * np.abs(mean), std, np.maximum(np.abs(mean), 1))


def as_vectors(space: Space, values: Tree) -> np.ndarray:
    """Flat, with categories one-hot. Pictures are left out: their pixels say little of how near two states are."""
    parts = []
    for leaf, column in zip(spaces.leaf_spaces(space), leaves(values)):
        rows = column.reshape(len(column), -1)
        if spaces.is_categorical(leaf):
            ranges = zip(*map(np.ravel, spaces.bounds(leaf)))
            parts += [rows[:, [i]] == np.arange(low, high + 1) for i, (low, high) in enumerate(ranges)]
        elif not spaces.is_picture(leaf):
            parts.append(rows)
    if not parts:
        raise OfflineRLError("imitation.reward=nearest compares numbers, and the observations hold only pictures.")
    return np.concatenate(parts, 1, dtype=float)
