"""Writing datasets, so that the destination is always whole or untouched."""

import itertools
import os
import secrets
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from offline_rl import files
from offline_rl.data import formats, layout, sources
from offline_rl.data.dataset import Dataset
from offline_rl.data.formats import journal
from offline_rl.errors import DataError

SHARD_BYTES = 64 * 2**20
SHARD_PATTERN = "output-*_worker-*"


def destination(path: str | os.PathLike[str], file_format: str | None) -> tuple[Path, str, bool]:
    """The local path, the format, and whether the path is a folder for shards."""
    text = os.fspath(path)
    if _is_remote(path):
        raise DataError(f"{sources.without_credentials(text)}: a recording cannot go to a URI. Give a local path.")
    local = Path(text.removeprefix("file://")).expanduser()
    named = formats.format_of(local)
    chosen = formats.format_of(local, file_format)
    if chosen == "minari":
        return local, chosen, False
    is_folder = text.endswith(("/", os.sep)) or (named is None and local.is_dir())
    if chosen is None and not is_folder:
        suffixes = ", ".join(f".{name}" for name in formats.WRITERS)
        raise DataError(f"{text} does not name a format. End it in one of {suffixes}, or in / for a folder of shards.")
    if not is_folder and local.is_dir():
        raise DataError(f"{text} is a folder. End the path in / to write shards into it, or choose another.")
    return local, chosen or "parquet", is_folder


def write(
    datasets: Iterable[Dataset],
    path: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    file_format: str | None = None,
    shard_bytes: int | None = None,
) -> None:
    if _is_remote(path):
        return _upload(datasets, os.fspath(path), overwrite, file_format, shard_bytes)
    local, file_format, is_folder = destination(path, file_format)
    if shard_bytes is not None and not is_folder:
        raise DataError(f"--shard-bytes is for a folder of shards. End {local} in /.")
    try:
        with files.sole_writer(local):
            _check_replaceable(local, overwrite, file_format)
            with files.replacing(local) as partial:
                if is_folder:
                    _write_shards(_not_empty(datasets), partial, file_format, shard_bytes or SHARD_BYTES)
                else:
                    formats.WRITERS[file_format](_not_empty(datasets), partial)
            journal.path_for(local).unlink(missing_ok=True)
    except OSError as error:
        raise DataError(f"Cannot write {local}: {error.strerror or error}. It is left as it was.") from None
    return None


def check_writable(path: str | os.PathLike[str], overwrite: bool) -> None:
    """Find a mistake in a destination before the work that comes ahead of writing."""
    if not _is_remote(path):
        local, file_format, _ = destination(path, None)
        _check_replaceable(local, overwrite, file_format)


def _is_remote(path: str | os.PathLike[str]) -> bool:
    return "://" in os.fspath(path) and not os.fspath(path).startswith("file://")


def _check_replaceable(path: Path, overwrite: bool, file_format: str) -> None:
    if not overwrite:
        files.refuse_existing(path)
        files.refuse_existing(journal.path_for(path), "It holds an interrupted recording. Use --overwrite to drop it")
    elif path.is_dir():
        ours = (
            {path / "data"}
            if file_format == "minari" and (path / "data/metadata.json").exists()
            else set(path.glob(SHARD_PATTERN))
        )
        if others := [
            entry.name for entry in path.iterdir() if entry not in ours and not entry.name.startswith(".output-")
        ]:
            raise DataError(
                f"{path} holds other things, such as {others[0]}, so it is not replaced. Choose another folder."
            )


def _not_empty(datasets: Iterable[Dataset]) -> Iterator[Dataset]:
    remaining = (dataset for dataset in datasets if dataset.episodes)
    if (first := next(remaining, None)) is None:
        raise DataError("There is no episode to write, so nothing was written.")
    return itertools.chain([first], remaining)


def shard_names(file_format: str) -> Iterator[str]:
    """Names like RLlib's, with a random number for the worker so that no other writer chooses them."""
    writer = f"{time.strftime('%Y-%m-%d_%H-%M-%S', time.gmtime())}_worker-{secrets.randbelow(10**12)}"
    return (f"output-{writer}_{number:05d}.{file_format}" for number in itertools.count())


def _write_shards(datasets: Iterator[Dataset], folder: Path, file_format: str, shard_bytes: int) -> None:
    """Each shard holds whole episodes, about `shard_bytes` of them as they are in memory."""

    def numbered_parts() -> Iterator[tuple[int, Dataset]]:
        written = 0.0
        for dataset in datasets:
            step_bytes = layout.size_in_bytes(dataset.batch) / dataset.steps
            shards = (written + step_bytes * dataset.offsets[:-1]) // shard_bytes
            written += step_bytes * dataset.steps
            yield from ((shard, dataset.select(shards == shard)) for shard in np.unique(shards))

    folder.mkdir()
    for name, (_, parts) in zip(shard_names(file_format), itertools.groupby(numbered_parts(), lambda part: part[0])):
        formats.WRITERS[file_format]((part for _, part in parts), folder / name)


def _upload(
    datasets: Iterable[Dataset], uri: str, overwrite: bool, file_format: str | None, shard_bytes: int | None
) -> None:
    """Write here first, so that only a finished file is sent."""
    from pyarrow import fs

    shown = sources.without_credentials(uri)
    try:
        system, remote = fs.FileSystem.from_uri(uri)
        exists = system.get_file_info(remote).type
        if exists == fs.FileType.Directory or (exists == fs.FileType.File and not overwrite):
            remedy = "Choose another address" if exists == fs.FileType.Directory else "Use --overwrite to replace it"
            raise DataError(f"{shown} already exists. {remedy}.")
        with tempfile.TemporaryDirectory() as folder:
            local = Path(folder, Path(remote).name)
            write(
                datasets,
                f"{local}/" if shown.endswith("/") else local,
                file_format=file_format,
                shard_bytes=shard_bytes,
            )
            fs.copy_files(str(local), remote, destination_filesystem=system)
    except (OSError, pa.ArrowException) as error:
        raise DataError(f"Cannot write {shown}: {str(error).replace(uri, shown)}") from None
