"""What the learners from replay share: when learning starts, the demonstrations' rows, and the scale of rewards."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from offline_rl.algorithms.base import Weights
from offline_rl.algorithms.config import Task
from offline_rl.algorithms.families.online import Online
from offline_rl.algorithms.families.reward_scale import RewardNormalizer, reward_scale_for
from offline_rl.algorithms.sources import Source
from offline_rl.data.demos.gathering import Demos
from offline_rl.models.model import Model


class Replaying(Online):
    source = Source.REPLAY
    config: Any
    reward_size: ClassVar[float] = 1.0
    """What a typical reward is scaled to."""

    def __init__(self, config: Any, model: Model) -> None:
        super().__init__(config, model)
        normalizes = config.normalize_rewards
        self.reward_normalizer = RewardNormalizer(config.reward_scale, self.reward_size) if normalizes else None

    @classmethod
    def defaults(cls, task: Task) -> dict[str, Any]:
        return super().defaults(task) | {
            "rollout_fragment_length": 16 if task.workers else 8,
            "num_steps_sampled_before_learning_starts": cls.warm_up(task) // (4 if task.starts_skilled else 1),
            "demo_fraction": 0.5 if task.demos is not None and "rewards" in task.demos else 0.0,
            "reward_scale": reward_scale_for(task, cls.reward_size),
            "normalize_rewards": "reward_scale" not in task.given,
        }

    @classmethod
    def inherited_options(cls, earlier: Mapping[str, Any]) -> dict[str, Any]:
        return super().inherited_options(earlier) | ({"normalize_rewards": True} if _normalized(earlier) else {})

    @staticmethod
    def warm_up(task: Task) -> int:
        """Steps that give the critic something to start from."""
        return min(1000, task.steps // 10)

    def fit(self, demos: Demos) -> None:
        if self.reward_normalizer and self.config.demo_fraction and "rewards" in demos:
            self.reward_normalizer.start_from(demos["rewards"])

    def scaled(self, rewards: Tensor) -> Tensor:
        return rewards * (self.reward_normalizer.scale if self.reward_normalizer else self.config.reward_scale)

    def follow_rewards(self, rewards: np.ndarray) -> None:
        """Fit the scale to the rewards so far. What has been learned stays, as in PopArt (van Hasselt et al. 2016)."""
        assert self.reward_normalizer
        if (factor := self.reward_normalizer.update(rewards)) != 1:
            with torch.no_grad():
                self.rescale_values(factor)

    def rescale_values(self, factor: float) -> None:
        """Multiply the learned values, and their targets."""

    def take_reward_scale(self, weights: Weights) -> bool:
        """That of a run's critic, unless only one of the two runs follows the rewards."""
        if self.reward_normalizer and "reward_normalizer" in weights:
            self.reward_normalizer.load_state_dict(weights["reward_normalizer"])
            return True
        return not self.reward_normalizer and "reward_normalizer" not in weights


def _normalized(options: Mapping[str, Any]) -> bool:
    return "reward_scale" in options and options.get("normalize_rewards", False)
