"""Behaviour cloning (Pomerleau 1991): `loss = mean(-log pi(a | s))` over demonstrated steps."""

from collections.abc import Collection
from typing import Any, ClassVar

from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from offline_rl.algorithms import recipes
from offline_rl.algorithms.base import Algorithm, Objective, ParameterGroup
from offline_rl.algorithms.cloning import Cloning, CloningConfig
from offline_rl.algorithms.config import AlgorithmConfig, OnlineConfig, idle_if
from offline_rl.algorithms.task import Task
from offline_rl.core.batch import Batch
from offline_rl.core.options import Fraction
from offline_rl.core.schedules import decayed
from offline_rl.models.config import has_vectors
from offline_rl.models.imitation import step_losses
from offline_rl.models.model import Model


class OneRateConfig(AlgorithmConfig):
    defaults: ClassVar[dict[str, Any]] = {"model.fcnet_hiddens": [128, 128], "model.fcnet_activation": "relu"}

    lr: PositiveFloat = 1e-3
    """The initial learning rate."""
    final_lr_fraction: Fraction = 1.0
    """The learning rates decay linearly over the run, to this fraction of their initial values. 1 keeps them
    constant."""
    grad_clip: NonNegativeFloat = 0.0
    """The largest norm of each optimizer's gradient. Larger gradients are scaled down. 0 turns clipping off."""


class OneRate(Algorithm):
    """A model whose parameters all learn at the rate `lr`: the base of BC, MARWIL and DQN."""

    def parameter_groups(self) -> dict[str, ParameterGroup]:
        return {"policy": ParameterGroup(list(self.model.parameters()), self.config.grad_clip)}

    def learning_rates(self, steps: int, total_steps: int) -> dict[str, float]:
        rate = decayed(self.config.lr, self.config.final_lr_fraction, steps, total_steps)
        return {"policy": rate, "value": rate}


class BCConfig(OneRateConfig, CloningConfig):
    defaults: ClassVar[dict[str, Any]] = {"model.vf_share_layers": True}
    recipes = recipes.BC

    observation_noise: NonNegativeFloat = 0.0
    """The standard deviation of the Gaussian noise that is added to standardised observations in training. It makes the
    policy smoother. 0 turns it off."""
    fixed_spread: bool = False
    """Fit only the mean of a Gaussian policy, and leave its standard deviation at the initial value."""

    def idle_options(self, task: Task) -> dict[str, str]:
        idle = super().idle_options(task) | self.model.idle_without_value()
        idle |= idle_if(not has_vectors(task.observation_space), "the observations hold no vector", "observation_noise")
        gaussian = self.model.has_gaussian(task.action_space)
        return idle | idle_if(not gaussian, "the policy has no Gaussian", "fixed_spread")


class BC(OneRate, Cloning):
    """Behaviour cloning: supervised learning of the demonstrated actions. Its name is `bc`.

    Args:
        config: The run's options.
        model: The policy to train.

    Example:
        ```python
        offline_rl.train("bc", demos="datasets/cartpole-expert.parquet", steps=2000, out="run")
        ```
    """

    Config = BCConfig
    config: BCConfig

    def step_losses(self, model: Model, batch: Batch) -> Tensor:
        return step_losses(model, batch, self.config.fixed_spread)

    def losses(self, batch: Batch, wanted: Collection[str] = ()) -> Objective:
        if self.config.observation_noise:
            batch = type(batch)(batch, obs=self.model.preprocess.jittered(batch["obs"], self.config.observation_noise))
        return super().losses(batch, wanted)


def cloning(config: OnlineConfig, model: Model) -> tuple[Algorithm, int] | None:
    """The first phase of an online learner that has demonstrations, and its number of updates."""
    imitation = config.imitation
    options = BCConfig(
        lr=imitation.clone_lr,
        train_batch_size=imitation.batch_size,
        final_lr_fraction=0.0,
        own_step_weight=0.0,
        observation_noise=imitation.observation_noise,
        fixed_spread=imitation.exploration_std > 0,
        bfloat16=config.bfloat16,
    )
    return (BC(options, model), imitation.clone_updates) if imitation.clone_updates else None
