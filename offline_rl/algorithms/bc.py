"""Behaviour cloning (Pomerleau 1991): `loss = mean(-log pi(a | s))` over demonstrated steps."""

from collections.abc import Collection
from typing import Any

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from offline_rl.algorithms.base import Algorithm, Objective, ParameterGroup, decayed
from offline_rl.algorithms.config import AlgorithmConfig, Task
from offline_rl.batch import Batch
from offline_rl.options import Fraction


class BCConfig(AlgorithmConfig):
    train_batch_size: PositiveInt = 256
    """Steps per update."""
    lr: PositiveFloat = 1e-3
    """Learning rate."""
    final_lr_fraction: Fraction = 1.0
    """The rate falls linearly to this fraction of itself."""
    grad_clip: NonNegativeFloat = 0.0
    """Greatest gradient norm; 0 turns clipping off."""
    validation_fraction: float = Field(default=0.1, ge=0, lt=1)
    """Share of the episodes held out for `validation_loss`."""
    observation_noise: NonNegativeFloat = 0.0
    """Deviation of the noise on standardised observations in training, which smooths the clone."""
    fixed_spread: bool = False
    """Leave a Gaussian's deviation as it is, and fit only its mean."""


class BC(Algorithm):
    Config = BCConfig
    config: BCConfig

    @classmethod
    def defaults(cls, task: Task) -> dict[str, Any]:
        return {"model.fcnet_hiddens": [128, 128], "model.fcnet_activation": "relu", "model.vf_share_layers": True}

    def parameter_groups(self) -> dict[str, ParameterGroup]:
        return {"policy": ParameterGroup(list(self.model.parameters()), self.config.grad_clip)}

    def learning_rates(self, steps: int, total_steps: int) -> dict[str, float]:
        return {"policy": decayed(self.config.lr, self.config.final_lr_fraction, steps, total_steps)}

    def losses(self, batch: Batch, wanted: Collection[str] = ()) -> Objective:
        if self.config.observation_noise:
            batch = Batch(batch, obs=self.model.preprocess.jittered(batch["obs"], self.config.observation_noise))
        distribution = self.model.distribution(batch)
        if self.config.fixed_spread:
            distribution = distribution.with_fixed_spread()
        loss = batch.mean(distribution.imitation_loss(batch["actions"]))
        return Objective({"policy": loss}, {"policy_loss": loss})
