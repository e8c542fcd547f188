"""Proximal policy optimisation (Schulman et al. 2017, eq. 7 to 9).

ratio = pi(a | s) / pi_old(a | s)
policy loss = mean(-min(ratio * A, clip(ratio) * A) - entropy_coeff * H + kl_coeff * KL(pi_old || pi))
value loss = vf_loss_coeff * mean((V - target)^2)
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch
from pydantic import NonNegativeFloat, PositiveFloat, model_validator
from torch import Tensor

from offline_rl.acting.collector import fragment_ends
from offline_rl.algorithms import recipes
from offline_rl.algorithms.base import Objective
from offline_rl.algorithms.config import idle_if
from offline_rl.algorithms.losses import clipped_surrogate, sampled_kl
from offline_rl.algorithms.on_policy import OnPolicy, OnPolicyConfig, explained_variance
from offline_rl.algorithms.sources import RolloutsConfig
from offline_rl.algorithms.task import Task
from offline_rl.core.batch import Batch, take, tree_map
from offline_rl.models.model import Model


class PPOConfig(RolloutsConfig, OnPolicyConfig):
    defaults: ClassVar[dict[str, Any]] = {"standardize_advantages": True}
    recipes = recipes.PPO
    learns_chunks = True

    clip_param: PositiveFloat = 0.2
    """The clipping range of the surrogate objective. The ratio of new to old action probabilities is clipped to `[1 -
    clip_param, 1 + clip_param]`."""
    vf_clip_param: NonNegativeFloat = 0.0
    """The upper limit of each step's squared value error. Larger errors give no gradient. 0 turns the limit off."""
    kl_stop: NonNegativeFloat = 0.1
    """End a round of updates early once the KL divergence from the policy that collected the batch exceeds this value.
    0 turns early stopping off."""
    kl_coeff: NonNegativeFloat = 0.0
    """The initial weight of the penalty on the KL divergence from the policy that collected the batch. The weight then
    adapts toward `kl_target`. 0 turns the penalty off."""
    kl_target: PositiveFloat = 0.01
    """The KL divergence per round of updates that the adaptive penalty of `kl_coeff` aims for."""

    @model_validator(mode="after")
    def _check_chunks(self) -> Self:
        if self.model.chunks.length and not self.model.chunks.steered:
            raise ValueError("ppo can only steer a chunked policy. Train one with flow, and give it as --init")
        if self.model.chunks.steered and (self.imitation.weight or self.imitation.clone_updates):
            raise ValueError("a steered policy is frozen, so leave imitation.weight and imitation.clone_updates at 0")
        return self

    @classmethod
    def inherited(cls, earlier: Mapping[str, Any]) -> dict[str, Any]:
        """A chunked policy has no likelihood to take a gradient of, so it is frozen and steered."""
        options = super().inherited(earlier)
        steered = {"model.chunks.steered": True, "model.random_shift": 0.0}
        return options | steered if "model.chunks.length" in options else options

    def idle_options(self, task: Task) -> dict[str, str]:
        idle = super().idle_options(task) | idle_if(not self.kl_coeff, "kl_coeff is 0", "kl_target")
        idle |= idle_if(not (self.use_critic and self.vf_loss_coeff), "there is no value loss", "vf_clip_param")
        is_one_update = self.num_sgd_iter == 1 and self.sgd_minibatch_size >= self.train_batch_size
        return idle | idle_if(is_one_update, "each batch makes only one update", "clip_param", "kl_stop")


class PPO(OnPolicy):
    """Proximal policy optimisation (Schulman et al. 2017), for any action space. Its name is `ppo`.

    Args:
        config: The run's options.
        model: The policy and the value function to train.

    Example:
        ```python
        offline_rl.train("ppo", env="CartPole-v1", steps=50_000, out="run")
        ```
    """

    Config = PPOConfig
    steering_metrics = ("kl",)
    config: PPOConfig
    kl_coeff: Tensor

    def __init__(self, config: PPOConfig, model: Model) -> None:
        super().__init__(config, model)
        self.register_buffer("kl_coeff", torch.tensor(config.kl_coeff))

    def postprocess(self, batch: Batch) -> Batch:
        if not self.config.model.chunks.steered:
            return super().postprocess(batch)
        return super().postprocess(decisions(batch)) if batch["begins_plan"].any() else Batch()

    def losses(self, batch: Batch, wanted: Collection[str] = ()) -> Objective:
        config = self.config
        distribution, value, _, _ = self.outputs(batch)

        log_ratio = batch.masked(distribution.log_prob(batch["actions"]) - batch["action_logp"])
        ratio = log_ratio.exp()
        loss = policy_loss = -batch.mean(clipped_surrogate(ratio, batch["advantages"], config.clip_param))

        with torch.set_grad_enabled(self.has_entropy_bonus and torch.is_grad_enabled()):
            entropy = batch.mean(distribution.entropy())
        if self.has_entropy_bonus:
            loss = loss - self.entropy_coeff * entropy
        if config.kl_coeff:
            kl = batch.mean(distribution.with_inputs(batch["action_dist_inputs"]).kl(distribution))
            loss = loss + self.kl_coeff * kl
        else:  # estimated from the actions taken, which is enough for stopping early
            kl = batch.mean(sampled_kl(ratio.detach(), log_ratio.detach()))

        errors = (value - batch["value_targets"]).square()
        if config.vf_clip_param:
            errors = errors.clamp(max=config.vf_clip_param)
        vf_loss = batch.mean(errors) if config.use_critic else torch.zeros_like(loss)
        value_loss = config.vf_loss_coeff * vf_loss

        metrics = {"policy_loss": policy_loss, "vf_loss": vf_loss, "entropy": entropy, "kl": kl}
        metrics |= {"total_loss": loss + value_loss, "vf_explained_var": explained_variance(batch, value)}
        return Objective(self.by_group(loss, value_loss), metrics)

    def ends_round(self, metrics: Mapping[str, Any]) -> bool:
        return bool(self.config.kl_stop) and float(metrics["kl"]) > self.config.kl_stop

    def after_round(self, steps: int, updates: Sequence[Mapping[str, Any]]) -> dict[str, float]:
        if updates and self.config.kl_coeff and "policy" not in self.frozen_groups(steps, 0):
            kl = float(torch.stack([metrics["kl"] for metrics in updates]).mean())
            if kl > 2 * self.config.kl_target:
                self.kl_coeff *= 1.5
            elif kl < 0.5 * self.config.kl_target:
                self.kl_coeff *= 0.5
        return {"cur_kl_coeff": float(self.kl_coeff)}


def decisions(steps: Batch) -> Batch:
    """One row for each plan that began in these steps: its starting noise as the action, its rewards and outcome."""
    firsts = np.flatnonzero(steps["begins_plan"] | np.roll(fragment_ends(steps), 1))
    lasts, rewards = np.append(firsts[1:], steps.count) - 1, np.add.reduceat(steps["rewards"], firsts)
    is_whole = steps["begins_plan"][firsts]  # the others began before these steps
    start, end = steps.without("state_in").rows(firsts[is_whole]), steps.rows(lasts[is_whole])
    outcome = end.select("new_obs", "terminateds", "truncateds")
    decided = Batch(start, **outcome, actions=start["noise"], rewards=rewards[is_whole])
    if "past_obs" in steps:
        newest, older = take(end["obs"], (slice(None), None)), take(end["past_obs"], (slice(None), slice(-1)))
        decided["new_past_obs"] = tree_map(lambda *parts: np.concatenate(parts, 1), newest, older)
    return decided
