"""Knowing the episodes that a run trained on when they come again, without keeping any of their rows."""

import numpy as np
from gymnasium.spaces import Space

from offline_rl.core import spaces
from offline_rl.core.batch import Batch, leaves
from offline_rl.core.tasks import without_task
from offline_rl.data.demos.gathering import Demos, pools
from offline_rl.data.episode_set import EpisodeSet
from offline_rl.data.statistics import duplicates
from offline_rl.runs.run import Run

TRAINED_ON = "trained_on"
"""Their key in a run's sample."""


def fingerprints(episodes: EpisodeSet, action_space: Space) -> np.ndarray:
    """Hash each episode's actions and vectors. Pictures are left out, as they change with their size and their codec.

    Args:
        episodes: Whole episodes, in a run's spaces.
        action_space: The run's, into which its training clipped the actions.

    Returns:
        One integer for each episode.
    """
    parts = zip(spaces.leaf_spaces(without_task(episodes.observation_space)), leaves(without_task(episodes["obs"])))
    vectors = tuple(column for leaf, column in parts if not spaces.is_picture(leaf))
    compared = Batch(obs=vectors, actions=spaces.clip(action_space, episodes["actions"]))
    return np.frombuffer(b"".join(duplicates.fingerprints(EpisodeSet(compared, episodes.offsets))), np.int64)[::2]


def trained_on(demos: Demos | None, init: Run | None) -> dict[str, np.ndarray]:
    """Make a new run's record of its training episodes.

    Args:
        demos: The episodes that it trains on, without those that it holds out.
        init: The run that it starts from, whose episodes count too.

    Returns:
        An entry for the run's sample, or none if there are no episodes, or those of `init` are not known.
    """
    found = [] if demos is None else [fingerprints(x, demos.action_space) for x in pools(demos, whole_episodes=True)]
    if init and (earlier := init.sample().get(TRAINED_ON)) is not None:
        found.append(earlier)
    elif init and "demos" in init.settings:
        return {}
    return {TRAINED_ON: np.unique(np.concatenate(found))} if found else {}
