"""Fitting data to an environment's spaces, which for RLlib's files means undoing its preprocessing."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
from gymnasium.spaces import Box, Dict, Space, Tuple

from offline_rl.core import spaces
from offline_rl.core.batch import Tree, leaves, take, tree_map
from offline_rl.core.errors import DataError
from offline_rl.core.pictures import Shrinker
from offline_rl.data.checks import layouts
from offline_rl.data.episode_set import AnySet
from offline_rl.data.read_options import NO_ACTIONS
from offline_rl.data.read_state import Place, Reading


def fit(dataset: AnySet, observation_space: Space, action_space: Space, shrinker: Shrinker | None = None) -> AnySet:
    """With a `shrinker`, to the space that it makes of the observation space."""
    columns = {name: _unflattened(observation_space, dataset[name]) for name in ("obs", "new_obs")}
    if shrinker:
        columns, observation_space = (
            {name: shrinker(x) for name, x in columns.items()},
            shrinker.space(observation_space),
        )
    columns["actions"] = _unflattened(action_space, dataset["actions"])
    if NO_ACTIONS in dataset:  # what stands in for them has to fit too
        zeros = tree_map(lambda leaf: np.clip(0, *spaces.bounds(leaf))[None], spaces.space_tree(action_space))
        columns["actions"] = take(zeros, np.zeros(dataset.steps, np.int64))
    return dataset.with_columns(**columns).with_spaces(observation_space, action_space)


def in_env_units(dataset: AnySet) -> AnySet:
    """From actions that are normalised to [-1, 1]."""
    bounds = spaces.space_tree(dataset.action_space)
    return dataset.with_columns(actions=tree_map(_to_env_units, bounds, dataset["actions"]))


def with_obs_keys(dataset: AnySet, keys: Sequence[str]) -> AnySet:
    """Without the other entries of a Dict observation."""
    if not keys or not isinstance(dataset["obs"], dict):
        return dataset
    if not spaces.narrowed(dataset["obs"], keys):
        known = ", ".join(spaces.entry_paths(dataset["obs"]))
        raise DataError(f"model.obs_keys names none of the observations' entries: {known}.")
    narrow = dataset.with_columns(**{name: spaces.narrowed(dataset[name], keys) for name in ("obs", "new_obs")})
    space = spaces.narrowed(dataset.header.observation_space, keys)
    narrow.header = dataclasses.replace(dataset.header, observation_space=space)
    return narrow


def with_keys_sorted(dataset: AnySet, both: tuple[Space, Space], place: Place, reading: Reading) -> AnySet:
    """RLlib flattens a Dict in the sorted order of its keys, and Gymnasium in the order in which they were declared."""
    for name, space in (("obs", both[0]), ("new_obs", both[0]), ("actions", both[1])):
        column = dataset[name]
        if not isinstance(column, np.ndarray) or not isinstance(space, Dict | Tuple):
            continue
        order = np.concatenate(leaves(_positions(space, 0)))
        if reading.assumes("gymnasium-order") and column.shape[1:] == order.shape:
            dataset = dataset.with_columns(**{name: column[:, order]})
        elif (np.diff(order) < 0).any() and "unroll_id" not in dataset:
            reading.refuse(layouts.KEY_ORDER, place, column=name)
    return dataset


def _positions(space: Space, start: int) -> Tree:
    """Where each leaf lies in Gymnasium's flat vector."""
    if not isinstance(space, Dict | Tuple):
        return start + np.arange(spaces.flat_size(space))
    members = list(space.spaces.values() if isinstance(space, Dict) else space.spaces)
    found = map(_positions, members, start + np.cumsum([0, *map(spaces.flat_size, members)]))
    return dict(zip(space.spaces, found)) if isinstance(space, Dict) else tuple(found)


def _unflattened(space: Space, column: Tree) -> Tree:
    """Vectors that can only be flattened values of the space, as those values. Any other column, unchanged."""
    if not isinstance(column, np.ndarray) or column.ndim != 2 or column.shape[1:] == space.shape:
        return column
    parts = spaces.leaf_spaces(space)
    sizes = np.array([math.prod(part.shape or ()) for part in parts])
    if column.shape[1] != spaces.flat_size(space):
        return spaces.unflatten(space, column, one_hot=False) if column.shape[1] == sizes.sum() else column
    categorical = np.array([spaces.is_categorical(part) for part in parts])
    bits = column[:, categorical.repeat([spaces.flat_size(part) for part in parts])]
    is_one_hot = ((bits == 0) | (bits == 1)).all() and (bits.sum(axis=1) == sizes[categorical].sum()).all()
    return spaces.unflatten(space, column, one_hot=True) if is_one_hot else column


def _to_env_units(space: Space, actions: np.ndarray) -> np.ndarray:
    if not isinstance(space, Box) or space.dtype.kind != "f" or isinstance(space, spaces.Simplex):
        return actions
    with np.errstate(invalid="ignore", over="ignore"):
        scaled = np.clip(space.low + (actions + 1) * (space.high - space.low) / 2, space.low, space.high)
    return np.where(space.bounded_below & space.bounded_above, scaled, actions).astype(space.dtype)
