"""Uniformly random actions, among the legal ones where the observation has a mask."""

import copy
import math
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Space

from offline_rl.core import spaces
from offline_rl.core.batch import Tree, leaves, take, tree_map, with_leaves


class RandomActions:
    def __init__(self, space: Space) -> None:
        self.structure = spaces.space_tree(copy.deepcopy(space))
        self.leaves = leaves(self.structure)
        self.ranges = [None if isinstance(leaf, Box) else _ranges(leaf) for leaf in self.leaves]
        self.is_discrete = None not in self.ranges
        self.seed(0)

    def seed(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)
        for leaf in self.leaves:
            leaf.seed(int(self.rng.integers(2**31)))

    def __call__(self, obs: Any) -> Any:
        actions = []
        for leaf, options in zip(self.leaves, self._legal(obs)):
            if options is None:
                actions.append(leaf.sample())
            else:
                chosen = [legal[self.rng.integers(len(legal))] for legal in options]
                actions.append(np.array(chosen, leaf.dtype).reshape(leaf.shape)[()])
        return with_leaves(self.structure, iter(actions))

    def many(self, obs: Tree) -> Tree:
        """An action for each row of a column of observations."""
        if (count := len(leaves(obs)[0])) == 1:
            return tree_map(lambda x: np.asarray(x)[None], self(take(obs, 0)))
        columns, masks = [], iter(self._masks(obs))
        for leaf, ranges in zip(self.leaves, self.ranges):
            shape = (count, *leaf.shape)
            if ranges is not None:
                draws = [x.start + (self.rng.random((count, len(x))) + next(masks, 0)).argmax(1) for x in ranges]
                column = np.stack(draws, 1).reshape(shape)
            elif isinstance(leaf, spaces.Simplex):
                column = self.rng.dirichlet(np.ones(leaf.shape), count)
            else:
                low, high = (np.broadcast_to(x, shape) for x in (leaf.low, leaf.high))
                column = Box(low, high, dtype=leaf.dtype, seed=self.rng).sample()
            columns.append(column.astype(leaf.dtype))
        return with_leaves(self.structure, iter(columns))

    def log_probs(self, obs: Tree) -> np.ndarray | None:
        """For each row of observations, the log-probability or log-density that its actions share, if they do."""
        total = 0.0
        for leaf, ranges in zip(self.leaves, self.ranges):
            if ranges is not None:
                total -= sum(math.log(len(values)) for values in ranges)
            elif isinstance(leaf, spaces.Simplex):
                total += math.lgamma(leaf.shape[0])
            elif leaf.is_bounded() and leaf.dtype.kind == "f" and (leaf.high > leaf.low).all():
                total -= float(np.log(leaf.high.astype(float) - leaf.low).sum())
            else:
                return None
        return np.full(len(leaves(obs)[0]), total) - sum(np.log(legal.mean(1)) for legal in self._masks(obs))

    def _masks(self, obs: Tree) -> list[np.ndarray]:
        """For each discrete component, which of its values are legal in each row. Without a mask, the list is empty."""
        ends = np.cumsum([0, *(len(values) for leaf in self.ranges for values in leaf or ())])
        if (mask := spaces.action_mask(obs)) is None or np.shape(mask)[1:] != (ends[-1],):
            return []
        return [legal | ~legal.any(1, keepdims=True) for legal in np.split(mask != 0, ends[1:-1], 1)]

    def _legal(self, obs: Any) -> list[list[Any] | None]:
        """For each discrete leaf, the values that each of its components may take."""
        ranges, mask = self.ranges, spaces.action_mask(obs)
        if mask is None or np.shape(mask) != (sum(len(values) for leaf in ranges for values in leaf or ()),):
            return list(ranges)
        flags = iter(mask)
        return [leaf and [[x for x in values if next(flags)] or values for values in leaf] for leaf in ranges]


def _ranges(leaf: Space) -> list[range]:
    return [range(int(low), int(high) + 1) for low, high in zip(*map(np.ravel, spaces.bounds(leaf)))]
