"""Behaviour cloning (Pomerleau 1991): `loss = mean(-log pi(a | s))` over demonstrated steps."""

import logging
from collections.abc import Collection, Iterable
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor

from offline_rl.algorithms.base import Algorithm, Objective, ParameterGroup
from offline_rl.algorithms.config import AlgorithmConfig, OnlineConfig, idle_if
from offline_rl.algorithms.sources import LogsConfig
from offline_rl.algorithms.task import Task
from offline_rl.core.batch import Batch
from offline_rl.core.errors import DataError, suggestion, warn
from offline_rl.core.options import Fraction
from offline_rl.core.schedules import decayed
from offline_rl.core.seeding import derive_seed
from offline_rl.data.dataset import Dataset
from offline_rl.data.demos.gathering import Demos
from offline_rl.data.episode_set import choose_episodes
from offline_rl.data.tools.reshaping import best_episodes
from offline_rl.models.config import has_vectors
from offline_rl.models.model import Model

log = logging.getLogger(__name__)


class OneRateConfig(AlgorithmConfig):
    defaults: ClassVar[dict[str, Any]] = {"model.fcnet_hiddens": [128, 128], "model.fcnet_activation": "relu"}

    lr: PositiveFloat = 1e-3
    """Learning rate."""
    final_lr_fraction: Fraction = 1.0
    """The rate falls linearly to this fraction of itself."""
    grad_clip: NonNegativeFloat = 0.0
    """Greatest gradient norm, per optimizer; 0 turns clipping off."""


class OneRate(Algorithm):
    """A model whose parameters all learn at the rate `lr`: the base of BC, MARWIL and DQN."""

    def parameter_groups(self) -> dict[str, ParameterGroup]:
        return {"policy": ParameterGroup(list(self.model.parameters()), self.config.grad_clip)}

    def learning_rates(self, steps: int, total_steps: int) -> dict[str, float]:
        rate = decayed(self.config.lr, self.config.final_lr_fraction, steps, total_steps)
        return {"policy": rate, "value": rate}


class BCConfig(OneRateConfig, LogsConfig):
    defaults: ClassVar[dict[str, Any]] = {"model.vf_share_layers": True}

    validation_fraction: float = Field(default=0.1, ge=0, lt=1)
    """Share of the episodes held out for `validation_loss`."""
    best_fraction: float = Field(default=1.0, gt=0, le=1)
    """Clone only this share of the episodes, those with the highest returns."""
    weight_column: str = ""
    """A column that weights each step. One that is constant within each episode weights episodes."""
    observation_noise: NonNegativeFloat = 0.0
    """Deviation of the noise on standardised observations in training, which smooths the clone."""
    fixed_spread: bool = False
    """Leave a Gaussian's deviation as it is, and fit only its mean."""

    def idle_options(self, task: Task) -> dict[str, str]:
        idle = super().idle_options(task) | self.model.idle_without_value()
        idle |= idle_if(not has_vectors(task.observation_space), "the observations hold no vector", "observation_noise")
        gaussian = self.model.has_gaussian(task.action_space)
        return idle | idle_if(not gaussian, "the policy has no Gaussian", "fixed_spread")


class BC(OneRate):
    Config = BCConfig
    config: BCConfig
    columns = ("obs", "actions", "step_weights")

    @classmethod
    def episodes_to_learn(cls, config: BCConfig, demos: Demos, seed: int) -> tuple[Demos, Demos | None]:
        """Those to train on, and any to `validate` on."""
        if config.best_fraction < 1:
            demos = demos.select(best_episodes(demos.returns, config.best_fraction))
            log.info("Cloning the best %d episodes, whose mean return is %.4g.", demos.episodes, demos.return_mean)
        if not config.validation_fraction:
            return demos, None
        if demos.episodes == 1:
            warn("One episode leaves none to validate on, so there is no validation loss.")
            return demos, None
        fraction, seed = config.validation_fraction, derive_seed(seed, "validation")
        kept, held_out = demos.split(fraction, seed=seed)
        if held_out.episodes > 2 * fraction * demos.episodes:  # all copies of a common episode, which the clone needs
            chosen = choose_episodes(demos.episodes, fraction, seed)
            kept, held_out = demos.select(~chosen), demos.select(chosen)
        log.info("Training on %d episodes, and validating on %d others.", kept.episodes, held_out.episodes)
        return kept, held_out

    @property
    def prepares(self) -> bool:
        return bool(self.config.weight_column) or type(self).prepare is not BC.prepare

    def prepare(self, episodes: Dataset) -> Dataset:
        if not (name := self.config.weight_column):
            return episodes
        if name not in episodes:
            raise DataError(f"weight_column: the demonstrations have no '{name}'.{suggestion(name, episodes.columns)}")
        weights = episodes[name]
        is_numbers = isinstance(weights, np.ndarray) and weights.dtype != object and weights.size == episodes.steps
        if not is_numbers or not (np.isfinite(weights) & (weights >= 0)).all():
            raise DataError(f"weight_column: '{name}' must hold one finite number of 0 or more for every step.")
        return episodes.with_columns(step_weights=weights.reshape(-1).astype(np.float32))

    def weighted_losses(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The sum of the steps' losses, and that of their weights."""
        distribution = self.model.distribution(batch)
        if self.config.fixed_spread:
            distribution = distribution.with_fixed_spread()
        losses = distribution.imitation_loss(batch["actions"])
        if self.config.weight_column:
            return batch.sum(batch["step_weights"] * losses), batch.sum(batch["step_weights"])
        return batch.sum(losses), batch.sum(torch.ones_like(losses))

    def losses(self, batch: Batch, wanted: Collection[str] = ()) -> Objective:
        if self.config.observation_noise:
            batch = type(batch)(batch, obs=self.model.preprocess.jittered(batch["obs"], self.config.observation_noise))
        total, weight = self.weighted_losses(batch)
        loss = total / weight.clamp(min=1e-12)
        return Objective({"policy": loss}, {"policy_loss": loss})

    def validate(self, batches: Iterable[Batch]) -> dict[str, float]:
        total, weight = (sum(map(float, sums)) for sums in zip(*map(self.weighted_losses, batches)))
        return {"validation_loss": total / weight} if weight else {}


def cloning(config: OnlineConfig, model: Model) -> tuple[Algorithm, int] | None:
    """The first phase of an online learner that has demonstrations, and its number of updates."""
    imitation = config.imitation
    options = BCConfig(
        lr=imitation.clone_lr,
        train_batch_size=imitation.batch_size,
        final_lr_fraction=0.0,
        observation_noise=imitation.observation_noise,
        fixed_spread=imitation.exploration_std > 0,
        bfloat16=config.bfloat16,
    )
    return (BC(options, model), imitation.clone_updates) if imitation.clone_updates else None
