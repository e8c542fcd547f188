"""Bringing steps whose columns have names into one order, and their labels to the same codes."""

import dataclasses
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiDiscrete, Space

from offline_rl.core.batch import Batch
from offline_rl.core.errors import DataError, warn
from offline_rl.core.names import Names
from offline_rl.data.column_names import simplified
from offline_rl.data.header import Header


def united(first: Names, second: Names) -> Names:
    """The names of both together: in the order of the first, with the labels of both."""
    if first == second:
        return first
    labels = second.labels | first.labels
    parts = {"obs": (first.obs_columns, second.obs_columns), "actions": (list(first.actions), list(second.actions))}
    for part, (ours, theirs) in parts.items():
        for name, other in _counterparts(ours, theirs, part).items() if ours and theirs else ():
            if (name in first.labels) != (other in second.labels):
                raise DataError(f"'{name}' holds text in one place and numbers in another. Correct the cells")
            if name in labels and not set(second.labels[other]) <= set(labels[name]):
                labels[name] = tuple(sorted({*labels[name], *second.labels[other]}))
    return Names.of_columns(first.obs_columns or second.obs_columns, list(first.actions or second.actions), labels)


def align(batch: Batch, header: Header, names: Names) -> tuple[Batch, Header]:
    """Steps without names are taken as they stand."""
    own = header.names
    if own == names or not names:
        return batch, header
    both, batch = united(names, own), Batch(batch)
    for column, known in names.labels.items():
        if unknown := [label for label in both.labels[column] if label not in known]:
            raise DataError(f"'{column}' holds '{unknown[0]}', which is not among its labels: {', '.join(known)}")
    for part in ("obs", "actions"):
        if (wanted := getattr(both, part)) and not getattr(own, part):
            if width(batch[part]) != len(wanted):
                raise DataError(f"its {part} have no names, and are not the {len(wanted)} of {', '.join(wanted)}")
            warn(f"Some of the {part} have no names. They are taken to be {', '.join(wanted)}, in this order.")
    observation_space, action_space = header.observation_space, header.action_space
    if own.obs and own.obs != both.obs:
        theirs = _counterparts(both.obs_columns, own.obs_columns, "obs")
        position = {source: i for i, source in enumerate(own.obs_sources)}
        sibling = {column: i for (column, _), i in position.items()}
        order = [position.get((theirs[column], label), sibling[theirs[column]]) for column, label in both.obs_sources]
        occurs = np.array([(theirs[column], label) in position for column, label in both.obs_sources])
        for name in batch.keys() & {"obs", "new_obs"}:
            batch[name] = batch[name][:, order] * occurs if batch[name].ndim > 1 else batch[name]
        observation_space = _reordered(observation_space, order)
    if own.actions:
        theirs = _counterparts(list(both.actions), list(own.actions), "actions")
        order = [own.actions.index(theirs[name]) for name in both.actions]
        actions = batch["actions"].reshape(batch.count, -1)[:, order]
        for i, name in enumerate(both.actions):
            if name in both.labels:
                codes = np.array([both.labels[name].index(label) for label in own.labels[theirs[name]]])
                actions[:, i] = codes[actions[:, i].astype(np.int64)]
        batch["actions"] = actions.reshape(batch["actions"].shape)
        action_space = action_space and (labelled_space(both) or _reordered(action_space, order))
    changed = {"observation_space": observation_space, "action_space": action_space, "names": both}
    return batch, dataclasses.replace(header, **changed)  # type: ignore[arg-type]


def labelled_space(names: Names) -> Space | None:
    """Of actions that are text, whether or not each label occurs."""
    if not names.actions or not all(name in names.labels for name in names.actions):
        return None
    counts = [len(names.labels[name]) for name in names.actions]
    return MultiDiscrete(counts) if len(counts) > 1 else Discrete(counts[0])


def width(column: Any) -> int | None:
    """How many names a column takes, if it can have any."""
    return int(np.prod(column.shape[1:])) if isinstance(column, np.ndarray) and column.ndim <= 2 else None


def still_fitting(header: Header, batch: Batch) -> Header:
    """Without the names of a column that has been given another shape."""
    names = header.names
    obs = names.obs_columns if len(names.obs) == width(batch["obs"]) else []
    actions = list(names.actions) if len(names.actions) == width(batch["actions"]) else []
    return dataclasses.replace(header, names=Names.of_columns(obs, actions, names.labels)) if names else header


def _counterparts(ours: list[str], theirs: list[str], part: str) -> dict[str, str]:
    """For each of our names, their spelling of it."""
    spellings = {simplified(name): name for name in theirs} | {name: name for name in theirs}
    found = {name: spellings.get(name) or spellings.get(simplified(name), "") for name in ours}
    if len(ours) != len(theirs) or set(found.values()) != set(theirs):
        raise DataError(
            f"the {part} are named {', '.join(theirs)} here, but {', '.join(ours)} elsewhere. "
            "Choose the same columns with --map, or rename them"
        )
    return found


def _reordered(space: Any, order: list[int]) -> Space | None:
    if isinstance(space, Box) and space.shape:
        return Box(space.low[order], space.high[order], dtype=space.dtype.type)
    if isinstance(space, MultiDiscrete):
        return MultiDiscrete(space.nvec[order], start=space.start[order], dtype=space.dtype.type)
    return space
