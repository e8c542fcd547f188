"""TD3+BC (Fujimoto and Gu 2021, eq. 5), with ReBRAC's additions as options (Tarasov et al. 2023, eq. 3 and 4).

y = r + discount * (min_i Q_target_i(s', a~) - critic_penalty * mean((a~ - a')^2))
policy loss = -alpha * mean(Q_1(s, pi(s))) / mean(|Q_1|) + mean((pi(s) - a)^2)
"""

from collections.abc import Collection
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import NonNegativeFloat, PositiveFloat

from offline_rl.algorithms import recipes
from offline_rl.algorithms.base import Objective
from offline_rl.algorithms.losses import action_distance
from offline_rl.algorithms.off_policy import OfflineCriticConfig, OffPolicy, at_successors, successors
from offline_rl.algorithms.sources import Source
from offline_rl.algorithms.td3 import SmoothingConfig, greedy_loss, target_actions
from offline_rl.core.batch import Batch
from offline_rl.data.dataset import Dataset


class TD3BCConfig(SmoothingConfig, OfflineCriticConfig):
    defaults: ClassVar[dict[str, Any]] = {"critic_layer_norm": True}
    recipes = recipes.TD3BC

    alpha: PositiveFloat = 10.0
    """The weight of the normalised Q-value in the actor's loss, where the squared error from the logged action has
    weight 1. Lower values keep the policy closer to the logs."""
    critic_penalty: NonNegativeFloat = 0.0
    """The weight of a penalty in the TD target on the squared distance between the target policy's next action and the
    logged one, as in ReBRAC. 0 turns it off."""


class TD3BC(OffPolicy):
    """TD3 with a behaviour cloning term (Fujimoto and Gu 2021), from logs with Box actions. Its name is `td3bc`.

    Args:
        config: The run's options.
        model: The actor.
        shared_encoder: Whether the critics read the actor's encoder instead of having their own.

    Example:
        ```python
        offline_rl.train("td3bc", demos="datasets/pendulum-noisy.parquet", steps=10_000, out="run")
        ```
    """

    Config = TD3BCConfig
    source = Source.LOGS
    config: TD3BCConfig
    columns = (*OffPolicy.columns, "next_actions", "has_next_action")

    def prepare(self, episodes: Dataset) -> Dataset:
        """Add the action that was logged where each step's n-step window ends, if the episode goes on that far."""
        ahead = np.arange(episodes.steps) + self.config.n_step
        known = ahead < np.repeat(episodes.offsets[1:], episodes.lengths)
        return episodes.with_columns(next_actions=episodes["actions"][ahead % episodes.steps], has_next_action=known)

    def losses(self, batch: Batch, wanted: Collection[str] = ("policy", "value")) -> Objective:
        config, scale, nearest = self.config, self.critic.scale, self.model.action_angles[0].nearest
        with torch.no_grad():
            following = successors(batch)
            next_actions = target_actions(self, following, config)
            targets = self.bootstrapped(batch, self.target_values(following, next_actions))
            if config.critic_penalty:
                chosen = at_successors(batch, next_actions)
                distance = action_distance(chosen, nearest(batch["next_actions"], chosen), scale.half_range)
                targets = targets - batch["discounts"] * config.critic_penalty * distance * batch["has_next_action"]
        features = self.critic.features(batch)
        q = self.critic(features, batch["actions"])
        losses = {"value": batch.mean((q - targets).square().sum(0))}
        metrics = {"critic_loss": losses["value"], "mean_q": batch.mean(q[0])}

        if "policy" in wanted:
            actions = self.model.distribution(batch).mode()
            cloning_error = batch.mean(action_distance(actions, nearest(batch["actions"], actions), scale.half_range))
            improving = greedy_loss(self, batch, features, actions, normalize=True)
            losses["policy"] = config.alpha * improving + cloning_error
            metrics |= {"actor_loss": losses["policy"], "imitation_loss": cloning_error}
        return Objective(losses, metrics)
