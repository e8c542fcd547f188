"""Fitted Q evaluation over few states, where it is exact: the value of the policy in the logged moves' own frequencies.

A cell is a state and an action. Where the policy picks a cell that the logs lack, it counts as doing what they did in
that state, and the chance of meeting such a gap widens the interval.
"""

from collections.abc import Iterator
from typing import Self

import numpy as np

from offline_rl.core import spaces
from offline_rl.core.batch import leaves
from offline_rl.data.dataset import Dataset
from offline_rl.estimation.endings import at_starts, positions
from offline_rl.estimation.estimate import IN_SAMPLE, Estimate, Fit, Unsupported, leverage
from offline_rl.estimation.logged import Choices
from offline_rl.world.table import numbered

_TINY = 1e-10  # a discount factor below which rewards no longer count
_MOST_UNSEEN, _MOST_AVOIDED = 0.5, 0.25


def has_target(logs: Dataset) -> np.ndarray:
    return logs["terminateds"] | logs.batch.get("has_new_obs", True)


class Table:
    """Two states are added: one for all that the logs never leave or do not show, and last the end of an episode."""

    def __init__(self, logs: Dataset, choices: Choices, states: np.ndarray, gamma: float, horizon: int | None) -> None:
        self.logs, self.gamma, self.horizon = logs, gamma, horizon
        self.count, width = int(states.max()) + 3, 1
        self.states, self.cells = states[: logs.steps], states[: logs.steps]
        if choices.probabilities is not None:
            width = choices.probabilities.shape[1]
            self.cells = self.states * width + (logs["actions"] - spaces.bounds(logs.action_space)[0])
        self.visits = np.bincount(self.cells, minlength=self.count * width).reshape(self.count, width)
        self.rewards = self._sums(logs["rewards"]) / self.visits.ravel().clip(min=1)
        self.starts = np.bincount(self.states[logs.offsets[:-1]], minlength=self.count) / logs.episodes

        following, is_known = states[choices.following], has_target(logs)
        following = np.where(is_known & (self.visits.sum(1) > 0)[following], following, self.count - 2)
        self.following = np.where(logs["terminateds"], self.count - 1, following)
        is_used = is_known | (self._sums(is_known) == 0)[self.cells]
        self.shares = is_used / self._sums(is_used)[self.cells]
        """Each step's part in what follows its cell."""
        moves, self.move_of = np.unique(self.cells * self.count + self.following, return_inverse=True)
        self.sources, self.destinations = np.divmod(moves, self.count)
        self.chances = np.bincount(self.move_of, self.shares)

        self.usual = self.visits / self.visits.sum(1, keepdims=True).clip(min=1)
        self.wanted = self.usual
        if choices.probabilities is not None:  # a callable may answer differently each time
            chosen = choices.probabilities[: logs.steps]
            sums = np.stack([np.bincount(self.states, column, self.count) for column in chosen.T], 1)
            self.wanted = sums / sums.sum(1, keepdims=True).clip(min=_TINY)
        self._leave_out(self.visits == 0)
        if gamma == 1 and not horizon:  # where the policy's logged moves only go round, the way out is a gap too
            self._leave_out((self.visits == 0) | (self._durations() > 0.99 / _TINY)[:, None])

    @classmethod
    def of(cls, logs: Dataset, choices: Choices, gamma: float, horizon: int | None) -> Self | None:
        """None unless the states recur, and the actions are Discrete or the logs' own."""
        if choices.probabilities is None and choices.samples is not None:
            return None
        states = numbered([leaf for leaf in (*leaves(choices.obs), choices.memory) if leaf is not None])
        return None if states is None else cls(logs, choices, states, gamma, horizon)

    def fit(self, is_in_sample: bool = False) -> Fit:
        """`is_in_sample` says that the policy was fitted to these rewards, and so may have picked the lucky cells."""
        logs, visits = self.logs, self.visits.ravel()[self.cells]
        values = self._values(self._v(self.rewards))
        if self.gamma == 1 and not self.horizon and self.starts @ self._durations() > 1e-3 / _TINY:
            raise Unsupported("The policy's episodes may never end, which leaves no finite return. Lower --gamma.")
        # In a state that was visited often, a gap is no accident: the logged policy may have had its reasons.
        avoided = self.wanted * (self.visits == 0) * (self.visits.sum(1) > 10 * self.visits.shape[1])[:, None]
        unseen, shunned = self._chance_of(self.gaps), self._chance_of(avoided.sum(1))
        if unseen > _MOST_UNSEEN or shunned > _MOST_AVOIDED:
            raise Unsupported(
                f"In {unseen:.0%} of its episodes the policy takes an action that was never logged in that state, "
                "or goes where the logs show no way on. It takes logs that try those actions."
            )

        # Each logged step moves the value by its error, times how often the policy meets its cell, over the visits.
        use, onward, contrast = np.zeros(self.visits.size), np.zeros(len(self.sources)), np.zeros(self.visits.size)
        errors, surprises = np.zeros((2, logs.steps))
        for occupancy, later, steps in self._times(values):
            after = self._expected(later)
            use += occupancy
            onward += occupancy[self.sources] * self.gamma * (later[self.destinations] - after[self.sources])
            q = self.rewards + self.gamma * after
            by_state = q.reshape(self.usual.shape)
            advantages = (by_state - (self.usual * by_state).sum(1, keepdims=True)).ravel()
            contrast += occupancy * advantages
            errors[steps] = logs["rewards"][steps] + self.gamma * later[self.following[steps]] - q[self.cells[steps]]
            surprises[steps] = errors[steps] + advantages[self.cells[steps]]
        weights = use[self.cells] / visits
        luck = weights * (logs["rewards"] - self.rewards[self.cells]) + self.shares * onward[self.move_of]
        # A cell's own mean hides part of its noise. With one visit it hides all, so the state's mean stands in.
        spread = np.sqrt(visits / (visits - 1).clip(min=1))
        luck = np.where(visits > 1, spread * luck, contrast[self.cells])
        errors = np.where(visits > 1, spread * errors, 0) * (self.shares > 0)

        starts = values[-1][self.states[logs.offsets[:-1]]]
        cell_errors = np.sqrt(self._sums(np.square(luck)))
        if is_in_sample and cell_errors.sum() > 4 * np.linalg.norm(cell_errors):
            raise Unsupported(IN_SAMPLE)
        estimate = Estimate(
            float(starts.mean()),
            luck + at_starts(logs, starts),
            leverage(weights, surprises),
            unseen,
            optimism=float(cell_errors.sum()) * is_in_sample,
        )
        return Fit(estimate, starts, errors)

    def _leave_out(self, is_gap: np.ndarray) -> None:
        self.gaps = (self.wanted * is_gap).sum(1)
        self.policy = self.wanted * ~is_gap + self.gaps[:, None] * self.usual
        self.gaps[-2] = 1

    def _sums(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.cells, values, self.visits.size)

    def _v(self, q: np.ndarray) -> np.ndarray:
        """The unknown state is worth what a logged step is on average."""
        v = (self.policy * q.reshape(self.policy.shape)).sum(1)
        v[-2] = self.visits.ravel() @ q / self.logs.steps
        return v

    def _occupancy(self, of_states: np.ndarray) -> np.ndarray:
        return (of_states[:, None] * self.policy + of_states[-2] * self.visits / self.logs.steps).ravel()

    def _expected(self, v: np.ndarray) -> np.ndarray:
        """Each cell's mean of `v` in the next state."""
        return np.bincount(self.sources, self.chances * v[self.destinations], self.visits.size)

    def _transitions(self) -> np.ndarray:
        """From state to state, with the discount."""
        matrix, origins = np.zeros((self.count, self.count)), self.sources // self.visits.shape[1]
        np.add.at(matrix, (origins, self.destinations), self.chances * self.policy.ravel()[self.sources])
        np.add.at(matrix[-2], self.destinations, self.chances * self.visits.ravel()[self.sources] / self.logs.steps)
        return min(self.gamma, 1 - _TINY) * matrix

    def _values(self, rewards: np.ndarray, going_on: np.ndarray | float = 1.0) -> list[np.ndarray]:
        """V with 0, 1, 2, ... steps left, or the one V that holds without a time limit."""
        if not self.horizon:
            return [np.linalg.solve(np.eye(self.count) - (going_on * self._transitions().T).T, rewards)]
        values = [np.zeros(self.count)]
        for _ in range(self.horizon):
            values.append(rewards + going_on * self.gamma * self._v(self._expected(values[-1])))
        return values

    def _durations(self) -> np.ndarray:
        return self._values(1.0 * (self.visits.sum(1) > 0))[-1]

    def _chance_of(self, events: np.ndarray) -> float:
        """The discounted chance of meeting at least one, from their chance in each state."""
        return float(self.starts @ self._values(events, 1 - events)[-1])

    def _times(self, values: list[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray | slice]]:
        """For each time: the policy's discounted use of each cell, the next V, and the logged steps."""
        if not self.horizon:
            reached = np.linalg.solve(np.eye(self.count) - self._transitions().T, self.starts)
            yield self._occupancy(reached), values[0], slice(None)
            return
        times, reached = positions(self.logs), self.starts
        by_time = np.split(np.argsort(times), np.bincount(times, minlength=self.horizon).cumsum()[:-1])
        for steps, later in zip(by_time, values[-2::-1]):
            yield (occupancy := self._occupancy(reached)), later, steps
            reached = self.gamma * np.bincount(self.destinations, self.chances * occupancy[self.sources], self.count)
