"""For targets that hold less than a dataset does: leaving columns out, and saying so."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from offline_rl.core.batch import Batch, Tree, object_column
from offline_rl.core.errors import DataError, warn
from offline_rl.core.frames import pieces
from offline_rl.core.names import Names
from offline_rl.data.decoding.cells import values
from offline_rl.data.episode_set import EpisodeSet
from offline_rl.data.formats.base import Facts
from offline_rl.data.schema import layout
from offline_rl.data.schema.header import Header

D4RL_NAMES = {
    "obs": "observations",
    "new_obs": "next_observations",
    "terminateds": "terminals",
    "truncateds": "timeouts",
}
NAMES_KEY = "offline_rl_names"
"""Under which a format of arrays holds names and the rate, as JSON."""


def header_of(datasets: Iterable[EpisodeSet]) -> tuple[Header, Iterator[EpisodeSet]]:
    """The first one's header, and the datasets again."""
    first = next(remaining := iter(datasets))
    return first.header, itertools.chain([first], remaining)


def stated(header: Header) -> dict[str, Any]:
    return (header.names.to_json() if header.names else {}) | header.facts()


def facts(stored: Mapping[str, Any], **others: Any) -> Facts:
    """The inverse of `stated`."""
    return Facts(names=Names.from_json(stored), **others).with_facts(stored)


def _marking_unknown(datasets: Iterable[EpisodeSet]) -> Iterator[EpisodeSet]:
    """The first chunk decides the columns, and a later one may need `has_new_obs`, or else `obs` would pass for it."""
    ahead = list(itertools.islice(remaining := iter(datasets), 2))
    are_several = len(ahead) > 1
    for dataset in itertools.chain((ahead.pop(0) for _ in range(len(ahead))), remaining):
        lacks_it = are_several and "has_new_obs" not in dataset
        yield dataset.with_columns(has_new_obs=np.ones(dataset.steps, bool)) if lacks_it else dataset


class Omissions:
    """Warns once of each column that is left out."""

    def __init__(self, target: str) -> None:
        self.target, self.told = target, set[str]()

    def __call__(self, column: str, reason: str) -> None:
        if column not in self.told:
            self.told.add(column)
            warn(f"{self.target} cannot hold the column '{column}', {reason}, so it is left out. Parquet can.")


def same_columns(datasets: Iterable[EpisodeSet], target: str) -> Iterator[Batch]:
    """Batches that all have the first one's columns."""
    omit, first = Omissions(target), None
    for dataset in _marking_unknown(datasets):
        own = layout.layout_of(dataset.batch)
        if not first and (dataset.header.rate or dataset.names.vectors):
            warn(f"{target} cannot hold the rate, or names within a Dict, so joining it later cannot check those.")
        first = first or own
        for name in own.keys() - first.keys():
            omit(name, "which only later episodes have")
        wider = layout.widen(first, own)
        yield layout.cast(dataset.batch, {name: wider[name] for name in first})


def numeric_infos(infos: np.ndarray, omit: Omissions, path: str = "infos") -> dict[str, Tree]:
    """The entries that every step has, as numbers of one shape."""
    columns: dict[str, Tree] = {}
    for key in dict.fromkeys(key for info in infos for key in info):
        cells = [info.get(key) for info in infos]
        usable = isinstance(key, str) and key not in ("", ".") and "/" not in key
        if usable and all(isinstance(cell, dict) for cell in cells):
            columns[key] = numeric_infos(object_column(cells), omit, f"{path}.{key}")
        elif usable and (array := values.numeric_array(cells)) is not None:
            columns[key] = array
        else:
            omit(f"{path}.{key}", "which is not numbers of one shape at every step")
    return columns


def flat_arrays(datasets: Iterable[EpisodeSet], target: str) -> Iterator[dict[str, np.ndarray]]:
    """Numeric arrays under D4RL's names, with `/` for nesting. Every chunk has the same keys as the first."""
    warn(f"{target} cannot hold spaces or the environment's id, and a Tuple comes back as a Dict. Read it with --env.")
    omit, first = Omissions(target), None
    for number, dataset in enumerate(_marking_unknown(datasets)):
        batch = Batch(dataset.batch)
        if "infos" in batch:
            batch["infos"] = numeric_infos(batch["infos"], omit)
        if batch["eps_id"].dtype == object:
            omit("eps_id", "as text; episodes are numbered instead")
            batch["eps_id"] = np.repeat((number << 32) + np.arange(dataset.episodes), dataset.lengths)
        arrays = {}
        for column, tree in batch.items():
            for name, leaf in _paths(tree, D4RL_NAMES.get(column, column)):
                if leaf.dtype == object:
                    omit(name, "which holds text or objects")
                else:
                    arrays[name] = leaf
        first = first or {name: (leaf.dtype, leaf.shape[1:]) for name, leaf in arrays.items()}
        for name, (dtype, shape) in first.items():
            fits = name in arrays and arrays[name].shape[1:] == shape
            if not fits or (arrays[name].dtype != dtype and (arrays[name].astype(dtype) != arrays[name]).any()):
                cause = f"{target} cannot hold '{name}', which changes from episode to episode"
                raise DataError(f"{cause}. Write Parquet instead.")
        for name in arrays.keys() - first.keys():
            omit(name, "which only later episodes have")
        yield from pieces({name: arrays[name].astype(dtype, copy=False) for name, (dtype, _) in first.items()})


def _paths(tree: Tree, path: str) -> Iterator[tuple[str, np.ndarray]]:
    if not isinstance(tree, dict | tuple):
        yield path, tree
    else:
        for key, member in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from _paths(member, f"{path}/{key}")
