"""TorchRL's folders, from `TensorDict.memmap` or a replay buffer's `dumps`: raw arrays that `meta.json` describes."""

import contextlib
import json
import math
import posixpath
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import IO, Any
from urllib.parse import unquote

import numpy as np

from offline_rl.core.errors import DataError
from offline_rl.data.decoding.array_columns import Column
from offline_rl.data.decoding.arrays import flat
from offline_rl.data.decoding.fragments import Fragment
from offline_rl.data.decoding.source import Source, folders
from offline_rl.data.formats.base import Format
from offline_rl.data.read_state import Reading

_DTYPES = ("bool", "uint8", "uint16", "int8", "int16", "int32", "int64", "float16", "float32", "float64")


def _find_folders(found: list[Source], reading: Reading) -> list[Source]:
    """Each outermost TensorDict, with the replay buffer around it if there is one."""
    tensordicts = {x.path.parent: x for x in found if x.path.name == "meta.json" and b"tensordict." in x.head(2**20)}
    buffers = {source.path.parent for source in found if source.path.name == "buffer_metadata.json"}
    outermost = {folder: x for folder, x in tensordicts.items() if tensordicts.get(folder.parent, x) is x}
    return [
        dataset
        for folder, source in outermost.items()
        for dataset in folders({folder.parent if folder.parent in buffers else folder: source}, found)
    ]


def read(source: Source, reading: Reading) -> Iterator[Fragment]:
    folder, files = source.path.parent, {part.path: part for part in source.files.values()}

    # Characters that a file's name cannot hold, and spaces, are written as in a URL.
    unquoted = {(path.parent, unquote(path.name)): part for path, part in files.items()}

    def description(path: PurePosixPath) -> dict[str, Any]:
        return json.loads(files[path].read(reading.limits)) if path in files else {}

    with contextlib.ExitStack() as stack:
        columns = {}
        for path in (path for path in files if path.name == "meta.json" and path.is_relative_to(folder)):
            for key, entry in description(path).items():
                if isinstance(entry, dict) and "dtype" in entry:
                    name = posixpath.join(*map(unquote, path.parent.relative_to(folder).parts), key)
                    stored = path.parent / f"{key}.memmap"
                    if (file := files.get(stored) or unquoted.get((path.parent, stored.name))) is None:
                        raise DataError(f"{name}.memmap is missing. Copy the folder again")
                    columns[name] = _column(name, entry, stack.enter_context(file.open()))
        count = description(folder / "storage_metadata.json").get("len")
        cursor = description(folder.parent / "writer/metadata.json").get("cursor")
        if count and count != cursor and (shape := description(source.path).get("shape", ()))[1:]:
            # A storage with several axes counts the steps of all environments, and its cursor only rows.
            count = min(count, shape[0]) if count in (shape[0], math.prod(shape)) else count // math.prod(shape[1:])
        counters = {"len": count, "cursor": cursor}
        columns |= {name: Column.of(np.array([value])) for name, value in counters.items() if value is not None}
        yield from flat.read(columns, source.name, reading)


def _column(name: str, entry: dict[str, Any], file: IO[bytes]) -> Column:
    if (kind := entry["dtype"].removeprefix("torch.")) not in _DTYPES or entry.get("is_nested"):
        raise DataError(f"{name} is a nested tensor or holds {kind}, which cannot be read. Save it as float32")
    shape, dtype = tuple(entry["shape"]), np.dtype(kind)

    def read(rows: int) -> np.ndarray:
        size = rows * math.prod(shape[1:]) * dtype.itemsize
        if len(data := file.read(size)) != size:
            raise DataError(f"{name}.memmap is cut off. Copy the folder again")
        return np.frombuffer(data, dtype).reshape(rows, *shape[1:])

    return Column(shape, dtype, read)


FORMAT = Format("tensordict", read, find_folders=_find_folders)
