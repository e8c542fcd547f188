"""Adding episodes to a dataset one at a time, so that a crash loses none that is finished."""

import contextlib
import io
import itertools
import json
import mmap
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from offline_rl.core import files
from offline_rl.core.batch import named_leaves
from offline_rl.core.errors import DataError, warn
from offline_rl.data.episode_set import EpisodeSet
from offline_rl.data.formats import journal, jsonl
from offline_rl.data.formats.registry import Output
from offline_rl.data.read_options import ReadOptions
from offline_rl.data.read_state import Reading
from offline_rl.data.reading import recognition
from offline_rl.data.reading.chunks import assemble
from offline_rl.data.schema import layout
from offline_rl.data.schema.header import Header
from offline_rl.data.writing import ownership, saving


class _File:
    """Plain JSON Lines grows in place. The other formats grow in a journal, which `close` folds in."""

    def __init__(self, path: Path, output: Output, beside: Sequence[Path] = ()) -> None:
        """A new file gets the permissions of those `beside` it."""
        self.path, self.output, self.journal, self.beside = path, output, journal.path_for(path), beside
        self.in_place = output.format.name == "jsonl" and not output.codec
        self.log: io.FileIO | None = None
        self.size = 0

    def repair(self) -> None:
        """Deal with what a crash left."""
        if self.in_place and self.path.exists() and self.path.stat().st_size:
            _end_in_a_whole_line(self.path)
        self._fold()

    def start_over(self, episode: EpisodeSet) -> None:
        """Replace all that is stored by one episode, in one step."""
        with files.replacing(self.path) as partial:
            self.output.write([episode], partial)
        self.journal.unlink(missing_ok=True)

    def add(self, episode: EpisodeSet) -> None:
        """The episode is added whole or not at all."""
        if self.log is None:
            growing = self.path if self.in_place else self.journal
            as_private_as = [] if growing.exists() else [self.path, *self.beside]
            self.log, self.size = growing.open("ab", buffering=0), growing.stat().st_size
            files.copy_access(as_private_as, growing, also=0o600)
        if self.in_place:
            record = b"".join(jsonl.encode(episode))
        else:
            record = (b"" if self.size else journal.opening(self.path)) + journal.record(episode)
        try:
            remaining = memoryview(record)
            while remaining:
                remaining = remaining[self.log.write(remaining) :]
        except BaseException:  # a full disk, or Ctrl-C
            with contextlib.suppress(OSError):
                self.log.truncate(self.size)
            raise
        self.size += len(record)

    def close(self) -> None:
        if log := self.log:
            self.log = None
            with log:
                os.fsync(log)
            self._fold()

    def _fold(self) -> None:
        if not self.journal.exists():
            return
        datasets = _stored(self.path)
        if first := next(datasets, None):
            with files.replacing(self.path) as partial:
                self.output.write(itertools.chain([first], datasets), partial)
                files.copy_access([self.journal], partial)
        self.journal.unlink()


class Appender:
    """Writes episodes to a file, or to rolling shards in a folder that other writers may share."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        header: Header,
        *,
        append: bool,
        overwrite: bool,
        file_format: str | None,
        shard_bytes: int | None,
    ) -> None:
        self.path, self.output, self.is_folder = saving.destination(path, file_format)
        if not self.output.format.is_lossless:
            raise DataError(f"Record to .jsonl or .parquet, and convert that to {self.output.suffix[1:]} afterwards.")
        if append and overwrite:
            raise DataError("--append and --overwrite contradict each other. Choose one.")
        if shard_bytes is not None and not self.is_folder:
            raise DataError(f"--shard-bytes is for a folder of shards. End {self.path} in /.")
        self.next_id, self.shard_bytes = 0, shard_bytes or saving.SHARD_BYTES
        writer = ownership.new_writer()
        self._names = ownership.shard_names(writer, self.output)
        self._core: layout.Layout = {}
        self._old_shards: list[Path] = []
        self._starts_over, self._all_finite = overwrite and not self.is_folder, True
        with contextlib.ExitStack() as lock, self._reporting():
            if self.is_folder:
                self.path.mkdir(parents=True, exist_ok=True)
                self._old_shards = _replaceable_shards(self.path) if overwrite else []
                lock.enter_context(ownership.writing(self.path, writer))
                shards = list(self.path.glob("output-*"))
                self._file = _File(self.path / next(self._names), self.output, shards)
            else:
                lock.enter_context(ownership.writing(self.path))
                self._file = _File(self.path, self.output)
                for existing in () if append or overwrite else (self.path, self._file.journal):
                    files.refuse_existing(existing, "Use --append to add to it or --overwrite to replace it")
            if append:
                self._continue_from(header)
            self._lock = lock.pop_all()

    def _continue_from(self, header: Header) -> None:
        if self.path.is_file() and not ownership.is_ours(self.path, self.output):
            raise DataError(
                f"Cannot append to {self.path}: it is not {self.output.suffix} as offline-rl writes it, but is "
                "compressed or encoded otherwise, or another program's. Convert it first, with --env. Or record "
                "to another path."
            )
        for dataset in _stored(self.path):
            try:
                if dataset.header.observation_space is None:
                    raise DataError("it records no spaces. Convert it first, with --env")
                if None not in (dataset.env_id, header.env_id) and dataset.env_id != header.env_id:
                    raise DataError(f"it was recorded in {dataset.env_id}, not {header.env_id}")
                if dataset.env_id and header.env_id and dataset.header.env_settings != header.env_settings:
                    raise DataError("it was recorded with other keywords or wrappers of the environment")
                if (dataset.observation_space, dataset.action_space) != (header.observation_space, header.action_space):
                    raise DataError(f"its spaces are {dataset.observation_space} and {dataset.action_space}")
            except DataError as error:
                raise DataError(f"Cannot append to {self.path}: {error}. Or record to another path.") from None
            self._core = layout.layout_of(dataset.batch.select(*layout.CORE))
            ids = dataset["eps_id"]
            self.next_id = (
                self.next_id + dataset.episodes if ids.dtype == object else max(self.next_id, int(ids.max()) + 1)
            )
        if not self.is_folder:
            self._file.repair()

    def add(self, episode: EpisodeSet) -> None:
        if self._core:
            try:
                layout.widen(self._core, layout.layout_of(episode.batch.select(*layout.CORE)))
            except DataError as error:
                raise DataError(f"Cannot append to {self.path}: {error}. Record to another path.") from None
        with self._reporting():
            if self._starts_over:
                self._file.start_over(episode)
                self._starts_over = False
            else:
                self._file.add(episode)
            if self._old_shards and self._file.log:  # only now that their successor exists
                os.fsync(self._file.log)
                while self._old_shards:
                    self._old_shards.pop().unlink(missing_ok=True)
            if self.is_folder and self._file.size >= self.shard_bytes:
                self._file.close()
                self._file = _File(self.path / next(self._names), self.output, [self._file.path])
        if self._all_finite and (fault := _not_finite(episode)):
            self._all_finite = False
            warn(
                f"{self.path}: {fault}. It is recorded as it came, but loading refuses such values. Check the "
                "environment, and keep the other episodes with `convert --salvage`."
            )

    def close(self) -> None:
        with self._lock, self._reporting():
            self._file.close()

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DataError(
                f"Cannot write {self.path}: {error.strerror or error}. The episodes written so far are safe; "
                "carry on with --append."
            ) from None


def _replaceable_shards(folder: Path) -> list[Path]:
    """Our own finished shards. They are listed before looking for recorders, so that none is a newcomer's."""
    shards = [entry for entry in folder.iterdir() if ownership.is_shard(entry)]
    ownership.refuse_writers(folder, folder.glob(".*.lock"))
    others = [entry.name for entry in folder.glob("[!.]*") if not ownership.is_shard(entry)]
    if others:
        warn(f"--overwrite replaces only our own shards. Others stay in {folder}, such as {min(others)}.")
    return shards


def _not_finite(episode: EpisodeSet) -> str | None:
    for name, column in named_leaves(episode.batch.select("obs", "actions", "rewards", "new_obs")):
        if column.dtype.kind == "f" and not (finite := np.isfinite(column)).all():
            step = np.argwhere(~finite)[0, 0]
            return f"{name} is not finite (NaN or infinite) in episode {episode['eps_id'][0]}, at t={step}"
    return None


def _stored(path: Path) -> Iterator[EpisodeSet]:
    """What a recording holds so far, unchecked: a NaN is the user's to deal with, and no reason to lose the rest."""
    if not path.exists() and not journal.path_for(path).exists():
        return
    reading = Reading(ReadOptions(assume=("as-is",)), quiet=True)
    for chunk in assemble(recognition.read(str(path), reading), reading, reading.limits.memory_bytes):
        yield chunk.dataset


def _end_in_a_whole_line(path: Path) -> None:
    with path.open("r+b") as file:
        with mmap.mmap(file.fileno(), 0) as content:
            file.seek(start := content.rfind(b"\n") + 1)
        if last := file.read():
            try:
                text = last.decode("utf-8-sig", errors="replace").strip()
                is_whole = not text or json.JSONDecoder().raw_decode(text)[1] == len(text)
            except ValueError:
                is_whole = False
                if jsonl.is_torn(last) and last.count(jsonl.LINE_START) <= 1:
                    file.truncate(start)
                    return
            if not is_whole:
                raise DataError(
                    f"Cannot append to {path}: its last line is neither one whole episode nor the beginning of one. "
                    "Convert it first, or record to another path."
                )
            file.write(b"\n")
