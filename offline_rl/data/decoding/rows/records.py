"""Steps and episodes given as Python values, as JSON and episode-per-row tables have them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from offline_rl.core.batch import Batch, Tree, as_column, leaves, object_column, tree_map
from offline_rl.data.decoding.cells import values
from offline_rl.data.decoding.fragments import Fragment, check_lengths
from offline_rl.data.decoding.rows import offsets
from offline_rl.data.read_state import Place, Reading
from offline_rl.data.schema import column_names

_SEQUENCES = (list, np.ndarray)


def column_of(cells: Any) -> Tree:
    """A list of per-step values, or a dict of such lists, as a column. Values are never changed to fit an array."""
    if isinstance(cells, dict | tuple):
        return tree_map(column_of, cells)
    column = as_column(cells)
    are_floats = isinstance(cells, list) and column.dtype.kind == "f" and column.ndim == 1
    if are_floats and (np.abs(column[np.isfinite(column)]) >= 2**53).any():
        return object_column(cells)  # large whole numbers would be rounded
    return column


def rows_fragment(rows: Sequence[Mapping[str, Any]], numbers: Sequence[int], place: Place) -> Fragment:
    """Steps that come one per record. A key that a step lacks is None there."""
    keys = dict.fromkeys(key for row in rows for key in row)
    batch = Batch({key: column_of([row.get(key) for row in rows]) for key in keys})
    return Fragment(batch, place._replace(number=numbers[0]), np.array(numbers))


def _keys(record: Mapping[str, Any], reading: Reading) -> dict[str, str]:
    """By our name, the first of the record's keys that goes into that column."""
    recipes = column_names.recipes(record, reading.options.columns)
    return {ours: column_names.sources(recipe)[0] for ours, recipe in recipes.items()}


def _length(value: Any) -> int | None:
    while isinstance(value, dict | tuple) and value:
        value = next(iter(value.values())) if isinstance(value, dict) else value[0]
    return len(value) if isinstance(value, list) or np.ndim(value) else None


def _opened(record: Mapping[str, Any]) -> Mapping[str, Any]:
    """RLDS keeps an episode's rows under `steps`, as columns or one by one."""
    steps = record.get("steps")
    if isinstance(steps, _SEQUENCES) and len(steps) and isinstance(steps[0], dict):
        steps = {key: [step.get(key) for step in steps] for key in steps[0]}
    if not isinstance(steps, dict) or column_names.names_steps(record):
        return record
    return {key: value for key, value in record.items() if key != "steps"} | steps


def holds_episode(record: Mapping[str, Any], reading: Reading) -> bool:
    """Whether a record's values are lists over time, rather than one step's."""
    if _opened(record) is not record:
        return True
    record = column_names.reached(record, reading.options.columns)
    found = {ours: record[key] for ours, key in _keys(record, reading).items()}
    obs, actions = found.get("obs"), found.get("actions")
    steps, observations = _length(actions), _length(obs)
    if steps is None or observations is None:
        return False
    nested = isinstance(obs, _SEQUENCES) and len(obs) > 0 and isinstance(obs[0], (*_SEQUENCES, dict))
    if lengths := [_length(found[name]) or 0 for name in ("rewards", "terminateds", "dones", "t") if name in found]:
        return max(lengths) > 1 or (lengths[0] == 1 and steps == 1 and nested and observations <= 2)
    return nested and observations in (steps, steps + 1)


def episode_fragment(record: Mapping[str, Any], place: Place, reading: Reading, alone: bool = False) -> Fragment:
    """A record of lists over time. It is one episode unless it has a list of ids, or is `alone` and has end flags."""
    record = column_names.reached(_opened(record), reading.options.columns)
    roles, keys = column_names.roles(record, reading.options.columns), _keys(record, reading)
    steps = _length(record.get(keys.get("actions", ""))) or 0
    batch = Batch()
    for key, value in record.items():
        ours, length = roles[key], _length(value)
        if alone and key in offsets.NAMES and length not in (None, 0, steps) and "eps_id" not in keys:
            batch["eps_id"] = offsets.episode_numbers(offsets.lengths(key, np.asarray(value), steps))
        elif length in (steps, steps + 1) or (length is not None and ours in column_names.ALIASES):
            batch[key] = column_of(value)
        elif ours in ("terminateds", "truncateds", "dones"):  # says how the episode ended
            batch[key] = (np.arange(steps) == steps - 1) & values.flags(object_column([value]), key)
        else:  # said once, of the whole episode
            batch[key if ours != "t" else f"episode_{key}"] = column_of([value] * steps)
    if (obs := keys.get("obs")) and leaves(batch[obs]) and steps:
        batch = _split_final_observation(batch, obs, steps)
    check_lengths(batch)
    has_ids = _length(record[keys["eps_id"]] if "eps_id" in keys else batch.get("eps_id")) is not None
    has_markers = keys.keys() & {"terminateds", "truncateds", "dones", "t", "episode_starts"}
    return Fragment(batch, place, is_episode=not has_ids and not (alone and has_markers))


def _split_final_observation(batch: Batch, obs_name: str, steps: int) -> Batch:
    """Make `new_obs` where there is one more observation than steps. Other such columns lose their first row."""
    obs = batch[obs_name]
    if len(leaves(obs)[0]) != steps + 1:
        return batch
    longer = {name: column for name, column in batch.items() if all(len(x) == steps + 1 for x in leaves(column))}
    batch = Batch(batch, **tree_map(lambda leaf: leaf[1:], longer))
    return Batch({"new_obs": batch[obs_name]} | batch | {obs_name: tree_map(lambda leaf: leaf[:-1], obs)})
