"""Whether a policy's actions are near enough to the logged ones for a network to judge them."""

import numpy as np
import torch

from offline_rl.core import spaces
from offline_rl.core.batch import take, tree_map
from offline_rl.data.dataset import Dataset
from offline_rl.estimation.logged import Choices, vectors

_QUESTIONS = 500
_NEIGHBOURS = 30
_MOST_STEPS, _MOST_NUMBERS = 20_000, 2**24
_NEAR = 0.5  # deviations of the logged actions


def _some_steps(logs: Dataset) -> np.ndarray:
    count = min(logs.steps, _MOST_STEPS, max(_MOST_NUMBERS // spaces.flat_size(logs.observation_space), 100))
    return np.random.default_rng(0).choice(logs.steps, count, replace=False)


def actions_move_states(logs: Dataset) -> bool:
    """Whether an entry of the action correlates with the change of an entry of the observation, far beyond chance."""
    steps = _some_steps(logs)
    obs, new_obs, actions = (take(logs[name], steps) for name in ("obs", "new_obs", "actions"))
    changes = vectors(logs.observation_space, new_obs, obs) - vectors(logs.observation_space, obs, obs)
    causes = vectors(logs.action_space, actions, actions)
    changes, causes = (torch.nn.functional.normalize(x - x.mean(0), dim=0) for x in (changes, causes))
    return float((causes.T @ changes).abs().max()) > max(0.5, 6 / len(steps) ** 0.5)


def far_share(logs: Dataset, choices: Choices) -> float:
    """The share of the policy's actions that are unlike all that were logged in the most similar states.

    Unlike is further from the nearest of those than 95% of the logged actions are themselves.
    """
    count = len(steps := _some_steps(logs))
    obs, actions, asked = take(logs["obs"], steps), take(logs["actions"], steps), steps[:_QUESTIONS]
    states, logged = vectors(logs.observation_space, obs, obs), vectors(logs.action_space, actions, actions)
    distances = torch.cdist(states[: len(asked)], states).fill_diagonal_(-1)  # so that each step's own comes first
    # Enough neighbours that an action which is merely rare turns up among them.
    kinds = 0 if choices.probabilities is None else logged.shape[1]
    neighbours = max(_NEIGHBOURS, min(max(5 * kinds, logs.steps // 100), count // (10 if kinds else 100)))
    nearest = distances.topk(min(neighbours + 1, count), largest=False).indices
    if choices.probabilities is not None:
        is_tried = torch.zeros(len(asked), kinds).scatter_(1, logged.argmax(1)[nearest], 1).numpy() > 0
        return float((choices.probabilities[asked] * ~is_tried).sum(1).mean())
    nearby = logged[nearest]
    usual = torch.cdist(nearby[:, :1], nearby[:, 1:], torch.inf).amin(-1).quantile(0.95) if count > 1 else 0
    drawn = tree_map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), take(choices.samples, asked))
    own = vectors(logs.action_space, drawn, actions).unflatten(0, (len(asked), -1))
    return float((torch.cdist(own, nearby, torch.inf).amin(-1) > max(float(usual), _NEAR)).float().mean())
