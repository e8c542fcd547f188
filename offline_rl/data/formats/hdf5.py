"""HDF5: the layouts of D4RL, d3rlpy, robomimic and LIBERO, and any file with a group per episode."""

import contextlib
import io
import json
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from offline_rl.core.batch import Batch, Tree, as_column, leaves, object_column, tree_map
from offline_rl.core.errors import DataError
from offline_rl.core.frames import Frames, is_bulky
from offline_rl.core.imports import optional
from offline_rl.data.decoding.array_columns import Column
from offline_rl.data.decoding.arrays import buffers, flat
from offline_rl.data.decoding.cells import values
from offline_rl.data.decoding.fragments import Fragment, check_lengths
from offline_rl.data.decoding.pictures import encoded_pictures
from offline_rl.data.decoding.source import Source
from offline_rl.data.episode_set import EpisodeSet
from offline_rl.data.formats import limited
from offline_rl.data.formats.base import Contents, Facts, Format
from offline_rl.data.formats.late_columns import LateColumns
from offline_rl.data.read_options import Limits
from offline_rl.data.read_state import Place, Reading
from offline_rl.data.schema import column_names

_HOLDERS = ("episodes", "trajectories", "demos", "demonstrations", "rollouts")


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
        if isinstance(link := group.get(name, getlink=True), h5py.SoftLink) and group.get(name) is None:
            raise DataError(f"{name} is a link to {link.path}, which does not exist. Remove the link")
        if isinstance(link, h5py.ExternalLink) or (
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
    if is_bulky(node):
        return Frames.of(node)
    if math.prod(node.shape or ()) * node.dtype.itemsize > limits.unpacked_bytes:
        raise limits.exceeded("unpacked_bytes", f"the size of {node.name}")
    return _readable(node)[()]


def _readable(node: Any) -> Any:
    if not optional("h5py", "hdf5").check_string_dtype(node.dtype):
        return node
    holds_pictures = node.ndim == 1 and len(node) and encoded_pictures.is_encoded(bytes(node[0]))
    return node if holds_pictures else node.asstr(errors="replace")


def read(source: Source, reading: Reading) -> Contents:
    with opened(source, reading.limits) as root:
        top = children(root)
        if "num_episodes" in top and "columns" in top:
            yield from _d3rlpy(top, reading)
        elif is_group(top.get("data")) and (demos := _episodes(children(top["data"]), source.name, reading)):
            yield from _robomimic(demos, top, source.name, reading)
        elif episodes := _episodes(top, source.name, reading):
            yield from (load(group, reading.limits) for group in episodes.values())
        else:
            if is_group(top.get("data")) and top.keys() <= {"data", "meta"}:  # Diffusion Policy's layout
                top = children(top.pop("data")) | top
            stated = {name: np.asarray(root.attrs[name]) for name in buffers.NAMES if name in root.attrs}
            columns = dict(_columns(stated | top, "", reading.limits))
            if "episode_terminals" in columns:  # d3rlpy's first layout: ends of either kind
                columns["dones"] = columns.pop("episode_terminals")
            if limited.NAMES_KEY in root.attrs:
                yield limited.facts(json.loads(root.attrs[limited.NAMES_KEY]))
            yield from flat.read(columns, source.name, reading)


def _episodes(members: dict[str, Any], file: str, reading: Reading) -> dict[str, Any]:
    """The groups that are episodes, among these members or in one that holds them all."""
    groups = {name: group for name, group in members.items() if is_group(group)}
    if column_names.names_steps(members) or groups.keys() & {"data", "steps", "next"}:
        return {}
    episodes = {
        name: group
        for name, group in groups.items()
        if column_names.known(group, reading.options.columns) & {"obs", "actions"} or "steps" in group
    }
    if not episodes and (holder := next((name for name in _HOLDERS if name in groups), None)):
        episodes = _episodes(children(groups[holder]), file, reading)
        members = {name: node for name, node in members.items() if name != holder}
    if not episodes:  # so that what they lack is told
        return groups if len(groups) == len(members) else {}
    if others := [name for name in members if name not in episodes and name != "metadata"]:
        reading.note(Place(file), "left out", f"these lie beside the episodes, and are left out: {', '.join(others)}")
    links = {name for name, group in episodes.items() if hasattr(group.parent.get(name, getlink=True), "path")}
    stored = {group for name, group in episodes.items() if name not in links}  # a link such as `latest` repeats one
    return {name: group for name, group in episodes.items() if name not in links or group not in stored}


def _columns(members: dict[str, Any], prefix: str, limits: Limits) -> Iterator[tuple[str, Column]]:
    limits.check("depth", prefix.count("/"), "the depth of nesting")
    for name, node in members.items():
        if is_group(node):
            yield from _columns(children(node), f"{prefix}{name}/", limits)
        elif getattr(node, "shape", None):
            yield prefix + name, Column.of(node, _readable(node))
        elif name in buffers.NAMES:
            yield prefix + name, Column.of(np.reshape(node[()], 1))


def _d3rlpy(top: dict[str, Any], reading: Reading) -> Contents:
    """Arrays named `<column>_<episode>`, with a further number for the members of a Tuple."""
    episodes: dict[int, dict[str, Any]] = {}
    for name, node in top.items():
        if found := re.fullmatch(r"([a-z_]+?)_(\d+)(_\d+)?", name):
            columns = episodes.setdefault(int(found[2]), {})
            columns[found[1]] = (*columns.get(found[1], ()), node) if found[3] else node
    for _, nodes in sorted(episodes.items()):
        record = tree_map(lambda node: load(node, reading.limits), nodes)
        yield record | {"truncated": not record["terminated"]}


def _robomimic(demos: dict[str, Any], top: dict[str, Any], file: str, reading: Reading) -> Contents:
    with contextlib.suppress(KeyError, ValueError, TypeError):
        yield Facts(metadata={"env_name": json.loads(top["data"].attrs["env_args"])["env_name"]})
    task = None
    with contextlib.suppress(KeyError, ValueError, TypeError):  # LIBERO's, which may be in pieces and in quotes
        task = "".join(json.loads(top["data"].attrs["problem_info"])["language_instruction"]).strip('"')
    listed = load(top["mask"], reading.limits) if is_group(top.get("mask")) else {}
    splits = {split: set(names) for split, names in listed.items()}
    for number, (demo, group) in enumerate(demos.items()):
        place, batch = Place(file, "episode", number), Batch(as_column(load(group, reading.limits)))
        if "obs" not in batch and "states" in batch and "obs" not in reading.options.columns:
            raise DataError(
                "it has simulator states but no observations. Extract those with robomimic, or use --map obs=states"
            )
        batch = _per_step(batch, place, reading)
        check_lengths(batch)
        if task:
            batch.setdefault("task", object_column([task] * batch.count))
        if splits:
            batch["split"] = object_column([",".join(name for name in splits if demo in splits[name])] * batch.count)
        if "dones" in batch:  # they can mark every successful step, so only the last one is an end
            batch["source_dones"] = dones = values.flags(batch["dones"], "dones")
            batch["dones"] = dones & (np.arange(len(dones)) == len(dones) - 1)
        yield Fragment(batch, place, is_episode=True)


def _per_step(batch: Batch, place: Place, reading: Reading) -> Batch:
    """Without extra arrays of other lengths, such as a camera's calibration."""
    roles = column_names.roles(column_names.reached(batch, reading.options.columns), reading.options.columns)
    core = [name for name in batch if roles[name] in column_names.ALIASES and roles[name] != "infos"]
    steps = [leaf.shape[:1] for name in core if roles[name] == "actions" for leaf in leaves(batch[name])][:1]

    def kept(column: Tree, path: str) -> Tree:
        if isinstance(column, dict):
            members = {key: kept(member, f"{path}/{key}") for key, member in column.items()}
            return {key: member for key, member in members.items() if leaves(member)}
        if all([leaf.shape[:1]] == steps for leaf in leaves(column)):
            return column
        reading.note(Place(place.file), f"left out {path}", f"{path} does not have a row per step, and is left out")
        return {}

    columns = {name: x if name in core or not steps else kept(x, name) for name, x in batch.items()}
    return Batch({name: column for name, column in columns.items() if leaves(column)})


def write(datasets: Iterable[EpisodeSet], path: Path) -> None:
    """D4RL's layout."""
    late = LateColumns()
    header, datasets = limited.header_of(late.taken_from(datasets))
    with created(path) as root:
        if stated := limited.stated(header):
            root.attrs[limited.NAMES_KEY] = json.dumps(stated)
        for arrays in limited.flat_arrays(datasets, "D4RL's HDF5"):
            for name, array in arrays.items():
                if name not in root:
                    rows = int(np.clip(2**18 // max(array[:1].nbytes, 1), 1, len(array)))
                    chunks = (rows, *(max(size, 1) for size in array.shape[1:]))
                    root.create_dataset(name, data=array, maxshape=(None,) * array.ndim, chunks=chunks)
                else:
                    root[name].resize(len(root[name]) + len(array), axis=0)
                    root[name][-len(array) :] = array
        late.add_to_hdf5(root)


def _is_hdf5(source: Source, reading: Reading) -> bool:
    """The signature may follow a user block of 512 bytes times a power of two."""
    head = source.head(2**20 + 4) if FORMAT.is_named_by(source) else source.first_bytes
    return any(head.startswith(b"\x89HDF", start) for start in (0, *(2**power for power in range(9, 21))))


FORMAT: Format = Format("hdf5", read, (".hdf5", ".h5"), known_by=_is_hdf5, write=write, takes_frames=True)
