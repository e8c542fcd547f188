"""Action values over few states, where fitted Q evaluation is exact: each is the mean target of its cell's steps."""

from collections import deque
from collections.abc import Iterator
from typing import Self

import numpy as np

from offline_rl.core import spaces
from offline_rl.core.batch import leaves
from offline_rl.data.dataset import Dataset
from offline_rl.estimation.endings import positions
from offline_rl.estimation.logged import Choices

_MOST_STATES = 1000
_TINY = 1e-10  # a discount factor below which rewards no longer count


def has_target(logs: Dataset) -> np.ndarray:
    return logs["terminateds"] | logs.batch.get("has_new_obs", True)


class Table:
    """A cell is a state and an action. `counts` says how often a resample holds each episode."""

    def __init__(self, logs: Dataset, states: np.ndarray, following: np.ndarray, policy: np.ndarray) -> None:
        self.logs, self.states, self.following = logs, states, following
        self.policy = policy / policy.sum(1, keepdims=True, dtype=float)  # rounding errors would add up over time
        self.cells = states * policy.shape[1] + (logs["actions"] - spaces.bounds(logs.action_space)[0])
        moves = np.stack([self.cells, np.where(logs["terminateds"], len(policy), following)])  # one more, worth nothing
        (self.sources, self.destinations), self.move_of = np.unique(moves, return_inverse=True, axis=1)
        self.everything = np.ones(logs.episodes)

    @classmethod
    def of(cls, logs: Dataset, choices: Choices) -> Self | None:
        """None unless the actions are Discrete and the states few enough to recur."""
        if choices.probabilities is None:
            return None
        vectors = np.concatenate([leaf.reshape(len(leaf), -1) for leaf in leaves(choices.obs)], axis=1)
        _, examples, states = np.unique(vectors, return_index=True, return_inverse=True, axis=0)
        if len(examples) > min(_MOST_STATES, len(states) / 4):
            return None
        states = states.ravel()
        policy = np.zeros((len(examples), choices.probabilities.shape[1]))
        np.add.at(policy, states, choices.probabilities)  # a callable may answer differently each time
        return cls(logs, states[choices.rows], states[choices.rows + 1], policy)

    def value(self, counts: np.ndarray, gamma: float, horizon: int | None) -> float:
        (q,) = deque(self._solutions(counts, gamma, horizon), maxlen=1)
        return float(counts @ self._v(q)[self.states[self.logs.offsets[:-1]]] / self.logs.episodes)

    def at_steps(self, gamma: float, horizon: int | None) -> np.ndarray:
        """`Q(s, a)`, `V(s)` and `V(s')` for every logged step, given the time that it has left."""
        sweeps = _sweeps(gamma, horizon)
        left = np.minimum(horizon - positions(self.logs), sweeps) if horizon else np.ones(self.logs.steps, int)
        steps_by_left = np.split(np.argsort(left), np.bincount(left, minlength=sweeps + 1).cumsum()[1:-1])
        found, v = np.zeros((3, self.logs.steps)), np.zeros(len(self.policy) + 1)
        for steps, q in zip(steps_by_left, self._solutions(self.everything, gamma, horizon)):
            later, v = v, self._v(q)
            found[:, steps] = (
                q[self.cells[steps]],
                v[self.states[steps]],
                (later if horizon else v)[self.following[steps]],
            )
        return found

    def is_endless(self) -> bool:
        """Whether the policy can get from a start to states that it never leaves."""
        durations = self._stationary(np.ones(self.policy.size), self._model(self.everything)[1], 1.0)
        return bool(self._v(durations)[self.states[self.logs.offsets[:-1]]].max() > 1e-3 / _TINY)

    def unseen(self, continuing: np.ndarray) -> float:
        """How often the policy would take an action whose outcome the logs never show, in the states they reach."""
        known = np.bincount(self.cells, has_target(self.logs) | ~continuing, self.policy.size) > 0
        reached = np.append(self.states[self.logs.offsets[:-1]], self.following[continuing])
        return float(self._v(~known)[reached].mean())

    def _v(self, q: np.ndarray) -> np.ndarray:
        return np.append((self.policy * q.reshape(self.policy.shape)).sum(1), 0)

    def _model(self, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each cell's mean reward, and each move's chance."""
        weights, size = np.repeat(counts, self.logs.lengths), self.policy.size
        rewards = np.bincount(self.cells, weights * self.logs["rewards"], size)
        moves = np.bincount(self.move_of.ravel(), weights * has_target(self.logs))
        visits, departures = np.bincount(self.cells, weights, size), np.bincount(self.sources, moves, size)
        return rewards / visits.clip(min=1), moves / departures.clip(min=1)[self.sources]

    def _backup(self, rewards: np.ndarray, chances: np.ndarray, gamma: float, v: np.ndarray) -> np.ndarray:
        return rewards + gamma * np.bincount(self.sources, chances * v[self.destinations], self.policy.size)

    def _stationary(self, rewards: np.ndarray, chances: np.ndarray, gamma: float) -> np.ndarray:
        """Q without a time limit, from `V = r + gamma * P V`."""
        count, gamma = len(self.policy) + 1, min(gamma, 1 - _TINY)
        system = np.eye(count)
        flows = gamma * chances * self.policy.ravel()[self.sources]
        np.subtract.at(system, (self.sources // self.policy.shape[1], self.destinations), flows)
        return self._backup(rewards, chances, gamma, np.linalg.solve(system, self._v(rewards)))

    def _solutions(self, counts: np.ndarray, gamma: float, horizon: int | None) -> Iterator[np.ndarray]:
        """Q with 1, 2, ... steps left until more make no difference, or the one Q that holds without a time limit."""
        rewards, chances = self._model(counts)
        yield (q := rewards if horizon else self._stationary(rewards, chances, gamma))
        for _ in range(_sweeps(gamma, horizon) - 1):
            yield (q := self._backup(rewards, chances, gamma, self._v(q)))


def _sweeps(gamma: float, horizon: int | None) -> int:
    if not horizon or gamma == 0:
        return 1
    return horizon if gamma == 1 else min(horizon, 1 + int(np.log(_TINY) / np.log(gamma)))
