"""The scale of rewards. Networks start near 1 and move by the learning rate, so they learn only moderate values."""

import numpy as np
import torch
from torch import Tensor, nn

from offline_rl.algorithms.config import Task
from offline_rl.core.returns import typical_size

_WIDEST_RATIO = 100  # between an environment's largest reward and the size that it is scaled by


def reward_scale_for(task: Task, target: float = 1.0) -> float:
    """The factor that brings the demonstrated rewards to the size `target`."""
    size = typical_size(task.demos["rewards"]) if task.demos is not None and "rewards" in task.demos else 1.0
    return float(f"{target / size:.3g}")


class RewardNormalizer(nn.Module):
    """A factor that brings the environment's rewards to the size `target`.

    It follows them only upward, and only when they have doubled, so that the critics' targets seldom move.
    """

    scale: Tensor
    size: Tensor

    def __init__(self, scale: float, target: float) -> None:
        super().__init__()
        self.target = target
        self.register_buffer("scale", torch.tensor(scale))
        self.register_buffer("size", torch.zeros(()))  # until a reward has been seen

    def is_outgrown_by(self, rewards: np.ndarray) -> bool:
        return float(np.abs(rewards).max()) > 2 * _WIDEST_RATIO * float(self.size)

    def start_from(self, rewards: np.ndarray) -> None:
        """Keep the scale, which was chosen for these."""
        self.size.fill_(typical_size(rewards) if rewards.any() else 0.0)

    def update(self, rewards: np.ndarray) -> float:
        """Take in all rewards so far. Gives the factor by which learned values have to change."""
        known, before = float(self.size), float(self.scale)
        size = max(typical_size(rewards), float(np.abs(rewards).max()) / _WIDEST_RATIO)
        if not rewards.any() or size < 2 * known:
            return 1.0
        self.size.fill_(size)
        self.scale.fill_(self.target / size)
        return self.target / size / before if known else 1.0
