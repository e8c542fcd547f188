"""What robots' formats share: their pictures are observed, unless `--map obs=...` chooses otherwise."""

import re
from collections.abc import Iterable

from offline_rl.core.batch import Tree, leaves
from offline_rl.data import column_names
from offline_rl.data.formats.limited import nested
from offline_rl.data.layout import leaf_of
from offline_rl.data.read_options import Reading


def wanted(pictures: Iterable[str], others: Iterable[str], reading: Reading) -> list[str]:
    """The pictures that are worth decoding."""
    mapping, pictures = reading.options.columns, list(pictures)
    if "obs" not in mapping:
        return pictures if reading.options.observes_cameras else []
    recipes = column_names.recipes([*others, *pictures], mapping)
    named = column_names.sources({ours: recipes[ours] for ours in mapping})
    return [name for name in pictures if name in named]


def observed_names(pictures: list[str], others: Iterable[str], reading: Reading) -> dict[str, str]:
    """New names, under which the pictures that no name claims join the state in one Dict observation."""
    roles = column_names.roles([*others, *pictures], reading.options.columns)
    unclaimed = [name for name in pictures if roles[name] == name and name not in column_names.ALIASES]
    if not unclaimed or "obs" in reading.options.columns or "new_obs" in roles.values():
        return {}
    members = [name for name, ours in roles.items() if ours == "obs"] + unclaimed
    return under_obs(members)


def under_obs(names: list[str]) -> dict[str, str]:
    if len(names) == 1:
        return {names[0]: "obs"}
    return {name: f"obs.{_within_observation(name)}" for name in names}


def kept_apart(columns: dict[str, Tree]) -> dict[str, Tree] | None:
    """Columns that `--map` lists, as a Dict if any holds pictures, which side by side would be flattened."""
    if not any(leaf.ndim > 2 and leaf_of(leaf).is_picture for leaf in leaves(columns)):
        return None
    return dict(nested({_within_observation(name).replace(".", "/"): column for name, column in columns.items()}))


def _within_observation(name: str) -> str:
    return re.sub(r"^(new_|next[_.])?obs(ervations?)?\.|^next[_.]", "", name.replace("/", "."))
