"""An actor with critics, learning from replay, and the trust region that keeps a skilled actor skilled.

A critic knows little of actions that it has not seen, and an actor that follows it there collapses. So a skilled
actor is tied to a frozen copy of itself, the anchor, by a rope that is paid out over the run:

policy loss = -Q(s, a) / rms(|dQ/du|) + |u - u_anchor|^2 / (2 * radius),  u = a / spread of the demonstrated actions

At its minimum the actor is `radius` from the anchor in root mean square, whatever the units of rewards and actions.
"""

from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor

from offline_rl.algorithms.config import Task
from offline_rl.algorithms.families.online import smoothing_for_cloning
from offline_rl.algorithms.families.q_learning import QLearning, QLearningConfig, action_correlation, has_sparse_rewards
from offline_rl.algorithms.families.replaying import Replaying
from offline_rl.algorithms.losses import proximal_loss
from offline_rl.algorithms.sources import ReplayConfig
from offline_rl.core import spaces
from offline_rl.core.batch import Batch
from offline_rl.core.errors import OfflineRLError
from offline_rl.core.options import Points
from offline_rl.core.schedules import value_at
from offline_rl.models.model import Model
from offline_rl.models.targets import Targets
from offline_rl.readers.demonstrations import sample
from offline_rl.readers.regression import PREDICTABLE, quick_clone

_UNKNOWN_SPREAD = 0.5  # of a policy from another run


class OffPolicyConfig(ReplayConfig, QLearningConfig):
    trust_radius: NonNegativeFloat | Points = 0.0
    """How far the actor may move from where it started, in `action_spread`: a constant or a schedule. 0 frees it."""
    action_spread: list[PositiveFloat] = Field(default=[])
    """The usual deviation of each action, as a fraction of half its range. Noise is shared out in proportion to it."""
    average_critics: bool = False
    """Take the twin critics' mean, in targets and for the actor. The lower one would talk down rare rewards."""

    def idle_options(self, task: Task) -> dict[str, str]:
        idle = super().idle_options(task) | self.model.idle_without_value()
        return idle | ({} if self.twin_q else {"average_critics": "twin_q is off"})


class OffPolicy(QLearning, Replaying):
    """An actor with critics and their targets, which learns from its own earlier steps and from demonstrated ones."""

    Config = OffPolicyConfig
    config: OffPolicyConfig
    spread: Tensor
    radius: Tensor
    scaled = Replaying.scaled
    take_reward_scale = Replaying.take_reward_scale
    reach = 1.0
    """A factor on the default `trust_radius`."""

    def __init__(self, config: OffPolicyConfig, model: Model, shared_encoder: bool = False) -> None:
        super().__init__(config, model, shared_encoder)
        if len(config.action_spread) not in (0, size := spaces.flat_size(model.action_space)):
            raise OfflineRLError(f"action_spread needs {size} numbers, one for each action.")
        self.register_buffer("spread", torch.tensor(config.action_spread or [1.0]), persistent=False)
        self.register_buffer("radius", torch.ones(()), persistent=False)
        self.anchor = Targets(model=model) if config.trust_radius else None

    @classmethod
    def defaults(cls, task: Task) -> dict[str, Any]:
        warm_up = cls.warm_up(task)
        return super().defaults(task) | {"critic_warmup_steps": warm_up + warm_up // 4 if task.starts_skilled else 0}

    @classmethod
    def skilled_recipe(cls, task: Task) -> dict[str, Any]:
        """Clone, then improve within the trust region. `docs/demonstrations.md` gives the reasons."""
        spread, correlation = action_spread(task), max(action_correlation(task), 0)
        recipe: dict[str, Any] = {"n_step": 5, "tau": 0.02, "actor_lr": 3e-4, "critic_layer_norm": len(spread) > 1}
        if task.demos is not None:
            recipe["imitation.clone_updates"] = 0 if task.initialized else min(4000, max(task.steps // 2, 1))
        if has_random_teacher(task):  # nothing to stay near, and its rewards mislead in a long window
            return recipe | {"n_step": 1}
        if len(spread) == 1:  # exploration covers one dimension
            return recipe
        # The more steps the critics have seen, the further they can be trusted.
        radii = [round(cls.reach * x, 2) for x in (0.7, 0.7 + 0.8 * max(task.steps / 30_000, 1))]
        recipe |= {"action_spread": spread, "trust_radius": [[0, radii[0]], [task.steps, radii[1]]]}
        recipe["final_lr_fraction"] = 0.0
        recipe["updates_per_step"] = float(np.clip(round(50_000 / task.steps, 2), 0.5, 1))
        if task.demos is not None:
            recipe |= {"imitation.observation_noise": smoothing_for_cloning(task), "n_step": 1 + round(9 * correlation)}
            recipe["demo_fraction"] = 0.25 if "rewards" in task.demos else 0.0
        return recipe | ({"average_critics": True, "actor_lr": 1e-4} if has_sparse_rewards(task) else {})

    def advance(self, steps: int) -> dict[str, float]:
        if self.anchor is None:
            return {}
        self.radius.fill_(radius := max(value_at(self.config.trust_radius, steps), 1e-3))
        return {"trust_radius": radius}

    def frozen_groups(self, steps: int, updates: int) -> set[str]:
        return {"policy"} if steps < self.config.critic_warmup_steps else super().frozen_groups(steps, updates)

    def rescale_values(self, factor: float) -> None:
        for critic in (self.critic, self.target_critic):
            for parameter in critic.critics.output.parameters():
                parameter.mul_(factor)

    def combined(self, values: Tensor) -> Tensor:
        return values.mean(0) if self.config.average_critics else super().combined(values)

    def followed_value(self, features: Tensor, actions: Tensor) -> Tensor:
        if not self.config.average_critics:
            return super().followed_value(features, actions)
        return self.critic(features.detach(), self.within_bounds(actions)).mean(0)

    def anchored_loss(self, batch: Batch, q: Tensor, actions: Tensor, modes: Tensor) -> tuple[Tensor, Tensor]:
        """The policy loss of the trust region, for the values `q` of `actions`. Also each step's distance."""
        assert self.anchor is not None
        unit = self.spread * self.critic.scale.half_range
        (slopes,) = torch.autograd.grad(batch.masked(q).sum(), actions, retain_graph=True)
        steepness = batch.mean((slopes * unit).square().sum(-1)).sqrt().clamp(min=1e-12)
        with torch.no_grad():
            start = self.anchor["model"].distribution(batch).mode()  # type: ignore[operator]
            start = self.model.action_angles[0].nearest(start, modes)
        moves = (modes - start) / unit
        losses = proximal_loss((slopes * actions).sum(-1) / steepness, moves, self.radius)
        return batch.mean(losses), batch.mean(moves.detach().square().sum(-1)).sqrt()


def has_random_teacher(task: Task) -> bool:
    """Whether states say next to nothing of its actions.

    Where it may have gone by pictures or by the past, its consecutive actions have to be unrelated too.
    """
    if task.demos is None:
        return False
    clone = quick_clone(sample(task.demos))
    if clone and clone.is_predictive:
        return False
    return bool(clone and not task.given.get("model.use_lstm")) or action_correlation(task) < 2 * PREDICTABLE


def action_spread(task: Task) -> list[float]:
    space = task.action_space
    assert isinstance(space, Box)
    if task.demos is None:
        return [_UNKNOWN_SPREAD] * space.shape[0]
    width = space.high.astype(float) - space.low
    actions = task.demos["actions"]
    usual = np.clip(actions, *np.quantile(actions, [0.001, 0.999], axis=0, method="nearest"))  # without glitches
    spread = usual.std(0, dtype=float) / np.where((width > 0) & (width < 1e9), width / 2, 1)
    return [float(f"{x:.3g}") for x in np.maximum(spread, 0.1 * spread.mean() or _UNKNOWN_SPREAD)]
