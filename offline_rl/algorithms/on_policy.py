"""The base of PPO and A3C: a policy with a state-value critic, schedules, and the advantages of collected steps."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator
from torch import Tensor

from offline_rl.acting.collector import fragment_ends
from offline_rl.algorithms.base import Algorithm, ParameterGroup, Weights, excluding, same_shapes
from offline_rl.algorithms.bc import cloning
from offline_rl.algorithms.config import OnlineConfig, idle_if
from offline_rl.algorithms.sources import Source
from offline_rl.algorithms.task import Task
from offline_rl.core.arrays import like
from offline_rl.core.batch import Batch, Tree, tree_map
from offline_rl.core.options import Fraction, Points
from offline_rl.core.returns import advantages_and_targets, discounted_sums
from offline_rl.core.schedules import decayed, value_at
from offline_rl.models.model import Losses, Model, ModelOutput, overrides_forward
from offline_rl.models.preprocessing import CLIP, RunningMoments
from offline_rl.readers.open_episodes import OpenEpisodes
from offline_rl.readers.tensors import gather, to_numpy, to_tensors

_CACHED_ROWS = 2048  # a CPU takes a larger batch faster in parts, whose activations stay in its cache


class OnPolicyConfig(OnlineConfig):
    defaults: ClassVar[dict[str, Any]] = {"num_envs": 8}

    lr: PositiveFloat = 1e-3
    """The initial learning rate of the policy."""
    vf_lr: PositiveFloat = 1e-3
    """The initial learning rate of the value function, if it has a network of its own."""
    final_lr_fraction: Fraction = 0.0
    """The learning rates decay linearly over the run, to this fraction of their initial values. 1 keeps them
    constant."""
    lr_schedule: Points = Field(default=[])
    """A schedule `[[step, rate], ...]` for the policy's learning rate, which replaces `lr` and its decay. An empty list
    means no schedule."""
    grad_clip: NonNegativeFloat = 0.5
    """The largest norm of each optimizer's gradient. Larger gradients are scaled down. 0 turns clipping off."""
    use_critic: bool = True
    """Learn a value function, as the baseline of the advantages and to bootstrap unfinished episodes. Turning it off
    also needs `use_gae=false`."""
    use_gae: bool = True
    """Compute advantages by generalised advantage estimation (GAE). Otherwise they come from the discounted returns."""
    lambda_: Fraction = Field(default=0.95, alias="lambda")
    """The lambda of generalised advantage estimation. 0 gives one-step TD errors, and 1 gives full returns."""
    vf_loss_coeff: NonNegativeFloat = 1.0
    """The weight of the value loss. It matters only if the value function shares layers with the policy."""
    entropy_coeff: NonNegativeFloat = 0.0
    """The weight of the bonus for the policy's entropy. 0 turns the bonus off."""
    entropy_coeff_schedule: Points = Field(default=[])
    """A schedule `[[step, weight], ...]` for the entropy bonus, which replaces `entropy_coeff`. An empty list means no
    schedule."""
    standardize_advantages: bool = False
    """Scale the advantages of each collected batch to mean 0 and standard deviation 1."""
    normalize_rewards: bool = True
    """Divide rewards by the running standard deviation of the discounted return. Reported returns are not affected."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.use_gae and not self.use_critic:
            raise ValueError("use_gae needs a critic, so set use_gae=false along with use_critic=false")
        if self.model.action_distribution in ("deterministic", "squashed"):
            raise ValueError("a policy gradient needs model.action_distribution to be gaussian, mixture or beta")
        return self

    def idle_options(self, task: Task) -> dict[str, str]:
        idle = super().idle_options(task) | {"imitation.use_rewards": "values are learned from rollouts alone"}
        idle |= idle_if(self.lr_schedule, "lr_schedule is set", "lr")
        idle |= idle_if(self.entropy_coeff_schedule, "entropy_coeff_schedule is set", "entropy_coeff")
        idle |= idle_if(not self.use_gae, "use_gae is off", "lambda")
        idle |= idle_if(self.lambda_ == 1 and self.use_critic, "lambda is 1", "use_gae")
        if self.model.chunks.steered:
            idle["model.vf_share_layers"] = "a steered policy's critic has its own layers"
        if self.model.vf_share_layers or not self.use_critic or overrides_forward(self.model):
            idle |= dict.fromkeys(("vf_lr", "critic_warmup_steps"), "no critic has a network of its own")
            idle |= idle_if(self.lr_schedule, "lr_schedule is set", "final_lr_fraction")
        elif self.vf_loss_coeff and self.model.replaced_part != "model":
            idle["vf_loss_coeff"] = "Adam cancels the scale of a separate critic's loss. Set vf_lr instead"
        if not self.use_critic:
            idle |= self.model.idle_without_value() | {"vf_loss_coeff": "use_critic is off"}
        if task.demos is None and self.model.replaced_part != "model":
            idle["model.burn_in"] = "rollouts start from the state that was stored while acting"
        return idle


class OnPolicy(Algorithm):
    """The base class of PPO and A3C: a policy and a value function that learn from freshly collected steps.

    It adds the columns `advantages`, `value_targets`, `action_logp` and `action_dist_inputs` to each batch, so a
    subclass only has to write `losses`. Images are shifted once, in `postprocess`, so that the old and the new policy
    see the same ones.

    Args:
        config: The run's options.
        model: The policy and the value function to train.

    Example:
        ```python
        from offline_rl.algorithms import PPO, Objective, OnPolicy


        class ActorCritic(OnPolicy):
            Config = PPO.Config

            def losses(self, batch, wanted=()):
                distribution, value, _, _ = self.model(batch)
                policy_loss = -batch.mean(distribution.log_prob(batch["actions"]) * batch["advantages"])
                value_loss = batch.mean((value - batch["value_targets"]).square())
                return Objective(self.by_group(policy_loss, value_loss), {})


        offline_rl.train(ActorCritic, env="CartPole-v1", steps=20_000, out="run")
        ```
    """

    source = Source.ROLLOUTS
    columns = ("obs", "actions", "action_logp", "action_dist_inputs", "advantages", "value_targets", "past_obs")
    config: OnPolicyConfig
    entropy_coeff: Tensor

    def __init__(self, config: OnPolicyConfig, model: Model) -> None:
        super().__init__(config, model)
        self.separate_critic = model.has_separate_value and config.use_critic
        self.return_moments = RunningMoments()
        self._return_so_far = OpenEpisodes(float)
        self.register_buffer("entropy_coeff", torch.tensor(config.entropy_coeff), persistent=False)
        self.has_entropy_bonus = bool(config.entropy_coeff or config.entropy_coeff_schedule)

    @classmethod
    def pretraining(cls, config: Any, model: Model) -> tuple[Algorithm, int] | None:
        return cloning(config, model)

    def parameter_groups(self) -> dict[str, ParameterGroup]:
        value = self.model.value_parameters() if self.separate_critic else []
        groups = {"policy": excluding(self.model.parameters(), value), "value": value}
        return {name: ParameterGroup(group, self.config.grad_clip, 1e-5) for name, group in groups.items() if group}

    def by_group(self, policy_loss: Tensor, value_loss: Tensor) -> Losses:
        """Assign the two losses to the parameter groups.

        Args:
            policy_loss: The loss of the policy.
            value_loss: The loss of the value function.

        Returns:
            The losses under "policy" and "value", or their sum under "policy" if the two share a network.
        """
        if self.separate_critic:
            return {"policy": policy_loss, "value": value_loss}
        return {"policy": policy_loss + value_loss}

    def learning_rates(self, steps: int, total_steps: int) -> dict[str, float]:
        config = self.config
        policy, value = (decayed(x, config.final_lr_fraction, steps, total_steps) for x in (config.lr, config.vf_lr))
        return {"policy": value_at(config.lr_schedule or policy, steps), "value": value}

    def advance(self, steps: int) -> dict[str, float]:
        coeff = value_at(self.config.entropy_coeff_schedule or self.config.entropy_coeff, steps)
        self.entropy_coeff.fill_(coeff)
        return {"entropy_coeff": coeff}

    def frozen_groups(self, steps: int, updates: int) -> set[str]:
        return {"policy"} if self.separate_critic and steps < self.config.critic_warmup_steps else set()

    def take_critic(self, weights: Weights, earlier: Mapping[str, Any]) -> bool:
        saved, own = (
            {k: x for k, x in each.items() if k.startswith("value_")}
            for each in (weights["model"], self.model.state_dict())
        )
        if fits := "return_moments" in weights and same_shapes(saved, own):
            self.model.load_state_dict(saved, strict=False)
            self.return_moments.load_state_dict(weights["return_moments"])
        return fits

    def outputs(self, batch: Batch) -> ModelOutput:
        """With the distribution that the gradient is taken of, which for a chunked policy is that of its noise."""
        outputs = self.model(batch)
        steering = getattr(outputs.distribution, "steering", None)
        return outputs._replace(distribution=steering) if steering else outputs

    def loss_scale(self, batch: Batch) -> Tensor | float | None:
        """The factor by which the losses exceed means over steps, if they do."""
        return None

    def ends_round(self, metrics: Mapping[str, Any]) -> bool:
        """Whether the update that gave these metrics was the last on the present rollouts."""
        return False

    def after_round(self, steps: int, updates: Sequence[Mapping[str, Any]]) -> dict[str, float]:
        """Given the metrics of each update on the present rollouts. Gives values for the log."""
        return {}

    def observe(self, batch: Batch) -> None:
        """Take collected rewards into the scale that `postprocess` divides by."""
        if not self.config.normalize_rewards:
            return
        gamma, ids, lasts = self.config.gamma, batch["eps_id"], fragment_ends(batch)
        firsts, rewards = np.roll(lasts, 1), batch["rewards"].astype(float)
        rewards[firsts] += gamma * self._return_so_far.pop(ids[firsts], 0.0)
        returns = discounted_sums(rewards[::-1], np.where(firsts, 0, gamma)[::-1])[::-1]
        goes_on = lasts & ~(batch["terminateds"] | batch["truncateds"])
        self._return_so_far.add(ids[goes_on], returns[goes_on])
        self.return_moments.update(returns)

    @torch.no_grad()
    def postprocess(self, batch: Batch) -> Batch:
        """Add to collected steps what the model that acted says of them, and their advantages.

        One pass over all rows gives the same numbers as a pass per step would, at a fraction of the cost.
        """
        config, device = self.config, self.model.device
        steps = self.model.augmented(to_tensors(batch, device))
        logps, inputs, value, state = self._assessed(steps)
        values = to_numpy(value) if config.use_critic else np.zeros(batch.count, np.float32)
        cuts, next_values = fragment_ends(batch), np.roll(values, -1)
        if config.use_critic:
            names = {"new_obs": "obs", "new_past_obs": "past_obs", "actions": "prev_actions", "rewards": "prev_rewards"}
            following = Batch({new: steps[old] for old, new in names.items() if old in steps})
            next_values[cuts] = to_numpy(self.model(*gather((following, state), np.flatnonzero(cuts), device)).value)
        rewards = batch["rewards"]
        if config.normalize_rewards:
            deviation = float(self.return_moments.variance.sqrt()) if self.return_moments.count else abs(rewards).max()
            rewards = np.clip(rewards / (deviation + 1e-8), -CLIP, CLIP)
        gamma, decay = config.gamma ** (config.model.chunks.executed or 1), config.lambda_ if config.use_gae else 1.0
        ends = batch["terminateds"]
        advantages, targets = advantages_and_targets(rewards, values, next_values, ends, cuts, gamma, decay)
        if config.standardize_advantages:
            advantages = (advantages - advantages.mean()) / max(advantages.std(), 1e-4)
        return Batch(
            batch,
            obs=tree_map(like, steps["obs"], batch["obs"]) if config.model.random_shift else batch["obs"],
            action_logp=to_numpy(logps),
            action_dist_inputs=to_numpy(inputs),
            vf_preds=values,
            advantages=advantages,
            value_targets=targets if config.use_critic else np.zeros_like(targets),
        )

    def _assessed(self, steps: Batch) -> tuple[Tensor, Tree, Tensor, Tree]:
        """Each action's log-probability, the inputs of its distribution, the value and the next state."""

        def assessed(part: Batch) -> Tree:
            distribution, value, state, _ = self.outputs(part)
            return distribution.log_prob(part["actions"]), distribution.inputs, value, tuple(state)

        if steps.count <= _CACHED_ROWS or self.model.device.type != "cpu":
            return assessed(steps)
        parts = (steps.rows(slice(start, start + _CACHED_ROWS)) for start in range(0, steps.count, _CACHED_ROWS))
        return tree_map(lambda *columns: torch.cat(columns), *map(assessed, parts))


def explained_variance(batch: Batch, values: Tensor) -> Tensor:
    """`1 - Var(target - V) / Var(target)`, at least -1, without padding, and 0 for constant targets."""
    targets = batch["value_targets"]
    residual, total = (batch.mean((x - batch.mean(x)).square()) for x in (targets - values.detach(), targets))
    return (1 - residual / total.clamp(min=1e-12)).clamp(min=-1) * (total > 1e-12)
