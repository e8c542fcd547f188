"""Planning a run that learns from a reward made of demonstrations: whose states count, and whether ending is good."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from offline_rl.acting.random_actions import RandomActions
from offline_rl.core import spaces
from offline_rl.core.batch import Tree, take
from offline_rl.core.environments import Environment, make_env
from offline_rl.core.errors import OfflineRLError
from offline_rl.data.dataset import Dataset
from offline_rl.data.demos.gathering import Demos
from offline_rl.readers.demonstrations import Demonstrations, sample
from offline_rl.readers.nearest import Ending, NearestReward, as_vectors
from offline_rl.training.teacher import changed, trial

log = logging.getLogger(__name__)

_TRIALS = 10


def nearest(
    demos: Demonstrations | None, env: Environment | None, given: Mapping[str, Any], read: Callable[..., Demonstrations]
) -> tuple[Demonstrations, NearestReward, dict[str, tuple[Any, str]]]:
    """The demonstrations, the reward and, unless that is given, what it takes an ending for and why.

    In an `env` the examples are the demonstrations. Otherwise those are the logs to label, and an option names them.
    """
    if demos is None or not (env or given.get("imitation.examples")):
        source = "--demos" if demos is None else "--set imitation.examples=PATH"
        raise OfflineRLError(f"imitation.reward=nearest needs good episodes to be near. Give them with {source}.")
    examples = demos
    if env is None:
        examples = read(given["imitation.examples"], names=demos.data.names, needs_actions=False)
        demos = dataclasses.replace(demos, digest=demos.digest + examples.digest)
    good = sample(examples.data)
    if (ending := given.get("imitation.ending")) is not None:
        return demos, NearestReward(good, ending), {}
    ending, reason = judged_ending(good, env or demos.data)
    log.info("The reward has imitation.ending=%s, because %s.", ending, reason)
    return demos, NearestReward(good, ending), {"imitation.ending": (ending, f"{reason.capitalize()}.")}


def relabelled(demos: Demos, reward: NearestReward) -> Demos:
    if spaces.has_pictures(demos.observation_space):
        log.info("The reward leaves the pictures out, and compares the other entries of observations.")
    return changed(demos, lambda part: part.with_columns(rewards=reward(part["new_obs"], part["terminateds"])))


def judged_ending(examples: Dataset, others: Environment | Demos) -> tuple[Ending, str]:
    """Good episodes may end by arriving or by falling. Aimless ones show which. Also gives the reason."""
    ended = examples["terminateds"][examples.offsets[1:] - 1]
    if not ended.any():
        return "bad", "no demonstration terminates"
    usual = int(np.median(examples.lengths[ended]))
    name = "random actions" if isinstance(others, Environment) else "the logs"
    aimless = _at_random(others, usual + 1) if isinstance(others, Environment) else sample(others)
    last = aimless.offsets[1:] - 1
    early = last[aimless["terminateds"][last] & (aimless.lengths < usual)]
    finals = take(aimless["new_obs"], early)
    is_elsewhere = NearestReward(examples, "good").beyond_goals(finals) > 0 if early.size else np.zeros(0, bool)
    if 2 * len(early) <= len(last):
        return "demonstrated" if is_elsewhere.any() else "good", f"the demonstrations terminate sooner than {name}"
    if ended.all() and is_elsewhere.mean() > 0.5 and not _fall_too(examples, aimless, finals):
        return "demonstrated", f"the demonstrations all come to an end that {name} miss"
    return "bad", f"the demonstrations put off the end that {name} soon come to"


def _fall_too(examples: Dataset, aimless: Dataset, finals: Tree) -> bool:
    """Whether the examples, like these `finals`, end past limits that no running episode passes, such as an angle's.

    A limit that they approach steadily is a finishing line instead, unless aimless episodes pass it too.
    """

    def both_ways(obs: Tree) -> np.ndarray:
        vectors = as_vectors(examples.observation_space, obs)
        return np.column_stack([vectors, -vectors])

    running = both_ways(examples["obs"])
    limits = np.maximum(running.max(0), both_ways(aimless["obs"]).max(0))
    ours = both_ways(take(examples["new_obs"], np.flatnonzero(examples["terminateds"]))) > limits
    theirs = both_ways(finals) > limits
    progress = np.concatenate([np.linspace(-1, 1, length) for length in examples.lengths])
    is_steady = progress @ (running - running.mean(0)) > 0.5 * len(running) * progress.std() * running.std(0)
    is_shared = (theirs & ours.any(0)).any(1).mean() >= 0.25
    return bool(is_shared or min((ours & ~is_steady).any(1).mean(), theirs.any(1).mean()) > 0.5)


def _at_random(env: Environment, limit: int) -> Dataset:
    with contextlib.closing(make_env(env)) as made:
        episodes = trial(made, RandomActions(made.action_space), [limit] * _TRIALS)
    log.info("Trying random actions took %s steps in the environment.", f"{episodes.steps:,}")
    return episodes
