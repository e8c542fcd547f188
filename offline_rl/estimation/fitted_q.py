"""Fitted Q evaluation (Le et al. 2019): learn the evaluated policy's action values from the logged transitions.

Where the logs show a time limit, values count rewards up to it and no further, as importance sampling does.
After any other cut they go on.
"""

import copy
from typing import NamedTuple

import numpy as np
import torch

from offline_rl.acting.evaluation import student_quantile
from offline_rl.algorithms.base import ParameterGroup
from offline_rl.core import spaces
from offline_rl.core.batch import tree_map
from offline_rl.core.errors import DataError
from offline_rl.core.seeding import borrowed_globals
from offline_rl.data.dataset import Dataset
from offline_rl.estimation.bootstrap import Bootstrap, interval
from offline_rl.estimation.endings import NEGLIGIBLE, Endings, positions
from offline_rl.estimation.logged import Choices, vectors
from offline_rl.estimation.table import Table, has_target
from offline_rl.learning.optimizers import FlatAdam
from offline_rl.models.critics import Critics
from offline_rl.readers.tensors import to_tensors

_TABLE_RESAMPLES = 200
_REFITS = 8
_UPDATES_PER_BACKUP = 10
_OUT_OF_REACH = 1e-3


class Fit(NamedTuple):
    value: float
    unbounded: float
    """The value before it is held within what the rewards allow."""
    interval: tuple[float, float] | None
    starts: np.ndarray
    """The policy's value at the start of each episode."""
    errors: np.ndarray
    """`r + gamma * V(s') - Q(s, a)` at each logged step, or 0 where what follows it is unknown."""
    notes: list[str]


def fit(
    logs: Dataset,
    choices: Choices,
    endings: Endings,
    gamma: float,
    seed: int,
    updates: int,
    has_memory: bool,
    intervals: bool,
) -> Fit:
    bootstrap, horizon, notes = Bootstrap(logs, seed), endings.limit, []
    table = None if has_memory else Table.of(logs, choices)
    if gamma == 1 and not horizon and (table.is_endless() if table else not logs["terminateds"].any()):
        horizon = int(logs.lengths.max())
        notes.append(
            "The policy's episodes may never end, which leaves no finite return at gamma 1. "
            f"fqe counts {horizon:,} steps, as in the longest logged episode. Lower --gamma to count them all."
        )
    if table:
        found = _by_table(table, gamma, horizon, bootstrap, _TABLE_RESAMPLES * intervals)
    else:
        has_cuts = bool(endings.cut.any())
        if horizon and gamma**horizon < _OUT_OF_REACH:  # a network would only pick up noise from the time left
            horizon, has_cuts = None, True
        counts = np.concatenate(list(bootstrap.blocks(_REFITS * intervals)))
        with borrowed_globals(seed):  # every policy gets the same first weights and the same batches
            found = _by_network(logs, choices, gamma, horizon, has_cuts, counts, updates)
    return found._replace(notes=notes + found.notes)


def _by_table(table: Table, gamma: float, horizon: int | None, bootstrap: Bootstrap, resamples: int) -> Fit:
    logs, notes = table.logs, []
    all_counts = (counts for block in bootstrap.blocks(resamples) for counts in block)
    values = np.array([table.value(counts, gamma, horizon) for counts in all_counts])
    q, v, following = table.at_steps(gamma, horizon)
    ends = _ends(logs, horizon)
    if (unseen := table.unseen(~ends)) > NEGLIGIBLE:
        notes.append(
            f"{unseen:.0%} of the policy's actions never occur in the logs in that state; fqe counts them as 0."
        )
    errors = (logs["rewards"] + gamma * ~ends * following - q) * (has_target(logs) | ends)
    value = float(values[0])
    return Fit(value, value, interval(values) if resamples else None, v[logs.offsets[:-1]], errors, notes)


def _by_network(
    logs: Dataset, choices: Choices, gamma: float, horizon: int | None, has_cuts: bool, counts: np.ndarray, updates: int
) -> Fit:
    """One network for each resample in `counts`, trained side by side."""
    rows, ends = torch.from_numpy(choices.rows), _ends(logs, horizon)
    features = vectors(logs.observation_space, choices.obs, choices.obs)
    if horizon:
        elapsed = np.concatenate([np.arange(length + 1) for length in logs.lengths]) / horizon
        features = torch.cat([features, to_tensors(2 * elapsed[:, None] - 1)], 1)
    # Values are learned in units that keep them near 1, and are held within what the rewards allow.
    lifetime = logs.steps / ends.sum() if ends.any() else np.inf  # of an episode that nothing cuts
    span = min(horizon or np.inf, 1 / (1 - gamma) if gamma < 1 else 10 * max(logs.lengths.max(), lifetime))
    unit = float(np.abs(logs["rewards"]).mean() * min(span, 3 * lifetime) / 3) or 1.0
    rewards, continuing = to_tensors((logs["rewards"] / unit, gamma * ~ends))
    bounds = min(float(rewards.min()), 0) * span, max(float(rewards.max()), 0) * span

    if choices.probabilities is not None:
        probabilities = to_tensors(choices.probabilities)
        taken = torch.nn.functional.one_hot(
            to_tensors(logs["actions"] - spaces.bounds(logs.action_space)[0]).long(), probabilities.shape[1]
        )
        network = Critics(len(counts), features.shape[1], [64, 64], "relu", True, probabilities.shape[1])
    else:
        taken = vectors(logs.action_space, logs["actions"], logs["actions"])
        flat = tree_map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), choices.samples)
        samples = vectors(logs.action_space, flat, logs["actions"]).unflatten(0, (len(features), -1))
        network = Critics(len(counts), features.shape[1] + taken.shape[1], [64, 64], "relu", True)

    def q(critics: Critics, steps: torch.Tensor) -> torch.Tensor:
        if choices.probabilities is not None:
            return (critics(features[rows[steps]]) * taken[steps]).sum(-1)
        return critics(torch.cat([features[rows[steps]], taken[steps]], -1)).squeeze(-1)

    @torch.no_grad()
    def v(critics: Critics, at: torch.Tensor, bounds: tuple[float, float] = bounds) -> torch.Tensor:
        if choices.probabilities is not None:
            return (critics(features[at]) * probabilities[at]).sum(-1).clamp(*bounds)
        repeated = features[at, None].expand(-1, samples.shape[1], -1)
        return critics(torch.cat([repeated, samples[at]], -1)).mean((-1, -2)).clamp(*bounds)

    torch.nn.init.zeros_(network.output.weight)  # random first guesses would linger where the logs are thin
    if has_cuts and not horizon:  # a process that goes on takes long to climb from 0, so start at the logs' own level
        torch.nn.init.constant_(network.output.bias, float(rewards.mean() / (1 - continuing.double().mean())))
    known = has_target(logs) | ends
    if not known.any():
        raise DataError("fqe needs steps whose next observation is known, and the logs have none.")
    usable = torch.from_numpy(np.flatnonzero(known))
    weights, episode = to_tensors((counts.astype(np.float32), np.repeat(np.arange(logs.episodes), logs.lengths)))
    target, adam = copy.deepcopy(network).requires_grad_(False), FlatAdam(ParameterGroup(list(network.parameters())))
    for update in range(updates):
        steps = usable[torch.randint(len(usable), (128,))]
        errors = q(network, steps) - rewards[steps] - continuing[steps] * v(target, rows[steps] + 1)
        adam.lr = 2e-3 * (1 - update / updates)
        adam.step(adam.gradient((weights[:, episode[steps]] * errors.square()).mean()))
        if update % _UPDATES_PER_BACKUP == 0:
            target.load_state_dict(network.state_dict())

    with torch.no_grad():
        parts = torch.arange(logs.steps).split(4096)
        residuals = [rewards[p] + continuing[p] * v(network, rows[p] + 1)[0] - q(network, p)[0] for p in parts]
        starts = unit * torch.cat([v(network, p) for p in rows[logs.offsets[:-1]].split(4096)], 1).numpy()
        free = [v(network, p, (-np.inf, np.inf))[0] for p in rows[logs.offsets[:-1]].split(4096)]
    value, *refits = (counts * starts).mean(1).tolist()
    margin = student_quantile(len(refits) - 1) * float(np.std(refits, ddof=1)) if refits else None
    around = None if margin is None else (value - margin, value + margin)
    # Each backup carries rewards one step further, and three times the usual reach leaves out about 5% of them.
    needed = _UPDATES_PER_BACKUP * round(min(horizon or np.inf, 3 / (1 - gamma + gamma / lifetime)))
    notes = [f"fqe has too few updates to reach distant rewards. Set --fqe-updates to {needed} or more."]
    errors_at_steps = unit * torch.cat(residuals).numpy() * known
    return Fit(
        value,
        unit * float(torch.cat(free).mean()),
        around,
        starts[0],
        errors_at_steps,
        notes if updates < needed else [],
    )


def _ends(logs: Dataset, horizon: int | None) -> np.ndarray:
    """The steps after which nothing counts."""
    return logs["terminateds"] | (positions(logs) + 1 == (horizon or 0))
