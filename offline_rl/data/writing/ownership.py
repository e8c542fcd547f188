"""Proof that a file is ours and that nobody is writing it, which comes before adding to it or removing it."""

import contextlib
import itertools
import re
import secrets
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa

from offline_rl.core import files
from offline_rl.core.errors import DataError
from offline_rl.data.decoding.source import Source
from offline_rl.data.formats import journal
from offline_rl.data.formats.registry import Output, outputs

_SHARD = re.compile(r"(?P<writer>output-[\d_-]{19}_worker-\d+)_\d{5,}\.(?P<format>[\w.-]+?)(?P<journal>\.journal)?")
_SCRATCH = re.compile(r"\.+output-.*\.(lock|partial|narrow)")


def new_writer() -> str:
    """How one writer's shards begin: like RLlib's, with a random number for the worker so that no other chooses it."""
    return f"output-{time.strftime('%Y-%m-%d_%H-%M-%S', time.gmtime())}_worker-{secrets.randbelow(10**12)}"


def shard_names(writer: str, output: Output) -> Iterator[str]:
    return (f"{writer}_{number:05d}{output.suffix}" for number in itertools.count())


def is_ours(path: Path, output: Output) -> bool:
    """Whether the file is empty, or as we write it in that format and with that compression."""
    try:
        source = Source(str(path), lambda: pa.input_stream(path, output.codec), path.stat().st_size)
        is_empty = not source.size and not output.format.written_files  # as a recorder may leave it
        return is_empty or bool(output.format.is_ours and output.format.is_ours(source))
    except (OSError, ValueError, TypeError, RecursionError, DataError, pa.ArrowException):
        return False


def is_shard(path: Path) -> bool:
    """RLlib's shards are named much like ours, so the content decides wherever the format can tell."""
    name = _SHARD.fullmatch(path.name)
    if not name or not path.is_file() or not (output := outputs().get(name["format"])):
        return False
    return journal.is_journal(path) if name["journal"] else not output.format.is_ours or is_ours(path, output)


def foreign_entries(folder: Path) -> list[Path]:
    """What a folder holds besides our shards, or a dataset of several files of our writing."""
    ours = {folder}
    for output in outputs().values():
        if (patterns := output.format.written_files) and is_ours(folder / patterns[0], output):
            written = (file.relative_to(folder) for pattern in patterns for file in folder.glob(pattern))
            ours |= {folder / path for file in written for path in (file, *file.parents)}
    entries = [entry for inner in ours if inner.is_dir() for entry in inner.iterdir() if entry not in ours]
    entries = [entry for entry in entries if not (entry.is_file() and files.is_left_by_a_file_manager(entry.name))]
    return sorted(entry for entry in entries if not (_SCRATCH.fullmatch(entry.name) or is_shard(entry)))


def refuse_writers(path: Path, locks: Iterable[Path]) -> None:
    if any(map(files.is_locked, locks)):
        raise DataError(f"Another process is writing {path}. Wait for it, or choose another path.")


@contextlib.contextmanager
def writing(path: Path, writer: str = "") -> Iterator[None]:
    """Hold a file or a whole folder, or with `writer` only its shards in the folder, which others may share.

    Everyone locks first, and then looks for the locks of what holds their part or lies in it. So one gives way.
    """
    with files.sole_writer(path / writer):
        refuse_writers(path, [files.lock_for(path)] if writer else path.glob(".*.lock"))
        if shard := _SHARD.fullmatch((real := path.resolve()).name):
            refuse_writers(path, [files.lock_for(real.with_name(shard["writer"]))])
        if not writer and (log := journal.path_for(path)).exists() and not journal.is_journal(log):
            raise DataError(f"{log} would be read as part of {path}, but is not ours. Move it, or choose another path.")
        yield
