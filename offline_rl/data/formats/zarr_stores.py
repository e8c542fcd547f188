"""Zarr stores of versions 2 and 3: Diffusion Policy's layout, and any other group of arrays with a row per step."""

import itertools
import json
import math
import posixpath
import re
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from offline_rl.core.errors import DataError
from offline_rl.core.imports import optional
from offline_rl.data.checks.formats import MISSING_CHUNK
from offline_rl.data.decoding.array_columns import Column
from offline_rl.data.decoding.arrays import flat
from offline_rl.data.decoding.pictures import cameras
from offline_rl.data.decoding.source import Source, folders
from offline_rl.data.formats.base import Contents, Facts, Format
from offline_rl.data.read_options import Limits
from offline_rl.data.read_state import Place, Reading
from offline_rl.data.schema import column_names
from offline_rl.data.schema.layout import Leaf

HIDDEN_FILES = (".zgroup", ".zarray")
"""Version 2 describes itself in these."""
# A store names its own codecs, and some, such as pickle, run code. These only turn bytes into numbers.
_CODECS = {
    *("bytes", "transpose", "sharding_indexed", "blosc", "zstd", "gzip", "zlib", "lz4", "bz2", "lzma", "shuffle"),
    *("delta", "fixedscaleoffset", "quantize", "bitround", "packbits", "astype"),
    *("crc32", "crc32c", "adler32", "fletcher32"),
}
_IMAGE_CODECS = {f"imagecodecs_{name}" for name in ("jpeg2k", "jpegxl", "jpeg", "png", "webp")}
_MOST_GAPS = 100
_NOT_OBSERVED = ("time", "timestamp", "timestamps", "stage", "index", "success")


def _find_folders(found: list[Source], reading: Reading) -> list[Source]:
    """Each outermost group, under the name of its folder."""
    groups = {source.path.parent: source for source in found if source.path.name in (".zgroup", "zarr.json")}
    stores = {folder: x for folder, x in groups.items() if not any(parent in groups for parent in folder.parents)}
    return [replace(store, name=posixpath.dirname(store.name) or ".") for store in folders(stores, found)]


def read(store: Source, reading: Reading) -> Contents:
    arrays = dict(_arrays(store, reading))
    if any(path.startswith("data/") for path in arrays):  # Diffusion Policy's
        boundaries = {posixpath.basename(path): x for path, x in arrays.items() if path.startswith("meta/episode_")}
        arrays = {path[5:]: x for path, x in arrays.items() if path.startswith("data/")} | boundaries
    pictures = [name for name, x in arrays.items() if Leaf(x.dtype.name, x.shape[1:]).is_picture]
    others = [name for name in arrays if name not in pictures]
    pictures = cameras.wanted(pictures, others, reading)
    names = _observed_names({name: arrays[name] for name in others}, pictures, Place(store.name), reading)
    columns = {names.get(name, name): arrays[name] for name in others + pictures}
    roles = column_names.roles(columns, reading.options.columns)
    readers = {name: _column(array, reading.limits) for name, array in columns.items()}
    for name, array in columns.items():
        _check_chunks(array, roles[name] in column_names.VECTORS, store, reading)
    yield Facts(has_end_flags=bool({"terminateds", "truncateds", "dones"} & set(roles.values())))
    yield from flat.read(readers, store.name, reading)


def _observed_names(others: dict[str, Any], pictures: list[str], place: Place, reading: Reading) -> dict[str, str]:
    """Where no array is called a state or an observation, all that has no other use is observed."""
    roles = column_names.roles([*others, *pictures], reading.options.columns)
    if "obs" in roles.values():
        return cameras.observed_names(pictures, others, reading)
    unused = [name for name in others if roles[name] not in column_names.ALIASES and name not in _NOT_OBSERVED]
    states = [name for name in unused if others[name].dtype.kind == "f"]
    if len(states) > 1:
        message = f"its observation is made of {', '.join(states + pictures)}. --map obs=A,B chooses among them"
        reading.note(place, "observed", message)
    return cameras.under_obs(states + pictures)


def _arrays(store: Source, reading: Reading) -> Iterator[tuple[str, Any]]:
    zarr = optional("zarr", "zarr")
    contents = _contents(store.files, reading.limits)
    _check_described(store)
    for key in sorted(store.files, key=column_names.natural_order):
        path, name = posixpath.split(key)
        if name not in (".zarray", "zarr.json"):
            continue
        description = json.loads(store.files[key].read(reading.limits))
        if description.get("node_type") == "group":
            continue
        codecs = set(_codecs(description))
        if unknown := sorted(codecs - _CODECS - _IMAGE_CODECS):
            message = f"{path} is packed with {', '.join(unknown)}, which is not for numbers or could run code"
            if description.get("dtype") != "|O" and not codecs & {"vlen-utf8", "vlen-bytes"}:
                raise DataError(f"{message}. Save it with Blosc or Zstandard")
            reading.note(Place(store.name), f"left out {path}", f"{message}, and is left out")
            continue
        if codecs & _IMAGE_CODECS:
            optional("imagecodecs.numcodecs", "zarr").register_codecs(verbose=False)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # advice for those who write stores
            array = zarr.open_array(contents, path=path, mode="r", zarr_format=2 if name == ".zarray" else 3)
        yield path, array


def _check_described(store: Source) -> None:
    """Without its description, which version 2 keeps in a hidden file, an array would silently be missing."""
    described = {posixpath.dirname(key) for key in store.files if key.endswith((".zarray", "zarr.json"))} - {""}
    chunks = (re.fullmatch(r"(?!c/)(.+?)/(c[./])?[\d./]+", key) for key in store.files)
    for path in sorted({chunk[1] for chunk in chunks if chunk}):
        if not any(name == path or name.startswith(f"{path}/") for name in described):
            raise DataError(f"{path} has chunks, but no .zarray or zarr.json. Copy the store again, hidden files too")


def _codecs(description: Any) -> Iterator[str]:
    """Every codec that an array's description names, those inside other codecs too."""
    for key in ("compressor", "filters", "codecs", "index_codecs"):
        listed = description.get(key) or []
        for codec in listed if isinstance(listed, list) else [listed]:
            if isinstance(codec, str):
                yield codec
                continue
            settings = codec.get("configuration") or {}
            names = (codec.get("id"), codec.get("name"), settings.get("id"))
            yield from (name.removeprefix("numcodecs.") for name in names if name is not None)
            yield from _codecs(settings)


def _contents(files: dict[str, Source], limits: Limits) -> Any:
    """The files as the library takes them, wherever they lie."""
    zarr = optional("zarr", "zarr")

    class Contents(zarr.storage.MemoryStore):  # type: ignore[name-defined]
        async def get(self, key: str, prototype: Any = None, byte_range: Any = None) -> Any:
            if key not in files:
                return None
            if byte_range is None:
                data = files[key].read(limits)
            else:  # a part of a shard
                with files[key].open_seekable(limits) as file:
                    if hasattr(byte_range, "suffix"):
                        file.seek(-byte_range.suffix, 2)
                        data = file.read()
                    else:
                        limits.check("unpacked_bytes", byte_range.end - byte_range.start, "the size of a chunk")
                        file.seek(byte_range.start)
                        data = file.read(byte_range.end - byte_range.start)
            return (prototype or zarr.core.buffer.default_buffer_prototype()).buffer.from_bytes(data)

    return Contents(read_only=True)


def _check_chunks(array: Any, is_vector: bool, store: Source, reading: Reading) -> None:
    """Zarr leaves out a chunk that holds only the fill value, and so reads a lost one as that value too."""
    chunk = array.shards or array.chunks
    grid = [-(-size // length) for size, length in zip(array.shape, chunk)]
    keys = (key.removeprefix(f"{array.path}/") for key in store.files if key.startswith(f"{array.path}/"))
    stored = [tuple(map(int, re.findall(r"\d+", key))) for key in keys if re.fullmatch(r"(c[./])?[\d./]+", key)]
    if not grid or len(stored) >= math.prod(grid):
        return
    fill = array.fill_value or 0

    def refuse(row: int) -> None:
        reading.refuse(MISSING_CHUNK, Place(store.name), array=array.path, row=row, fill=fill)

    def are_fill(index: int, across: tuple[int, ...]) -> np.ndarray:
        reading.limits.check("unpacked_bytes", math.prod(chunk) * array.dtype.itemsize, f"a chunk of {array.path}")
        values = array[tuple(slice(i * size, (i + 1) * size) for i, size in zip((index, *across), chunk))]
        return ((values == fill) | ((values != values) & (fill != fill))).reshape(len(values), -1).all(axis=1)

    if is_vector and not stored:
        refuse(0)
    for before, after, across in itertools.islice(_gaps(stored, grid[0]), _MOST_GAPS):
        sides = [are_fill(i, across)[::step] for i, step in ((before, -1), (after, 1)) if 0 <= i < grid[0]]
        share = np.concatenate(sides).mean()
        if is_vector:
            # a robot that stands still does so next to the gap too, and a usual choice may fill a chunk by chance
            is_plausible = any(side[: 1 if array.dtype.kind == "f" else 8].all() for side in sides)
            is_plausible |= share ** chunk[0] > 0.01 or (array.dtype.kind != "f" and array.ndim == 1 and chunk[0] < 8)
        else:  # rewards and flags are often sparse, which a chunk of a few rows cannot show
            is_plausible = share > 0 or chunk[0] < 8
        if not is_plausible:
            refuse((before + 1) * chunk[0])


def _gaps(stored: list[tuple[int, ...]], count: int) -> Iterator[tuple[int, int, tuple[int, ...]]]:
    """Along the first axis: the chunks before and after each run of missing ones, and its place on the other axes."""
    for across, group in itertools.groupby(sorted(stored, key=lambda at: (at[1:], at[0])), lambda at: at[1:]):
        there = [-1, *(at[0] for at in group), count]
        yield from ((before, after, across) for before, after in itertools.pairwise(there) if after > before + 1)


def _column(array: Any, limits: Limits) -> Column:
    """Read in whole chunks, so that each is unpacked once."""
    if not array.shape:
        return Column.of(np.reshape(array[()], 1))
    stored, chunk = Column.of(array), array.chunks[0]
    size = max(math.prod(array.chunks) * array.dtype.itemsize, chunk * stored.row_bytes)
    limits.check("unpacked_bytes", size, f"the size of a chunk of {array.path}")
    may_be_bytes, is_bytes = array.dtype.kind == "f" and Leaf(array.dtype.name, array.shape[1:]).is_picture, False

    def read(rows: int) -> np.ndarray:
        nonlocal may_be_bytes, is_bytes
        values = stored.read(-(-rows // chunk) * chunk)
        if may_be_bytes:  # pictures of whole numbers up to 255 are bytes, though PushT's are stored as floats
            with np.errstate(invalid="ignore"):
                narrow = values.astype(np.uint8)
            is_bytes = may_be_bytes = (is_bytes or narrow.max() > 1) and np.array_equal(narrow, values)
        return narrow if is_bytes else values.astype(values.dtype.newbyteorder("="), copy=False)

    return stored._replace(read=read).buffered()


FORMAT = Format("zarr", read, find_folders=_find_folders)
