"""Implicit Q-learning (Kostrikov et al. 2022, eq. 5 to 7). It never asks for the value of an action outside the data.

u = min_i Q_target_i(s, a) - V(s)
value loss = mean(|expectile - 1(u < 0)| * u^2) + mean(sum_i (Q_i(s, a) - r - discount * V(s'))^2)
policy loss = -mean(min(exp(beta * u / rms(u)), max_weight) * log pi(a | s))

The paper rescales rewards per dataset. Dividing u by its size does that job, and leaves Q in the rewards' units.
"""

from collections.abc import Collection
from typing import Any, Self

import torch
from gymnasium.spaces import Discrete, Space
from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from offline_rl.algorithms.base import Objective
from offline_rl.algorithms.config import Task
from offline_rl.algorithms.families.q_learning import QLearning, QLearningConfig, defaults_for_logs, successors
from offline_rl.algorithms.losses import advantage_weights, expectile_loss
from offline_rl.algorithms.sources import RewardedLogsConfig
from offline_rl.core.batch import Batch
from offline_rl.models.model import Model


class IQLConfig(QLearningConfig, RewardedLogsConfig):
    expectile: float = Field(default=0.7, gt=0, lt=1)
    """Which expectile of the logged actions' values V learns; 0.5 is their mean."""
    beta: NonNegativeFloat = 3.0
    """How strongly actions with an advantage are preferred; 0 is plain cloning."""
    max_weight: PositiveFloat = 100.0
    """Cap on a step's weight."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.model.vf_share_layers:
            raise ValueError("iql needs a value network of its own, so leave model.vf_share_layers off")
        return self

    def idle_options(self, task: Task) -> dict[str, str]:
        return super().idle_options(task) | ({} if self.beta else {"max_weight": "beta is 0"})


class IQL(QLearning):
    Config = IQLConfig
    config: IQLConfig

    def __init__(self, config: IQLConfig, model: Model) -> None:
        super().__init__(config, model)
        if model.value_head.bias is not None:  # a user's head may have none
            model.value_head.bias.data += config.initial_value

    @classmethod
    def supports(cls, action_space: Space) -> bool:
        return isinstance(action_space, Discrete) or super().supports(action_space)

    @classmethod
    def defaults(cls, task: Task) -> dict[str, Any]:
        return super().defaults(task) | defaults_for_logs(task) | {"model.vf_share_layers": False}

    def losses(self, batch: Batch, wanted: Collection[str] = ()) -> Objective:
        config = self.config
        distribution, value, _, _ = self.model(batch)
        with torch.no_grad():
            target_q = self.target_values(batch, batch["actions"])
            targets = self.bootstrapped(batch, self.model(successors(batch)).value)

        advantages = batch.masked(target_q - value)
        vf_loss = batch.mean(expectile_loss(advantages, config.expectile))
        q = self.critic(self.critic.features(batch), batch["actions"])
        critic_loss = batch.mean((q - targets).square().sum(0))

        advantages = advantages.detach() / (batch.mean(advantages.detach().square()).sqrt() + 1e-8)
        weights = advantage_weights(config.beta * advantages, config.max_weight)
        actor_loss = batch.mean(weights * distribution.imitation_loss(batch["actions"]))

        metrics = {"actor_loss": actor_loss, "critic_loss": critic_loss, "vf_loss": vf_loss, "mean_q": batch.mean(q[0])}
        return Objective({"policy": actor_loss, "value": critic_loss + vf_loss}, metrics)
