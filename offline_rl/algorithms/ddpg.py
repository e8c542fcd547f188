"""DDPG (Lillicrap et al. 2016) and TD3 (Fujimoto et al. 2018): one implementation, two sets of defaults.

y = r + discount * min_i Q_target_i(s', pi_target(s') + noise)
value loss = mean(weight * sum_i error(Q_i(s, a) - y))
policy loss = -mean(Q_1(s, pi(s)))
"""

import functools
from collections.abc import Collection, Mapping
from typing import Any, cast

import torch
from gymnasium.spaces import Box, Space
from torch import Tensor, nn
from torch.nn import functional

from offline_rl.algorithms.base import Algorithm, Objective, ParameterGroup, decayed, excluding
from offline_rl.algorithms.config import Task
from offline_rl.algorithms.ddpg_config import DDPGConfig, shared_defaults
from offline_rl.algorithms.q_learning import QFunction, Targets, at_successors, successors
from offline_rl.batch import Batch, Tree, as_column
from offline_rl.models.model import Model
from offline_rl.readers.tensors import to_tensors
from offline_rl.spaces import Simplex


class DDPG(Algorithm):
    Config = DDPGConfig
    config: DDPGConfig

    def __init__(self, config: DDPGConfig, model: Model) -> None:
        super().__init__(config, model)
        self.critic = QFunction(
            model,
            2 if config.twin_q else 1,
            config.critic_hiddens,
            config.critic_hidden_activation,
            config.critic_layer_norm,
            config.use_state_preprocessor,
        )
        self.targets = Targets(model=model, critic=self.critic)

    @classmethod
    def supports(cls, action_space: Space) -> bool:
        return isinstance(action_space, Box) and len(action_space.shape) == 1

    @classmethod
    def defaults(cls, task: Task) -> dict[str, Any]:
        noise = {"exploration_config.type": "ornstein_uhlenbeck"}
        return shared_defaults(task) | noise | {"replay_buffer_config.prioritized_replay_alpha": 0.6}

    def parameter_groups(self) -> dict[str, ParameterGroup]:
        value = list(self.critic.parameters())
        policy = excluding(self.model.parameters(), value, self.model.value_parameters())
        groups = {"policy": policy, "value": value}
        return {name: ParameterGroup(group, self.config.grad_clip, eps=1e-7) for name, group in groups.items()}

    def learning_rates(self, steps: int, total_steps: int) -> dict[str, float]:
        rates = {"policy": self.config.actor_lr, "value": self.config.critic_lr}
        return {name: decayed(x, self.config.final_lr_fraction, steps, total_steps) for name, x in rates.items()}

    def resting_groups(self, steps: int, updates: int) -> set[str]:
        resting = steps < self.config.critic_warmup_steps or updates % self.config.policy_delay
        return {"policy"} if resting else set()

    def after_update(self, updates: int) -> None:
        if updates % self.config.policy_delay == 0:
            self.update_target()

    def update_target(self, tau: float | None = None) -> None:
        self.targets.follow(self.config.tau if tau is None else tau)

    def set_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Load networks, by their names in `state_dict`, and make the targets exact copies of them."""
        self.load_state_dict({**self.state_dict(), **weights})
        self.update_target(1.0)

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
            losses["policy"] = self._policy_loss(batch, features.detach())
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
        config, scale = self.config, self.critic.scale
        actor, critic = cast(Model, self.targets["model"]), cast(QFunction, self.targets["critic"])
        following = successors(batch)
        actions = actor.distribution(following).mode()
        if config.smooth_target_policy:
            noise = (config.target_noise * torch.randn_like(actions)).clamp(
                -config.target_noise_clip, config.target_noise_clip
            )
            actions = actions + noise * scale.half_range
        actions = scale.clip(actions)
        if isinstance(self.model.action_space, Simplex):
            actions = functional.normalize(actions, p=1, dim=-1)
        next_q = critic(critic.features(following), actions).amin(0)
        return batch["rewards"] + batch["discounts"] * at_successors(batch, next_q)

    def _policy_loss(self, batch: Batch, features: Tensor) -> Tensor:
        actions, scale, overshoot = self.model.distribution(batch).mode(), self.critic.scale, None
        if not self.model.config.squash_actions:
            # An actor from another algorithm is clipped. Its gradient passes the clip, and a penalty keeps it near.
            overshoot = actions - scale.clip(actions).detach()
            actions = actions - overshoot.detach()
        q = self.critic(features, actions, first_only=True)[0]
        loss = -batch.mean(q)
        if self.config.normalize_q:
            loss = loss / batch.mean(q.detach().abs()).clamp(min=1e-6)
        return loss if overshoot is None else loss + batch.mean((overshoot / scale.half_range).square().mean(-1))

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
        return shared_defaults(task) | {"twin_q": True, "policy_delay": 2, "smooth_target_policy": True}
