"""Our JSON Lines: one episode per line, as RLlib's `SampleBatch` of plain numbers."""

import codecs
import contextlib
import io
import json
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from offline_rl.core.batch import Batch, Tree, leaves, object_column, tree_map
from offline_rl.core.errors import DataError
from offline_rl.data.decoding.fragments import Fragment, check_lengths
from offline_rl.data.decoding.rows.records import column_of
from offline_rl.data.decoding.source import Source
from offline_rl.data.episode_set import EpisodeSet
from offline_rl.data.read_options import Limits
from offline_rl.data.read_state import Place
from offline_rl.data.schema import header, layout, objects
from offline_rl.data.schema.layout import OBJECT, TEXT, Leaf

# The description comes first, so that even a torn line shows whose it is.
LINE_START = b'{"type":"SampleBatch","infos":[{"' + header.KEY.encode() + b'":'
# The one float32 whose shortest decimal form, read as a double and then narrowed, gives its neighbour.
_DOUBLE_ROUNDED = np.array(0x15AE43FD, np.uint32).view(np.float32)


def write(datasets: Iterable[EpisodeSet], path: Path, codec: str | None = None) -> None:
    with (
        path.open("wb") as file,
        pa.CompressedOutputStream(file, codec) if codec else contextlib.nullcontext(file) as out,
    ):
        sent = 0
        for dataset in datasets:
            for line in encode(dataset):
                out.write(line)
                if file.tell() - sent > 2**21 and hasattr(os, "posix_fadvise"):
                    # This starts the disk on what is written, so that the final fsync finds little left to do.
                    os.posix_fadvise(file.fileno(), sent, 0, os.POSIX_FADV_DONTNEED)
                    sent = file.tell()


def encode(dataset: EpisodeSet) -> Iterator[bytes]:
    """One line for each episode."""
    description = dataset.description()
    # A line's own `type` is taken, so a column of that name goes under another.
    batch = Batch({"$type" if name == "type" else name: column for name, column in dataset.batch.items()})
    batch = tree_map(_storable, batch)
    floats = [leaf for leaf in leaves(batch) if leaf.dtype.kind == "f"]
    strict = all(np.isfinite(leaf).all() for leaf in floats)
    infos, columns = batch.get("infos"), batch.without("infos")
    for start, stop in zip(dataset.offsets[:-1].tolist(), dataset.offsets[1:].tolist()):
        rows = [{}] * (stop - start) if infos is None else infos[start:stop].tolist()
        if header.KEY in rows[0]:
            rows[0] = {objects.VALUE: rows[0], objects.TYPES: "nested"}
        rows[0] = {header.KEY: description, **rows[0]}
        line = {"type": "SampleBatch", "infos": rows, **columns.rows(slice(start, stop))}
        if strict:
            yield _dumps(line | _shared_text(line["obs"], line["new_obs"]), orjson.OPT_APPEND_NEWLINE)
        else:  # orjson would write null for NaN and both infinities alike
            yield json.dumps(line, default=np.ndarray.tolist, separators=(",", ":")).encode() + b"\n"


def _dumps(value: Any, option: int = 0) -> bytes:
    return orjson.dumps(value, default=np.ndarray.tolist, option=orjson.OPT_SERIALIZE_NUMPY | option)


def _shared_text(obs: Tree, new_obs: Tree) -> dict[str, orjson.Fragment]:
    """Spelling numbers takes most of the time, and `new_obs` nearly always repeats all but the first of `obs`."""
    if not (isinstance(obs, np.ndarray) and len(obs) > 1 and obs.dtype == new_obs.dtype):
        return {}
    if obs[1:].tobytes() != new_obs[:-1].tobytes():
        return {}
    first, middle, last = (_dumps(part)[1:-1] for part in (obs[:1], obs[1:], new_obs[-1:]))
    return {
        "obs": orjson.Fragment(b"[%b,%b]" % (first, middle)),
        "new_obs": orjson.Fragment(b"[%b,%b]" % (middle, last)),
    }


def _storable(leaf: np.ndarray) -> np.ndarray:
    if leaf.dtype == object:
        return object_column([objects.encode(value) for value in leaf])
    if leaf.dtype == np.float32 and (np.abs(leaf) == _DOUBLE_ROUNDED).any():
        return leaf.astype(np.float64)
    return np.ascontiguousarray(leaf, np.float32 if leaf.dtype == np.float16 else leaf.dtype.newbyteorder("="))


def is_ours(record: Any) -> bool:
    infos = record.get("infos") if isinstance(record, dict) else None
    return isinstance(infos, list) and bool(infos) and isinstance(infos[0], dict) and header.KEY in infos[0]


def is_our_file(source: Source) -> bool:
    """By its first line, which another tool may have respaced."""
    with io.BufferedReader(source.open()) as file:  # type: ignore[type-var]
        while (line := file.readline(Limits().line_bytes)).isspace() or line.startswith((b"#", b"//")):
            pass
    line = line.removeprefix(codecs.BOM_UTF8)
    return line.startswith(LINE_START) or is_torn(line) or is_ours(json.loads(line.decode()))


def is_torn(line: bytes) -> bool:
    """Whether a last line that does not parse is the beginning of one of ours."""
    return not line.endswith(b"\n") and LINE_START.startswith(line[: len(LINE_START)].rstrip(b"\0"))


class Decoder:
    """Remembers the previous line's description, which is nearly always the next one's too."""

    def __init__(self) -> None:
        self.description: Any = None

    def __call__(self, record: dict[str, Any], place: Place) -> Fragment:
        infos = record["infos"]
        if (description := infos[0].pop(header.KEY)) != self.description:
            self.header, self.layout = header.parse(description)
            self.description = description
        if infos[0].get(objects.TYPES) == "nested":
            infos[0] = infos[0][objects.VALUE]
        record.pop("type", None)
        if "$type" in record:
            record["type"] = record.pop("$type")
        if "infos" not in self.layout and not any(infos):
            del record["infos"]
        names = [name for name in self.layout | record if name in record]
        for name in record.keys() - self.layout.keys():  # added by someone else, perhaps of the whole episode
            if not isinstance(record[name], list | dict | np.ndarray):
                record[name] = [record[name]] * len(infos)
        batch = Batch({name: _restored(record[name], self.layout.get(name), name) for name in names})
        check_lengths(batch)
        return Fragment(batch, place, is_episode=True, header=self.header, is_ours=True)


def _restored(values: Any, expected: Tree, name: str) -> Tree:
    if expected is None:
        return column_of(values)
    try:
        if isinstance(expected, dict):
            return {key: _restored(values[key], member, f"{name}.{key}") for key, member in expected.items()}
        if isinstance(expected, tuple):
            members = enumerate(zip(values, expected, strict=True))
            return tuple(_restored(x, member, f"{name}.{i}") for i, (x, member) in members)
        if expected.dtype in (TEXT, OBJECT):
            return object_column([objects.decode(value) for value in values])
        return _array(values, expected)
    except (ValueError, TypeError, KeyError, IndexError, OverflowError, AttributeError):
        stated = layout.describe(expected)
        raise DataError(f"{name} does not have the shape and type that the line states: {stated}") from None


def _array(values: list[Any] | np.ndarray, expected: Leaf) -> np.ndarray:
    dtype = np.dtype(expected.dtype)
    if isinstance(values, np.ndarray) and values.dtype == dtype and values.shape[1:] == expected.shape:
        return values
    with np.errstate(over="ignore", invalid="ignore"):
        array = np.array(values, dtype if dtype.kind == "f" or dtype == np.uint64 else None)
        if array.dtype != dtype:
            exact, array = array, array.astype(dtype)
            if (exact != array).any():
                raise ValueError
    if not math.prod(expected.shape):
        return array.reshape(len(values), *expected.shape)
    if array.shape[1:] != expected.shape or not array.ndim:
        raise ValueError
    return array
