"""Fitting data to an environment's spaces, which for RLlib's files means undoing its preprocessing."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
from gymnasium.spaces import Box, Space

from offline_rl.core import spaces
from offline_rl.core.batch import Tree, tree_map
from offline_rl.core.errors import DataError
from offline_rl.data.episode_set import AnySet


def fit(dataset: AnySet, observation_space: Space, action_space: Space, normalized_actions: bool = False) -> AnySet:
    columns = {name: _unflattened(observation_space, dataset[name], one_hot=True) for name in ("obs", "new_obs")}
    columns["actions"] = _unflattened(action_space, dataset["actions"], one_hot=False)
    fitted = dataset.with_columns(**columns).with_spaces(observation_space, action_space)
    if normalized_actions:
        return fitted.with_columns(actions=tree_map(_to_env_units, spaces.space_tree(action_space), fitted["actions"]))
    return fitted


def with_obs_keys(dataset: AnySet, keys: Sequence[str]) -> AnySet:
    """Without the other entries of a Dict observation."""
    if not keys or not isinstance(dataset["obs"], dict):
        return dataset
    if dataset["obs"].keys().isdisjoint(keys):
        raise DataError(f"model.obs_keys names none of the observations' entries: {', '.join(dataset['obs'])}.")
    narrow = dataset.with_columns(**{name: spaces.narrowed(dataset[name], keys) for name in ("obs", "new_obs")})
    space = spaces.narrowed(dataset.header.observation_space, keys)
    narrow.header = dataclasses.replace(dataset.header, observation_space=space)
    return narrow


def has_other_units(action_space: Space) -> bool:
    """Whether normalised actions would differ from the environment's by more than clipping."""
    boxes = [leaf for leaf in spaces.leaf_spaces(action_space) if isinstance(leaf, Box) and leaf.is_bounded()]
    return any((box.low != -1).any() or (box.high != 1).any() for box in boxes)


def _unflattened(space: Space, column: Tree, one_hot: bool) -> Tree:
    """Vectors that can only be flattened values of the space, as those values. Any other column, unchanged."""
    leaves = spaces.leaf_spaces(space)
    if not isinstance(column, np.ndarray) or column.ndim != 2 or column.shape[1:] == space.shape:
        return column
    if one_hot and column.shape[1] == spaces.flat_size(space):
        values = spaces.unflatten(space, column, one_hot=True)
        return values if _is_one_hot(leaves, column) else column
    if column.shape[1] == sum(math.prod(leaf.shape) for leaf in leaves):
        return spaces.unflatten(space, column, one_hot=False)
    return column


def _is_one_hot(leaves: list[Space], column: np.ndarray) -> bool:
    categorical = np.repeat(
        [spaces.is_categorical(leaf) for leaf in leaves], [spaces.flat_size(leaf) for leaf in leaves]
    )
    choices = sum(math.prod(leaf.shape or ()) for leaf in leaves if spaces.is_categorical(leaf))
    bits = column[:, categorical]
    return bool(((bits == 0) | (bits == 1)).all() and (bits.sum(axis=1) == choices).all())


def _to_env_units(space: Space, actions: np.ndarray) -> np.ndarray:
    if not isinstance(space, Box) or space.dtype.kind != "f" or isinstance(space, spaces.Simplex):
        return actions
    with np.errstate(invalid="ignore", over="ignore"):
        stretched = np.clip(space.low + (actions + 1) * (space.high - space.low) / 2, space.low, space.high)
    return np.where(space.bounded_below & space.bounded_above, stretched, actions).astype(space.dtype)
