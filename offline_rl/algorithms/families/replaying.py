"""What the learners from replay share: when learning starts, the demonstrations' rows, and an eye on units."""

from typing import Any

import numpy as np

from offline_rl.algorithms.config import Task
from offline_rl.algorithms.families.online import Online
from offline_rl.algorithms.families.q_learning import typical_size
from offline_rl.algorithms.sources import Source
from offline_rl.core.batch import Batch, leaves
from offline_rl.core.errors import warn


class Replaying(Online):
    source = Source.REPLAY
    config: Any
    _has_seen_units = False

    @classmethod
    def defaults(cls, task: Task) -> dict[str, Any]:
        return super().defaults(task) | {
            "rollout_fragment_length": 16 if task.workers else 8,
            "num_steps_sampled_before_learning_starts": cls.warm_up(task) // (4 if task.starts_skilled else 1),
            "demo_fraction": 0.5 if task.demos is not None and "rewards" in task.demos else 0.0,
        }

    @staticmethod
    def warm_up(task: Task) -> int:
        """Steps that give the critic something to start from."""
        return min(1000, task.steps // 10)

    def observe(self, collected: Batch) -> None:
        """Without demonstrations the units show only now, when it is too late to choose defaults by them."""
        if self._has_seen_units or not collected["rewards"].any():
            return
        self._has_seen_units, size = True, typical_size(collected["rewards"]) * self.config.reward_scale
        if size > 1e4:
            warn(f"Rewards of about {size:.0e} are too large to learn well. Set reward_scale to bring them near 1.")
        floats = [leaf for leaf in leaves(collected["obs"]) if leaf.dtype.kind == "f" and leaf.size]
        if not self.config.model.normalize_observations and any(np.abs(leaf).max() > 1e3 for leaf in floats):
            warn("Observations beyond 1,000 are too large to learn well. Set model.normalize_observations=true.")
