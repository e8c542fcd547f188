"""Bringing steps whose columns have names into one order, and their labels to the same codes."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Space

from offline_rl.core.batch import Batch, Tree, named_leaves, with_leaves
from offline_rl.core.errors import DataError
from offline_rl.core.names import Names
from offline_rl.core.tasks import without_task
from offline_rl.data.checks.agreement import Agreement
from offline_rl.data.schema.column_names import Recipe, simplified
from offline_rl.data.schema.header import Header

_PARTS = ("obs", "actions")


def common(sets: Sequence[tuple[Batch, Header]]) -> Names:
    """In the order of the first set that has any, with the labels of all. Sets that do not agree are refused."""
    names, agreement = functools.reduce(including, (header for _, header in sets), Names()), Agreement()
    if len({(header.rate, bool(header.names.obs), bool(header.names.actions)) for _, header in sets}) > 1:
        for number, (batch, own) in enumerate(sets, 1):
            rows, _ = align(batch.select(*_PARTS).rows(slice(None, None, batch.count // 256 + 1)), own, names)
            for check, facts in agreement.conflicts(rows, own.rate, own.names, names, f"dataset {number}"):
                if not own.joins_as_is:
                    raise DataError(f"dataset {number}: {check.refusal(**facts)}")
    return names


def including(names: Names, header: Header) -> Names:
    try:
        return united(names, header.names)
    except DataError:
        if header.joins_as_is:
            return names
        raise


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
    for key in first.vectors.keys() & second.vectors.keys():
        _counterparts(first.vectors[key], second.vectors[key], f"entries of {key}")
    both = Names.of_columns(first.obs_columns or second.obs_columns, list(first.actions or second.actions), labels)
    return dataclasses.replace(both, vectors=second.vectors | first.vectors)


def align(batch: Batch, header: Header, names: Names) -> tuple[Batch, Header]:
    """Steps without names are taken as they stand."""
    own = header.names
    if own == names or not names:
        return batch, header
    try:
        both, batch = united(names, own), Batch(batch)
    except DataError:
        if not header.joins_as_is or own.labels:
            raise
        return align(batch, dataclasses.replace(header, names=Names()), names)
    for column, known in names.labels.items():
        if unknown := [label for label in both.labels[column] if label not in known]:
            raise DataError(f"'{column}' holds '{unknown[0]}', which is not among its labels: {', '.join(known)}")
    for part in _PARTS:
        if (wanted := getattr(both, part)) and not getattr(own, part) and width(batch[part]) != len(wanted):
            raise DataError(f"its {part} have no names, and are not the {len(wanted)} of {', '.join(wanted)}")
    batch, header = _with_vectors_in_order(batch, header, both)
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


def _with_vectors_in_order(batch: Batch, header: Header, names: Names) -> tuple[Batch, Header]:
    own = header.names
    for key, entries in own.vectors.items():
        part, path, start, size = _place_of(key, own, batch)
        if entries == names.vectors[key] or not part:
            continue
        theirs = _counterparts(names.vectors[key], entries, key)
        order = list(range(size))
        order[start : start + len(entries)] = [start + entries.index(name) for name in theirs.values()]
        for column in batch.keys() & {part, f"new_{part}"}:
            members = (x[:, order] if name == path else x for name, x in named_leaves(batch[column], part))
            batch[column] = with_leaves(batch[column], members)
        field = "observation_space" if part == "obs" else "action_space"
        changed: dict[str, Any] = {field: _reordered_within(getattr(header, field), part, path, order)}
        header = dataclasses.replace(header, **changed)
    return batch, header


def _place_of(key: str, names: Names, batch: Batch) -> tuple[str, str, int, int]:
    """Of a named vector: its column, its leaf's path, its first entry there and the leaf's width, or else blanks."""
    size = len(names.vectors[key])
    for part in _PARTS:
        if f"{key}[0]" in (entries := getattr(names, part)):
            return part, part, entries.index(f"{key}[0]"), len(entries)
        if any(path == key and x.shape[1:] == (size,) for path, x in named_leaves(batch[part], part)):
            return part, key, 0, size
    return "", "", 0, 0


def restated(names: Names, stated: Names, recipes: Mapping[str, Recipe], batch: Batch) -> Names:
    """With what a format calls the entries of its own columns, for those that `recipes` made into ours."""
    if not stated.vectors:
        return names
    found: dict[str, tuple[str, ...]] = {}
    for part in _PARTS:
        for path, column in _origins(recipes.get(part, {}), batch[part], part).items():
            inside = (key for key in stated.vectors if f"{key}.".startswith(f"{column}."))
            found |= {path + key.removeprefix(column): stated.vectors[key] for key in inside}
    for key, listed in recipes["obs"].items() if isinstance(recipes.get("obs"), dict) else ():
        if isinstance(listed, list) and any(column in stated.vectors for column in listed):
            joined = tuple(entry for column in listed for entry in stated.vectors.get(column, [column]))
            found |= {f"obs.{key}": joined} if len(set(joined)) == len(joined) else {}
    whole = {part: getattr(names, part) or entries for part in _PARTS if (entries := found.pop(part, None))}
    side_by_side = {key: x for key, x in stated.vectors.items() if f"{key}[0]" in names.obs + names.actions}
    return Names(whole.get("obs", names.obs), whole.get("actions", names.actions), names.labels, found | side_by_side)


def _origins(recipe: Recipe, made: Tree, path: str) -> dict[str, str]:
    """By its path in `made`, the file's column that each member is."""
    if isinstance(recipe, dict):
        return {k: x for key in recipe for k, x in _origins(recipe[key], made[key], f"{path}.{key}").items()}
    if isinstance(recipe, list):  # kept apart in a Dict, under the ends of their names
        ends = [name for name, _ in named_leaves(made, path) if name != path]
        return {
            end: name
            for end in ends
            for name in recipe
            if f".{name}".replace("/", ".").endswith(end.removeprefix(path))
        }
    return {path: recipe}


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
    if not (names := header.names):
        return header
    batch = Batch(batch, obs=without_task(batch["obs"]))
    obs = names.obs_columns if len(names.obs) == width(batch["obs"]) else []
    actions = list(names.actions) if len(names.actions) == width(batch["actions"]) else []
    kept = dataclasses.replace(Names.of_columns(obs, actions, names.labels), vectors=names.vectors)
    vectors = {key: entries for key, entries in names.vectors.items() if _place_of(key, kept, batch)[0]}
    return dataclasses.replace(header, names=dataclasses.replace(kept, vectors=vectors))


def _counterparts(ours: Sequence[str], theirs: Sequence[str], part: str) -> dict[str, str]:
    """For each of our names, their spelling of it."""
    spellings = {simplified(name): name for name in theirs} | {name: name for name in theirs}
    found = {name: spellings.get(name) or spellings.get(simplified(name), "") for name in ours}
    if len(ours) != len(theirs) or set(found.values()) != set(theirs):
        raise DataError(
            f"the {part} are named {', '.join(theirs)} here, but {', '.join(ours)} elsewhere. "
            "Choose the same columns with --map, or rename them. If they mean the same, in order, use --assume as-is"
        )
    return found


def _reordered_within(space: Any, path: str, wanted: str, order: list[int]) -> Any:
    if isinstance(space, Dict):
        return Dict([(key, _reordered_within(x, f"{path}.{key}", wanted, order)) for key, x in space.spaces.items()])
    return _reordered(space, order) if path == wanted else space


def _reordered(space: Any, order: list[int]) -> Space | None:
    if isinstance(space, Box) and space.shape:
        return Box(space.low[order], space.high[order], dtype=space.dtype.type)
    if isinstance(space, MultiDiscrete):
        return MultiDiscrete(space.nvec[order], start=space.start[order], dtype=space.dtype.type)
    return space
