"""An actor with critics and their targets: the base of TD3 and SAC, and of the learners that do the same on logs."""

from collections.abc import Mapping
from typing import Any, ClassVar, cast

import torch
from gymnasium.spaces import Box, Space
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from offline_rl.algorithms import recipes
from offline_rl.algorithms.base import Algorithm, ParameterGroup, Weights, excluding, same_shapes
from offline_rl.algorithms.bc import cloning
from offline_rl.algorithms.config import AlgorithmConfig, idle_if
from offline_rl.algorithms.losses import action_distance, td_target
from offline_rl.algorithms.reward_scale import RewardNormalizer
from offline_rl.algorithms.sources import RelabellingConfig, ReplayConfig, RewardedLogsConfig, Source
from offline_rl.algorithms.task import Task
from offline_rl.algorithms.trust_region import Anchor
from offline_rl.core import spaces
from offline_rl.core.batch import Batch, tree_map
from offline_rl.core.errors import OfflineRLError
from offline_rl.core.options import Fraction, Points
from offline_rl.core.schedules import decayed, value_at
from offline_rl.models.config import Activation
from offline_rl.models.critics import QFunction
from offline_rl.models.model import Model
from offline_rl.models.targets import Targets

_OF_CRITICS = ("critic_hiddens", "critic_hidden_activation", "critic_layer_norm", "reward_scale")
"""The options that must agree for a critic's weights to mean the same."""


class CriticConfig(AlgorithmConfig):
    defaults: ClassVar[dict[str, Any]] = {
        "model.fcnet_hiddens": [128, 128],
        "model.fcnet_activation": "relu",
        "model.weight_init": "xavier",
        "model.squash_actions": True,
        "model.vf_share_layers": True,
    }

    gamma: Fraction = 0.99
    """The discount factor on future rewards, per step."""
    reward_scale: PositiveFloat = 1.0
    """The factor on the rewards that the critics learn from. The default scales a typical reward to about 1, or to less
    if sparse rewards add up to large returns. Reported returns are not affected."""
    initial_value: float = 0.0
    """The value that untrained critics predict, in units of scaled reward. For logs with Discrete actions, the default
    is the discounted value of the mean logged reward."""
    critic_hiddens: list[PositiveInt] = Field(default=[128, 128])
    """The widths of each critic's fully connected layers."""
    critic_hidden_activation: Activation = "relu"
    """The activation function after each layer of `critic_hiddens`."""
    critic_layer_norm: bool = False
    """Apply layer normalisation in each layer of `critic_hiddens`. This limits how far the values of unseen actions can
    grow."""
    twin_q: bool = True
    """Train two critics, and bootstrap from the lower of their values."""
    policy_delay: PositiveInt = 1
    """The number of critic updates per update of the actor and the target networks."""
    tau: Fraction = 0.005
    """The fraction by which the target networks move toward the trained networks at each target update."""
    n_step: PositiveInt = 1
    """The number of consecutive rewards that a TD target sums before it bootstraps."""
    actor_lr: PositiveFloat = 1e-3
    """The initial learning rate of the actor."""
    critic_lr: PositiveFloat = 1e-3
    """The initial learning rate of the critics."""
    final_lr_fraction: Fraction = 0.1
    """The learning rates decay linearly over the run, to this fraction of their initial values. 1 keeps them
    constant."""
    grad_clip: NonNegativeFloat = 0.0
    """The largest norm of each optimizer's gradient. Larger gradients are scaled down. 0 turns clipping off."""

    @classmethod
    def inherited(cls, earlier: Mapping[str, Any]) -> dict[str, Any]:
        critic = {key: earlier[key] for key in _OF_CRITICS if "critic_hiddens" in earlier}
        return super().inherited(earlier) | critic

    def idle_options(self, task: Task) -> dict[str, str]:
        of_layers = ("critic_hidden_activation", "critic_layer_norm")
        return super().idle_options(task) | idle_if(not self.critic_hiddens, "critic_hiddens is empty", *of_layers)


class OfflineCriticConfig(CriticConfig, RewardedLogsConfig, RelabellingConfig):
    """The options of an offline algorithm with Q-networks. It is the base of the configs of `td3bc`, `iql` and `cql`.

    Use it as the `Config` of an `OffPolicy` subclass whose `source` is `Source.LOGS`.

    Example:
        ```python
        from offline_rl.algorithms import OfflineCriticConfig


        class Config(OfflineCriticConfig):
            temperature: float = 1.0
        ```
    """

    defaults: ClassVar[dict[str, Any]] = {"tau": 0.02}
    fitted = recipes.OFFLINE_FITTED


class OffPolicyConfig(ReplayConfig, CriticConfig):
    fitted = recipes.OFF_POLICY_FITTED
    recipes = recipes.OFF_POLICY

    trust_radius: NonNegativeFloat | Points = 0.0
    """How far the actor's actions may move from those of the policy that it started as, in units of `action_spread`
    (root mean square over states). It is a constant or a schedule `[[step, radius], ...]`. 0 turns this trust region
    off."""
    action_spread: list[PositiveFloat] = Field(default=[])
    """The typical standard deviation of each action dimension, as a fraction of half its range. It is the unit of
    `trust_radius`, and `td3` and `ddpg` scale each dimension's noise in proportion to it. An empty list means 1 for
    every dimension."""
    average_critics: bool = False
    """Use the mean of the twin critics instead of their minimum, in the TD targets and in the actor's loss. The minimum
    underestimates sparse rewards."""
    cap_values: bool = False
    """Clip the bootstrapped values in TD targets at 0 from above. Use this only if no reward is positive."""

    def idle_options(self, task: Task) -> dict[str, str]:
        idle = super().idle_options(task) | self.model.idle_without_value()
        return idle | idle_if(not self.twin_q, "twin_q is off", "average_critics")


class OffPolicy(Algorithm):
    """The base class of algorithms with an actor, Q-networks (critics) and target networks, such as TD3 and SAC.

    It learns from a replay buffer and any demonstrations. With `source = Source.LOGS` and an `OfflineCriticConfig`, it
    learns from logs alone. A subclass only has to write `losses`, with one loss named "policy" and one named "value".

    Args:
        config: The run's options.
        model: The actor.
        shared_encoder: Whether the critics read the actor's encoder instead of having their own.

    Example:
        ```python
        import torch
        from offline_rl.algorithms import Objective, OffPolicy
        from offline_rl.algorithms.losses import td_loss, td_target


        class SampledQ(OffPolicy):
            def losses(self, batch, wanted=()):
                with torch.no_grad():
                    following = offline_rl.Batch(obs=batch["new_obs"])
                    next_values = self.target_values(following, self.model.distribution(following).sample())
                targets = td_target(batch["rewards"], batch["discounts"], next_values)
                value_loss = batch.mean(td_loss(self.model.critic_values(batch) - targets))
                q = self.model.critic_values(batch, self.model.distribution(batch).sample())
                return Objective({"value": value_loss, "policy": -batch.mean(q[0])}, {})


        offline_rl.train(SampledQ, env="Pendulum-v1", steps=10_000, out="run")
        ```
    """

    Config: ClassVar[Any] = OffPolicyConfig
    source = Source.REPLAY

    def __init__(self, config: CriticConfig, model: Model, shared_encoder: bool = False) -> None:
        super().__init__(config, model)
        layers = config.critic_hiddens, config.critic_hidden_activation, config.critic_layer_norm
        self.critic = QFunction(model, 2 if config.twin_q else 1, *layers, shared_encoder)
        torch.nn.init.constant_(self.critic.critics.output.bias, config.initial_value)
        self.targets = Targets(model=model, critic=self.critic)
        model.lend_critic(self.critic.of_batch)
        self.reward_normalizer: RewardNormalizer | None = None
        self.anchor: Anchor | None = None
        self.averages_critics = self.caps_values = False
        if isinstance(config, OffPolicyConfig):
            self.averages_critics, self.caps_values = config.average_critics, config.cap_values
            if config.normalize_rewards:
                self.reward_normalizer = RewardNormalizer(config.reward_scale, 1.0)
            if len(config.action_spread) not in (0, size := spaces.flat_size(model.action_space)):
                raise OfflineRLError(f"action_spread needs {size} numbers, one for each action.")
            if config.trust_radius:
                half_range = self.critic.scale.half_range
                self.anchor = Anchor(model, half_range.new_tensor(config.action_spread or [1.0]) * half_range)

    @classmethod
    def supports(cls, action_space: Space) -> bool:
        return isinstance(action_space, Box) and len(action_space.shape) == 1

    @classmethod
    def pretraining(cls, config: Any, model: Model) -> tuple[Algorithm, int] | None:
        return cloning(config, model)

    @property
    def target_model(self) -> Model:
        return cast(Model, self.targets["model"])

    @property
    def target_critic(self) -> QFunction:
        return cast(QFunction, self.targets["critic"])

    def parameter_groups(self) -> dict[str, ParameterGroup]:
        learns_value = self.model.has_separate_value or self.model.overrides("custom_loss")
        value = [*self.critic.parameters(), *(self.model.value_parameters() if learns_value else ())]
        groups = {"policy": excluding(self.model.parameters(), value, self.model.value_parameters()), "value": value}
        return {name: ParameterGroup(group, self.config.grad_clip, eps=1e-7) for name, group in groups.items()}

    def learning_rates(self, steps: int, total_steps: int) -> dict[str, float]:
        rates = {"policy": self.config.actor_lr, "value": self.config.critic_lr}
        return {name: decayed(x, self.config.final_lr_fraction, steps, total_steps) for name, x in rates.items()}

    def advance(self, steps: int) -> dict[str, float]:
        if self.anchor is None:
            return {}
        self.anchor.radius.fill_(radius := max(value_at(self.config.trust_radius, steps), 1e-3))
        return {"trust_radius": radius}

    def frozen_groups(self, steps: int, updates: int) -> set[str]:
        is_warming_up = self.source.is_online and steps < self.config.critic_warmup_steps
        return {"policy"} if is_warming_up or updates % self.config.policy_delay else set()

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
        """Load the critics of the run in `--init`, if they have the same kind and size.

        Args:
            weights: That run's checkpoint, as `Run.weights` returns it.
            earlier: That run's options.

        Returns:
            Whether the critics were loaded.
        """
        alike = all(earlier.get(key) == getattr(self.config, key) for key in _OF_CRITICS)
        fits = alike and "critic" in weights and same_shapes(weights["critic"], self.critic.state_dict())
        if fits:
            self.critic.load_state_dict(weights["critic"])
            self.update_target(1.0)
        return fits

    def rescale_values(self, factor: float) -> None:
        """Keep what has been learned when the scale of rewards moves, as in PopArt (van Hasselt et al. 2016)."""
        for critic in (self.critic, self.target_critic):
            for parameter in critic.critics.output.parameters():
                parameter.mul_(factor)

    def target_values(self, following: Batch, actions: Tensor) -> Tensor:
        """Compute the target critics' value of actions.

        Args:
            following: A batch whose `obs` are the next observations.
            actions: One action for each step of `following`.

        Returns:
            One value per step: the minimum over the critics, or their mean with `average_critics`.
        """
        return self.combined(self.target_critic(self.target_critic.features(following), actions))

    def combined(self, values: Tensor) -> Tensor:
        """One value from each critic's."""
        return values.mean(0) if self.averages_critics else values.amin(0)

    def followed_value(self, features: Tensor, actions: Tensor) -> Tensor:
        """What a deterministic actor maximises."""
        values = self.critic(features.detach(), self.within_bounds(actions), first_only=not self.averages_critics)
        return values.mean(0) if self.averages_critics else values[0]

    def bootstrapped(self, batch: Batch, next_values: Tensor) -> Tensor:
        """The critics' targets, given the values of `successors(batch)`."""
        scale = self.reward_normalizer.scale if self.reward_normalizer else self.config.reward_scale
        next_values = next_values.clamp(max=0) if self.caps_values else next_values
        return td_target(batch["rewards"] * scale, batch["discounts"], at_successors(batch, next_values))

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
    extended = tree_map(lambda later, first: torch.cat([first[:, :1], later], 1), following, batch)
    return Batch(extended, **batch.select("burn_in"))
