"""What a file's actions mean, where it does not say: their units, and whether whole numbers are choices."""

import math

import numpy as np
from gymnasium.spaces import Box, Space

from offline_rl.core import spaces
from offline_rl.core.batch import Batch, leaves
from offline_rl.data.checks import layouts
from offline_rl.data.read_state import Place, Reading

STABLE_BASELINES = "Stable-Baselines3"


class Units:
    """RLlib normalises actions to [-1, 1] unless it is told not to. Stable-Baselines3's buffers always do."""

    def __init__(self, space: Space, reading: Reading) -> None:
        self.reading, self.units = reading, reading.options.action_units
        self.boxes = {
            i: leaf
            for i, leaf in enumerate(spaces.leaf_spaces(space))
            if isinstance(leaf, Box) and leaf.is_bounded() and ((leaf.low != -1).any() or (leaf.high != 1).any())
        }
        self.is_stated = bool(self.units) or not self.boxes or reading.assumes("as-is")

    def are_normalized(self, steps: Batch, library: str | None, place: Place) -> bool:
        """The first chunk decides, and the others must not contradict it."""
        if self.is_stated or not library:
            return self.units == "normalized" and self.is_stated
        pairs = [(leaves(steps["actions"])[i], box) for i, box in self.boxes.items()]
        largest = max(np.abs(column).max() for column, _ in pairs)
        are_samples = bool(steps.keys() & {"action_dist_inputs", "unroll_id"})  # the marks of RLlib's sampler
        if self.units is None:
            if largest <= 1 and (library == STABLE_BASELINES or all(_fill_the_unit_range(*pair) for pair in pairs)):
                self.units = "normalized"
            elif largest > 1 and all(_show_the_bounds(*pair, are_samples) for pair in pairs):
                self.units = "env"
        if self.units is None or (self.units == "normalized" and largest > 1):
            self.reading.refuse(layouts.ACTION_UNITS, place, library=library)
        return self.units == "normalized"


def _fill_the_unit_range(actions: np.ndarray, box: Box) -> bool:
    """A policy that acts in the environment's units has no reason to stop at 1."""
    return bool(np.abs(actions).max() > 0.95 and (np.maximum(-box.low, box.high) > 1.5).any())


def _show_the_bounds(actions: np.ndarray, box: Box, are_samples: bool) -> bool:
    """Inside them. A policy's unclipped samples stray past 1 too, but not far, and never exactly onto a bound."""
    on_a_bound = ((actions == box.low) | (actions == box.high)) & (np.abs(actions) > 1)
    return not spaces.outside(box, actions).any() and (
        not are_samples or on_a_bound.any() or np.abs(actions).max() > 10
    )


class WholeActions:
    """Choices are numbered from about zero, one by one, and their neighbours mean nothing. Set points are not."""

    def __init__(self) -> None:
        self.values = np.zeros(0, np.int64)
        self.changes = np.zeros(0, np.int64)

    def add(self, actions: np.ndarray) -> None:
        self.values = np.union1d(self.values, actions := actions.astype(np.int64))
        self.changes = np.append(self.changes, (changes := np.diff(actions))[changes != 0][:1000])[:1000]

    def check(self, place: Place, reading: Reading) -> None:
        if len(self.values) < 2 or not 50 <= (most := self.values[-1]) < 10_000:
            return
        least, count = self.values[0], len(self.values)
        chance = min(1 / math.gcd(*self.values.tolist()), (most - max(least, 0) + 1) / most) ** count
        is_smooth = len(self.changes) >= 20 and np.mean(np.abs(self.changes) <= (most - least) / 10) > 0.7
        if chance < 0.01 or (is_smooth and count > 20):
            reading.refuse(layouts.SET_POINTS, place, least=least, most=most)
