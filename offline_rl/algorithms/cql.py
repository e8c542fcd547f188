"""Conservative Q-learning, CQL(H) (Kumar et al. 2020, eq. 4 and appendix F).

value loss = mean(sum_i ((Q_i(s, a) - y)^2 + min_q_weight * (logsumexp_b Q_i(s, b) - Q_i(s, a))))

For Discrete actions the sum runs over the legal ones, and the policy is fitted to the greedy choice. For Box actions it
is estimated from uniform draws and the policy's, and the policy maximises Q plus entropy, as in SAC.
"""

import math
from collections.abc import Collection
from typing import Any, ClassVar

import torch
from gymnasium.spaces import Box, Discrete, Space
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from offline_rl.algorithms import recipes
from offline_rl.algorithms.base import Objective
from offline_rl.algorithms.config import idle_if
from offline_rl.algorithms.losses import soft_maximum
from offline_rl.algorithms.off_policy import OfflineCriticConfig, OffPolicy, successors
from offline_rl.algorithms.sources import Source
from offline_rl.algorithms.task import Task
from offline_rl.core.batch import Batch
from offline_rl.core.errors import OfflineRLError
from offline_rl.core.spaces import Simplex
from offline_rl.models.distributions import Distribution
from offline_rl.models.heads import ILLEGAL
from offline_rl.models.model import Model


class CQLConfig(OfflineCriticConfig):
    defaults: ClassVar[dict[str, Any]] = {"critic_layer_norm": True}
    fitted = recipes.CQL_FITTED
    recipes = recipes.CQL

    min_q_weight: NonNegativeFloat = 1.0
    """The weight of the conservative penalty, which lowers the Q-values of actions that are not in the data. 0 turns it
    off."""
    temperature: PositiveFloat = 1.0
    """The temperature of the log-sum-exp over actions in the conservative penalty. Lower values approach the
    maximum."""
    num_actions: PositiveInt = 2
    """For Box actions, how many actions the conservative penalty samples in each state from the policy. It samples as
    many again uniformly."""
    entropy_coeff: NonNegativeFloat = 0.1
    """For Box actions, the weight of the entropy bonus in the actor's loss."""
    bc_iters: NonNegativeInt = 0
    """The number of updates at the start in which the actor imitates the logged actions instead of maximising the
    Q-value."""

    def idle_options(self, task: Task) -> dict[str, str]:
        idle = super().idle_options(task) | self.model.idle_without_value()
        idle |= idle_if(not self.min_q_weight, "min_q_weight is 0", "temperature", "num_actions")
        is_discrete = isinstance(task.action_space, Discrete)
        return idle | idle_if(is_discrete, "the actions are Discrete", "num_actions", "entropy_coeff")


class CQL(OffPolicy):
    """Conservative Q-learning (Kumar et al. 2020), from logs with Discrete or bounded Box actions. Its name is `cql`.

    Args:
        config: The run's options.
        model: The actor.

    Example:
        ```python
        offline_rl.train("cql", demos="datasets/pendulum-noisy.parquet", steps=10_000, out="run")
        ```
    """

    Config = CQLConfig
    source = Source.LOGS
    config: CQLConfig
    cloning: Tensor

    def __init__(self, config: CQLConfig, model: Model) -> None:
        super().__init__(config, model)
        self.is_discrete = isinstance(model.action_space, Discrete)
        if not self.is_discrete and config.model.action_distribution != "gaussian":
            raise OfflineRLError("cql needs model.action_distribution to be gaussian.")
        self.register_buffer("cloning", torch.zeros(()), persistent=False)

    @classmethod
    def supports(cls, action_space: Space) -> bool:
        bounded = isinstance(action_space, Box) and not isinstance(action_space, Simplex) and action_space.is_bounded()
        return isinstance(action_space, Discrete) or (bounded and super().supports(action_space))

    def advance(self, steps: int) -> dict[str, float]:
        self.cloning.fill_(steps < self.config.bc_iters)
        return {}

    def losses(self, batch: Batch, wanted: Collection[str] = ()) -> Objective:
        config, features, distribution = self.config, self.critic.features(batch), self.model.distribution(batch)
        with torch.no_grad():
            following = successors(batch)
            targets = self.bootstrapped(batch, self.target_values(following, self._next_actions(following)))
        parts = self._discrete if self.is_discrete else self._continuous
        q, highest, improving = parts(batch, features, distribution)

        td_loss, penalty = batch.mean((q - targets).square().sum(0)), batch.mean((highest - q).sum(0))
        actor_loss = batch.mean(torch.lerp(improving, distribution.imitation_loss(batch["actions"]), self.cloning))
        metrics = {"actor_loss": actor_loss, "critic_loss": td_loss, "cql_loss": penalty, "mean_q": batch.mean(q[0])}
        return Objective({"policy": actor_loss, "value": td_loss + config.min_q_weight * penalty}, metrics)

    def _next_actions(self, following: Batch) -> Tensor:
        if self.is_discrete:
            values = self._legal_only(following, self.critic.critics(self.critic.features(following)))
            return self._greedy(values)
        return self.critic.scale.clip(self.model.distribution(following).sample())

    def _greedy(self, values: Tensor) -> Tensor:
        return values.mean(0).argmax(-1) + (self.critic.start or 0)

    def _legal_only(self, batch: Batch, values: Tensor) -> Tensor:
        mask = self.model.action_mask(batch["obs"])
        return values if mask is None else torch.where(mask > 0, values, ILLEGAL)

    def _discrete(self, batch: Batch, features: Tensor, distribution: Distribution) -> tuple[Tensor, Tensor, Tensor]:
        """The logged action's value, the soft maximum over actions, and each step's loss for the policy."""
        values = self.critic.critics(features)
        legal = self._legal_only(batch, values)
        highest = soft_maximum(legal, self.config.temperature, -1)
        return self.critic.pick(values, batch["actions"]), highest, -distribution.log_prob(self._greedy(legal))

    def _continuous(self, batch: Batch, features: Tensor, distribution: Distribution) -> tuple[Tensor, Tensor, Tensor]:
        config, scale, logged = self.config, self.critic.scale, batch["actions"]
        with torch.no_grad():
            own = torch.stack([distribution.sample() for _ in range(config.num_actions)])
            uniform = torch.lerp(scale.low, scale.high, torch.rand_like(own))
            # Densities are of actions in [-1, 1], so that the penalty does not depend on the units.
            own_density = distribution.log_prob(own) + scale.half_range.log().sum()
            log_densities = torch.cat([own_density, torch.full_like(own_density, -math.log(2) * logged.shape[-1])])
        actions = torch.cat([logged[None], scale.clip(own), uniform])
        values = self.critic(features.expand(len(actions), *features.shape), actions)
        highest = soft_maximum(values[:, 1:], config.temperature, 1, log_densities)
        chosen = self.critic(features.detach(), scale.clip(distribution.sample())).amin(0)
        return values[:, 0], highest, -chosen - config.entropy_coeff * distribution.entropy()
