"""Monotonic advantage re-weighted imitation learning (Wang et al. 2018, section 4), as RLlib has it.

A = R - V(s);  c = running mean of A^2
policy loss = -mean(min(exp(beta * A / sqrt(c)), max_weight) * log pi(a | s))
value loss = vf_coeff * 0.5 * mean(A^2)

Unlike RLlib's, the weight is capped, and c starts at the first batch's value and follows within a few hundred updates.
"""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from offline_rl.algorithms.base import Objective, ParameterGroup, excluding
from offline_rl.algorithms.bc import OneRate, OneRateConfig
from offline_rl.algorithms.config import idle_if
from offline_rl.algorithms.losses import advantage_weights
from offline_rl.algorithms.on_policy import explained_variance
from offline_rl.algorithms.sources import RewardedLogsConfig
from offline_rl.algorithms.task import Task
from offline_rl.core.batch import Batch, take
from offline_rl.core.options import Fraction
from offline_rl.core.returns import discounted_sums
from offline_rl.data.dataset import Dataset
from offline_rl.data.demos.gathering import Demos, unbroken
from offline_rl.models.model import Model
from offline_rl.readers.demonstrations import sample


class MARWILConfig(OneRateConfig, RewardedLogsConfig):
    defaults: ClassVar[dict[str, Any]] = {"final_lr_fraction": 0.1}

    gamma: Fraction = 0.99
    """The discount factor on future rewards, per step."""
    beta: NonNegativeFloat = 1.0
    """The inverse temperature of the weights `exp(beta * advantage)` on the logged actions. Advantages are first
    divided by their root mean square. 0 gives behaviour cloning."""
    max_weight: PositiveFloat = 20.0
    """The upper limit of a step's weight `exp(beta * advantage)` in the policy loss."""
    vf_coeff: NonNegativeFloat = 1.0
    """The weight of the value loss. It matters only if the value function shares layers with the policy."""
    moving_average_sqd_adv_norm_update_rate: Fraction = 0.01
    """The rate, per update, of the moving average of the squared advantages. Advantages are divided by the square root
    of this average."""

    def idle_options(self, task: Task) -> dict[str, str]:
        idle = super().idle_options(task)
        if self.vf_coeff and not self.model.vf_share_layers and self.model.replaced_part != "model":
            idle["vf_coeff"] = "Adam cancels the scale of a separate critic's loss"
        if not (self.model.fcnet_hiddens or self.model.post_fcnet_hiddens or self.model.use_lstm):
            idle["model.vf_share_layers"] = "there are no layers to share"
        return idle | idle_if(not self.beta, "beta is 0", "max_weight", "moving_average_sqd_adv_norm_update_rate")


class MARWIL(OneRate):
    """Monotonic advantage re-weighted imitation learning (Wang et al. 2018), from logs. Its name is `marwil`.

    Args:
        config: The run's options.
        model: The policy and the value function to train.

    Example:
        ```python
        offline_rl.train("marwil", demos="datasets/pendulum-noisy.parquet", steps=5000, out="run")
        ```
    """

    Config = MARWILConfig
    config: MARWILConfig
    columns = ("obs", "actions", "rewards", "returns", "final_obs", "final_discounts")
    steering_metrics = ("vf_loss",)
    sqd_adv_norm: Tensor
    value_scale: Tensor

    def __init__(self, config: MARWILConfig, model: Model) -> None:
        super().__init__(config, model)
        self.register_buffer("sqd_adv_norm", torch.zeros(()))
        self.register_buffer("value_scale", torch.ones(()))

    def parameter_groups(self) -> dict[str, ParameterGroup]:
        value = self.model.value_parameters() if self.model.has_separate_value else []
        groups = {"policy": excluding(self.model.parameters(), value), "value": value}
        return {name: ParameterGroup(group, self.config.grad_clip) for name, group in groups.items() if group}

    def fit(self, demos: Demos) -> None:
        """V is learned in units of a typical return, as a network starts near 1."""
        returns = self.prepare(unbroken(sample(demos)))["returns"]
        self.value_scale.fill_(float(np.sqrt(np.mean(returns.astype(float) ** 2))) or 1.0)

    def prepare(self, episodes: Dataset) -> Dataset:
        """Add each step's discounted return, and what an episode that was cut short needs for bootstrapping."""
        last = np.repeat(episodes.offsets[1:] - 1, episodes.lengths)
        steps_left, gamma = last - np.arange(episodes.steps) + 1, self.config.gamma
        returns = discounted_sums(episodes["rewards"], gamma * (steps_left > 1))
        # Before a gap the episode goes on, and its last observation stands in for the unknown next one.
        open_ended = ~episodes["terminateds"] & (episodes.batch.get("has_new_obs", True) | ~episodes["truncateds"])
        return episodes.with_columns(
            returns=returns,
            final_obs=take(episodes["new_obs"], last),
            final_discounts=gamma**steps_left * open_ended[last],
        )

    def losses(self, batch: Batch, wanted: Collection[str] = ()) -> Objective:
        config = self.config
        distribution, value, _, _ = self.model(batch)
        returns = batch["returns"] / self.value_scale
        if not self.model.is_recurrent:  # memory would need the rest of the episode to value its end
            with torch.no_grad():
                returns = returns + batch["final_discounts"] * self.model(Batch(obs=batch["final_obs"])).value
        advantages = batch.masked(returns - value)
        vf_loss = 0.5 * batch.mean(advantages.square())

        norm = torch.where(self.sqd_adv_norm > 0, self.sqd_adv_norm, 2 * vf_loss.detach())
        weights = advantage_weights(config.beta * advantages.detach() / (1e-8 + norm.sqrt()), config.max_weight)
        policy_loss = batch.mean(weights * distribution.imitation_loss(batch["actions"]))

        losses = {"policy": policy_loss, "value": config.vf_coeff * vf_loss}
        metrics = {"policy_loss": policy_loss, "vf_loss": vf_loss, "total_loss": policy_loss + losses["value"]}
        metrics["vf_explained_var"] = explained_variance(type(batch)(batch, value_targets=returns), value)
        metrics["moving_average_sqd_adv_norm"] = norm
        return Objective(losses if self.model.has_separate_value else {"policy": metrics["total_loss"]}, metrics)

    def after_update(self, updates: int, metrics: Mapping[str, Any]) -> None:
        self.sqd_adv_norm.lerp_(
            2 * metrics["vf_loss"], self.config.moving_average_sqd_adv_norm_update_rate if updates else 1.0
        )
