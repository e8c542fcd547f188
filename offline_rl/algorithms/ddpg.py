"""DDPG (Lillicrap et al. 2016) and TD3 (Fujimoto et al. 2018): one implementation, two sets of defaults.

y = r + discount * min_i Q_target_i(s', pi_target(s') + noise)
value loss = mean(weight * sum_i error(Q_i(s, a) - y))
policy loss = -mean(Q_1(s, pi(s)))
"""

import functools
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from offline_rl.algorithms.base import Objective, excluding
from offline_rl.algorithms.config import Task
from offline_rl.algorithms.ddpg_config import DDPGConfig, shared_defaults
from offline_rl.algorithms.q_learning import QLearning, bootstrapped, successors
from offline_rl.core.batch import Batch, Tree, as_column
from offline_rl.models.model import Model
from offline_rl.readers.tensors import to_tensors


class DDPG(QLearning):
    Config = DDPGConfig
    config: DDPGConfig

    def __init__(self, config: DDPGConfig, model: Model) -> None:
        super().__init__(config, model, config.use_state_preprocessor)

    @classmethod
    def defaults(cls, task: Task) -> dict[str, Any]:
        own = {"twin_q": False, "smooth_target_policy": False, "exploration_config.type": "ornstein_uhlenbeck"}
        return (
            super().defaults(task)
            | shared_defaults(task)
            | own
            | {"replay_buffer_config.prioritized_replay_alpha": 0.6}
        )

    def resting_groups(self, steps: int, updates: int) -> set[str]:
        return {"policy"} if steps < self.config.critic_warmup_steps else super().resting_groups(steps, updates)

    def losses(self, batch: Batch, wanted: Collection[str] = ("policy", "value")) -> Objective:
        config = self.config
        features = self.critic.features(batch)
        q = self.critic(features, batch["actions"])
        td_errors = batch.masked(q - self._target(batch))
        if config.use_huber:
            errors = functional.huber_loss(td_errors, torch.zeros_like(q), "none", config.huber_threshold)
        else:
            errors = 0.5 * td_errors.square()
        losses = {"value": batch.mean(batch["weights"] * errors.sum(0))}
        if "policy" in wanted:
            actions = self.model.distribution(batch).mode()
            losses["policy"] = self.greedy_loss(batch, features, actions, config.normalize_q)
        if config.l2_reg:
            groups = self.weights_by_group
            losses = {
                name: loss + config.l2_reg * 0.5 * sum(w.square().sum() for w in groups[name])
                for name, loss in losses.items()
            }

        q, td_error = q[0].detach(), td_errors[0].detach()
        mean_q = batch.mean(q)
        real_q = q if "mask" not in batch else torch.where(batch["mask"] > 0, q, mean_q)
        metrics = {"critic_loss": losses["value"], "mean_q": mean_q, "max_q": real_q.max(), "min_q": real_q.min()}
        metrics |= {"mean_td_error": batch.mean(td_error), "td_error": batch.mean(td_error.abs())}
        if "policy" in losses:
            metrics["actor_loss"] = losses["policy"]
        return Objective(losses, metrics, td_error)

    @functools.cached_property
    def weights_by_group(self) -> dict[str, list[nn.Parameter]]:
        """Each group's parameters without the biases."""
        biases = [parameter for name, parameter in self.named_parameters() if "bias" in name.rpartition(".")[2]]
        return {name: excluding(group.parameters, biases) for name, group in self.parameter_groups().items()}

    @torch.no_grad()
    def _target(self, batch: Batch) -> Tensor:
        following = successors(batch)
        return bootstrapped(batch, self.target_values(following, self.target_actions(following, self.config)))

    @torch.no_grad()
    def compute_td_error(
        self, obs: Tree, actions: Any, rewards: Any, new_obs: Tree, terminateds: Any, weights: Any = None
    ) -> Tensor:
        """`Q_1(s, a) - y` for rows of `n_step` rewards each. Importance `weights` scale the loss, never this error."""
        columns = Batch(obs=obs, actions=actions, rewards=rewards, new_obs=new_obs, terminateds=terminateds)
        batch = to_tensors(Batch(as_column(columns)), self.model.device)
        batch["discounts"] = self.config.gamma**self.config.n_step * (1 - batch["terminateds"].float())
        return self.td_errors(batch)

    @torch.no_grad()
    def td_errors(self, batch: Batch) -> Tensor:
        q = self.critic(self.critic.features(batch), batch["actions"], first_only=True)[0]
        return batch.masked(q - self._target(batch))


class TD3(DDPG):
    @classmethod
    def defaults(cls, task: Task) -> dict[str, Any]:
        return QLearning.defaults(task) | shared_defaults(task) | {"policy_delay": 2}
