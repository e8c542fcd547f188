"""Fitted Q evaluation (Le et al. 2019): learn the evaluated policy's action values from the logged transitions.

Where the logs show a time limit, values count rewards up to it and no further, as importance sampling does.
"""

import copy
from typing import NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Space

from offline_rl import spaces
from offline_rl.algorithms.base import ParameterGroup
from offline_rl.batch import Tree, leaves, tree_map
from offline_rl.data.dataset import Dataset
from offline_rl.estimation.logged import Choices, horizon_of
from offline_rl.models.critics import Critics
from offline_rl.models.preprocessing import Preprocessor
from offline_rl.readers.tensors import to_tensors
from offline_rl.training.optimizers import FlatAdam

_REFITS = 8
_REFIT_QUANTILE = 2.365  # Student's t at 97.5%, with one degree of freedom fewer


class Fit(NamedTuple):
    value: float
    interval: tuple[float, float]
    q: np.ndarray
    """Of each logged step."""
    v: np.ndarray
    """The policy's value at each logged step."""
    unseen: float = 0.0
    """How often the policy would take an action that the logs never show in that state, where that can be counted."""


def fit(logs: Dataset, choices: Choices, gamma: float, counts: np.ndarray, updates: int, has_memory: bool) -> Fit:
    """`counts` holds the bootstrap's resamples, the first being the logs themselves."""
    if choices.probabilities is not None and not has_memory:
        vectors = np.concatenate([leaf.reshape(len(leaf), -1) for leaf in leaves(choices.obs)], axis=1)
        _, examples, states = np.unique(vectors, return_index=True, return_inverse=True, axis=0)
        if len(examples) <= min(1000, len(states) / 4):
            return _by_table(logs, states.ravel(), choices.probabilities[examples], choices.rows, gamma, counts[:201])
    return _by_network(logs, choices, gamma, counts[: _REFITS + 1], updates)


def _by_table(
    logs: Dataset, states: np.ndarray, policy: np.ndarray, rows: np.ndarray, gamma: float, counts: np.ndarray
) -> Fit:
    """With few states the regression is exact: each Q is the mean target of the steps that share its cell."""
    cells = states[rows] * policy.shape[1] + (logs["actions"] - spaces.bounds(logs.action_space)[0])
    following = np.where(logs["terminateds"], len(policy), states[rows + 1])  # one more state, worth nothing
    moves, move_of = np.unique(np.stack([cells, following]), return_inverse=True, axis=1)
    usable, episode = _has_target(logs), np.repeat(np.arange(logs.episodes), logs.lengths)
    horizon = horizon_of(logs)
    sweeps = horizon or min(10 * int(logs.lengths.max()), 1000)

    def solve(resample: np.ndarray) -> list[np.ndarray]:
        """Q with 1, 2, ... steps left."""
        weights = resample[episode] * usable
        visits = np.bincount(cells, weights, policy.size).clip(min=1)
        rewards = np.bincount(cells, weights * logs["rewards"], policy.size) / visits
        chances = np.bincount(move_of.ravel(), weights) / visits[moves[0]]
        tables = [rewards.reshape(policy.shape)]
        for _ in range(sweeps - 1):
            values = np.append((policy * tables[-1]).sum(1), 0)[moves[1]]
            tables.append(
                (rewards + gamma * np.bincount(moves[0], chances * values, policy.size)).reshape(policy.shape)
            )
        return tables

    starts = states[rows[logs.offsets[:-1]]]
    values = [resample @ (policy * solve(resample)[-1]).sum(1)[starts] / logs.episodes for resample in counts]
    left = sweeps - 1 - _positions(logs) if horizon else np.full(logs.steps, -1)
    tables = np.stack(solve(counts[0]))
    q, v = tables.reshape(sweeps, -1)[left, cells], (policy * tables).sum(2)[left, states[rows]]
    never_taken = (np.bincount(cells, minlength=policy.size) == 0).reshape(policy.shape)
    low, high = np.percentile(values[1:], [2.5, 97.5])
    return Fit(
        float(values[0]), (float(low), float(high)), q, v, float((policy * never_taken).sum(1)[states[rows]].mean())
    )


def _by_network(logs: Dataset, choices: Choices, gamma: float, counts: np.ndarray, updates: int) -> Fit:
    """One network for each resample, trained side by side."""
    horizon, rows = horizon_of(logs), torch.from_numpy(choices.rows)
    features = _vectors(logs.observation_space, choices.obs, choices.obs)
    ends = logs["terminateds"].copy()
    if horizon:
        elapsed = np.concatenate([np.arange(length + 1) for length in logs.lengths]) / horizon
        features = torch.cat([features, to_tensors(2 * elapsed[:, None] - 1)], 1)
        ends |= _positions(logs) == horizon - 1
    # Values are learned in units that keep them near 1, and are held within what the rewards allow.
    span = min(horizon or np.inf, 1 / (1 - gamma) if gamma < 1 else 10 * logs.lengths.max())
    unit = float(np.abs(logs["rewards"]).mean() * min(span, 3 * logs.lengths.mean()) / 3) or 1.0
    rewards, continuing = to_tensors((logs["rewards"] / unit, gamma * ~ends))
    bounds = min(float(rewards.min()), 0) * span, max(float(rewards.max()), 0) * span

    if choices.probabilities is not None:
        probabilities = to_tensors(choices.probabilities)
        taken = torch.nn.functional.one_hot(
            to_tensors(logs["actions"] - spaces.bounds(logs.action_space)[0]).long(), probabilities.shape[1]
        )
        network = Critics(len(counts), features.shape[1], [64, 64], "relu", True, probabilities.shape[1])
    else:
        taken = _vectors(logs.action_space, logs["actions"], logs["actions"])
        flat = tree_map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), choices.samples)
        samples = _vectors(logs.action_space, flat, logs["actions"]).unflatten(0, (len(features), -1))
        network = Critics(len(counts), features.shape[1] + taken.shape[1], [64, 64], "relu", True)

    def q(critics: Critics, steps: torch.Tensor) -> torch.Tensor:
        if choices.probabilities is not None:
            return (critics(features[rows[steps]]) * taken[steps]).sum(-1)
        return critics(torch.cat([features[rows[steps]], taken[steps]], -1)).squeeze(-1)

    @torch.no_grad()
    def v(critics: Critics, at: torch.Tensor) -> torch.Tensor:
        if choices.probabilities is not None:
            return (critics(features[at]) * probabilities[at]).sum(-1).clamp(*bounds)
        repeated = features[at, None].expand(-1, samples.shape[1], -1)
        return critics(torch.cat([repeated, samples[at]], -1)).mean((-1, -2)).clamp(*bounds)

    torch.nn.init.zeros_(network.output.weight)  # random first guesses would linger where the logs are thin
    usable = torch.from_numpy(np.flatnonzero(_has_target(logs) | ends))
    weights, episode = to_tensors((counts.astype(np.float32), np.repeat(np.arange(logs.episodes), logs.lengths)))
    target, adam = copy.deepcopy(network).requires_grad_(False), FlatAdam(ParameterGroup(list(network.parameters())))
    for update in range(updates):
        steps = usable[torch.randint(len(usable), (128,))]
        errors = q(network, steps) - rewards[steps] - continuing[steps] * v(target, rows[steps] + 1)
        adam.lr = 2e-3 * (1 - update / updates)
        adam.step(adam.gradient((weights[:, episode[steps]] * errors.square()).mean()))
        if update % 10 == 0:
            target.load_state_dict(network.state_dict())

    with torch.no_grad():
        parts = torch.arange(logs.steps).split(4096)
        logged, own = (
            unit * torch.cat(x).numpy()
            for x in ([q(network, p)[0] for p in parts], [v(network, rows[p])[0] for p in parts])
        )
        values = unit * (weights * v(network, rows[logs.offsets[:-1]])).mean(1).numpy()
    margin = _REFIT_QUANTILE * float(values[1:].std(ddof=1))
    return Fit(float(values[0]), (float(values[0]) - margin, float(values[0]) + margin), logged, own)


def _vectors(space: Space, column: Tree, reference: Tree) -> torch.Tensor:
    """Flat, with boxes standardised by the `reference` values."""
    preprocess = Preprocessor(space)
    preprocess.update(reference)
    return torch.cat([leaf.reshape(len(leaf), -1) for leaf in leaves(preprocess(to_tensors(column)))], 1)


def _has_target(logs: Dataset) -> np.ndarray:
    return logs["terminateds"] | logs.batch.get("has_new_obs", True)


def _positions(logs: Dataset) -> np.ndarray:
    return np.arange(logs.steps) - np.repeat(logs.offsets[:-1], logs.lengths)
