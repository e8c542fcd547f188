"""Uniformly random actions, among the legal ones where the observation has a mask."""

import copy
import math
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Space

from offline_rl.core import spaces
from offline_rl.core.batch import leaves, with_leaves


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

    def log_prob(self, obs: Any) -> float | None:
        """The log-probability, or log-density, that every action shares; None where they share none."""
        total = 0.0
        for leaf, options in zip(self.leaves, self._legal(obs)):
            if options is not None:
                total -= sum(math.log(len(legal)) for legal in options)
            elif isinstance(leaf, spaces.Simplex):
                total += math.lgamma(leaf.shape[0])
            elif leaf.is_bounded() and leaf.dtype.kind == "f" and (leaf.high > leaf.low).all():
                total -= float(np.log(leaf.high.astype(float) - leaf.low).sum())
            else:
                return None
        return total

    def _legal(self, obs: Any) -> list[list[Any] | None]:
        """For each discrete leaf, the values that each of its components may take."""
        ranges, mask = self.ranges, spaces.action_mask(obs)
        if mask is None or np.shape(mask) != (sum(len(values) for leaf in ranges for values in leaf or ()),):
            return list(ranges)
        flags = iter(mask)
        return [leaf and [[x for x in values if next(flags)] or values for values in leaf] for leaf in ranges]


def _ranges(leaf: Space) -> list[range]:
    return [range(int(low), int(high) + 1) for low, high in zip(*map(np.ravel, spaces.bounds(leaf)))]
