"""The scale of rewards. Networks start near 1 and move by the learning rate, so they learn only moderate values."""

import numpy as np
import torch
from torch import Tensor, nn

from offline_rl.algorithms.base import Weights
from offline_rl.core.returns import typical_size
from offline_rl.data.demos.gathering import Demos

_WIDEST_RATIO = 100  # between an environment's largest reward and the size that it is scaled by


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

    def start_from(self, demos: Demos) -> None:
        """Keep the scale, which was chosen for their rewards."""
        if "rewards" in demos and demos["rewards"].any():
            self.size.fill_(self.target / float(self.scale))

    def update(self, rewards: np.ndarray) -> float:
        """Take in all rewards so far. Gives the factor by which learned values have to change."""
        known, before = float(self.size), float(self.scale)
        size = max(typical_size(rewards), float(np.abs(rewards).max()) / _WIDEST_RATIO)
        if not rewards.any() or size < 2 * known:
            return 1.0
        self.size.fill_(size)
        self.scale.fill_(self.target / size)
        return self.target / size / before if known else 1.0

    def take_over(self, weights: Weights) -> None:
        """Go on from the scale at which another run's critic has learned."""
        if "reward_normalizer" in weights:
            self.load_state_dict(weights["reward_normalizer"])
        else:
            self.size.fill_(self.target / float(self.scale))
