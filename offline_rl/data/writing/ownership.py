"""Proof that a file is ours and that nobody is writing it, which comes before adding to it or removing it."""

import codecs
import contextlib
import io
import itertools
import json
import re
import secrets
import time
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from offline_rl.core import files
from offline_rl.core.errors import DataError
from offline_rl.data.formats import journal, jsonl, minari
from offline_rl.data.read_options import Limits
from offline_rl.data.schema import header

_SHARD = re.compile(r"(?P<writer>output-[\d_-]{19}_worker-\d+)_\d{5,}\.(?P<format>[a-z0-9.]+?)(?P<journal>\.journal)?")
_SCRATCH = re.compile(r"\.+output-.*\.(lock|partial|narrow)")
_CODECS = {"": None, "gz": "gzip", "zst": "zstd"}


def new_writer() -> str:
    """How one writer's shards begin: like RLlib's, with a random number for the worker so that no other chooses it."""
    return f"output-{time.strftime('%Y-%m-%d_%H-%M-%S', time.gmtime())}_worker-{secrets.randbelow(10**12)}"


def shard_names(writer: str, file_format: str) -> Iterator[str]:
    return (f"{writer}_{number:05d}.{file_format}" for number in itertools.count())


def is_ours(path: Path, file_format: str) -> bool:
    """Whether the file is empty, or holds JSON Lines or Parquet as we write them, packed as `file_format` says."""
    if not path.stat().st_size:
        return True
    try:
        if file_format == "parquet":
            return header.KEY.encode() in (pq.read_schema(path).metadata or {})
        with io.BufferedReader(pa.input_stream(path, _CODECS[file_format.partition(".")[2]])) as file:
            while (line := file.readline(Limits().line_bytes)).isspace() or line.startswith((b"#", b"//")):
                pass
        line = line.removeprefix(codecs.BOM_UTF8)
        return not line or _is_our_line(line)
    except (OSError, ValueError, RecursionError, pa.ArrowException):
        return False


def _is_our_line(line: bytes) -> bool:
    if line.startswith(jsonl.LINE_START) or jsonl.is_torn(line):
        return True
    return jsonl.is_ours(json.loads(line.decode()))  # another tool may have respaced it


def _is_journal(path: Path) -> bool:
    with path.open("rb") as file:
        return journal.MAGIC.startswith(file.read(len(journal.MAGIC)).rstrip(b"\0"))


def is_shard(path: Path) -> bool:
    """RLlib's shards are named much like ours, so the content decides wherever the format can tell."""
    name = _SHARD.fullmatch(path.name)
    if not name or not path.is_file():
        return False
    if name["journal"]:
        return _is_journal(path)
    if re.fullmatch(r"parquet|jsonl?(\.gz|\.zst)?", name["format"]):
        return is_ours(path, name["format"])
    return name["format"] in ("csv", "npz", "hdf5", "h5")


def foreign_entries(folder: Path) -> list[Path]:
    """What a folder holds besides our shards, or a Minari dataset of our writing."""
    ours = minari.written_files(folder)
    entries = [*folder.iterdir(), *((folder / "data").iterdir() if ours else ())]
    entries = [entry for entry in entries if not (entry.is_file() and files.is_left_by_a_file_manager(entry.name))]
    return sorted(
        entry for entry in entries if not (entry in ours or _SCRATCH.fullmatch(entry.name) or is_shard(entry))
    )


def refuse_live_recorders(folder: Path) -> None:
    if any(files.is_locked(lock) for lock in folder.glob(".*.lock")):
        raise DataError(f"Another process is writing into {folder}. Wait for it, or choose another folder.")


@contextlib.contextmanager
def writing_alone(path: Path) -> Iterator[None]:
    """Hold a file or a whole folder against other writers, recorders of shards included."""
    with files.sole_writer(path):
        real = path.resolve()
        if (shard := _SHARD.fullmatch(real.name)) and files.is_being_written(real.with_name(shard["writer"])):
            raise DataError(f"Another process is writing {path}. Wait for it, or choose another path.")
        if path.is_dir():
            refuse_live_recorders(path)
        if (log := journal.path_for(path)).exists() and not (log.is_file() and _is_journal(log)):
            raise DataError(f"{log} would be read as part of {path}, but is not ours. Move it, or choose another path.")
        yield


@contextlib.contextmanager
def writing_shards(folder: Path, writer: str) -> Iterator[None]:
    """Join the recorders of a folder. They and whoever replaces it each lock first and then look, so one gives way."""
    with files.sole_writer(folder / writer):
        if files.is_being_written(folder):
            raise DataError(f"Another process is writing {folder}. Wait for it, or choose another folder.")
        yield
