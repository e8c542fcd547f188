"""ROS 1 and ROS 2 bags. `--map` chooses fields of their topics, which are sampled at one rate."""

import collections
import dataclasses
import itertools
import re
from pathlib import PurePosixPath

import numpy as np

from offline_rl.core.batch import Batch
from offline_rl.core.errors import DataError
from offline_rl.core.imports import optional
from offline_rl.core.names import Names
from offline_rl.data.checks.formats import MISSING_BAG_FILE
from offline_rl.data.decoding.fragments import Fragment
from offline_rl.data.decoding.ros import listing, storage
from offline_rl.data.decoding.ros.sampling import Steps
from offline_rl.data.decoding.source import Source
from offline_rl.data.formats.base import Contents, Facts, Format
from offline_rl.data.formats.lerobot_features import IN_MILLIMETRES
from offline_rl.data.read_state import Place, Reading
from offline_rl.data.schema.column_names import ENDS

_DESCRIPTION = "metadata.yaml"
_STORAGE = r"\.(bag|mcap|db3)(\.zstd)?"


def _is_bag(source: Source, reading: Reading) -> bool:
    if source.first_bytes.startswith(storage.SIGNATURES[".db3"]):
        return b"serialization_format" in source.head(2**16)
    return source.first_bytes.startswith(tuple(storage.SIGNATURES.values()))


def _find_folders(found: list[Source], reading: Reading) -> list[Source]:
    """The folders of ROS 2, and elsewhere the numbered files into which one recording may have been split."""
    described = {x.path.parent: x for x in found if x.path.name == _DESCRIPTION and b"rosbag2_bagfile" in x.head(2**16)}
    groups: dict[PurePosixPath, dict[str, Source]] = collections.defaultdict(dict)
    for source in found:
        name, folder = source.path.name, source.path.parent
        if folder in described and (name == _DESCRIPTION or re.search(f"{_STORAGE}(-wal|-shm)?$", name)):
            groups[folder][name] = source
        elif re.search(rf"_\d+{_STORAGE}$", name):
            groups[folder / re.sub(r"\d+", "0", name)][name] = source  # each part's name may have its own date
    return [
        dataclasses.replace(described[key], name=str(key), files=files)
        if key in described
        else dataclasses.replace(next(iter(files.values())), files=files)
        for key, files in groups.items()
    ]


def read(source: Source, reading: Reading) -> Contents:
    options, is_described = reading.options, _DESCRIPTION in source.files
    optional("rosbags", "ros")
    if options.time:
        raise DataError("a bag's messages have their own times. Leave out --time")
    files = (
        [file for name, file in source.files.items() if re.search(f"{_STORAGE}$", name)] if source.files else [source]
    )
    if is_described:
        _check_files(source, reading)
    roles = {key.partition(".")[0] for key in options.columns}
    for together in [[file] for file in files] if options.episode_per_file and not is_described else [files]:
        for bag in storage.recordings(together, is_described, reading):
            if "obs" not in roles or ("actions" not in roles and options.needs_actions):
                raise DataError(f"{source.name}: {listing.topics(bag, source.name)}")
            place = Place(source.name if is_described else bag.name)
            try:
                yield from _steps(Steps(bag, reading), place, reading)
            except DataError as error:
                reading.damage(place, str(error))


def _check_files(source: Source, reading: Reading) -> None:
    yaml = optional("ruamel.yaml", "ros")
    try:
        description = yaml.YAML(typ="safe").load(source.read(reading.limits))["rosbag2_bagfile_information"]
    except yaml.YAMLError:
        raise DataError(f"its {_DESCRIPTION} is damaged. Write it again with `ros2 bag reindex`") from None
    for name in (PurePosixPath(path).name for path in description["relative_file_paths"]):
        if source.files.keys().isdisjoint((name, name.removesuffix(".zstd"))):
            reading.refuse(MISSING_BAG_FILE, Place(source.name), file=name)


def _steps(steps: Steps, place: Place, reading: Reading) -> Contents:
    table, pictures = steps.table(), steps.pictures()
    first = next(pictures)
    metadata = {"reward_formula": reading.options.reward}
    metadata |= {IN_MILLIMETRES: any(frame.dtype == np.float32 for frame in first.values()) or None}
    yield Facts(
        names=Names(vectors=steps.names),
        rate=steps.rate,
        has_end_flags=not reading.options.columns.keys().isdisjoint(ENDS),
        metadata={key: value for key, value in metadata.items() if value},
    )
    size = max(reading.part_bytes // sum(frame.nbytes for frame in first.values()), 1) if first else table.count
    pictures = itertools.chain([first], pictures)
    for start in range(0, table.count, size):
        frames = list(itertools.islice(pictures, size)) if first else []
        cameras = {path: np.stack([each[path] for each in frames]) for path in first}
        yield Fragment(Batch(table.rows(slice(start, start + size)) | cameras), place, is_resampled=True)


FORMAT = Format("ros", read, read_suffixes=tuple(storage.SIGNATURES), known_by=_is_bag, find_folders=_find_folders)
