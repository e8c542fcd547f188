"""Libraries' conventions that a column's name alone does not settle. They hold in any kind of file."""

import dataclasses

import numpy as np

from offline_rl.core.batch import Batch, Tree, leaves
from offline_rl.data import column_names
from offline_rl.data.formats import records, values
from offline_rl.data.formats.fragments import BadRows, Fragment
from offline_rl.data.read_options import Place, Reading

FINAL = "$final"
"""Marks the rows that hold an episode's final observation, and no step."""
_ENDS = {"terminateds", "truncateds", "dones"}


def translate(fragment: Fragment, reading: Reading) -> Fragment:
    if fragment.is_ours or not fragment.batch:
        return fragment
    batch, mapping = Batch(fragment.batch), reading.options.columns
    for group in ("next", "collector"):
        if group not in mapping.values() and (members := _members(batch.get(group))):
            batch = Batch(batch.without(group) | {f"{group}.{name}": column for name, column in members.items()})
    reached = column_names.reached(batch, mapping)
    batch.update({path: records.column_of(column) for path, column in reached.items() if path not in batch})
    named = {column_names.simplified(name): name for name in batch}
    if any(name.startswith("next.") for name in named):
        _torchrl(batch, named, reading)
    if _ENDS.isdisjoint(mapping):
        try:
            _ends(batch, named, fragment, reading)
        except BadRows as bad:
            row, message = next(iter(bad.messages.items()))
            reading.damage(fragment.place_of(row), message)
            batch = Batch()
    return dataclasses.replace(fragment, batch=batch)


def _members(column: Tree) -> dict[str, Tree]:
    """Of a group of columns, or of a column of records."""
    if isinstance(column, np.ndarray) and column.dtype == object and all(isinstance(row, dict) for row in column):
        keys = dict.fromkeys(key for row in column for key in row)
        return {key: records.column_of([row.get(key) for row in column]) for key in keys}
    return column if isinstance(column, dict) else {}


def _torchrl(batch: Batch, named: dict[str, str], reading: Reading) -> None:
    """The root holds time t, and `next` the outcome. The root's flags are those of the step before."""
    mapping = reading.options.columns
    for name in named.keys() & {"done", "terminated", "truncated"}:
        if f"next.{name}" in named and named[name] not in mapping.values():
            del batch[named[name]]
    if {"obs"} != column_names.known(batch, mapping) & {"obs", "new_obs"} or "new_obs" in mapping:
        return
    recipe = column_names.recipes(batch, mapping)["obs"]
    outcomes = {name: named.get(f"next.{column_names.simplified(name)}") for name in column_names.sources(recipe)}
    are_vectors = all(leaf.ndim < 3 and leaf.dtype != object for leaf in leaves(batch.select(*outcomes)))
    if all(outcomes.values()) and (are_vectors or not isinstance(recipe, list)):
        batch["new_obs"] = column_names.build(recipe, lambda name: batch.pop(outcomes[name] or ""), np.column_stack)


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
    if (terminal & ~last).any():
        message = "is_terminal is set before an episode's last row, and counts only on that row"
        reading.note(place, "early terminal", f"{message}. To end episodes at it, use --map terminateds=is_terminal")
    if reading.assumes("previous-action"):
        del batch[FINAL]
    elif "rewards" in column_names.known(batch, reading.options.columns):
        name = column_names.sources(column_names.recipes(batch, reading.options.columns)["rewards"])[0]
        rewards = values.scalars(values.numbers(batch[name], name), name)
        if (paid := last & (np.nan_to_num(rewards) != 0)).any():
            batch[FINAL] = last & ~paid
            message = (
                "some is_last rows have a reward, and are kept as steps, though in RLDS they hold only the final "
                "observation. If every last row is a step, use --map dones=is_last. If a row's action and reward "
                "are those that led to it, use --assume previous-action"
            )
            reading.note(place, "paid last row", message)
    if "invalid" in batch:
        batch["is_step"] = ~values.flags(batch.pop("invalid"), "invalid")
