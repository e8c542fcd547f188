"""Learning action values from replay. A subclass writes `losses`, and usually its `defaults`."""

from typing import Any

import numpy as np

from offline_rl.algorithms.config import Task
from offline_rl.algorithms.families.online import Online
from offline_rl.algorithms.families.q_learning import QLearning, QLearningConfig, typical_size
from offline_rl.algorithms.sources import ReplayConfig, Source
from offline_rl.core.batch import Batch, leaves
from offline_rl.core.errors import warn


class OffPolicyConfig(ReplayConfig, QLearningConfig):
    pass


class OffPolicy(QLearning, Online):
    """An actor with critics and their targets, which learns from its own earlier steps and from demonstrated ones."""

    Config = OffPolicyConfig
    source = Source.REPLAY
    config: OffPolicyConfig
    _has_seen_units = False

    @classmethod
    def defaults(cls, task: Task) -> dict[str, Any]:
        warm_up = cls.warm_up(task)
        defaults = super().defaults(task) | {
            "model.normalize_observations": task.demos is not None,
            "rollout_fragment_length": 16 if task.workers else 1,
            "num_steps_sampled_before_learning_starts": warm_up // 4 if task.starts_skilled else warm_up,
            "critic_warmup_steps": warm_up + warm_up // 4 if task.starts_skilled else 0,
        }
        return defaults | {"demo_fraction": 0.5 if task.demos is not None and "rewards" in task.demos else 0.0}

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

    def resting_groups(self, steps: int, updates: int) -> set[str]:
        return {"policy"} if steps < self.config.critic_warmup_steps else super().resting_groups(steps, updates)
