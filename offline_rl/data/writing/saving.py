"""Writing datasets, so that the destination is always whole or untouched."""

import contextlib
import dataclasses
import itertools
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from offline_rl.core import addresses, files, scratch
from offline_rl.core.batch import Batch
from offline_rl.core.errors import DataError
from offline_rl.data.checks.agreement import RATE_TOLERANCE
from offline_rl.data.episode_set import EpisodeSet
from offline_rl.data.formats import journal
from offline_rl.data.formats.registry import Output, output_for, outputs
from offline_rl.data.reading import paths
from offline_rl.data.schema import layout
from offline_rl.data.writing import ownership
from offline_rl.data.writing.remote import Upload

SHARD_BYTES = 64 * 2**20


def destination(path: str | os.PathLike[str], file_format: str | None) -> tuple[Path, Output, bool]:
    """The local path, the format, and whether the path is a folder for shards."""
    text = os.fspath(path)
    if addresses.is_remote(text) or addresses.is_uri(str(local := paths.local_path(text))):
        raise DataError(f"{addresses.without_credentials(text)}: a URI does not work here. Give a local path.")
    if local.is_dir() and (local.is_symlink() or local.name in ("", "..")):
        local = local.resolve()
    named, chosen = output_for(local.name), output_for(local.name, file_format)
    if chosen and chosen.format.written_files:
        return local, chosen, False
    is_folder = text.endswith(("/", os.sep)) or (named is None and local.is_dir())
    if chosen is None and not is_folder:
        suffixes = ", ".join(dict.fromkeys(x.suffix for x in outputs().values() if x.format.suffixes and not x.codec))
        raise DataError(
            f"{text} does not name a format. End it in one of {suffixes}, perhaps with .gz or .zst after it, or in / "
            "for a folder of shards. Or give --format."
        )
    if not is_folder and local.is_dir():
        raise DataError(f"{text} is a folder. End the path in / to write shards into it, or choose another.")
    return local, chosen or outputs()["parquet"], is_folder


def write(
    datasets: Iterable[EpisodeSet],
    path: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    file_format: str | None = None,
    shard_bytes: int | None = None,
    fps: float | None = None,
    task: str | None = None,
) -> None:
    """`fps` is the rate of data that states none, and `task` replaces the text of every step."""
    if fps is not None and not 0 < fps < math.inf:
        raise DataError(f"--fps must be above 0, not {fps}.")
    if task is not None and not task.strip():
        raise DataError('--task needs a text, such as --task "stack the cups".')
    if fps or task:
        datasets = (_labelled(dataset, fps, task) for dataset in datasets)
    if addresses.is_remote(uri := os.fspath(path)):  # write here first, so that only what is finished is sent
        upload, slash = Upload(uri, overwrite), "/" * addresses.parse(uri).place.endswith("/")
        with scratch.folder() as folder:
            local = Path(folder, Path(upload.path).name)
            write(datasets, f"{local}{slash}", file_format=file_format, shard_bytes=shard_bytes)
            upload.send(local)
        return
    local, output, is_folder = destination(path, file_format)
    makes_folder = is_folder or bool(output.format.written_files)
    if shard_bytes is not None and not is_folder:
        raise DataError(f"--shard-bytes is for a folder of shards. End {local} in /.")
    try:
        with ownership.writing(local):
            _check_replaceable(local, overwrite, makes_folder)
            with files.replacing(local) as partial:
                datasets = (dataset for dataset in datasets if dataset.episodes)
                if (first := next(datasets, None)) is None:
                    raise DataError("There is no episode to write, so nothing was written.")
                datasets = itertools.chain([first], datasets)
                if makes_folder:
                    partial.mkdir(0o700 if local.exists() else 0o777)  # until it gets the mode of what it replaces
                if is_folder:
                    _write_shards(datasets, partial, output, shard_bytes or SHARD_BYTES)
                else:
                    output.write(datasets, partial)
                _check_replaceable(local, overwrite, partial.is_dir())  # something may have come meanwhile
            journal.path_for(local).unlink(missing_ok=True)
    except OSError as error:
        raise DataError(f"Cannot write {local}: {error.strerror or error}. It is left as it was.") from None


def _labelled(dataset: EpisodeSet, fps: float | None, task: str | None) -> EpisodeSet:
    if fps and (rate := dataset.header.rate) and not math.isclose(rate, fps, rel_tol=RATE_TOLERANCE):
        raise DataError(
            f"--fps {fps:g} contradicts the data, which has {rate:g} steps a second. Leave it out, or resample the "
            f"data with --every {1 / fps:g}s."
        )
    batch = Batch(dataset.batch, **({"task": np.full(dataset.steps, task, object)} if task else {}))
    return EpisodeSet(batch, dataset.offsets, dataclasses.replace(dataset.header, rate=fps or dataset.header.rate))


def check_writable(path: str | os.PathLike[str], overwrite: bool, file_format: str | None = None) -> None:
    """Find a mistake in a destination before the work that comes ahead of writing."""
    if addresses.is_remote(os.fspath(path)):
        Upload(os.fspath(path), overwrite)
    else:
        local, output, is_folder = destination(path, file_format)
        with ownership.writing(local) if local.parent.is_dir() else contextlib.nullcontext():
            _check_replaceable(local, overwrite, is_folder or bool(output.format.written_files))


def _check_replaceable(path: Path, overwrite: bool, by_a_folder: bool) -> None:
    if not overwrite:
        files.refuse_existing(path)
        files.refuse_existing(journal.path_for(path), "It holds an interrupted recording. Use --overwrite to drop it")
    elif path.is_dir() and (others := ownership.foreign_entries(path)):
        raise DataError(
            f"{path} holds other things, such as {others[0].relative_to(path)}, so it is not replaced. "
            "Choose another folder."
        )
    elif by_a_folder and path.is_file():
        raise DataError(f"{path} is a file, so it is not replaced by a folder. Choose another path.")


def _write_shards(datasets: Iterable[EpisodeSet], folder: Path, output: Output, shard_bytes: int) -> None:
    """Each shard holds whole episodes, about `shard_bytes` of them as they are in memory."""

    def numbered_parts() -> Iterator[tuple[int, EpisodeSet]]:
        written = 0.0
        for dataset in datasets:
            step_bytes = layout.size_in_bytes(dataset.batch) / dataset.steps
            shards = (written + step_bytes * dataset.offsets[:-1]) // shard_bytes
            written += step_bytes * dataset.steps
            yield from ((shard, dataset.select(shards == shard)) for shard in np.unique(shards))

    names = ownership.shard_names(ownership.new_writer(), output)
    for name, (_, parts) in zip(names, itertools.groupby(numbered_parts(), lambda part: part[0])):
        output.write((part for _, part in parts), folder / name)
