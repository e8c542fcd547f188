"""Twin delayed deep deterministic policy gradient (Fujimoto et al. 2018, algorithm 1).

y = r + discount * min_i Q_target_i(s', pi_target(s') + noise)
value loss = mean(weight * sum_i error(Q_i(s, a) - y))
policy loss = -mean(Q_1(s, pi(s)))
"""

import functools
from collections.abc import Collection
from typing import Any, ClassVar, Self

import torch
from gymnasium.spaces import Box
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator
from torch import Tensor
from torch.nn import functional

from offline_rl.acting.exploration import ExplorationConfig, NoisyPolicy
from offline_rl.acting.model_policy import ModelPolicy
from offline_rl.algorithms import recipes
from offline_rl.algorithms.base import Objective, excluding
from offline_rl.algorithms.config import idle_if
from offline_rl.algorithms.losses import action_distance, l2_penalty, smoothing_noise, td_loss
from offline_rl.algorithms.off_policy import CriticConfig, OffPolicy, OffPolicyConfig, successors, value_metrics
from offline_rl.algorithms.task import Task
from offline_rl.core import spaces
from offline_rl.core.batch import Batch, Tree, as_column
from offline_rl.models.model import Model
from offline_rl.readers.tensors import to_tensors


class SmoothingConfig(CriticConfig):
    defaults: ClassVar[dict[str, Any]] = {"model.action_distribution": "deterministic", "policy_delay": 2}

    smooth_target_policy: bool = True
    """Add clipped Gaussian noise to the target policy's action in the TD target (target policy smoothing)."""
    target_noise: NonNegativeFloat = 0.2
    """The standard deviation of the noise in target policy smoothing, as a fraction of half the action range."""
    target_noise_clip: NonNegativeFloat = 0.5
    """The largest absolute value of the noise in target policy smoothing, as a fraction of half the action range."""

    def idle_options(self, task: Task) -> dict[str, str]:
        idle = super().idle_options(task) | self.model.idle_without_value()
        switches = ("smooth_target_policy", "target_noise", "target_noise_clip")
        for off in (key for key in switches if not getattr(self, key)):
            idle |= {key: f"{off} is off" for key in switches if key != off}
        return idle


class TD3Config(OffPolicyConfig, SmoothingConfig):
    defaults: ClassVar[dict[str, Any]] = {"n_step": 3}
    fitted = recipes.TD3_FITTED
    recipes = recipes.TD3

    actor_hiddens: list[PositiveInt] = Field(default=[])
    """The widths of the actor's fully connected layers, under RLlib's name for `model.post_fcnet_hiddens`. They replace
    the default encoder layers, or follow any that you set. An empty list keeps the default."""
    use_state_preprocessor: bool = False
    """Share one encoder between the actor and the critics. Only the critics' loss trains it."""
    use_huber: bool = False
    """Train the critics with the Huber loss instead of the squared error."""
    huber_threshold: PositiveFloat = 1.0
    """The TD error, in units of scaled reward, beyond which the Huber loss is linear instead of quadratic."""
    l2_reg: NonNegativeFloat = 0.0
    """The weight of the penalty `0.5 * sum(w^2)` on the actor's and the critics' weights, without biases. 0 turns it
    off."""
    action_l2: NonNegativeFloat = 0.0
    """The weight of a penalty in the actor's loss on the mean square of the actions, scaled to [-1, 1]. It is in units
    of scaled reward. 0 turns it off."""
    normalize_q: bool = False
    """Divide the actor's loss by the mean absolute Q-value, so that the imitation loss and custom terms have the same
    effect at any scale of rewards."""
    exploration_config: ExplorationConfig = ExplorationConfig()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.actor_hiddens != self.model.post_fcnet_hiddens:
            raise ValueError("actor_hiddens and model.post_fcnet_hiddens are the same layers, so set only one")
        return self

    def idle_options(self, task: Task) -> dict[str, str]:
        idle = super().idle_options(task) | self.exploration_config.idle_options(task.action_space)
        idle["imitation.exploration_std"] = "exploration_config sets the noise here"
        idle |= idle_if(
            self.trust_radius, "the trust region sets the scale of the policy loss", "normalize_q", "action_l2"
        )
        idle |= idle_if(not self.use_huber, "use_huber is off", "huber_threshold")
        has_layers = self.model.fcnet_hiddens or self.model.use_lstm or self.model.custom_model
        return idle | idle_if(not has_layers, "the encoder has no layers", "use_state_preprocessor")


class TD3(OffPolicy):
    """Twin delayed deep deterministic policy gradient (Fujimoto et al. 2018), for Box actions. Its name is `td3`.

    Args:
        config: The run's options.
        model: The actor.

    Example:
        ```python
        offline_rl.train("td3", env="Pendulum-v1", steps=20_000, out="run")
        ```
    """

    Config = TD3Config
    config: TD3Config
    noise_shares: Tensor

    def __init__(self, config: TD3Config, model: Model) -> None:
        super().__init__(config, model, config.use_state_preprocessor)
        spread = torch.tensor(config.action_spread or [1.0])
        self.register_buffer("noise_shares", spread / spread.mean(), persistent=False)

    @classmethod
    def explorer(cls, config: TD3Config, model: Model, seed: int) -> NoisyPolicy:
        assert isinstance(model.action_space, Box)
        policy = ModelPolicy(model)
        return NoisyPolicy(policy, model.action_space, config.exploration_config, seed, config.action_spread)

    def losses(self, batch: Batch, wanted: Collection[str] = ("policy", "value")) -> Objective:
        config = self.config
        features = self.critic.features(batch)
        q = self.critic(features, batch["actions"])
        td_errors = batch.masked(q - self._target(batch))
        errors = td_loss(td_errors, config.huber_threshold if config.use_huber else None)
        losses, metrics = {"value": batch.mean(batch["weights"] * errors)}, value_metrics(batch, q, td_errors)
        if "policy" in wanted:
            actions = self.model.distribution(batch).mode()
            if self.anchor is None:
                losses["policy"] = greedy_loss(self, batch, features, actions, config.normalize_q, config.action_l2)
            else:
                value = self.followed_value(features, actions)
                losses["policy"], metrics["anchor_distance"] = self.anchor.loss(batch, value, actions, actions)
        if config.l2_reg:
            losses = {name: loss + config.l2_reg * l2_penalty(self._weights[name]) for name, loss in losses.items()}

        metrics["critic_loss"] = losses["value"]
        if "policy" in losses:
            metrics["actor_loss"] = losses["policy"]
        return Objective(losses, metrics, td_errors[0].detach())

    @torch.no_grad()
    def _target(self, batch: Batch) -> Tensor:
        following = successors(batch)
        actions = target_actions(self, following, self.config, self.noise_shares)
        return self.bootstrapped(batch, self.target_values(following, actions))

    @functools.cached_property
    def _weights(self) -> dict[str, list[Tensor]]:
        """Each group's parameters without the biases."""
        biases = [parameter for name, parameter in self.named_parameters() if "bias" in name.rpartition(".")[2]]
        return {name: [*excluding(group.parameters, biases)] for name, group in self.parameter_groups().items()}

    @torch.no_grad()
    def compute_td_error(
        self, obs: Tree, actions: Any, rewards: Any, new_obs: Tree, terminateds: Any, weights: Any = None
    ) -> Tensor:
        """`Q_1(s, a) - y` for rows of `n_step` rewards each. Importance `weights` scale the loss, never this error."""
        columns = Batch(obs=obs, actions=actions, rewards=rewards, new_obs=new_obs, terminateds=terminateds)
        batch = to_tensors(Batch(as_column(columns)), self.model.device)
        batch["discounts"] = self.config.gamma**self.config.n_step * (1 - batch["terminateds"].float())
        return self.critic.of_batch(batch)[0] - self._target(batch)


def target_actions(
    networks: OffPolicy, following: Batch, config: SmoothingConfig, shares: Tensor | float = 1.0
) -> Tensor:
    actions, scale = networks.target_model.distribution(following).mode(), networks.critic.scale
    if config.smooth_target_policy:
        noise = smoothing_noise(torch.randn_like(actions), config.target_noise, config.target_noise_clip)
        actions = actions + scale.half_range * shares * noise
    actions = scale.clip(actions)
    is_simplex = isinstance(networks.model.action_space, spaces.Simplex)
    return functional.normalize(actions, p=1, dim=-1) if is_simplex else actions


def greedy_loss(
    networks: OffPolicy, batch: Batch, features: Tensor, actions: Tensor, normalize: bool, action_l2: float = 0.0
) -> Tensor:
    """`mean(action_l2 * a^2 - Q_1(s, a))` for the actor's actions; with `normalize`, divided by the mean of |Q|."""
    q, scale = networks.followed_value(features, actions), networks.critic.scale
    loss = -batch.mean(q)
    if action_l2:
        middle = torch.where(scale.bounded, (scale.low + scale.high) / 2, 0.0)
        loss = loss + action_l2 * batch.mean(action_distance(actions, middle, scale.half_range))
    if normalize:
        loss = loss / batch.mean(q.detach().abs()).clamp(min=1e-6)
    return loss + networks.overshoot(batch, actions)
