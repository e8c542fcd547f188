"""Safe policy improvement with baseline bootstrapping (SPIBB; Laroche et al. 2019), where states are few and recur.

The model is a table of the logged frequencies. An action that was logged too seldom in a state keeps its logged
probability, and the rest goes to the best of the others.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Discrete
from torch import Tensor

from offline_rl.core.batch import Batch, Tree, concatenate, leaves, take
from offline_rl.core.errors import OfflineRLError
from offline_rl.data.dataset import Dataset
from offline_rl.models.model import Model
from offline_rl.readers.tensors import to_tensors
from offline_rl.world.networks import minimize

_MOST_STATES = 2000


class TablePolicy(NamedTuple):
    obs: Tree
    """One row for each logged state."""
    probabilities: np.ndarray


def numbered(parts: list[np.ndarray]) -> np.ndarray | None:
    """Each row's state as a number, if the states are few enough to recur."""
    for rows in (slice(5 * _MOST_STATES), slice(None)):  # a look at the first rows spares sorting all
        states = _row_numbers([part[rows] for part in parts])
        if (count := states.max() + 1) > _MOST_STATES:
            return None
    return states if count <= len(states) / 4 else None


def _row_numbers(parts: list[np.ndarray]) -> np.ndarray:
    """From 0 up, the same for rows that are equal in all parts."""
    joined = np.hstack([np.ascontiguousarray(part.reshape(len(part), -1)).view(np.uint8) for part in parts])
    return np.unique(joined.view(f"V{joined.shape[1]}").ravel(), return_inverse=True)[1]


def is_tabular(logs: Dataset) -> bool:
    has_few = isinstance(logs.observation_space, Discrete) or numbered(leaves(logs["obs"])) is not None
    return isinstance(logs.action_space, Discrete) and has_few


def improved(logs: Dataset, gamma: float, min_count: int) -> TablePolicy:
    space = logs.action_space
    if not (isinstance(space, Discrete) and is_tabular(logs)):
        raise OfflineRLError(
            f"tabular needs Discrete actions in up to {_MOST_STATES:,} states that recur. Turn it off."
        )
    known = ~logs["terminateds"] & logs.batch.get("has_new_obs", True)
    numbers = _row_numbers(leaves(concatenate([logs["obs"], take(logs["new_obs"], known)])))
    count, states = numbers.max() + 1, numbers[: logs.steps]
    cells, shape = states * space.n + logs["actions"] - space.start, (count, int(space.n))

    def sums(values: np.ndarray | None) -> np.ndarray:
        return np.bincount(cells, values, count * space.n).reshape(shape)

    logged = sums(None) / sums(None).sum(1, keepdims=True).clip(min=1)
    has_target = known | logs["terminateds"]
    visits, rewards, is_logged = sums(has_target), sums(logs["rewards"] * has_target), logged.any(1)
    moves, repeats = np.unique(cells[known] * count + numbers[logs.steps :], return_counts=True)
    sources, destinations = np.divmod(moves, count)
    is_known = visits >= min_count
    kept, freed = logged * ~is_known, (logged * is_known).sum(1)

    values, errors = np.zeros(count), np.zeros(shape)
    for sweep in range(min(3 * int(logs.lengths.max()) + 3, 1000) if gamma == 1 else int(min(7 / (1 - gamma), 1000))):
        later = np.bincount(sources, repeats * values[destinations], visits.size).reshape(shape)
        q = np.where(visits > 0, (rewards + gamma * later) / visits.clip(min=1), values[:, None])
        if sweep % 10 == 0:
            targets = logs["rewards"].astype(float)
            targets[known] += gamma * values[numbers[logs.steps :]]
            squares = sums(has_target * np.square(targets - q.ravel()[cells])).sum(1) / visits.sum(1).clip(min=1)
            errors = np.sqrt(squares[:, None] / visits.clip(min=1))
        # Of many actions, the one that looks best has mostly been lucky. So each counts one standard error less.
        best = np.where(is_known, q - errors, -np.inf).argmax(1)
        values = (kept * q).sum(1) + freed * q[np.arange(count), best]
        values[~is_logged] = values[states].mean()
    kept[np.arange(count), best] += freed
    return TablePolicy(take(logs["obs"], np.unique(states, return_index=True)[1]), kept[is_logged])


class Lesson:
    """Teaches a model the table's policy, so that it is deployed like any other."""

    def __init__(self, model: Model, policy: TablePolicy) -> None:
        self.model = model
        self.states, self.chances = to_tensors((Batch(obs=policy.obs), np.float32(policy.probabilities)), model.device)

    def loss(self) -> Tensor:
        distribution: Any = self.model.distribution(self.states)
        return -(self.chances * distribution.log_probs).sum(1).mean()

    def teach(self, updates: int) -> None:
        model = self.model
        if isinstance(model.observation_space, Discrete) and not list(model.actor.parameters()):  # it is a table too
            layer = model.head.parts[0].logits
            layer.bias.data.copy_((self.chances.mean(0) + 1e-9).log())  # for states that were never logged
            rows = self.states["obs"] - int(model.observation_space.start)
            layer.weight.data[:, rows] = ((self.chances + 1e-9).log() - layer.bias.data).T
        else:
            minimize(
                lambda _: self.loss(), model.parameters(), torch.zeros(min(updates, 300 + 2 * len(self.chances))), 1e-2
            )
