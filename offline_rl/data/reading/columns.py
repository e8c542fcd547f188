"""Giving a fragment our column names and types."""

import contextlib
import dataclasses
import re
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Space

from offline_rl.core import spaces
from offline_rl.core.batch import Batch, Tree, leaves, object_column, tree_map
from offline_rl.core.errors import DataError
from offline_rl.core.names import Names
from offline_rl.data.checks import layouts
from offline_rl.data.decoding.cells import values
from offline_rl.data.decoding.cells.values import side_by_side
from offline_rl.data.decoding.fragments import BadRows, Fragment
from offline_rl.data.decoding.pictures import cameras
from offline_rl.data.read_options import NO_ACTIONS
from offline_rl.data.read_state import Place, Reading
from offline_rl.data.reading import dialects, labels
from offline_rl.data.schema import alignment, column_names, layout
from offline_rl.data.schema.column_names import Recipe
from offline_rl.data.schema.header import Header

LONE_DONE = "$lone_done"
"""Marks the steps that a `done` flag ends without saying why."""
MAYBE_DISCRETE = "$maybe_discrete"
"""Marks the steps whose action is a single number, in a file that does not say of what kind."""


def aligned(fragment: Fragment, reading: Reading) -> Fragment:
    """In the order of the names that were read before it. One that contradicts earlier data is refused."""
    own, file = fragment.header, fragment.place.file
    if "as-is" in reading.options.assume:
        own = dataclasses.replace(own, joins_as_is=True)
    if own.rate and reading.options.every is not None:
        interval, is_in_seconds = reading.options.interval
        own = dataclasses.replace(own, rate=1 / interval if interval and is_in_seconds else None)
    if own.names.labels and reading.survey:
        reading.names, reading.survey = reading.survey(), None
    try:
        reading.names = alignment.including(reading.names, own)
        batch, header = alignment.align(fragment.batch, own, reading.names)
    except DataError as error:  # no damage, and so nothing to salvage
        raise DataError(f"{file}: {error}.") from None
    for check, facts in reading.agreement.conflicts(batch, own.rate, own.names, reading.names, file):
        reading.refuse(check, Place(file), **facts)
    return fragment if header is fragment.header else dataclasses.replace(fragment, batch=batch, header=header)


def named(fragment: Fragment, reading: Reading) -> Fragment | None:
    """Under our names. Rows that cannot be read are reported, and then left out."""
    fragment = dialects.translate(fragment, reading)
    while fragment.batch and fragment.batch.count:
        try:
            if fragment.is_ours and not reading.options.columns and not reading.options.actions:
                _require_core(fragment.batch, list(fragment.batch))
                return fragment
            return _standard(fragment, reading)
        except BadRows as bad:
            if fragment.numbers is None:
                row, message = next(iter(bad.messages.items()))
                reading.damage(fragment.place, f"{message}, at its step {row}")
                break
            for row, message in bad.messages.items():
                reading.damage(fragment.place_of(row), message)
            kept = np.delete(np.arange(fragment.batch.count), list(bad.messages))
            fragment = dataclasses.replace(fragment, batch=fragment.batch.rows(kept), numbers=fragment.numbers[kept])
        except DataError as error:
            reading.damage(fragment.place, str(error))
            break
    return None


def _require_core(batch: Batch, found: list[str]) -> None:
    column_names.require_steps([name for name in batch.select("obs", "actions") if leaves(batch[name])], found)


def _standard(fragment: Fragment, reading: Reading) -> Fragment:
    raw, batch = fragment.batch, Batch()
    recipes = column_names.recipes(list(raw), reading.options.columns)
    observed = set(column_names.sources(recipes.get("obs", [])))
    for name in filter(observed.__contains__, column_names.sources(recipes.get("actions", []))):
        reading.refuse(layouts.ACTION_OBSERVED, Place(fragment.place.file), column=name)
    recipes = _with_steady_columns(recipes, raw)
    with_text, names = labels.encoded(fragment, recipes, reading)
    for name, recipe in recipes.items():
        if name in with_text:
            batch[name] = with_text[name]
        elif isinstance(recipe, list) and (apart := cameras.kept_apart({theirs: raw[theirs] for theirs in recipe})):
            batch[name] = values.numbers(apart, name)
        elif name in column_names.VECTORS or isinstance(recipe, list):
            batch[name] = column_names.build(recipe, lambda theirs: values.numbers(raw[theirs], theirs), side_by_side)
        else:
            batch[name] = column_names.build(recipe, raw.__getitem__, side_by_side)
    if "obs" in batch and "actions" not in batch and not reading.options.needs_actions:
        count = len(leaves(batch["obs"])[0])
        batch.update({"actions": np.zeros(count, np.float32), NO_ACTIONS: np.ones(count, bool)})
    _require_core(batch, list(raw))
    if not fragment.is_ours:
        _usual_ranks(batch)
    if fragment.header.action_space is not None:
        check_actions(reading.options.actions, fragment.header.action_space)
    elif reading.options.actions:
        _actions_as(reading.options.actions, batch, names)
    if "rewards" in batch:
        rewards = values.scalars(values.numbers(batch["rewards"], "rewards"), "rewards")
        batch["rewards"] = rewards if rewards.dtype.kind == "f" else rewards.astype(np.float64)
    for name in batch.keys() & {*column_names.FLAGS, "has_new_obs"}:
        batch[name] = values.flags(_unset_where_no_action(batch[name], batch["actions"]), name)
    if isinstance(takeovers := batch.get("intervened"), np.ndarray) and takeovers.dtype == object:
        with contextlib.suppress(ValueError, BadRows):  # a table has True and False as text, and blanks for False
            batch["intervened"] = values.flags(np.where(takeovers.astype(bool), takeovers, False), "intervened")
    if "eps_id" in batch:
        batch["eps_id"] = values.ids(batch["eps_id"], "eps_id")
    if "t" in batch:
        _step_numbers(batch)
    if "infos" in batch:  # one dict per step, from columns by key or from values of any kind
        rows = layout.as_objects(batch["infos"])
        batch["infos"] = object_column([x if isinstance(x, dict) else {} if x is None else {"value": x} for x in rows])
    _interpret_dones(batch)
    if "action_prob" in batch:
        _log_probabilities(batch, Place(fragment.place.file), reading)
    if "new_obs" not in batch:
        batch.pop("has_new_obs", None)
    if fragment.is_ours:  # the next observations that `--map` has replaced
        batch.pop("source_new_obs", None)
    names = alignment.restated(names, fragment.header.names, recipes, batch)
    header = _remapped(fragment.header, recipes, reading.options.columns)
    header = header if names == header.names else dataclasses.replace(header, names=names)
    return dataclasses.replace(fragment, batch=batch, header=alignment.still_fitting(header, batch))


def _unset_where_no_action(flags: Tree, actions: Tree) -> Tree:
    """A row that holds only an observation leaves its flags blank."""
    if not isinstance(flags, np.ndarray) or flags.ndim > 1 or flags.dtype.kind not in "fO":
        return flags
    blank = [row for row in np.flatnonzero(values.are_nan(actions)) if str(flags[row]) in ("", "nan", "None")]
    return np.where(np.isin(np.arange(len(flags)), blank), 0, flags)


def _with_steady_columns(recipes: dict[str, Recipe], raw: Batch) -> dict[str, Recipe]:
    """A column that `--map` adds to the observation joins the stored next one, if it is constant in each episode."""
    if "new_obs" in recipes or not isinstance(recipes.get("obs"), list) or not isinstance(recipes.get("eps_id"), str):
        return recipes
    spellings = {column_names.simplified(name): name for name in raw}
    sequels = {name: column_names.sequel_of(name, spellings) for name in recipes["obs"]}
    added = [name for name, sequel in sequels.items() if not sequel]
    inner = np.flatnonzero(np.ravel(raw[recipes["eps_id"]][1:] == raw[recipes["eps_id"]][:-1]))
    if len(added) == len(sequels) or not len(inner):
        return recipes
    if not all(np.array_equal(leaf[inner], leaf[inner + 1]) for leaf in leaves(raw.select(*added))):
        return recipes
    return recipes | {"new_obs": [sequel or name for name, sequel in sequels.items()]}


def _remapped(header: Header, recipes: dict[str, Recipe], mapping: column_names.ColumnMap) -> Header:
    """Without the spaces and the environment that other observations or actions than the file's own do not have."""
    if mapping.get("rewards", "rewards") != "rewards":  # nor do other rewards have its formula
        metadata = {key: value for key, value in header.metadata.items() if key != "reward_formula"}
        header = dataclasses.replace(header, metadata=metadata)
    for ours, field in (("obs", "observation_space"), ("actions", "action_space")):
        space, recipe = getattr(header, field), recipes.get(ours, ours)
        if space is not None and recipe != ours and any(key.partition(".")[0] == ours for key in mapping):
            head, *path = re.split("[./]", recipe) if isinstance(recipe, str) else [""]
            if head in column_names.ALIASES[ours] and not path:
                continue
            for key in path:
                space = space.spaces.get(key) if isinstance(space, Dict) else None
            changed: dict[str, Any] = {field: space if head in column_names.ALIASES[ours] else None, "env_id": None}
            header = dataclasses.replace(header, **changed)
    return header


def _log_probabilities(batch: Batch, place: Place, reading: Reading) -> None:
    """`action_logp` from `action_prob`. That of continuous actions is a density, which may exceed 1."""
    column = batch["action_prob"]
    if "action_prob" not in reading.options.columns:
        is_scalar = isinstance(column, np.ndarray) and column.size == len(column)
        if "action_logp" in batch or not is_scalar or reading.assumes("as-is"):
            return
    chances = values.scalars(values.numbers(column, "action_prob"), "action_prob").astype(np.float64)
    is_discrete = all(leaf.dtype.kind != "f" or (leaf == np.rint(leaf)).all() for leaf in leaves(batch["actions"]))
    if (odd := chances[(chances <= 0) | (is_discrete & (chances > 1 + 1e-6))]).size:
        reading.refuse(layouts.PROBABILITIES, place, value=odd[0])
    else:
        batch["action_logp"] = np.log(chances)


def _usual_ranks(batch: Batch) -> None:
    """As in Gymnasium, one real number is a Box, `[N, 1]`. Whether one action is a Discrete takes all rows to tell."""
    for name in batch.keys() & column_names.VECTORS:
        column = batch[name]
        if isinstance(column, np.ndarray) and column.shape[1:] in ((), (1,)):
            if name == "actions" and (column.ndim == 1 or column.dtype.kind != "f"):
                batch[MAYBE_DISCRETE] = np.ones(len(column), bool)
            if name == "actions" or column.dtype.kind == "f":
                batch[name] = column.reshape(-1, 1)


def _actions_as(kind: str, batch: Batch, names: Names) -> None:
    if kind == "continuous" and alignment.labelled_space(names):
        raise DataError("its actions are text, so they cannot be continuous. Leave out --actions")

    def converted(column: np.ndarray) -> np.ndarray:
        column = column.reshape(-1, 1) if column.ndim == 1 else column
        if kind == "continuous":
            return column if column.dtype.kind == "f" else column.astype(np.float64)
        if (odd := column[(column != np.rint(column)) | (np.abs(column) >= 10_000)]).size:
            raise DataError(f"--actions discrete needs whole numbers below 10,000 or text, but an action is {odd[0]}")
        return column.astype(np.int64)

    batch["actions"] = tree_map(converted, batch["actions"])
    batch[MAYBE_DISCRETE] = np.full(batch.count, kind == "discrete" and alignment.width(batch["actions"]) == 1)


def check_actions(kind: str | None, space: Space) -> None:
    if kind and any(isinstance(leaf, Box) != (kind == "continuous") for leaf in spaces.leaf_spaces(space)):
        raise DataError(f"--actions {kind} contradicts the action space {space}. Leave it out")


def _step_numbers(batch: Batch) -> None:
    t = values.scalars(values.numbers(batch["t"], "t"), "t")
    if t.dtype.kind == "f":
        if not np.isfinite(t).all():
            values.each(int, t.tolist(), "t", "a step number")
        if (t != np.rint(t)).any():  # a clock, not a count
            batch["source_t"] = batch.pop("t")
            return
    batch["t"] = t if t.dtype.kind in "iu" else t.astype(np.int64)


def _interpret_dones(batch: Batch) -> None:
    """Split `dones` into terminations and time limits, as far as other columns tell them apart."""
    if "truncateds" not in batch and "infos" in batch:
        limited = [info.get("TimeLimit.truncated") for info in batch["infos"]]
        if any(flag is not None for flag in limited):
            batch["truncateds"] = np.array([bool(flag) for flag in limited])
    if "dones" not in batch or ("terminateds" in batch and "truncateds" in batch):
        return
    dones = batch.pop("dones")
    if "terminateds" in batch:
        batch["truncateds"] = dones & ~batch["terminateds"]
    elif "truncateds" in batch:
        batch["terminateds"] = dones & ~batch["truncateds"]
    else:
        batch["terminateds"] = batch[LONE_DONE] = dones
