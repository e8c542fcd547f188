"""Whether the logs can speak for a policy at all: are its actions near theirs, and is its estimate possible?"""

from collections.abc import Mapping

import numpy as np
import torch

from offline_rl.core import spaces
from offline_rl.core.batch import take, tree_map
from offline_rl.data.dataset import Dataset
from offline_rl.estimation.endings import Endings
from offline_rl.estimation.logged import Choices, vectors

_QUESTIONS = 500
_NEIGHBOURS = 30
_MOST_STEPS, _MOST_NUMBERS = 20_000, 2**24
_NEAR = 0.5  # deviations of the logged actions
_TOO_MANY = 0.25
_SLACK = 0.05


def far_share(logs: Dataset, choices: Choices) -> float:
    """The share of the policy's actions that are unlike all that were logged in the most similar states.

    Unlike is further from the nearest of those than 95% of the logged actions are themselves.
    """
    count = min(logs.steps, _MOST_STEPS, max(_MOST_NUMBERS // spaces.flat_size(logs.observation_space), 100))
    steps = np.random.default_rng(0).choice(logs.steps, count, replace=False)
    obs, actions, asked = take(logs["obs"], steps), take(logs["actions"], steps), choices.rows[steps[:_QUESTIONS]]
    states, logged = vectors(logs.observation_space, obs, obs), vectors(logs.action_space, actions, actions)
    distances = torch.cdist(states[: len(asked)], states).fill_diagonal_(-1)  # so that each step's own comes first
    nearby = logged[distances.topk(min(_NEIGHBOURS + 1, count), largest=False).indices]
    if choices.probabilities is not None:
        return float((choices.probabilities[asked] * (nearby.sum(1) == 0).numpy()).sum(1).mean())
    usual = torch.cdist(nearby[:, :1], nearby[:, 1:], torch.inf).amin(-1).quantile(0.95) if count > 1 else 0
    drawn = tree_map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), take(choices.samples, asked))
    own = vectors(logs.action_space, drawn, actions).unflatten(0, (len(asked), -1))
    return float((torch.cdist(own, nearby, torch.inf).amin(-1) > max(float(usual), _NEAR)).float().mean())


def distance_notes(logs: Dataset, choices: Choices) -> list[str]:
    if (share := far_share(logs, choices)) <= _TOO_MANY:
        return []
    return [
        f"{share:.0%} of the policy's actions lie far from those logged in similar states. "
        "The logs hardly show what follows them, so the estimates are extrapolations."
    ]


def range_notes(logs: Dataset, endings: Endings, gamma: float, values: Mapping[str, float]) -> list[str]:
    """Warnings for values that no sequence of the logged rewards adds up to."""
    longest = endings.limit or np.inf
    most = longest if gamma == 1 else (1 - gamma**longest) / (1 - gamma)
    rewards, notes = (float(logs["rewards"].min()), float(logs["rewards"].max())), []
    for name, value in values.items():
        may_stop = logs["terminateds"].any() or (name in ("is", "wis") and endings.cut.any()) or most == np.inf
        sums = [reward and reward * steps for reward in rewards for steps in (1 if may_stop else most, most)]
        low, high = min(sums), max(sums)
        rounding = 0.01 * max(map(abs, rewards)) * min(most, logs.lengths.max())
        if not low - max(_SLACK * abs(low), rounding) <= value <= high + max(_SLACK * abs(high), rounding):
            notes.append(
                f"{name} arrives at {value:.4g}, outside the range of {low:.4g} to {high:.4g} that the logged "
                "rewards allow. Do not trust it."
            )
    return notes
