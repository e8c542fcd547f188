"""What robots' formats share: their pictures are observed, unless `--map obs=...` chooses otherwise."""

import contextlib
import dataclasses
import re
from collections.abc import Iterable, Iterator

import numpy as np

from offline_rl.core.batch import Batch, Tree, leaves
from offline_rl.core.errors import DataError
from offline_rl.data.decoding.fragments import Fragment, nested
from offline_rl.data.decoding.pictures import encoded_pictures
from offline_rl.data.read_state import Reading
from offline_rl.data.schema import column_names, layout
from offline_rl.data.schema.layout import leaf_of


def wanted(pictures: Iterable[str], others: Iterable[str], reading: Reading) -> list[str]:
    """The pictures that are worth decoding."""
    mapping, pictures = reading.options.columns, list(pictures)
    if "obs" not in mapping:
        return pictures if reading.options.observes_cameras else []
    recipes = column_names.recipes([*others, *pictures], mapping)
    named = column_names.sources({ours: recipes[ours] for ours in mapping})
    return [name for name in pictures if name in named]


def with_pictures_decoded(fragment: Fragment, reading: Reading) -> Iterator[Fragment]:
    """In parts that will fit in memory, unless it is one episode. Cameras that `--map obs=` leaves out stay encoded."""
    batch, mapping = fragment.batch, reading.options.columns
    names = [name for name, column in batch.items() if encoded_pictures.are_in(column)]
    if names and "obs" in mapping:
        with contextlib.suppress(DataError):  # a path into nested columns
            roles = column_names.roles(batch, mapping)
            names = [name for name in names if roles[name] in column_names.VECTORS]
    if not names:
        yield fragment
        return

    def decoded(part: Fragment) -> Fragment:
        pictures = {name: encoded_pictures.decoded(part.batch[name], reading.limits, name) for name in names}
        return dataclasses.replace(part, batch=Batch(part.batch | pictures))

    if fragment.is_episode or fragment.numbers is None or not all(hasattr(x, "ndim") for x in leaves(batch)):
        yield decoded(fragment)
    else:
        row_bytes = layout.size_in_bytes(decoded(fragment.rows(np.arange(1))).batch)
        yield from map(decoded, fragment.parts(reading.part_bytes // row_bytes))


def observed_names(pictures: list[str], others: Iterable[str], reading: Reading) -> dict[str, str]:
    """New names, under which the pictures that no name claims join the state in one Dict observation."""
    roles = column_names.roles([*others, *pictures], reading.options.columns)
    unclaimed = [name for name in pictures if roles[name] == name and name not in column_names.ALIASES]
    if not unclaimed or "obs" in reading.options.columns or "new_obs" in roles.values():
        return {}
    return under_obs([name for name, ours in roles.items() if ours == "obs"] + unclaimed)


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
    return re.sub(r"^(new_|next[_.])?obs(ervations?)?\.|^next[_.]", "", name.replace("/", ".").lstrip("."))
