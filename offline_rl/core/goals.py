"""A goal environment's rewards and terminations for goals other than the one that it set."""

import contextlib
from collections.abc import Callable
from typing import Any, NoReturn

import gymnasium
import numpy as np
from gymnasium.spaces import Dict, Space

from offline_rl.core.batch import Batch, object_column
from offline_rl.core.environments import environment_failure, layers
from offline_rl.core.errors import OfflineRLError

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
_NUDGE = 0.01  # of the way to a goal: more than a file rounds away
_TOLERANCE = 1e-4


def has_goals(space: Space) -> bool:
    """Whether the observations of `space` hold an achieved and a desired goal, as arrays of one shape."""
    if not (isinstance(space, Dict) and {ACHIEVED, DESIRED} <= space.spaces.keys()):
        return False
    return space[ACHIEVED].shape is not None and space[ACHIEVED].shape == space[DESIRED].shape


def has_continuous_goals(space: Any) -> bool:
    """Whether the goals of `space` are vectors of floats, whose difference says which way to go."""
    goals = [space[ACHIEVED], space[DESIRED]] if has_goals(space) else []
    return bool(goals) and all(x.dtype.kind == "f" and len(x.shape) == 1 for x in goals)


class _InfoWasRead(OfflineRLError):
    pass


class _UnstoredInfo(dict[str, Any]):
    """Stands for the `info` of a step, and shows whether a function reads it."""

    def _refuse(self, *_: Any) -> NoReturn:
        raise _InfoWasRead(
            "compute_reward or compute_terminated reads `info` only for some goals, so it was not stored. "
            "Read it on every call, or use --set hindsight.share=0."
        )

    __getitem__ = __contains__ = __iter__ = __len__ = get = keys = items = values = _refuse


class _GoalFunction:
    """A method of `(achieved_goal, desired_goal, info)`. It gets whole columns if it answers them as it does rows."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self.method = method
        self._takes_columns = False

    def __call__(self, *columns: np.ndarray) -> np.ndarray:
        count = len(columns[0])
        with environment_failure():
            if self._takes_columns and count > 1:
                return np.array(self.method(*columns), float).reshape(count)
            return np.array(list(map(self.method, *columns)), float).reshape(count)

    def try_columns(self, achieved: np.ndarray, desired: np.ndarray, infos: np.ndarray) -> None:
        """Find out whether it takes columns, on rows that are at their goal and rows that are not."""
        rows, is_there = np.arange(7) % len(achieved), np.arange(7) % 2 == 0
        goals = desired[rows]
        goals[is_there] = achieved[rows][is_there]
        columns = achieved[rows], goals, infos[rows]
        by_row = self(*columns)
        with contextlib.suppress(Exception):  # Gymnasium asks only for single steps
            self._takes_columns = np.allclose(np.reshape(self.method(*columns), len(rows)), by_row)


class GoalRules:
    """An environment's `compute_reward` and `compute_terminated`, on columns of goals. It never steps the environment.

    Many environments end at their goal and have no `compute_terminated`. That shows in their steps: those that end
    fall short of the goal's reward by less than any that goes on.

    Args:
        env: It has a `compute_reward`. Any `RewardWrapper` around that is applied too.
        steps: A few real ones, on whose `new_obs` and `infos` the two methods are tried.
    """

    def __init__(self, env: gymnasium.Env, steps: Batch) -> None:
        stack = [*layers(env), env.unwrapped]
        self.wrappers = stack[: [hasattr(layer, "compute_reward") for layer in stack].index(True)]
        """Those around the layer that has `compute_reward`, the outermost first."""
        self._reward = _GoalFunction(env.get_wrapper_attr("compute_reward"))
        achieved, desired = steps["new_obs"][ACHIEVED][:7], steps["new_obs"][DESIRED][:7]
        self._terminated = _compute_terminated(env, achieved[0])
        functions = [self._reward, *([self._terminated] if self._terminated else [])]
        self.reads_infos = any(_reads_info(f.method, achieved[0], x[0]) for f in functions for x in (achieved, desired))
        """Whether either method looks at its `info`, which then has to be stored with each step."""
        if self.reads_infos and "infos" not in steps:
            raise OfflineRLError("compute_reward reads `info`, and the logs have no infos. Record those too.")
        infos = self._infos(steps.get("infos"), len(achieved))[:7]
        for function in functions:
            function.try_columns(achieved, desired, infos)
        self._may_end = self.reads_infos or bool(self._ends(achieved, achieved, infos).any())
        # In shortfalls from the reward at the goal: the least of a step that went on, and the most of one that arrived.
        self._nearest_miss, self._farthest_arrival = np.inf, -np.inf

    def rewards(self, achieved: np.ndarray, desired: np.ndarray, infos: np.ndarray | None) -> np.ndarray:
        """The reward of each step.

        Args:
            achieved: The goal that each step came to.
            desired: The goal that it is judged by.
            infos: Each step's `info`. It may be None unless `reads_infos`.
        """
        rewards = self._reward(achieved, desired, self._infos(infos, len(achieved)))
        for wrapper in reversed(self.wrappers):
            if isinstance(wrapper, gymnasium.RewardWrapper):
                values, places = np.unique(rewards, return_inverse=True)
                with environment_failure():
                    rewards = np.array([wrapper.reward(value) for value in values], float)[places]
        return rewards

    def terminateds(
        self, achieved: np.ndarray, desired: np.ndarray, infos: np.ndarray | None, original: np.ndarray, ended: Any
    ) -> np.ndarray:
        """Whether each step ends its episode under a new goal. An end that the original goal does not explain stays.

        Args:
            achieved: The goal that each step came to.
            desired: The new goal.
            infos: Each step's `info`. It may be None unless `reads_infos`.
            original: The goal that the step had.
            ended: Whether it terminated under that.
        """
        if not (self._may_end or ended.any()):  # spares a call for each row
            return ended
        crashed = ended.copy()
        crashed[ended] = ~self._ends_by_goal(achieved[ended], original[ended], None if infos is None else infos[ended])
        return crashed | self._ends_by_goal(achieved, desired, infos)

    def observe(self, steps: Batch) -> None:
        """Learn from real `steps`, with their own goals and rewards, whether reaching a goal ends an episode."""
        achieved, desired, infos = steps["new_obs"][ACHIEVED], steps["new_obs"][DESIRED], steps.get("infos")
        shortfalls = self.rewards(achieved, achieved, infos) - steps["rewards"]
        ended = np.flatnonzero(steps["terminateds"])
        unexplained = ended[~self._ends(achieved[ended], desired[ended], None if infos is None else infos[ended])]
        self._nearest_miss = float(shortfalls[~steps["terminateds"]].min(initial=self._nearest_miss))
        endings = np.append(shortfalls[unexplained], self._farthest_arrival)
        self._farthest_arrival = float(endings[endings < self._nearest_miss - _TOLERANCE].max(initial=-np.inf))
        self._may_end |= bool(len(ended))

    def disagreement(self, steps: Batch, with_endings: bool = True) -> str | None:
        """How real steps contradict the two methods, or None.

        Args:
            steps: With their own goals, rewards and terminations.
            with_endings: Whether it counts that an episode goes on where `compute_terminated` ends it.
        """
        achieved, infos, paid = steps["new_obs"][ACHIEVED], steps.get("infos"), steps["rewards"]
        desired = steps["new_obs"][DESIRED]
        rewards, ends = self.rewards(achieved, desired, infos), np.zeros(len(paid), bool)
        if with_endings and self._may_end:
            ends = self._ends(achieved, desired, infos) & ~steps["terminateds"]
        differs = ~np.isclose(paid, rewards, _TOLERANCE, _TOLERANCE)
        if not (differs.any() or ends.any()):
            return None
        # A step may have been judged by the goal before it, and rounding may have moved it over a threshold.
        for goal in (desired, steps["obs"][DESIRED]):
            is_real = achieved.dtype.kind == "f"
            nearby = [achieved + nudge * (goal - achieved) for nudge in (-_NUDGE, _NUDGE)] if is_real else [achieved]
            possible = np.array([self.rewards(x, goal, infos) for x in nearby])
            differs &= ~np.isclose(paid, paid.clip(possible.min(0), possible.max(0)), _TOLERANCE, _TOLERANCE)
            ends &= self._ends(nearby[0], goal, infos) if ends.any() else False
        if differs.any():
            return f"a step has the reward {paid[differs][0]:.4g} where compute_reward gives {rewards[differs][0]:.4g}"
        return "an episode goes on where compute_terminated ends it" if ends.any() else None

    def state_dict(self) -> dict[str, Any]:
        """What `observe` has learned."""
        return {"miss": self._nearest_miss, "arrival": self._farthest_arrival, "may_end": self._may_end}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from the `state` that `state_dict` gave."""
        self._nearest_miss, self._farthest_arrival, self._may_end = state["miss"], state["arrival"], state["may_end"]

    def _ends_by_goal(self, achieved: np.ndarray, desired: np.ndarray, infos: np.ndarray | None) -> np.ndarray:
        ends = self._ends(achieved, desired, infos)
        if self._farthest_arrival > -np.inf:
            shortfalls = self.rewards(achieved, achieved, infos) - self.rewards(achieved, desired, infos)
            ends |= shortfalls < self._farthest_arrival + _TOLERANCE
        return ends

    def _ends(self, achieved: np.ndarray, desired: np.ndarray, infos: np.ndarray | None) -> np.ndarray:
        if self._terminated is None:
            return np.zeros(len(achieved), bool)
        return self._terminated(achieved, desired, self._infos(infos, len(achieved))) != 0

    def _infos(self, infos: np.ndarray | None, count: int) -> np.ndarray:
        return infos if self.reads_infos and infos is not None else object_column([_UnstoredInfo()]).repeat(count)


def _compute_terminated(env: gymnasium.Env, goal: np.ndarray) -> _GoalFunction | None:
    if not env.has_wrapper_attr("compute_terminated"):
        return None
    try:
        _reads_info(method := env.get_wrapper_attr("compute_terminated"), goal, goal)
    except OfflineRLError as error:
        if isinstance(error.__cause__, NotImplementedError):  # as GoalEnv leaves it
            return None
        raise
    return _GoalFunction(method)


def _reads_info(method: Callable[..., Any], achieved: np.ndarray, desired: np.ndarray) -> bool:
    try:
        with environment_failure():
            method(achieved, desired, _UnstoredInfo())
    except _InfoWasRead:
        return True
    return False
