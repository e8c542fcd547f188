"""Libraries' conventions that a column's name alone does not show. They hold in any kind of file."""

import contextlib
import dataclasses

import numpy as np

from offline_rl.core.batch import Batch, Tree, object_column
from offline_rl.core.errors import DataError
from offline_rl.data.checks import layouts
from offline_rl.data.decoding.cells import values
from offline_rl.data.decoding.fragments import BadRows, Fragment
from offline_rl.data.decoding.rows import records
from offline_rl.data.read_state import Place, Reading
from offline_rl.data.schema import column_names

FINAL = "$final"
"""Marks the rows that hold an episode's final observation, and no step."""


def translate(fragment: Fragment, reading: Reading) -> Fragment:
    batch, mapping = Batch(fragment.batch), reading.options.columns
    if not batch or (fragment.is_ours and not mapping):
        return fragment
    for group in ("next", "collector") if not fragment.is_ours else ():
        if group not in mapping.values() and (members := _members(batch.get(group))):
            batch = Batch(batch.without(group) | {f"{group}.{name}": column for name, column in members.items()})
    reached = column_names.reached(batch, mapping)
    batch.update({path: records.column_of(column) for path, column in reached.items() if path not in batch})
    if isinstance(ids := mapping.get("eps_id"), str) and "," in ids:
        _joined_ids(batch, ids)
    if fragment.is_ours:
        return dataclasses.replace(fragment, batch=batch)
    named = {column_names.simplified(name): name for name in batch}
    for name in named.keys() & {"done", "terminated", "truncated"}:
        if f"next.{name}" in named and named[name] not in mapping.values():
            del batch[named[name]]  # in TorchRL's files, these are the flags of the step before
    if mapping.keys().isdisjoint(column_names.ENDS):
        try:
            _ends(batch, named, fragment, reading)
        except BadRows as bad:
            row, message = next(iter(bad.messages.items()))
            reading.damage(fragment.place_of(row), message)
            batch = Batch()
    return dataclasses.replace(fragment, batch=batch)


def _joined_ids(batch: Batch, listed: str) -> None:
    """Adds one column for `--map eps_id=run,episode`, under that very name."""
    with contextlib.suppress(DataError):  # a column that is missing is reported with the others
        if len(names := column_names.find_all(listed, list(batch), "--map")) > 1:
            parts = [values.ids(batch[name], name).tolist() for name in names]
            batch[listed] = object_column(["/".join(map(str, row)) for row in zip(*parts)])


def _members(column: Tree) -> dict[str, Tree]:
    """Of a group of columns, or of a column of records."""
    if isinstance(column, np.ndarray) and column.dtype == object and all(isinstance(row, dict) for row in column):
        keys = dict.fromkeys(key for row in column for key in row)
        return {key: records.column_of([row.get(key) for row in column]) for key in keys}
    return column if isinstance(column, dict) else {}


def _ends(batch: Batch, named: dict[str, str], fragment: Fragment, reading: Reading) -> None:
    def flags(name: str) -> np.ndarray:
        return values.flags(batch.pop(named[name]), name)

    if {"is_first", "is_last"} <= named.keys() and "new_obs" not in column_names.known(batch, reading.options.columns):
        last = flags("is_last")
        terminal = flags("is_terminal") if "is_terminal" in named else np.zeros_like(last)
        _rlds(batch, last, terminal, Place(fragment.place.file), reading)
    elif fragment.is_episode and {"acts", "terminal"} <= named.keys():  # imitation's, true at time limits too
        batch["dones"] = flags("terminal")
    elif {"masks", "dones_float"} <= named.keys():  # IQL's and RLPD's
        batch["terminateds"], batch["dones"] = ~flags("masks"), flags("dones_float")
    elif "not_done" in named and not column_names.known(batch, {}) & {"terminateds", "dones"}:
        batch["terminateds"] = ~flags("not_done")  # TD3's, which stays true at time limits


def _rlds(batch: Batch, last: np.ndarray, terminal: np.ndarray, place: Place, reading: Reading) -> None:
    """A last row holds the final observation. Some sets put the reward for success there, which must not be lost."""
    batch["terminateds"], batch["truncateds"], batch[FINAL] = last & terminal, last & ~terminal, last
    if (terminal & ~last & ~np.append((last & terminal)[1:], True)).any():  # some flag the last step as well
        reading.refuse(layouts.EARLY_TERMINAL, place)
    if reading.assumes("previous-action"):
        del batch[FINAL]
    elif "rewards" in column_names.known(batch, reading.options.columns):
        name = column_names.sources(column_names.recipes(batch, reading.options.columns)["rewards"])[0]
        rewards = values.scalars(values.numbers(batch[name], name), name)
        if (paid := last & (np.nan_to_num(rewards) != 0)).any():
            batch[FINAL] = last & ~paid
            reading.refuse(layouts.REWARD_ON_LAST_ROW, place)
    if "invalid" in batch:
        batch["is_step"] = ~values.flags(batch.pop("invalid"), "invalid")
