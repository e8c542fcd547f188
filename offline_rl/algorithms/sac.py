"""Soft actor-critic (Haarnoja et al. 2018, eq. 5, 7 and 18), with a recipe that starts from RLPD (Ball et al. 2023).

y = r + discount * (min_i Q_target_i(s', a') - alpha * log pi(a' | s')),  a' ~ pi(s')
value loss = mean(weight * sum_i 0.5 * (Q_i(s, a) - y)^2)
policy loss = mean(alpha * log pi(a | s) - min_i Q_i(s, a)),  a ~ pi(s)
temperature loss = log(alpha) * (entropy - target_entropy)

In a target of n steps, the entropy at s' stands in for that of each step on the way.
Entropies are those of actions scaled to [-1, 1].
"""

import math
from collections.abc import Collection
from typing import Any, ClassVar, Self

import torch
from gymnasium.spaces import Space
from pydantic import PositiveFloat, model_validator
from torch import Tensor, nn

from offline_rl.algorithms import recipes
from offline_rl.algorithms.base import Objective, ParameterGroup
from offline_rl.algorithms.losses import summed_discounts, td_loss
from offline_rl.algorithms.off_policy import OffPolicy, OffPolicyConfig, at_successors, successors, value_metrics
from offline_rl.algorithms.task import Task
from offline_rl.core import spaces
from offline_rl.core.batch import Batch
from offline_rl.models.distributions import Distribution
from offline_rl.models.model import Model


class SACConfig(OffPolicyConfig):
    defaults: ClassVar[dict[str, Any]] = {
        "model.action_distribution": "squashed",
        "model.free_log_std": False,
        "n_step": 3,
        "tau": 0.01,
    }
    fitted = recipes.SAC_FITTED
    recipes = recipes.SAC

    initial_alpha: PositiveFloat = 0.2
    """The initial weight of the policy's entropy (the temperature alpha). The weight is then learned."""
    entropy_lr: PositiveFloat = 3e-3
    """The learning rate of the logarithm of alpha, the weight of the policy's entropy."""
    target_entropy: float = -1.0
    """The policy entropy that the learned weight alpha aims for, in nats, for actions scaled to [-1, 1]. The default is
    minus the number of action dimensions."""
    backup_entropy: bool = True
    """Include the entropy of future steps in the critics' TD targets. Turn it off for sparse rewards, which the entropy
    would outweigh."""
    n_step_entropy: bool = True
    """With `backup_entropy`, count the entropy for each of the `n_step` steps of a TD target, instead of for the last
    step alone."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.model.action_distribution not in ("squashed", "gaussian"):
            raise ValueError("sac needs model.action_distribution to be squashed or gaussian")
        if self.backup_entropy and self.trust_radius:
            raise ValueError("in a trust region alpha is not in units of reward, so set backup_entropy=false")
        return self

    def idle_options(self, task: Task) -> dict[str, str]:
        idle = super().idle_options(task) | ({} if self.trust_radius else {"action_spread": "trust_radius is 0"})
        if not self.backup_entropy or self.n_step == 1:
            idle["n_step_entropy"] = "n_step is 1" if self.backup_entropy else "backup_entropy is off"
        return idle


class SAC(OffPolicy):
    """Soft actor-critic (Haarnoja et al. 2018), for Box actions. Its name is `sac`.

    Args:
        config: The run's options.
        model: The actor.

    Example:
        ```python
        offline_rl.train("sac", env="Pendulum-v1", steps=20_000, out="run")
        ```
    """

    Config = SACConfig
    config: SACConfig

    def __init__(self, config: SACConfig, model: Model) -> None:
        super().__init__(config, model)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(config.initial_alpha)))

    @classmethod
    def supports(cls, action_space: Space) -> bool:
        return super().supports(action_space) and not isinstance(action_space, spaces.Simplex)

    def parameter_groups(self) -> dict[str, ParameterGroup]:
        return super().parameter_groups() | {"temperature": ParameterGroup([self.log_alpha])}

    def learning_rates(self, steps: int, total_steps: int) -> dict[str, float]:
        return super().learning_rates(steps, total_steps) | {"temperature": self.config.entropy_lr}

    def frozen_groups(self, steps: int, updates: int) -> set[str]:
        return {"policy", "temperature"} if super().frozen_groups(steps, updates) else set()

    def losses(self, batch: Batch, wanted: Collection[str] = ("policy", "value")) -> Objective:
        features, alpha = self.critic.features(batch), self.log_alpha.detach().exp()
        q = self.critic(features, batch["actions"])
        td_errors = batch.masked(q - self._target(batch, alpha))
        losses = {"value": batch.mean(batch["weights"] * td_loss(td_errors))}
        metrics = value_metrics(batch, q, td_errors) | {"critic_loss": losses["value"]}
        if "policy" in wanted:
            distribution = self.model.distribution(batch)
            actions, log_probs = self._draw(distribution)
            values = self.combined(self.critic(features.detach(), self.within_bounds(actions)))
            if self.anchor is None:
                improving = -batch.mean(values) + self.overshoot(batch, distribution.mode())
            else:
                improving, metrics["anchor_distance"] = self.anchor.loss(batch, values, actions, distribution.mode())
            entropy = -batch.mean(log_probs)
            losses["policy"] = improving - alpha * entropy
            losses["temperature"] = self.log_alpha * (entropy.detach() - self.config.target_entropy)
            metrics |= {"actor_loss": losses["policy"], "entropy": entropy, "alpha_value": alpha}
        return Objective(losses, metrics, td_errors[0].detach())

    @torch.no_grad()
    def _target(self, batch: Batch, alpha: Tensor) -> Tensor:
        following = successors(batch)
        actions, log_probs = self._draw(self.model.distribution(following))
        values = self.target_values(following, self.critic.scale.clip(actions))
        target = self.bootstrapped(batch, values)
        if not self.config.backup_entropy:
            return target
        weights = batch["discounts"]
        if self.config.n_step_entropy:
            weights = summed_discounts(weights, self.config.gamma, self.config.n_step)
        return target - weights * alpha * at_successors(batch, log_probs)

    def rescale_values(self, factor: float) -> None:
        super().rescale_values(factor)
        if self.anchor is None:  # then alpha is in units of reward
            self.log_alpha.add_(math.log(factor))

    def _draw(self, distribution: Distribution) -> tuple[Tensor, Tensor]:
        actions, log_probs = distribution.sample_with_log_prob()
        return actions, log_probs + self.critic.scale.half_range.log().sum()
