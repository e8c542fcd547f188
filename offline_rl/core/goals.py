"""What a goal environment pays, and whether it ends, for goals other than the one that it set."""

from collections.abc import Callable
from typing import Any, NoReturn

import gymnasium
import numpy as np
from gymnasium.spaces import Dict, Space

from offline_rl.core.batch import Batch, object_column
from offline_rl.core.environments import environment_failure, layers
from offline_rl.core.errors import OfflineRLError

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
_NUDGE = 1e-4  # of the way to a goal: more than float32 rounds away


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
        self._takes_columns: bool | None = None

    def __call__(self, *columns: np.ndarray) -> np.ndarray:
        count = len(columns[0])
        with environment_failure():
            if self._takes_columns and count > 1:
                return np.array(self.method(*columns), float).reshape(count)
            by_row = np.array(list(map(self.method, *columns)), float).reshape(count)
        if self._takes_columns is None and count > 1 and np.ptp(by_row):  # equal answers would prove nothing
            try:
                self._takes_columns = np.allclose(np.reshape(self.method(*columns), count), by_row)
            except Exception:  # Gymnasium asks only for single steps
                self._takes_columns = False
        return by_row


class GoalRules:
    """An environment's `compute_reward` and `compute_terminated`, on columns of goals. It never steps the environment.

    Many environments end at their goal and have no `compute_terminated`. That shows in their steps: those that end
    fall short of the goal's reward by less than any that goes on.

    Args:
        env: It has a `compute_reward`. Any `RewardWrapper` around that is applied too.
        goal: Any goal, on which the two methods are tried.
        other_goal: One that differs from it.
    """

    def __init__(self, env: gymnasium.Env, goal: np.ndarray, other_goal: np.ndarray) -> None:
        stack = [*layers(env), env.unwrapped]
        self.wrappers = stack[: [hasattr(layer, "compute_reward") for layer in stack].index(True)]
        """Those around the layer that has `compute_reward`, the outermost first."""
        self._reward = _GoalFunction(env.get_wrapper_attr("compute_reward"))
        self._terminated: _GoalFunction | None = None
        self.reads_infos = any(_reads_info(self._reward.method, goal, x) for x in (goal, other_goal))
        if env.has_wrapper_attr("compute_terminated"):
            method = env.get_wrapper_attr("compute_terminated")
            try:
                self.reads_infos |= any(_reads_info(method, goal, x) for x in (goal, other_goal))
                self._terminated = _GoalFunction(method)
            except OfflineRLError as error:
                if not isinstance(error.__cause__, NotImplementedError):  # as GoalEnv leaves it
                    raise
        self._may_end = bool(self._terminated and (self.reads_infos or self._ends(goal[None], goal[None], None)[0]))
        self._least_shortfall = {"going_on": np.inf, "ending": np.inf}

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
        for kind, rows in (("going_on", ~steps["terminateds"]), ("ending", unexplained)):
            self._least_shortfall[kind] = float(shortfalls[rows].min(initial=self._least_shortfall[kind]))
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
        differs = ~np.isclose(paid, rewards, rtol=1e-4, atol=1e-5)
        if not (differs.any() or ends.any()):
            return None
        # A step may have been judged by the goal before it, and rounding may have moved it over a threshold.
        for goal in (desired, steps["obs"][DESIRED]):
            nudges = (-_NUDGE, _NUDGE) if achieved.dtype.kind == "f" else (0,)
            nearby = [(achieved + nudge * (goal - achieved)).astype(achieved.dtype) for nudge in nudges]
            possible = np.array([self.rewards(x, goal, infos) for x in nearby])
            differs &= ~np.isclose(paid, paid.clip(possible.min(0), possible.max(0)), rtol=1e-4, atol=1e-5)
            ends &= self._ends(nearby[0], goal, infos) if ends.any() else False
        if differs.any():
            return f"a step has the reward {paid[differs][0]:.4g} where compute_reward gives {rewards[differs][0]:.4g}"
        return "an episode goes on where compute_terminated ends it" if ends.any() else None

    def state_dict(self) -> dict[str, Any]:
        """What `observe` has learned."""
        return {"least_shortfall": dict(self._least_shortfall), "may_end": self._may_end}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from the `state` that `state_dict` gave."""
        self._least_shortfall, self._may_end = dict(state["least_shortfall"]), state["may_end"]

    def _ends_by_goal(self, achieved: np.ndarray, desired: np.ndarray, infos: np.ndarray | None) -> np.ndarray:
        ends, limit = self._ends(achieved, desired, infos), (1 - _NUDGE) * self._least_shortfall["going_on"]
        if self._least_shortfall["ending"] < limit > _NUDGE:
            ends |= self.rewards(achieved, achieved, infos) - self.rewards(achieved, desired, infos) < limit
        return ends

    def _ends(self, achieved: np.ndarray, desired: np.ndarray, infos: np.ndarray | None) -> np.ndarray:
        if self._terminated is None:
            return np.zeros(len(achieved), bool)
        return self._terminated(achieved, desired, self._infos(infos, len(achieved))) != 0

    def _infos(self, infos: np.ndarray | None, count: int) -> np.ndarray:
        return infos if self.reads_infos and infos is not None else object_column([_UnstoredInfo()]).repeat(count)


def _reads_info(method: Callable[..., Any], achieved: np.ndarray, desired: np.ndarray) -> bool:
    try:
        with environment_failure():
            method(achieved, desired, _UnstoredInfo())
    except _InfoWasRead:
        return True
    return False
