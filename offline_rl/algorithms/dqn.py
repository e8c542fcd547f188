"""Double, dueling deep Q-learning (van Hasselt et al. 2016; Wang et al. 2016), with DQfD's recipe (Hester et al. 2018).

Q(s, a) = V(s) + A(s, a) - mean_b A(s, b),  A = temperature * the model's logits
y = r + discount * Q_target(s', argmax_b Q(s', b))
loss = mean(weight * huber(Q(s, a) - y))

So the policy's likeliest action is the greedy one, and the imitation term is the cross-entropy of Q / temperature:
a smooth form of DQfD's margin.
"""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar

import torch
from gymnasium.spaces import Discrete, Space
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from offline_rl.acting.exploration import EpsilonConfig, EpsilonGreedy
from offline_rl.acting.model_policy import ModelPolicy
from offline_rl.algorithms import recipes
from offline_rl.algorithms.base import Algorithm, Objective, Weights, same_shapes
from offline_rl.algorithms.bc import OneRate, OneRateConfig, cloning
from offline_rl.algorithms.losses import dueling_values, td_loss, td_target
from offline_rl.algorithms.off_policy import at_successors, successors, value_metrics
from offline_rl.algorithms.reward_scale import RewardNormalizer
from offline_rl.algorithms.sources import ReplayConfig, Source
from offline_rl.algorithms.task import Task
from offline_rl.core.batch import Batch
from offline_rl.core.options import Fraction
from offline_rl.models.distributions import Categorical
from offline_rl.models.heads import ILLEGAL
from offline_rl.models.model import Model
from offline_rl.models.targets import Targets

_OF_VALUES = ("dueling", "temperature", "reward_scale")  # what has to agree for weights to mean the same values


class DQNConfig(OneRateConfig, ReplayConfig):
    defaults: ClassVar[dict[str, Any]] = {
        "model.layer_norm": True,
        "model.vf_share_layers": True,
        "final_lr_fraction": 0.05,
        "train_batch_size": 128,
        "updates_per_step": 0.5,
    }
    fitted = recipes.DQN_FITTED
    recipes = recipes.DQN

    n_step: PositiveInt = 3
    """The number of consecutive rewards that a TD target sums before it bootstraps."""
    tau: Fraction = 0.01
    """The fraction by which the target networks move toward the trained networks at each target update."""
    reward_scale: PositiveFloat = 0.1
    """The factor on the rewards that the Q-network learns from. The default scales a typical reward to about 0.1, or to
    less if sparse rewards add up to large returns. Reported returns are not affected."""
    double_q: bool = True
    """Use double Q-learning: the trained network chooses the next action, and the target network values it."""
    dueling: bool = True
    """Use the dueling architecture, which learns a state's value separately from the advantages of its actions."""
    huber_threshold: PositiveFloat = 1.0
    """The TD error, in units of scaled reward, beyond which the Huber loss is linear instead of quadratic."""
    temperature: PositiveFloat = 0.1
    """The temperature that turns Q-values into the policy's probabilities, `softmax(Q / temperature)`. The imitation
    loss is the cross-entropy of these probabilities."""
    exploration_config: EpsilonConfig = EpsilonConfig()

    @classmethod
    def inherited(cls, earlier: Mapping[str, Any]) -> dict[str, Any]:
        own = {key: earlier[key] for key in _OF_VALUES if "dueling" in earlier}
        return super().inherited(earlier) | own

    def idle_options(self, task: Task) -> dict[str, str]:
        idle = super().idle_options(task) | self.exploration_config.idle_options()
        if not self.dueling:
            idle |= self.model.idle_without_value()
        return idle | {"critic_warmup_steps": "the policy is the critic"}


class DQN(OneRate):
    """Double, dueling deep Q-learning (van Hasselt et al. 2016; Wang et al. 2016), for Discrete actions. Its name is
    `dqn`.

    Args:
        config: The run's options.
        model: The Q-network, whose logits are the advantages divided by `temperature`.

    Example:
        ```python
        offline_rl.train("dqn", env="CartPole-v1", steps=50_000, out="run")
        ```
    """

    Config = DQNConfig
    config: DQNConfig
    source = Source.REPLAY

    def __init__(self, config: DQNConfig, model: Model) -> None:
        super().__init__(config, model)
        self.targets = Targets(model=model)
        self.reward_normalizer = RewardNormalizer(config.reward_scale, 0.1) if config.normalize_rewards else None
        model.lend_critic(self._critic)

    @classmethod
    def supports(cls, action_space: Space) -> bool:
        return isinstance(action_space, Discrete)

    @classmethod
    def pretraining(cls, config: Any, model: Model) -> tuple[Algorithm, int] | None:
        """With demonstrated rewards, values are learned along with the clone, so that they fit from the first step."""
        if not (config.demo_fraction and config.imitation.clone_updates):
            return cloning(config, model)
        return cls(config.model_copy(update={"lr": config.imitation.clone_lr}), model), config.imitation.clone_updates

    @classmethod
    def explorer(cls, config: DQNConfig, model: Model, seed: int) -> EpsilonGreedy:
        assert isinstance(model.action_space, Discrete)
        mask_key = config.model.action_mask_key
        return EpsilonGreedy(ModelPolicy(model), model.action_space, mask_key, config.exploration_config, seed)

    def losses(self, batch: Batch, wanted: Collection[str] = ()) -> Objective:
        q = self._critic(batch)
        td_errors = batch.masked(q - self._target(batch))
        loss = batch.mean(batch.get("weights", 1) * td_loss(td_errors, self.config.huber_threshold))
        metrics = value_metrics(batch, q, td_errors) | {"policy_loss": loss}
        return Objective({"policy": loss}, metrics, td_errors[0].detach())

    def after_update(self, updates: int, metrics: Mapping[str, Any]) -> None:
        self.targets.follow(self.config.tau)

    def rescale_values(self, factor: float) -> None:
        for model in (self.model, self.targets["model"]):
            for layer in (model.get_submodule("head"), model.get_submodule("value_head")):
                for parameter in layer.parameters():
                    parameter.mul_(factor)

    def _values(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Categorical]:
        """Q of every action, and the policy that goes with it."""
        policy, value, _, _ = model(batch)
        advantages = self.config.temperature * policy.logits
        if not self.config.dueling:
            return advantages, policy
        return dueling_values(value, advantages, policy.logits > ILLEGAL), policy

    def _critic(self, batch: Batch, actions: Tensor | None = None) -> Tensor:
        """`[1, ...]`, like the critics of other learners."""
        values, policy = self._values(self.model, batch)
        return values.gather(-1, policy.index(batch["actions"] if actions is None else actions)).squeeze(-1)[None]

    @torch.no_grad()
    def _target(self, batch: Batch) -> Tensor:
        following = successors(batch)
        values, target_policy = self._values(self.targets["model"], following)
        best = (self.model.distribution(following) if self.config.double_q else target_policy).mode()
        next_values = at_successors(batch, values.gather(-1, target_policy.index(best)).squeeze(-1))
        scale = self.reward_normalizer.scale if self.reward_normalizer else self.config.reward_scale
        return td_target(batch["rewards"] * scale, batch["discounts"], next_values)

    def take_critic(self, weights: Weights, earlier: Mapping[str, Any]) -> bool:
        alike = all(earlier.get(key) == getattr(self.config, key) for key in _OF_VALUES)
        fits = alike and same_shapes(weights["model"], self.model.state_dict())
        if fits:
            self.model.load_state_dict(weights["model"])
            self.targets.follow(1.0)
        return fits
