"""Executing a chunked policy one action at a time. `load_policy` and exports share these steps."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from offline_rl.core import spaces
from offline_rl.core.batch import Batch, Tree, leaves, with_leaves
from offline_rl.models import joins
from offline_rl.models.chunks import Chunks
from offline_rl.models.model import Model
from offline_rl.models.recurrent import State, select_state


class Progress(NamedTuple):
    """Where each episode stands: the first parts of the state. The past observations follow them."""

    step: Any
    """It wraps around, to stay exact in a float, but is 0 only at the start."""
    stride: Any
    has_plan: Any
    has_past: Any
    """Whether the stored observations are those of the steps just before."""
    actions: Any
    """Those of the present plan that are executed."""


def split(state: Any) -> tuple[Progress, State]:
    return Progress(*state[: len(Progress._fields)]), tuple(state[len(Progress._fields) :])


def stride_of(first_obs: list[Tensor], noises: int) -> Tensor:
    """The step at which an episode walks through the stored noises, hashed from its first observation.

    If all episodes shared one order, the luck of that one draw would decide how good the policy is. The hash is in
    integers, so that an export finds the same.
    """
    numbers = torch.cat([leaf[:, None].flatten(1) for leaf in first_obs], 1)
    digits = (numbers.clamp(-(2**30), 2**30) * 2**30).long() % noises
    return (digits.sum(1) % (noises - 1) + 1).float()


class ChunkActor:
    """A step is `observe`, which may plan, and then `execute`. The state starts as zeros.

    `observe` may be left out of a step at which nothing `looks`.
    """

    def __init__(self, model: Model) -> None:
        self.model, self.executed, self.config = model, model.head.executed, model.config.chunks
        self.has_pictures = any(model.preprocess.layouts)

    def initial_state(self) -> State:
        model, past = self.model, self.config.history - 1
        history = [(past, *leaf.shape) for leaf in spaces.leaf_spaces(model.preprocess.space)] if past else []
        shapes = Progress((), (), (), (), (self.executed, *model.head.shape))
        return tuple(torch.zeros(shape) for shape in (*shapes, *history))

    def steps_to_plan(self, step: Any) -> Any:
        return (self.executed - step % self.executed) % self.executed

    def is_due(self, step: Any) -> Any:
        return step % self.executed == 0

    def looks(self, step: Any) -> Any:
        """Whether the observation is needed. Pictures are dear, so only those that the next plan sees are taken in."""
        return self.steps_to_plan(step) < (self.config.history if self.has_pictures else self.executed)

    def observe(self, obs: Tree, state: State, plans: bool, explore: bool = False) -> tuple[State, Batch]:
        """The state with this observation in its past, and what was decided: the past and the noise of any new plan.

        `plans` may be off where no plan is due.
        """
        now, past = split(state)
        seen = self._seen(obs, state)
        is_due, noise = self.is_due(now.step), self._noise(now)
        if plans:
            stride = torch.where(now.step > 0, now.stride, stride_of(leaves(seen["obs"]), len(self.model.head.noises)))
            plan, noise = self._sampled(seen, torch.randn_like(noise) if explore else noise)
            (actions,) = select_state(is_due, (self._joined(now, plan[:, : self.executed]),), (now.actions,))
            now = now._replace(stride=stride, has_plan=torch.where(is_due, 1.0, now.has_plan), actions=actions)
        if past:
            frames = zip(leaves(seen["obs"]), leaves(seen["past_obs"]))
            past = tuple(torch.cat([newest[:, None], older[:, :-1]], 1) for newest, older in frames)
        executed_noise = noise[:, : self.executed * math.prod(self.model.head.shape)]
        decided = Batch(seen.without("obs"), begins_plan=is_due, noise=executed_noise)
        return (*now._replace(has_past=torch.ones_like(now.step)), *past), decided

    def execute(self, state: State) -> tuple[Tensor, State]:
        """The actions that are due, and the state of the next step."""
        now, past = split(state)
        actions = _at_steps(now.actions, (now.step % self.executed)[:, None])[:, 0]
        step = now.step % (self.executed * len(self.model.head.noises)) + 1
        return actions, (*now._replace(step=step), *past)

    def plan(self, obs: Tree, state: State) -> Tensor:
        """`[B, length, ...]` from this step on: what is left to execute, and then a plan from this observation."""
        now, _ = split(state)
        plan, _ = self._sampled(self._seen(obs, state), self._noise(now))
        steps, left = torch.arange(self.config.length, device=plan.device), self.steps_to_plan(now.step)[:, None]
        later = self._joined(now, _at_steps(plan, (steps + left).clamp(max=self.config.length - 1)))
        return _at_steps(torch.cat([now.actions, later], 1), steps + self.executed - left)

    def without_plan(self, state: Any) -> Any:
        """A state, in arrays or tensors, whose next step plans afresh."""
        now, past = split(state)
        return (*now._replace(step=now.step + self.steps_to_plan(now.step), has_plan=0 * now.has_plan), *past)

    def without_past(self, state: State) -> State:
        """The state after a step that left out `observe`."""
        now, past = split(state)
        return (*now._replace(has_past=0 * now.has_past), *past)

    def _seen(self, obs: Tree, state: State) -> Batch:
        """Without a past, as at the start of an episode, nothing has moved."""
        now, past = split(state)
        newest = [leaf.float() for leaf in leaves(self.model.preprocess.shrunk(obs))]
        seen = Batch(obs=with_leaves(obs, iter(newest)))
        if past:
            still = tuple(x[:, None].expand_as(old) for x, old in zip(newest, past))
            seen["past_obs"] = with_leaves(obs, iter(select_state(now.has_past > 0, past, still)))
        return seen

    def _noise(self, now: Progress) -> Tensor:
        noises = self.model.head.noises
        return noises.index_select(0, now.step.long() // self.executed * now.stride.long() % len(noises))

    def _sampled(self, seen: Batch, noise: Tensor) -> tuple[Tensor, Tensor]:
        """A plan, and the noise that it started from."""
        chunks = self.model.distribution(seen)
        assert isinstance(chunks, Chunks)
        return chunks.plan(noise := chunks.steered(noise)), noise

    def _joined(self, now: Progress, plan: Tensor) -> Tensor:
        if not self.config.smooth or self.executed < joins.SHORTEST:
            return plan
        joined = joins.joined(now.actions, plan, self.model.action_angles[0], self.model.head.gaps)
        return select_state(now.has_plan > 0, (joined,), (plan,))[0]


def _at_steps(plans: Tensor, steps: Tensor) -> Tensor:
    """Each plan's actions at its own `steps`, `[B, T]`."""
    index = steps.long().reshape(*steps.shape, *[1] * (plans.ndim - 2))
    return plans.gather(1, index.expand(-1, -1, *plans.shape[2:]))
