"""Implicit Q-learning (Kostrikov et al. 2022, eq. 5 to 7). It never asks for the value of an action outside the data.

u = min_i Q_target_i(s, a) - V(s)
value loss = mean(|expectile - 1(u < 0)| * u^2) + mean(sum_i (Q_i(s, a) - r - discount * V(s'))^2)
policy loss = -mean(min(exp(beta * u / rms(u)), max_weight) * log pi(a | s))

The paper rescales rewards per dataset. Dividing u by its size does that job, and leaves Q in the rewards' units.
Unlike the paper's, r is lowered at the edge of the logged states: good actions in a row would otherwise cross it.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, Space
from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from offline_rl.algorithms import recipes
from offline_rl.algorithms.base import Objective
from offline_rl.algorithms.losses import advantage_weights, expectile_loss
from offline_rl.algorithms.off_policy import OfflineCriticConfig, OffPolicy, successors
from offline_rl.algorithms.sources import Source
from offline_rl.algorithms.task import Task
from offline_rl.core import spaces
from offline_rl.core.batch import Batch, Tree, leaves
from offline_rl.data.dataset import Dataset
from offline_rl.data.demos.gathering import Demos
from offline_rl.models.model import Model
from offline_rl.readers.demonstrations import sample

_TAIL = 0.05


class IQLConfig(OfflineCriticConfig):
    defaults: ClassVar[dict[str, Any]] = {"model.vf_share_layers": False}
    recipes = recipes.IQL

    expectile: float = Field(default=0.7, gt=0, lt=1)
    """The expectile of the logged actions' Q-values that the value function learns. 0.5 gives their mean, and values
    near 1 approach their maximum."""
    beta: NonNegativeFloat = 3.0
    """The inverse temperature of the weights `exp(beta * advantage)` on the logged actions. Advantages are first
    divided by their root mean square. 0 gives behaviour cloning."""
    max_weight: PositiveFloat = 100.0
    """The upper limit of a step's weight `exp(beta * advantage)` in the policy loss."""
    edge_penalty: NonNegativeFloat = 0.0
    """The weight of a penalty that keeps the policy inside the logged states. It lowers the reward among the highest or
    the lowest 5% of an observation entry's logged values, if the rewards there are above average. 0 turns it off."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.model.vf_share_layers:
            raise ValueError("iql needs a value network of its own, so leave model.vf_share_layers off")
        if self.edge_penalty and self.model.lstm_use_prev_reward:
            raise ValueError("edge_penalty changes the rewards that model.lstm_use_prev_reward shows, so set it to 0")
        if self.edge_penalty and self.hindsight.share:
            raise ValueError("edge_penalty changes the rewards that hindsight.share computes anew, so set it to 0")
        return self

    def idle_options(self, task: Task) -> dict[str, str]:
        idle = super().idle_options(task) | ({} if self.beta else {"max_weight": "beta is 0"})
        if self.edge_penalty and task.demos is not None and not Edges.of(sample(task.demos)).slopes.any():
            idle["edge_penalty"] = "the rewards are not above average at any edge of the logged states"
        return idle


class IQL(OffPolicy):
    """Implicit Q-learning (Kostrikov et al. 2022), from logs with Discrete or Box actions. Its name is `iql`.

    Args:
        config: The run's options.
        model: The policy and the value function to train.

    Example:
        ```python
        offline_rl.train("iql", demos="datasets/pendulum-noisy.parquet", steps=10_000, out="run")
        ```
    """

    Config = IQLConfig
    source = Source.LOGS
    config: IQLConfig
    edges: "Edges | None" = None

    def __init__(self, config: IQLConfig, model: Model) -> None:
        super().__init__(config, model)
        if model.value_head.bias is not None:  # a user's head may have none
            model.value_head.bias.data += config.initial_value

    @classmethod
    def supports(cls, action_space: Space) -> bool:
        return isinstance(action_space, Discrete) or super().supports(action_space)

    def fit(self, demos: Demos) -> None:
        self.edges = Edges.of(sample(demos)) if self.config.edge_penalty else None

    @property
    def prepares(self) -> bool:
        return self.edges is not None or type(self).prepare is not IQL.prepare

    def prepare(self, episodes: Dataset) -> Dataset:
        if self.edges is None:
            return episodes
        costs = self.config.edge_penalty * self.edges.cost(episodes["new_obs"])
        return episodes.with_columns(rewards=episodes["rewards"] - costs)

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


@dataclass(frozen=True)
class Edges:
    """Keeps a policy inside its logs where the rewards are highest at their edge, and the logs show nothing beyond."""

    space: Space
    starts: np.ndarray
    """Where the tail starts, for each entry of the observation and then for its negative."""
    slopes: np.ndarray
    """By how much the tail's rewards exceed the mean, per standard deviation of the entry. 0 where they do not."""

    @classmethod
    def of(cls, logs: Dataset) -> Self:
        space, rewards = logs.observation_space, logs["rewards"].astype(np.float64)
        values = _both_ways(space, leaves(logs["new_obs"]))
        starts, outer, outermost, most = np.quantile(values, [1 - _TAIL, 0.98, 0.99, 1], axis=0)
        in_tail = values > starts
        gains = (rewards - rewards.mean()) @ in_tail / in_tail.sum(0).clip(min=1)
        # Nothing lies beyond a bound, or beyond a value at which the logs pile up, as a cosine does at 1.
        bounds = _both_ways(space, [np.stack(spaces.bounds(leaf)) for leaf in spaces.leaf_spaces(space)]).max(0)
        deviations = values.std(0).clip(min=1e-30)
        is_open = (most - outermost > (outermost - outer) / 2) & (bounds - most > 0.01 * deviations)
        return cls(space, starts, is_open * gains.clip(min=0) / deviations)

    def cost(self, obs: Tree) -> np.ndarray:
        """In the rewards' units. It is 0 outside the tails, and grows with the way into them."""
        return ((_both_ways(self.space, leaves(obs)) - self.starts) * self.slopes).max(1, initial=0)


def _both_ways(space: Space, columns: list[np.ndarray]) -> np.ndarray:
    parts = zip(spaces.leaf_spaces(space), columns)
    vectors = [x.reshape(len(x), -1) for leaf, x in parts if isinstance(leaf, Box) and not spaces.is_picture(leaf)]
    joined = np.hstack([np.zeros((len(columns[0]), 0)), *vectors])
    return np.hstack([joined, -joined])
