"""HDF5: the layouts of D4RL, d3rlpy and robomimic, and any file with a group per episode."""

import contextlib
import io
import json
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from offline_rl.core.batch import Batch, Tree, as_column, leaves, tree_map
from offline_rl.core.errors import DataError
from offline_rl.core.imports import optional
from offline_rl.data import column_names
from offline_rl.data.episode_set import EpisodeSet
from offline_rl.data.formats import flat, limited, records, values
from offline_rl.data.formats.fragments import Fragment, check_lengths
from offline_rl.data.formats.source import Source
from offline_rl.data.header import Header
from offline_rl.data.read_options import Limits, Place, Reading


@contextlib.contextmanager
def opened(source: Source, limits: Limits) -> Iterator[Any]:
    h5py = optional("h5py", "hdf5")
    with source.open_seekable(limits) as file, h5py.File(file, "r") as root:
        yield root


class _PatientFile(io.FileIO):
    """Keeps a failure to write until the end: the HDF5 library crashes if it meets one while closing."""

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        remaining = memoryview(data).cast("B")
        size = len(remaining)
        try:
            while remaining and not self.failure:
                remaining = remaining[super().write(remaining) :]
        except OSError as error:
            self.failure = error
        return size

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.failure = error
            return size or 0


@contextlib.contextmanager
def created(path: Path) -> Iterator[Any]:
    with _PatientFile(path, "w+") as file:
        try:
            with optional("h5py", "hdf5").File(file, "w") as root:
                yield root
        finally:
            if file.failure:
                raise file.failure


def children(group: Any) -> dict[str, Any]:
    """Members in natural order. Those that reach into other files are refused."""
    h5py, members = optional("h5py", "hdf5"), {}
    for name in sorted(group, key=column_names.natural_order):
        if isinstance(group.get(name, getlink=True), h5py.ExternalLink) or (
            isinstance(member := group[name], h5py.Dataset) and (member.external or member.is_virtual)
        ):
            raise DataError(f"{name} points into another file, which is not followed. Copy its data in")
        members[name] = member
    return members


def is_group(node: Any) -> bool:
    return hasattr(node, "keys")


def load(node: Any, limits: Limits, depth: int = 0) -> Tree:
    """A group as a dict, or as a tuple where its members are `_index_0`, ...; a dataset as its values."""
    limits.check("depth", depth, "the depth of nesting")
    if is_group(node):
        members = {name: load(child, limits, depth + 1) for name, child in children(node).items()}
        return tuple(members.values()) if members and all(name.startswith("_index_") for name in members) else members
    if math.prod(node.shape or ()) * node.dtype.itemsize > limits.unpacked_bytes:
        raise limits.exceeded("unpacked_bytes", f"the size of {node.name}")
    return _readable(node)[()]


def _readable(node: Any) -> Any:
    return node.asstr(errors="replace") if optional("h5py", "hdf5").check_string_dtype(node.dtype) else node


def read(source: Source, reading: Reading) -> Iterator[Fragment]:
    with opened(source, reading.limits) as root:
        top = children(root)
        if "num_episodes" in top and "columns" in top:
            yield from _d3rlpy(top, source.name, reading)
        elif "data" in top and is_group(top["data"]) and all(map(is_group, (demos := children(top["data"])).values())):
            yield from _robomimic(demos, top, source.name, reading)
        elif top and all(map(is_group, top.values())) and not column_names.names_steps(top):
            for number, group in enumerate(top.values()):
                place = Place(source.name, "episode", number)
                yield records.episode_fragment(load(group, reading.limits), place, reading)
        else:
            columns = dict(_columns(top, "", reading.limits))
            if "episode_terminals" in columns:  # d3rlpy's first layout: ends of either kind
                columns["dones"] = columns.pop("episode_terminals")
            yield from flat.read(columns, source.name, reading)


def _columns(members: dict[str, Any], prefix: str, limits: Limits) -> Iterator[tuple[str, flat.Column]]:
    limits.check("depth", prefix.count("/"), "the depth of nesting")
    for name, node in members.items():
        if is_group(node):
            yield from _columns(children(node), f"{prefix}{name}/", limits)
        elif getattr(node, "shape", None):
            yield prefix + name, flat.Column(node.shape, node.dtype, _Cursor(_readable(node)))


class _Cursor:
    def __init__(self, node: Any) -> None:
        self.node, self.position = node, 0

    def __call__(self, rows: int) -> np.ndarray:
        self.position += rows
        return self.node[self.position - rows : self.position]


def _d3rlpy(top: dict[str, Any], file: str, reading: Reading) -> Iterator[Fragment]:
    """Arrays named `<column>_<episode>`, with a further number for the members of a Tuple."""
    episodes: dict[int, dict[str, Any]] = {}
    for name, node in top.items():
        if found := re.fullmatch(r"([a-z_]+?)_(\d+)(_\d+)?", name):
            columns = episodes.setdefault(int(found[2]), {})
            columns[found[1]] = (*columns.get(found[1], ()), node) if found[3] else node
    for number, nodes in sorted(episodes.items()):
        record = tree_map(lambda node: load(node, reading.limits), nodes)
        record["truncated"] = not record["terminated"]
        yield records.episode_fragment(record, Place(file, "episode", number), reading)


def _robomimic(demos: dict[str, Any], top: dict[str, Any], file: str, reading: Reading) -> Iterator[Fragment]:
    metadata = {}
    with contextlib.suppress(KeyError, ValueError, TypeError):
        metadata["env_name"] = json.loads(top["data"].attrs["env_args"])["env_name"]
    header = Header(metadata=metadata)
    for number, group in enumerate(demos.values()):
        place, batch = Place(file, "episode", number), Batch(as_column(load(group, reading.limits)))
        if "obs" not in batch and "states" in batch and "obs" not in reading.options.columns:
            raise DataError(
                "it has simulator states but no observations. Extract those with robomimic, or use --map obs=states"
            )
        batch = Batch({name: column for name, column in batch.items() if leaves(column)})
        check_lengths(batch)
        if "dones" in batch:  # they can mark every successful step, so only the last one is an end
            batch["source_dones"] = dones = values.flags(batch["dones"], "dones")
            batch["dones"] = dones & (np.arange(len(dones)) == len(dones) - 1)
        yield Fragment(batch, place, is_episode=True, header=header)


def write(datasets: Iterable[EpisodeSet], path: Path) -> None:
    """D4RL's layout."""
    with created(path) as root:
        for arrays in limited.flat_arrays(datasets, "D4RL's HDF5"):
            for name, array in arrays.items():
                if name not in root:
                    rows = int(np.clip(2**18 // max(array[:1].nbytes, 1), 1, len(array)))
                    chunks = (rows, *(max(size, 1) for size in array.shape[1:]))
                    root.create_dataset(name, data=array, maxshape=(None,) * array.ndim, chunks=chunks)
                else:
                    root[name].resize(len(root[name]) + len(array), axis=0)
                    root[name][-len(array) :] = array
