"""What the learners with action values share: critics, target networks, and looking ahead in a batch."""

from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, Space
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from offline_rl.algorithms.base import Algorithm, ParameterGroup, Weights, excluding, same_shapes
from offline_rl.algorithms.config import AlgorithmConfig, Task
from offline_rl.algorithms.families.reward_scale import reward_scale_for
from offline_rl.algorithms.losses import action_distance, td_target
from offline_rl.core.batch import Batch, tree_map
from offline_rl.core.options import Fraction
from offline_rl.core.schedules import decayed
from offline_rl.models.config import Activation
from offline_rl.models.critics import QFunction
from offline_rl.models.model import Model
from offline_rl.models.targets import Targets
from offline_rl.readers.steps import BatchShape


class QLearningConfig(AlgorithmConfig):
    gamma: Fraction = 0.99
    """Discount."""
    reward_scale: PositiveFloat = 1.0
    """Factor on the rewards that the critics learn from. By default it brings a typical one to 1."""
    initial_value: float = 0.0
    """What new critics start from. For logs of Discrete actions, by default the value of their mean reward."""
    critic_hiddens: list[PositiveInt] = Field(default=[128, 128])
    """Each critic's layers."""
    critic_hidden_activation: Activation = "relu"
    """Their activation."""
    critic_layer_norm: bool = False
    """Normalise each of them, which keeps values of unseen actions in bounds."""
    twin_q: bool = True
    """Train two critics, and bootstrap from the lower."""
    policy_delay: PositiveInt = 1
    """The actor and the targets move on every n-th update, starting with the first."""
    tau: Fraction = 0.005
    """How far targets move toward the networks each time."""
    n_step: PositiveInt = 1
    """Rewards summed before bootstrapping."""
    actor_lr: PositiveFloat = 1e-3
    """The actor's learning rate."""
    critic_lr: PositiveFloat = 1e-3
    """The critics'."""
    final_lr_fraction: Fraction = 0.1
    """Both rates fall linearly to this fraction of themselves."""
    grad_clip: NonNegativeFloat = 0.0
    """Greatest gradient norm, per optimizer; 0 turns clipping off."""
    train_batch_size: PositiveInt = 256
    """Steps per update."""

    def idle_options(self, task: Task) -> dict[str, str]:
        of_layers = dict.fromkeys(("critic_hidden_activation", "critic_layer_norm"), "critic_hiddens is empty")
        return super().idle_options(task) | ({} if self.critic_hiddens else of_layers)


CRITIC_OPTIONS = ("critic_hiddens", "critic_hidden_activation", "critic_layer_norm", "reward_scale")
"""Those that must agree for a critic's weights to mean the same."""


class QLearning(Algorithm):
    config: QLearningConfig

    def __init__(self, config: QLearningConfig, model: Model, shared_encoder: bool = False) -> None:
        super().__init__(config, model)
        layers = config.critic_hiddens, config.critic_hidden_activation, config.critic_layer_norm
        self.critic = QFunction(model, 2 if config.twin_q else 1, *layers, shared_encoder)
        torch.nn.init.constant_(self.critic.critics.output.bias, config.initial_value)
        self.targets = Targets(model=model, critic=self.critic)
        model.lend_critic(self.critic.of_batch)

    @classmethod
    def supports(cls, action_space: Space) -> bool:
        return isinstance(action_space, Box) and len(action_space.shape) == 1

    @classmethod
    def defaults(cls, task: Task) -> dict[str, Any]:
        layers = {"model.fcnet_hiddens": [128, 128], "model.fcnet_activation": "relu", "model.weight_init": "xavier"}
        return (
            super().defaults(task)
            | layers
            | {
                "model.squash_actions": not isinstance(task.action_space, Discrete),
                "model.vf_share_layers": True,
                "reward_scale": reward_scale_for(task),
            }
        )

    @classmethod
    def inherited_options(cls, earlier: Mapping[str, Any]) -> dict[str, Any]:
        has_critic = "critic_hiddens" in earlier
        critic = {key: earlier.get(key, cls.Config.model_fields[key].default) for key in CRITIC_OPTIONS if has_critic}
        if earlier.get("normalize_rewards") and not cls.source.is_online:  # it was only where that run began
            critic.pop("reward_scale", None)
        return super().inherited_options(earlier) | critic

    @property
    def target_model(self) -> Model:
        return cast(Model, self.targets["model"])

    @property
    def target_critic(self) -> QFunction:
        return cast(QFunction, self.targets["critic"])

    def batch_shape(self) -> BatchShape:
        return self.model.batch_shape(self.config.n_step, self.config.gamma)

    def parameter_groups(self) -> dict[str, ParameterGroup]:
        learns_value = self.model.has_separate_value or self.model.overrides("custom_loss")
        value = [*self.critic.parameters(), *(self.model.value_parameters() if learns_value else ())]
        groups = {"policy": excluding(self.model.parameters(), value, self.model.value_parameters()), "value": value}
        return {name: ParameterGroup(group, self.config.grad_clip, eps=1e-7) for name, group in groups.items()}

    def learning_rates(self, steps: int, total_steps: int) -> dict[str, float]:
        rates = {"policy": self.config.actor_lr, "value": self.config.critic_lr}
        return {name: decayed(x, self.config.final_lr_fraction, steps, total_steps) for name, x in rates.items()}

    def frozen_groups(self, steps: int, updates: int) -> set[str]:
        return {"policy"} if updates % self.config.policy_delay else set()

    def after_update(self, updates: int, metrics: Mapping[str, Any]) -> None:
        if updates % self.config.policy_delay == 0:
            self.update_target()

    def update_target(self, tau: float | None = None) -> None:
        self.targets.follow(self.config.tau if tau is None else tau)

    def set_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Load networks, by their names in `state_dict`, and make the targets exact copies of them."""
        self.load_state_dict({**self.state_dict(), **weights})
        self.update_target(1.0)

    def take_critic(self, weights: Weights, earlier: Mapping[str, Any]) -> bool:
        alike = all(
            earlier.get(key, self.Config.model_fields[key].default) == getattr(self.config, key)
            for key in CRITIC_OPTIONS
        )
        alike = alike and "critic" in weights and same_shapes(weights["critic"], self.critic.state_dict())
        if fits := alike and self.take_reward_scale(weights):
            self.critic.load_state_dict(weights["critic"])
            self.update_target(1.0)
        return fits

    def take_reward_scale(self, weights: Weights) -> bool:
        """Whether a run's critic has values at this one's scale, given the same options."""
        return "reward_normalizer" not in weights

    def target_values(self, following: Batch, actions: Tensor) -> Tensor:
        return self.combined(self.target_critic(self.target_critic.features(following), actions))

    def combined(self, values: Tensor) -> Tensor:
        """One value from each critic's."""
        return values.amin(0)

    def followed_value(self, features: Tensor, actions: Tensor) -> Tensor:
        """What a deterministic actor maximises."""
        return self.critic(features.detach(), self.within_bounds(actions), first_only=True)[0]

    def bootstrapped(self, batch: Batch, next_values: Tensor) -> Tensor:
        """The critics' targets, given the values of `successors(batch)`."""
        return td_target(self.scaled(batch["rewards"]), batch["discounts"], at_successors(batch, next_values))

    def scaled(self, rewards: Tensor) -> Tensor:
        return rewards * self.config.reward_scale

    def within_bounds(self, actions: Tensor) -> Tensor:
        """An actor that does not squash, as one from another algorithm, is clipped. Its gradient passes the clip."""
        if self.model.config.squash_actions and self.model.config.action_distribution != "gaussian":
            return actions
        return actions - (actions - self.critic.scale.clip(actions)).detach()

    def overshoot(self, batch: Batch, actions: Tensor) -> Tensor | float:
        """The penalty that keeps such an actor near the bounds."""
        if self.model.config.squash_actions:
            return 0.0
        scale = self.critic.scale
        return batch.mean(action_distance(actions, scale.clip(actions).detach(), scale.half_range))


def value_metrics(batch: Batch, q: Tensor, td_errors: Tensor) -> dict[str, Tensor]:
    """Of the first critic."""
    q, td_errors = q[0].detach(), td_errors[0].detach()
    mean_q = batch.mean(q)
    real_q = q if "mask" not in batch else torch.where(batch["mask"] > 0, q, mean_q)
    metrics = {"mean_q": mean_q, "max_q": real_q.max(), "min_q": real_q.min()}
    return metrics | {"mean_td_error": batch.mean(td_errors), "td_error": batch.mean(td_errors.abs())}


def has_sparse_rewards(task: Task) -> bool:
    """Whether most of the demonstrated ones are the same."""
    if task.demos is None or "rewards" not in task.demos:
        return False
    return bool(np.mean(task.demos["rewards"] == np.median(task.demos["rewards"])) > 0.5)


def action_correlation(task: Task) -> float:
    """Of consecutive demonstrated actions: 0 for random ones, and about 0.5 for a controller's."""
    if task.demos is None or not isinstance(task.action_space, Box) or task.demos.steps < 2:
        return 0.0
    actions = task.demos["actions"].astype(np.float64)
    actions = actions[:, actions.var(0) > 0]
    return float(1 - np.mean(np.diff(actions, axis=0).var(0) / (2 * actions.var(0)))) if actions.size else 0.0


def defaults_for_logs(task: Task) -> dict[str, Any]:
    """Several logged rewards in a target carry a distant failure back fast, but they value the logged policy.

    That misleads where it acted at random, so the window grows with the correlation of its actions.
    """
    defaults = {"n_step": int(np.clip(1 + round(8 * action_correlation(task)), 1, 5)), "tau": 0.02}
    return defaults | ({"initial_value": _usual_value(task)} if isinstance(task.action_space, Discrete) else {})


def _usual_value(task: Task) -> float:
    """The `v` for which `v = mean(r) + gamma * mean(goes on) * v` in the logs.

    Each Discrete action has an output of its own. On a long way down from 0 the rare ones would lag, and look best.
    """
    if task.demos is None or "rewards" not in task.demos:
        return 0.0
    given = {key: task.given[key] for key in ("gamma", "reward_scale") if key in task.given}
    config = QLearningConfig.build({"reward_scale": reward_scale_for(task)}, given)
    fading = max(1 - config.gamma * (1 - task.demos["terminateds"].mean()), 1 / task.demos.steps)
    return float(f"{config.reward_scale * task.demos['rewards'].mean(dtype=float) / fading:.3g}")


def at_successors(batch: Batch, values: Tensor) -> Tensor:
    """Of what was computed on `successors(batch)`, each step's share: that where its n-step window ends."""
    if "mask" not in batch:
        return values
    return values[torch.arange(len(values), device=values.device)[:, None], batch["last_step"] + 1]


def successors(batch: Batch) -> Batch:
    """The inputs from which to compute values of what follows. Pass those values to `bootstrapped`.

    A sequence runs from its first observation through all its next ones, so that memory arrives with them.
    """
    if "mask" not in batch:
        return Batch(obs=batch["new_obs"])
    following = Batch(
        obs=batch["new_obs"],
        prev_actions=batch["actions"],
        prev_rewards=batch["step_rewards"],
        is_first=torch.zeros_like(batch["is_first"]),
        mask=batch["mask"],
    )
    extended = tree_map(lambda rest, first: torch.cat([first[:, :1], rest], 1), following, batch)
    return Batch(extended, **batch.select("burn_in"))
