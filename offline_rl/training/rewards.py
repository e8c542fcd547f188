"""Planning a run that learns from a reward made of demonstrations: whose states count, and whether ending is good."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from offline_rl.acting.episodes import play
from offline_rl.acting.random_actions import RandomActions
from offline_rl.core import spaces
from offline_rl.core.environments import Environment, make_env
from offline_rl.core.errors import OfflineRLError, warn
from offline_rl.data.dataset import Dataset
from offline_rl.data.demos import Demos, pools
from offline_rl.data.spool import Spool
from offline_rl.readers.demonstrations import Demonstrations, sample
from offline_rl.readers.nearest import NearestReward

log = logging.getLogger(__name__)

_TRIALS = 5


def examples_for(
    demos: Demonstrations | None, options: Mapping[str, Any], is_online: bool, read: Callable[..., Demonstrations]
) -> Demonstrations:
    """Online they are the demonstrations. Offline those are the logs to label, and an option names the examples."""
    if demos is None or not (is_online or options.get("imitation.examples")):
        source = "--demos" if demos is None else "--set imitation.examples=PATH"
        raise OfflineRLError(f"imitation.reward=nearest needs good episodes to be near. Give them with {source}.")
    return demos if is_online else read(options["imitation.examples"], names=demos.data.names, needs_actions=False)


def nearest(examples: Demos, ending: str | None, others: Environment | Demos) -> tuple[NearestReward, str]:
    """The reward, and what it takes an ending for."""
    good = sample(examples)
    ending = assumed_ending(good, others) if ending is None else ending
    return NearestReward.of(good, ending_is_good=ending == "good"), ending


def relabelled(demos: Demos, reward: NearestReward) -> Demos:
    if spaces.has_pictures(demos.observation_space):
        log.info("The reward leaves the pictures out, and compares the other entries of observations.")
    parts = (part.with_columns(rewards=reward(part["new_obs"])) for part in pools(demos, whole_episodes=True))
    return Spool(parts, demos.budget) if isinstance(demos, Spool) else next(parts)


def assumed_ending(examples: Dataset, others: Environment | Demos) -> str:
    """Good episodes may end by arriving or by falling. Those that outlast aimless ones were putting the end off."""
    ended = examples["terminateds"][examples.offsets[1:] - 1]
    if not ended.any():
        log.info("No demonstration terminates, so the reward pays for going on. imitation.ending=good changes that.")
        return "bad"
    usual = float(np.median(examples.lengths[ended]))
    if isinstance(others, Environment):
        name, lengths = "random actions", _lengths_at_random(others, int(usual) + 1)
    else:
        logs = sample(others)
        name, lengths = "the logs", np.where(logs["terminateds"][logs.offsets[1:] - 1], logs.lengths, np.inf)
    ending, other = ("bad", "good") if np.median(lengths) < usual else ("good", "bad")
    warn(
        f"The demonstrations terminate after about {usual:,.0f} steps, and {name} usually "
        f"{'do so sooner' if ending == 'bad' else 'do not'}. So the reward assumes that ending is {ending}. "
        f"If it is not, set imitation.ending={other}."
    )
    return ending


def _lengths_at_random(env: Environment, limit: int) -> np.ndarray:
    """Until termination; infinite where that does not come within the limit."""
    with contextlib.closing(make_env(env)) as made:
        actor = RandomActions(made.action_space)
        trials = [
            [step.terminated for step in itertools.islice(play(made, actor, seed), limit)] for seed in range(_TRIALS)
        ]
    log.info("Trying random actions took %s steps in the environment.", f"{sum(map(len, trials)):,}")
    return np.array([len(ends) if ends[-1] else np.inf for ends in trials])
