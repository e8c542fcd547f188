"""Executing a chunked policy one action at a time. `load_policy` and exports share this step."""

import math
from typing import Any

import torch
from torch import Tensor

from offline_rl.core import spaces
from offline_rl.core.batch import Batch, Tree, leaves, with_leaves
from offline_rl.models.chunks import Chunks
from offline_rl.models.model import Model
from offline_rl.models.recurrent import State, select_state


def stride_of(first_obs: list[Tensor], noises: int) -> Tensor:
    """The step at which an episode walks through the stored noises, hashed from its first observation.

    If all episodes shared one order, the luck of that one draw would decide how good the policy is. The hash is in
    integers, so that an export finds the same.
    """
    digits = (torch.cat([leaf.flatten(1) for leaf in first_obs], 1).clamp(-(2**30), 2**30) * 2**30).long() % noises
    return (digits.sum(1) % (noises - 1) + 1).float()


class ChunkActor:
    """The state starts as zeros. It holds the step count, the `stride_of` the episode, queued actions and the past."""

    def __init__(self, model: Model) -> None:
        self.model, self.executed = model, model.head.executed

    def initial_state(self) -> State:
        model, past = self.model, self.model.config.chunks.history - 1
        history = [(past, *leaf.shape) for leaf in spaces.leaf_spaces(model.observation_space)] if past else []
        return tuple(torch.zeros(shape) for shape in ((), (), (self.executed, *model.head.shape), *history))

    def is_due(self, count: Any) -> Any:
        return count % self.executed == 0

    def __call__(
        self, obs: Tree, state: State, explore: bool = False, plans: bool = True
    ) -> tuple[Tensor, State, Batch]:
        """The actions, the next state, and what was decided: whether a plan began, and from which past and noise.

        `plans` may be off where no plan is due. An export cannot branch, and so plans at every step.
        """
        count, stride, queue, *past = state
        newest = [leaf.float()[:, None] for leaf in leaves(obs)]
        past = list(select_state(count > 0, tuple(past), tuple(x.expand_as(old) for x, old in zip(newest, past))))
        seen = Batch(past_obs=with_leaves(obs, iter(past))) if past else Batch()
        is_due, noises = self.is_due(count), self.model.head.noises
        noise = noises.index_select(0, count.long() // self.executed * stride.long() % len(noises))
        if plans:
            stride = torch.where(count > 0, stride, stride_of(newest, len(noises)))
            chunks = self.model.distribution(Batch(seen, obs=obs))
            assert isinstance(chunks, Chunks)
            noise = chunks.steered(torch.randn_like(noise) if explore else noise)
            (queue,) = select_state(is_due, (chunks.plan(noise)[:, : self.executed],), (queue,))
        past = [torch.cat([x, old[:, :-1]], 1) for x, old in zip(newest, past)]
        period = self.executed * len(noises)  # wrapping keeps the count exact in a float
        state = (count % period + 1, stride, torch.cat([queue[:, 1:], queue[:, :1]], 1), *past)
        return queue[:, 0], state, Batch(seen, begins_plan=is_due, noise=noise[:, : math.prod(queue.shape[1:])])
