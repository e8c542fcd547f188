"""The task of a run, and what recipes ask of it. A test's docstring completes the sentence "It is chosen if"."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, Space
from pydantic import PositiveFloat

from offline_rl.core import goals, spaces
from offline_rl.core.options import Fraction, Options
from offline_rl.core.pictures import Shrinker
from offline_rl.core.returns import discounted_sums, typical_size, without_glitches
from offline_rl.core.seeding import borrowed_globals
from offline_rl.data.dataset import Dataset
from offline_rl.data.demos.gathering import Demos, unbroken
from offline_rl.models.config import replaced_part
from offline_rl.readers.demonstrations import sample
from offline_rl.readers.regression import PREDICTABLE, quick_clone
from offline_rl.world.dynamics import Window, choose_window
from offline_rl.world.table import is_tabular
from offline_rl.world.transitions import Transitions

_UNKNOWN_SPREAD = 0.5  # of a policy from another run


@dataclass(frozen=True)
class Task:
    """What is known about a run when its defaults are chosen. Recipes and `Algorithm.defaults` receive one.

    The environment's name is not part of it, so no default can depend on that.

    Example:
        ```python
        from offline_rl.algorithms import BC


        class ScaledBC(BC):
            @classmethod
            def defaults(cls, task):
                return super().defaults(task) | {"train_batch_size": min(task.demos.steps // 10, 512)}


        offline_rl.train(ScaledBC, demos="datasets/cartpole-expert.parquet", steps=1000, explain=True)
        ```
    """

    observation_space: Space
    """The space of the observations that the policy gets."""
    action_space: Space
    """The space of the policy's actions."""
    steps: int
    """The length of the run: environment steps for an online algorithm, and updates for an offline one."""
    demos: Demos | None = None
    """The demonstrations or logs that the run learns from, or None."""
    initialized: bool = False
    """Whether the policy starts from another run, through `--init`."""
    workers: int = 0
    """The number of worker processes that collect."""
    given: Mapping[str, Any] = field(default_factory=dict)
    """The options that the user or the run in `--init` has set, by dotted key."""
    has_gpu: bool = False
    """Whether a GPU is available to the run."""
    recipe: str | None = None
    """The name of the recipe that the user asked for, or None."""
    time_limit: int | None = None
    """The environment's limit on the steps of an episode. It is known only in runs that relabel goals."""
    goal_reward: float | None = None
    """The highest reward that a goal-conditioned environment gives for a step, if that is known."""

    @property
    def starts_skilled(self) -> bool:
        """Whether the run has demonstrations or starts from another run."""
        return self.demos is not None or self.initialized

    @property
    def dimensions(self) -> int:
        """The number of continuous entries in an action."""
        return sum(spaces.flat_size(leaf) for leaf in spaces.leaf_spaces(self.action_space) if isinstance(leaf, Box))

    @property
    def rewards(self) -> np.ndarray | None:
        """The rewards of the demonstrations, or None."""
        return self.demos["rewards"] if self.demos is not None and "rewards" in self.demos else None

    @property
    def episode_length(self) -> int | None:
        """The time limit, or else the longest demonstration's steps."""
        return self.time_limit or (None if self.demos is None else int(sample(self.demos).lengths.max()))

    @property
    def has_numbered_states(self) -> bool:
        return isinstance(self.observation_space, Discrete)

    @cached_property
    def window(self) -> Window:
        """Of a model of the process: the given one, or else the one that predicts the logs best."""
        if self.demos is None or "window" in self.given:
            return Window(self.given.get("window", 1), False)
        with borrowed_globals(0):
            gamma = self.given.get("gamma", 0.99)
            return choose_window(Transitions(unbroken(sample(self.demos)), gamma, torch.device("cpu")))

    @cached_property
    def action_correlation(self) -> float:
        """Of consecutive demonstrated actions: 0 for random ones, and about 0.5 for a controller's."""
        if self.demos is None or not isinstance(self.action_space, Box) or self.demos.steps < 2:
            return 0.0
        actions = self.demos["actions"].astype(np.float64)
        actions = actions[:, actions.var(0) > 0]
        changes = np.diff(actions, axis=0).var(0) / (2 * actions.var(0))
        return max(float(1 - changes.mean()), 0.0) if actions.size else 0.0

    @cached_property
    def action_spread(self) -> list[float]:
        """The usual deviation of each demonstrated action, as a fraction of half its range."""
        space = self.action_space
        assert isinstance(space, Box)
        if self.demos is None:
            return [_UNKNOWN_SPREAD] * space.shape[0]
        width, actions = space.high.astype(float) - space.low, self.demos["actions"]
        usual = np.clip(actions, *np.quantile(actions, [0.001, 0.999], axis=0, method="nearest"))  # without glitches
        spread = usual.std(0, dtype=float) / np.where((width > 0) & (width < 1e9), width / 2, 1)
        return [float(f"{x:.3g}") for x in np.maximum(spread, 0.1 * spread.mean() or _UNKNOWN_SPREAD)]

    @cached_property
    def is_teacher_random(self) -> bool:
        """Where the teacher may have gone by pictures or by the past, its consecutive actions must be unrelated too."""
        if self.demos is None:
            return False
        clone = quick_clone(sample(self.demos))
        if clone and clone.is_predictive:
            return False
        return bool(clone and not self.given.get("model.use_lstm")) or self.action_correlation < 2 * PREDICTABLE


# Tests


def always(task: Task) -> bool:
    """no earlier recipe is chosen"""
    return True


def has_demos(task: Task) -> bool:
    """there are demonstrations"""
    return task.demos is not None


def has_rewards(task: Task) -> bool:
    """the demonstrations have rewards"""
    return task.rewards is not None


def starts_skilled(task: Task) -> bool:
    """the policy starts from --demos or --init"""
    return task.starts_skilled


def has_random_teacher(task: Task) -> bool:
    """the demonstrated actions are random: the observations hardly predict them"""
    return task.is_teacher_random


def is_skilled_in_several_actions(task: Task) -> bool:
    """the policy starts from --demos or --init, and has several action dimensions"""
    return task.starts_skilled and task.dimensions > 1


def has_sparse_rewards(task: Task) -> bool:
    """most demonstrated rewards are the same"""
    return (rewards := task.rewards) is not None and bool(np.mean(rewards == np.median(rewards)) > 0.5)


def has_distant_outcomes(task: Task) -> bool:
    """logged episodes terminate, or most logged rewards are the same"""
    return has_sparse_rewards(task) or (task.demos is not None and bool(task.demos["terminateds"].any()))


def relabels_goals(task: Task) -> bool:
    """goals are relabelled in hindsight"""
    return bool(task.given.get("hindsight.share"))


def clones_play(task: Task) -> bool:
    """hindsight.share is set, or the observations hold goals and the logged actions are random"""
    if "hindsight.share" in task.given:
        return relabels_goals(task)
    return has_goals(task) and not task.given.get("model.lstm_use_prev_reward") and task.is_teacher_random


def has_goals(task: Task) -> bool:
    """the observations hold an achieved_goal and a desired_goal"""
    return goals.has_goals(task.observation_space)


def has_continuous_goals(task: Task) -> bool:
    """the goals are vectors of floats"""
    return goals.has_continuous_goals(task.observation_space)


def has_chunks(task: Task) -> bool:
    """the policy of --init predicts chunks of actions"""
    return bool(task.given.get("model.chunks.executed"))


def has_pictures(task: Task) -> bool:
    """the observations hold images, and you have not set their encoder"""
    is_shaped = task.given.get("model.conv_filters") or replaced_part(task.given.get("model.custom_model")) == "encoder"
    shrinker = Shrinker(task.given.get("model.image_size", ()), task.observation_space)  # it knows depth maps too
    return bool(shrinker.small or spaces.has_pictures(task.observation_space)) and not is_shaped


def is_discrete(task: Task) -> bool:
    """the actions are Discrete"""
    return isinstance(task.action_space, Discrete)


def cannot_squash(task: Task) -> bool:
    """the actions lack bounds, or the policy of --init does not squash them"""
    space = task.action_space
    assert isinstance(space, Box)
    has_bounds = ((space.high > space.low) & (space.high.astype(float) - space.low < 1e9)).all()
    return not (has_bounds and task.given.get("model.squash_actions", True))


# Values


def cloning_noise(task: Task) -> float:
    """It follows the spacing of the demonstrated observations."""
    assert task.demos is not None
    return round(0.19 * task.demos.steps ** (-1 / spaces.flat_size(task.observation_space)), 2)


def reward_scale(task: Task, target: float = 1.0) -> float:
    """The factor that brings the demonstrated rewards to the size `target`.

    A rare reward may last once it is reached. Critics would take most of a run to grow to the values that it adds up
    to, so no logged return may exceed that of a hundred typical rewards.
    """
    if task.demos is None or task.rewards is None:
        return target
    size = typical_size(task.rewards)
    if has_sparse_rewards(task):
        logs = sample(task.demos)
        size = max(size, np.abs(_returns(logs, without_glitches(logs["rewards"]), 0.99)).max() / 100)
    return float(f"{target / size:.3g}")


def _returns(logs: Dataset, rewards: np.ndarray, gamma: float) -> np.ndarray:
    goes_on = ~np.isin(np.arange(1, logs.steps + 1), logs.offsets)
    return discounted_sums(rewards, gamma * goes_on).astype(np.float64)


class _Discounting(Options):
    gamma: Fraction = 0.99
    reward_scale: PositiveFloat = 1.0


def _discounting(task: Task, scale: float) -> _Discounting:
    given = {key: task.given[key] for key in task.given.keys() & _Discounting.model_fields}
    return _Discounting.build({"reward_scale": scale}, given)


def usual_value(task: Task, scale: float) -> float:
    """The `v` for which `v = scale * mean(r) + gamma * mean(goes on) * v` in the logs."""
    if task.demos is None or task.rewards is None:
        return 0.0
    config = _discounting(task, scale)
    fading = max(1 - config.gamma * (1 - task.demos["terminateds"].mean()), 1 / task.demos.steps)
    return float(f"{config.reward_scale * task.rewards.mean(dtype=float) / fading:.3g}")


def scale_of_returns(task: Task) -> float:
    """`reward_scale`, raised until the logged returns lie 1 from their median, on average."""
    usual = reward_scale(task)
    if task.demos is None or task.rewards is None:
        return usual
    logs = sample(task.demos)
    returns = usual * _returns(logs, logs["rewards"], _discounting(task, usual).gamma)
    spread = np.abs(returns - np.median(returns)).mean()
    least = np.abs(returns).mean() / 100  # much larger values are slow to learn
    return float(f"{usual / np.clip(spread, min(least, 1), 1):.2g}") if 0 < spread < 1 else usual


def has_few_states(task: Task) -> bool:
    """the actions are Discrete, and the logged states are few and recur"""
    return task.demos is not None and task.given.get("tabular", True) and is_tabular(sample(task.demos))
