"""A policy's value by rollouts in a model of the process, with an allowance for where that model may be wrong.

The members of an ensemble agree on most of their mistakes, so their spread is the least part of the interval. Each
step outside the logs counts against the estimate too, and so does the model's error on the logs' own policy.
"""

import copy
import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from offline_rl.acting.evaluation import student_quantile
from offline_rl.acting.model_policy import ModelPolicy
from offline_rl.acting.policy import Actor, Agent, Memory
from offline_rl.core import spaces
from offline_rl.core.batch import Batch, Tree, concatenate, take
from offline_rl.core.seeding import borrowed_globals
from offline_rl.data.dataset import Dataset
from offline_rl.estimation.estimate import Estimate, Unsupported
from offline_rl.estimation.logged import asking, seen_by
from offline_rl.models.model import Model
from offline_rl.readers.tensors import to_numpy
from offline_rl.world.process import Act, Process, Rollout
from offline_rl.world.transitions import entry_names, flat, structured

_MEMBERS = 5
_IMAGINED_STEPS = 30_000  # for each member
_LONGEST, _NEGLIGIBLE = 1000, 0.03
_CHARGE = 0.6  # of the rewards' deviation, for a step that lies outside the logs by their own radius
_TOO_FAR = 2.0
_CREDIT = 0.75  # of a gain, at best: a policy that was trained in one model finds faults that others share
_REPLAYED, _REPEATS = 100, 4


class Imagined(NamedTuple):
    rollout: Rollout
    returns: np.ndarray
    """`[members, starts]`."""
    excess: float
    """The discounted sum of how far its steps lie outside the logs."""
    duration: float
    """The discounted number of its steps."""


class Replay(NamedTuple):
    starts: Tensor
    steps: Tensor
    """`[time, starts]` of the logged steps that follow."""
    obs: Tensor
    """`[time, rollouts, starts, sensors]`, with the first one."""


class Simulator:
    def __init__(self, logs: Dataset, gamma: float, limit: int | None, seed: int) -> None:
        self.logs, self.gamma, self.limit, self.seed = logs, gamma, limit or math.inf, seed
        with borrowed_globals(seed):
            self.process = process = Process(logs, gamma, members=_MEMBERS)
        reach = math.inf if gamma == 1 else math.ceil(math.log(_NEGLIGIBLE) / math.log(max(gamma, _NEGLIGIBLE)))
        lifetime = 1 if not process.data.goes_on.any() else 3 * int(logs.lengths.max()) if process.endings else math.inf
        self.horizon = int(min(self.limit, reach, lifetime, _LONGEST))
        count = min(max(_IMAGINED_STEPS // self.horizon, 40), 20 * logs.episodes + 40)
        self.episodes = np.resize(np.random.default_rng(seed).permutation(logs.episodes), count)
        """Those from whose first steps the rollouts start."""

    def estimate(self, imagined: Imagined, logged: Estimate | None, is_in_sample: bool) -> Estimate:
        if logged is None:
            raise Unsupported("The logs' own value is unknown, so nothing shows whether the model is right.")
        excess = max(imagined.excess - self.of_logs.excess, 0)
        if excess > _TOO_FAR * imagined.duration:
            raise Unsupported(
                "In the model, the policy goes far beyond the logged states or actions, where the logs do not show "
                "what follows. It takes logs that go there."
            )
        by_member, visits = imagined.returns.mean(1), np.bincount(self.episodes)
        value, disagreement = float(by_member.mean()), float(by_member.std(ddof=1))
        influence = np.zeros(self.logs.steps)
        deviations = (imagined.returns.mean(0) - value) / visits[self.episodes] / np.count_nonzero(visits)
        np.add.at(influence, self.logs.offsets[self.episodes], deviations)
        charge, bias = _CHARGE * self.process.reward_unit * excess, float(self.of_logs.returns.mean()) - logged.value
        unproven = (value - logged.value) * (1 - _CREDIT * self.process.confidence)
        return Estimate(
            value,
            influence,
            model_error=student_quantile(_MEMBERS - 1) * disagreement / _MEMBERS**0.5,
            optimism=max(charge, unproven) + max(bias, 0) + disagreement * is_in_sample,
            pessimism=charge + max(-bias, 0),
        )

    @cached_property
    def of_logs(self) -> Imagined:
        """The logged policy, as its clone with the logged exploration."""
        return self._imagine(lambda _, states: self.process.actions.sample(states))

    def play(self, policy: Model | Actor, stochastic: bool = False) -> Imagined:
        return self._imagine(self._deployed(policy, stochastic))

    @torch.no_grad()
    def _imagine(self, act: Act) -> Imagined:
        """Every policy meets the same starts and the same noise."""
        with borrowed_globals(self.seed):
            rollout = self.process.rollout(
                act, self.process.data.firsts[self.episodes].expand(_MEMBERS, -1), self.horizon
            )
        weights = rollout.alive.double() * self.gamma ** torch.arange(self.horizon).double()[:, None, None]
        last = slice(-max(self.horizon // 10, 1), None)
        # What lies beyond the horizon is taken to go on as the last steps did.
        going_on = self.gamma * (
            rollout.survives[last].mean(0).double() if self.process.endings else weights.new_ones(())
        )
        left = self.limit - self.horizon
        further = torch.where(going_on < 1, going_on * (1 - going_on**left) / (1 - going_on), left)
        if not further.isfinite().all():
            raise Unsupported("The policy's episodes may never end, which leaves no finite return. Lower --gamma.")
        weights[last] += weights[-1] * further / len(weights[last])
        sums = [(weights * column).sum(0) for column in (rollout.rewards, rollout.excess, 1)]
        return Imagined(rollout, sums[0].numpy(), float(sums[1].mean()), float(sums[2].mean()))

    def _deployed(self, policy: Model | Actor, stochastic: bool) -> Act:
        logs, count = self.logs, _MEMBERS * len(self.episodes)
        if isinstance(policy, Model | Agent):
            if policy.needs_reward if isinstance(policy, Agent) else policy.config.lstm_use_prev_reward:
                raise Unsupported("The policy reads the previous reward, which rollouts work out only afterwards.")
            deployed = ModelPolicy(policy, self.seed) if isinstance(policy, Model) else policy.policy
            memory = Memory(deployed, logs.action_space, count)

            def answer(obs: Tree) -> Tree:
                actions, state, _ = deployed.compute_actions(Batch(memory.previous, obs=obs), memory.state, stochastic)
                memory.advance(state, actions, np.zeros(count))
                return actions
        else:
            askers = [asking(each, logs) for each in _one_for_each_rollout(policy, count)]

            def answer(obs: Tree) -> Tree:
                return concatenate([ask(take(obs, row)) for row, ask in enumerate(askers)])

        def act(obs: Tensor, _: Tensor) -> Tensor:
            seen = to_numpy(structured(logs.observation_space, obs.flatten(0, 1).clone()))
            actions = spaces.clip(logs.action_space, answer(seen_by(policy, seen)))
            return flat(logs.action_space, actions).unflatten(0, obs.shape[:2])

        return act

    @cached_property
    @torch.no_grad()
    def replay(self) -> Replay:
        """Rollouts under the logged actions, from steps that the model was not fitted to."""
        data = self.process.data
        length = min(self.horizon, _REPLAYED, int(data.left[data.steps(held_out=True)].float().quantile(0.75)))
        with borrowed_globals(self.seed):
            starts = data.steps(data.left >= length, held_out=True, most=40)
            steps = starts + torch.arange(length)[:, None]
            actions = iter(data.actions[steps].repeat(1, _REPEATS, 1))
            tiled = starts.repeat(_REPEATS).expand(_MEMBERS, -1)
            obs = self.process.rollout(lambda *_: next(actions).expand(_MEMBERS, -1, -1), tiled, length).obs
        return Replay(starts, steps, obs.reshape(length + 1, -1, *data.obs[starts].shape))

    def accuracy(self) -> dict[str, Any]:
        """Each sensor's mean absolute error after some numbers of steps, beside its deviation in the logs."""
        data, (_, steps, obs) = self.process.data, self.replay
        is_known = data.goes_on[steps][..., None]
        errors = data.difference(obs[1:].median(1).values, data.new_obs[steps]).abs()
        errors = (errors * is_known).sum(1) / is_known.sum(1).clamp(min=1)
        ahead = sorted({min(count, len(steps)) for count in (1, 5, 20, _REPLAYED)})
        sensors = entry_names(self.logs.observation_space, self.logs.names, "obs")
        return {
            "window": self.process.window.length,
            "steps": ahead,
            "error": dict(zip(sensors, errors[torch.tensor(ahead) - 1].T.tolist())),
            "deviation": dict(zip(sensors, data.obs.std(0, correction=0).tolist())),
        }


def _one_for_each_rollout(actor: Any, count: int) -> list[Actor]:
    if not hasattr(actor, "reset"):
        return [actor] * count
    try:
        copies = [copy.deepcopy(actor) for _ in range(count)]
    except TypeError:
        copies = [actor]
    if copies[0] is actor:
        raise Unsupported("The policy has memory, and cannot be copied for each rollout. Write it as a plain class.")
    for each in copies:
        each.reset()
    return copies
