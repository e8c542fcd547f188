"""Planning a run that relabels goals: whether it can, and the environment's rewards for the demonstrations."""

import contextlib
import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.spaces import Space

from offline_rl.acting.random_actions import RandomActions
from offline_rl.algorithms.base import Algorithm
from offline_rl.algorithms.sources import Source
from offline_rl.core.batch import Batch
from offline_rl.core.environments import Environment, environment_failure, layers, make_env
from offline_rl.core.errors import OfflineRLError
from offline_rl.core.goals import ACHIEVED, DESIRED, GoalRules, has_goals
from offline_rl.data.dataset import Dataset
from offline_rl.data.demos.gathering import Demos
from offline_rl.readers.demonstrations import sample
from offline_rl.readers.hindsight import Hindsight
from offline_rl.training.teacher import changed, trial

if TYPE_CHECKING:
    from offline_rl.training.plan import Plan

log = logging.getLogger(__name__)

SHARE = "hindsight.share"
_USUAL_SHARE = 0.8
_TRIAL_STEPS = 50
_AGREE = "Make the environment, with its wrappers, agree with that method"


class Judgement(NamedTuple):
    demos: Demos | None
    """With the environment's rewards, where they need them."""
    options: Mapping[str, tuple[Any, str]] = {}
    """Any that is set, with its reason."""
    facts: Mapping[str, Any] = {}
    """What was found out about the environment, as fields of `Task`."""


def judged(
    kind: type[Algorithm],
    env: Environment | None,
    space: Space,
    demos: Demos | None,
    given: Mapping[str, Any],
    recipe: str | None,
) -> Judgement:
    """Turn hindsight on for a replay learner where it is sound, and refuse it where it is asked for and is not.

    Args:
        kind: The algorithm.
        env: The run's environment. An offline run does not step it.
        space: That of the observations.
        demos: The demonstrations or logs.
        given: The user's options, by dotted key.
        recipe: The one that the user asked for.

    Returns:
        What the plan takes over.
    """
    is_asked = bool(given.get(SHARE))
    is_usual = SHARE not in given and kind.source is Source.REPLAY and recipe != "none" and has_goals(space)
    if not (is_asked or is_usual):
        return Judgement(demos)
    try:
        found = _fit_for_relabelling(kind, env, space, demos, given)
    except OfflineRLError as cause:
        if is_asked:
            raise OfflineRLError(f"{SHARE} cannot be used. {cause}") from cause
        log.info("Goals are not relabelled in hindsight. %s", cause)
        return Judgement(demos)
    usual = {SHARE: (_USUAL_SHARE, "The environment's compute_reward allows relabelling goals.")}
    return found if is_asked else found._replace(options=usual)


def _fit_for_relabelling(
    kind: type[Algorithm], env: Environment | None, space: Space, demos: Demos | None, given: Mapping[str, Any]
) -> Judgement:
    if not has_goals(space):
        remedy = "Keep both in model.obs_keys" if given.get("model.obs_keys") else "Give them as entries of a Dict"
        raise OfflineRLError(f"The observations lack the arrays {ACHIEVED} and {DESIRED}, of one shape. {remedy}.")
    if given.get("imitation.reward") == "nearest":
        raise OfflineRLError("imitation.reward=nearest does not depend on the goal. Use the environment's reward.")
    if "rewards" not in kind.columns:
        if given.get("model.lstm_use_prev_reward"):
            raise OfflineRLError("model.lstm_use_prev_reward would show the old goals' rewards. Turn that off.")
        return Judgement(demos)
    if env is None:
        raise OfflineRLError("New goals need the environment's compute_reward. Name one with --env.")
    with contextlib.closing(make_env(env)) as made:
        if not made.has_wrapper_attr("compute_reward"):
            raise OfflineRLError("The environment has no compute_reward(achieved_goal, desired_goal, info). Add one.")
        steps = _real_steps(kind, made, demos)
        rules = GoalRules(made, steps)
        if kind.source.is_online:
            _check_environment(rules, steps)
        _check_goal_counts(rules, steps)
        demos = None if demos is None else _with_rewards(demos, rules, kind.source.is_online)
        return Judgement(demos, facts=_facts(made, rules, steps))


def _facts(env: gymnasium.Env, rules: GoalRules, steps: Batch) -> dict[str, Any]:
    limits = [layer._max_episode_steps for layer in layers(env) if isinstance(layer, gymnasium.wrappers.TimeLimit)]
    achieved = steps["new_obs"][ACHIEVED]
    # A reward that goes by `info` may hold a bonus that these steps did not earn.
    goal_reward = None if rules.reads_infos else float(rules.rewards(achieved, achieved, None).max())
    return {"time_limit": min(limits, default=None), "goal_reward": goal_reward}


def _real_steps(kind: type[Algorithm], env: gymnasium.Env, demos: Demos | None) -> Batch:
    """Random ones in the environment, or for an offline learner the logged ones."""
    if kind.source.is_online or demos is None:
        return trial(env, RandomActions(env.action_space), _TRIAL_STEPS).batch
    return _with_outcomes(sample(demos).batch)


def _check_environment(rules: GoalRules, steps: Batch) -> None:
    for wrapper in rules.wrappers:
        if isinstance(wrapper, gymnasium.ObservationWrapper) and _changes_goals(wrapper):
            name = type(wrapper).__name__
            raise OfflineRLError(f"{name} changes the goals. Give that wrapper a compute_reward in their new units.")
    if cause := rules.disagreement(steps):
        raise OfflineRLError(f"In a test with random actions, {cause}. {_AGREE}.")


def _check_goal_counts(rules: GoalRules, steps: Batch) -> None:
    """A compute_reward that goes by the environment's own goal, or by `is_success`, cannot reward another."""
    achieved, desired, infos = steps["new_obs"][ACHIEVED], steps["new_obs"][DESIRED], steps.get("infos")
    ignores_goal = np.allclose(rules.rewards(achieved, achieved, infos), rules.rewards(achieved, desired, infos))
    may_need_more = rules.reads_infos and not {"is_success", "success"} & steps["infos"][0].keys()
    if ignores_goal and not (may_need_more or np.array_equal(achieved, desired)):
        raise OfflineRLError("compute_reward is the same at a goal as away from it. Make it compare its arguments.")


def _changes_goals(wrapper: gymnasium.ObservationWrapper) -> bool:
    if not has_goals(space := wrapper.env.observation_space):
        return False
    space.seed(0)
    obs = space.sample()
    with environment_failure():
        goals = np.array([obs[ACHIEVED], obs[DESIRED]])
        seen = wrapper.observation(obs)
    new_goals = np.array([seen[ACHIEVED], seen[DESIRED]])
    return new_goals.shape != goals.shape or not np.allclose(new_goals, goals)


def _with_rewards(demos: Demos, rules: GoalRules, is_online: bool) -> Demos:
    """Rows that keep their goal and rows that get another must have rewards from the same function."""
    if rules.reads_infos and "infos" not in demos:
        raise OfflineRLError("compute_reward reads `info`, and the demonstrations have no infos. Record those too.")
    steps = sample(demos).batch
    if "rewards" in demos:
        if not (cause := rules.disagreement(_with_outcomes(steps), with_endings=False)):
            return demos
        if not is_online:
            raise OfflineRLError(f"In the logs, {cause}. Give the --env and --env-arg that they were recorded with.")
        log.info("The demonstrations get the environment's rewards, because %s.", cause)
    if (steps["terminateds"] & ~steps.get("has_new_obs", np.True_)).any():  # nothing says what such a step earned
        return changed(demos, lambda part: Dataset(part.batch.without("rewards"), part.offsets, part.header))

    def rewarded(part: Dataset) -> Dataset:
        rewards = rules.rewards(part["new_obs"][ACHIEVED], part["new_obs"][DESIRED], part.batch.get("infos"))
        return part.with_columns(rewards=rewards.astype(np.float32))

    return changed(demos, rewarded)


def _with_outcomes(steps: Batch) -> Batch:
    """The goals and outcomes of the steps whose next observation was logged."""
    goals = {name: {key: steps[name][key] for key in (ACHIEVED, DESIRED)} for name in ("obs", "new_obs")}
    light = Batch(steps.select("rewards", "terminateds", "infos"), **goals)
    return light.rows(steps["has_new_obs"]) if "has_new_obs" in steps else light


def open_hindsight(plan: "Plan", resources: contextlib.ExitStack) -> Hindsight | None:
    """The transform of a run that relabels goals.

    Args:
        plan: That of the run.
        resources: They close the copy of the environment that computes rewards.
    """
    if not (hasattr(plan.config, "hindsight") and (share := plan.config.hindsight.share)):
        return None
    if "rewards" not in plan.kind.columns:
        return Hindsight(share, logged_goal_weight=getattr(plan.config, "logged_goal_weight", 1.0))
    assert plan.env
    env = resources.enter_context(contextlib.closing(make_env(plan.env)))
    rules = GoalRules(env, _real_steps(plan.kind, env, plan.task.demos))
    if plan.task.demos is not None and "rewards" in plan.task.demos:
        rules.observe(_with_outcomes(sample(plan.task.demos).batch))
    return Hindsight(share, rules)


def follow(rules: GoalRules, collected: Batch) -> None:
    """Hold `rules` to the steps just `collected`, since a short trial seldom comes to a goal."""
    if cause := rules.disagreement(collected):
        raise OfflineRLError(f"Goals cannot be relabelled, since {cause}. {_AGREE}, or start anew with {SHARE}=0.")
    rules.observe(collected)
