"""How the logged episodes end: by themselves, at a time limit, or cut short, as by an outage."""

from typing import NamedTuple

import gymnasium
import numpy as np

from offline_rl.data.dataset import Dataset

NEGLIGIBLE = 0.01
"""A share of the value, or of the actions, that is too small to withhold a figure for."""


class Endings(NamedTuple):
    limit: int | None
    """The time limit, if the logs show one. Returns count up to it and no further."""
    cut: np.ndarray
    """For each episode, whether its return goes on after its last step."""


def endings_of(logs: Dataset) -> Endings:
    last, longest = logs.offsets[1:] - 1, int(logs.lengths.max())
    unfinished = ~logs["terminateds"][last]
    stopped = logs.lengths[unfinished | logs["truncateds"][last]]
    spec = gymnasium.registry.get(logs.env_id or "")  # unlike gymnasium.spec, this imports nothing
    if _pile_up(stopped, longest) or (spec and spec.max_episode_steps == longest and longest in stopped):
        return Endings(longest, unfinished & (logs.lengths < longest))
    return Endings(None, unfinished)


def _pile_up(lengths: np.ndarray, longest: int) -> bool:
    """Whether several have the greatest length, and over twice as many as have any other length near it."""
    counts = np.bincount(lengths, minlength=longest + 1)
    return bool(counts[longest] > max(1, 2 * counts[longest // 2 : longest].max()))


def missing_share(logs: Dataset, endings: Endings, gamma: float) -> float:
    """The share of the discounted steps that would have followed the cuts."""
    cut, limit = logs.lengths[endings.cut], endings.limit
    if limit is None:
        missing = gamma**cut
    else:
        missing = 1 - cut / limit if gamma == 1 else (gamma**cut - gamma**limit) / (1 - gamma**limit)
    return float(missing.sum() / logs.episodes)


def ends_by_the_clock(logs: Dataset) -> bool:
    """Whether terminations pile up at the greatest length. Then the time is part of the state, shown or not."""
    longest = int(logs.lengths.max())
    return longest > 1 and _pile_up(logs.lengths[logs["terminateds"][logs.offsets[1:] - 1]], longest)


def possible_returns(logs: Dataset, horizon: int | None, gamma: float) -> tuple[float, float]:
    """The least and the most that a sequence of the logged rewards adds up to."""
    steps = horizon or np.inf

    def total(reward: float, count: float) -> float:
        return reward and reward * (count if gamma == 1 else (1 - gamma**count) / (1 - gamma))

    ongoing, final = (
        [float(rewards.min()), float(rewards.max())] if len(rewards) else []
        for rewards in (logs["rewards"][~logs["terminateds"]], logs["rewards"][logs["terminateds"]])
    )
    sums = [*final, *(total(reward, steps) for reward in ongoing)]
    sums += [total(reward, steps - 1) + gamma ** (steps - 1) * last for reward in ongoing for last in final]
    return min(sums), max(sums)


def positions(logs: Dataset) -> np.ndarray:
    """Each step's number within its episode."""
    return np.arange(logs.steps) - np.repeat(logs.offsets[:-1], logs.lengths)


def discounted_returns(logs: Dataset, values: np.ndarray, gamma: float) -> np.ndarray:
    """Each episode's discounted sum of one value per step."""
    return np.add.reduceat(values * float(gamma) ** positions(logs), logs.offsets[:-1])


def at_starts(logs: Dataset, values: np.ndarray) -> np.ndarray:
    """The influence of the mean of one value per episode: each one's deviation, on the episode's first step."""
    influence = np.zeros(logs.steps)
    influence[logs.offsets[:-1]] = (values - values.mean()) / logs.episodes
    return influence
