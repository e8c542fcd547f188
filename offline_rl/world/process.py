"""The parts of the model together, and rollouts through it."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor

from offline_rl.core.seeding import borrowed_globals
from offline_rl.data.dataset import Dataset
from offline_rl.world.coverage import LoggedActions, LoggedStates
from offline_rl.world.dynamics import Dynamics, Window, choose_window
from offline_rl.world.outcomes import Endings, reward_of
from offline_rl.world.transitions import Transitions

_EXPLORATION_PER_AREA = 0.04

Act = Callable[[Tensor, Tensor], Tensor]
"""From observations and the model's states, both `[members, rows, ...]`, to actions. It is called in order of time."""


class Rollout(NamedTuple):
    """Each is `[time, members, rows, ...]`."""

    obs: Tensor
    """With the final one."""
    actions: Tensor
    rewards: Tensor
    alive: Tensor
    """The chance that the episode reaches this step."""
    survives: Tensor
    """The chance that it then goes on."""
    departure: Tensor
    """From the logged policy's action."""
    excess: Tensor
    """How far the action, and the state that it leads to, lie outside the logs. 1 is as far again as they spread."""


class Process:
    def __init__(
        self,
        logs: Dataset,
        gamma: float,
        window: Window | None = None,
        members: int = 4,
        updates: int = 3000,
        device: torch.device | str = "cpu",
    ) -> None:
        self.data = data = Transitions(logs, gamma, torch.device(device))
        self.window, self.members = window or choose_window(data), members
        self._has_sequels = bool(data.goes_on.any())
        self.dynamics = Dynamics(data, self.window, members, updates)
        self.reward = reward_of(data, logs.metadata.get("reward_formula"), logs.names)
        self.endings = Endings(data, self.window, members, updates) if data.ends.any() else None
        self.states, self.actions = LoggedStates(data, self.window), LoggedActions(data, self.window, 2 * updates // 3)
        # Where episodes end, a step also puts at stake the rewards that would have followed it.
        at_stake = data.rewards.std(correction=0) + data.rewards.abs().mean() * bool(self.endings and self._has_sequels)
        self.reward_unit = float(at_stake) or 1.0
        # The sparser the logged states, the more of what looks like exploration is only the clone's own error.
        needed = _EXPLORATION_PER_AREA * float(self.states.radius) ** 2
        self.confidence = min(float(self.actions.exploration.mean()) / needed, 1) ** 2
        """From 0 to 1: how far the logs explored enough to show what other actions would do."""

    def starts(self, count: int) -> Tensor:
        """`[members, rows]` of logged steps, half of them the first of an episode."""
        shape = self.members, -(-count // (2 * self.members))
        firsts = self.data.firsts[torch.randint(len(self.data.firsts), shape).to(self.data.device)]
        return torch.cat([firsts, torch.randint(len(self.data.obs), shape).to(self.data.device)], 1)

    def rollout(self, act: Act, starts: Tensor, horizon: int) -> Rollout:
        """From the logged steps `starts`, `[members, rows]`. Each member follows its own rows."""
        data, dynamics = self.data, self.dynamics
        obs, lags = [data.obs[starts]], data.lags(starts, *self.window)
        states, actions = [], []
        for noise in dynamics.noise(horizon if self._has_sequels else 1, *starts.shape):
            states.append(torch.cat([data.scaled_obs(obs[-1]), lags], -1))
            actions.append(act(obs[-1], states[-1]))
            obs.append(dynamics(obs[-1], states[-1], actions[-1], noise))
            if obs[-1].requires_grad:
                obs[-1].register_hook(self._capped)
            lags = dynamics.shifted(lags, obs[-2], actions[-1], obs[-1])
        return self._judged(starts, torch.stack(obs), torch.stack(states), torch.stack(actions))

    def _judged(self, starts: Tensor, obs: Tensor, states: Tensor, actions: Tensor) -> Rollout:
        """All that does not feed back into the next step, for all steps at once."""
        rewards = self.reward(obs[:-1], actions, obs[1:])
        alive, goes_on = torch.ones_like(rewards), torch.ones_like(rewards)
        if self.endings:
            ends, last_rewards = self.endings(states, actions)
            rewards, goes_on = torch.lerp(rewards, last_rewards, ends), 1 - ends
            alive = torch.cat([alive[:1], goes_on[:-1].cumprod(0)])
        past = self.data.obs[self.data.earlier(starts, self.states.memory)].flip(-2).movedim(-2, 0)
        departure, excess = self.actions.departure(states, actions)
        excess = excess + goes_on.detach() * self.states.excess(torch.cat([past[1:], obs[1:]]))
        return Rollout(obs, actions, rewards, alive, goes_on, departure, excess)

    def _capped(self, gradient: Tensor) -> Tensor:
        """Through a feedback loop, the gradients of a few rollouts explode, and would drown those of all others."""
        sizes = (gradient * self.data.obs_spread).norm(dim=-1, keepdim=True)
        return gradient * (2 * sizes.mean() / (sizes + 1e-20)).clamp(max=1)


_fitted: ContextVar[dict[tuple, Process]] = ContextVar("fitted")


@contextlib.contextmanager
def reusing_processes() -> Iterator[None]:
    """For several runs on the same logs."""
    token = _fitted.set({})
    try:
        yield
    finally:
        _fitted.reset(token)


def fitted_process(
    logs: Dataset, gamma: float, window: Window, members: int, updates: int, device: torch.device
) -> Process:
    """It holds logged rows, so no checkpoint has it. The run's seed gives the same one again."""
    known, key = _fitted.get({}), (gamma, window, members, updates, device)
    if key not in known:
        with borrowed_globals(torch.initial_seed()):
            known[key] = Process(logs, gamma, window, members, updates, device)
    return known[key]
