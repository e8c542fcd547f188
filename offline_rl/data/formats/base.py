"""What a format is, and the facts that its files may state."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from offline_rl.core.batch import Batch, object_column
from offline_rl.core.errors import DataError
from offline_rl.data.decoding.fragments import Fragment
from offline_rl.data.decoding.rows.records import episode_fragment
from offline_rl.data.decoding.source import COMPRESSED, Source
from offline_rl.data.episode_set import EpisodeSet
from offline_rl.data.read_state import Place, Reading
from offline_rl.data.schema.header import Header


@dataclasses.dataclass(frozen=True)
class Facts(Header):
    """What a file states about the steps that follow: all that a dataset's header holds, its tasks and its counts."""

    tasks: Mapping[int, Any] = dataclasses.field(default_factory=dict)
    """The text of each number in the column `task_index`."""
    episodes: int = 0
    """How many the file lists. It is refused as cut off if its reader yields fewer whole episodes."""
    steps: int = 0
    """Likewise for rows."""

    def header(self) -> Header:
        return Header(**{field.name: getattr(self, field.name) for field in dataclasses.fields(Header)})

    def with_tasks(self, batch: Batch, reading: Reading) -> Batch:
        """Each dataset numbers its tasks on its own, so only their text means the same after joining."""
        if not self.tasks or "task_index" not in batch:
            return batch
        batch = Batch(batch)
        batch.setdefault("task", object_column([self.tasks.get(i) for i in batch["task_index"].ravel().tolist()]))
        if "task_index" not in f"{reading.options.columns} {reading.options.reward}":
            batch["task_index_in_source"] = batch.pop("task_index")
        return batch


Contents = Iterator[Facts | Fragment | Mapping[str, Any]]


@dataclasses.dataclass(frozen=True)
class Format:
    """How one kind of file or folder is recognised, read and perhaps written."""

    name: str
    """As `--format` takes it."""
    read: Callable[[Source, Reading], Contents]
    """Yields any `Facts`, and then the steps as the file names them: a dict of columns for each episode, or
    `Fragment`s of rows in which the episodes are yet to be found."""
    suffixes: tuple[str, ...] = ()
    """A file that ends in one is taken to hold steps, and an output that ends in one is written in this format."""
    read_suffixes: tuple[str, ...] = ()
    """Further ones, which are read but not written."""
    known_by: bytes | Callable[[Source, Reading], bool] | None = None
    """A regular expression for a file's first bytes, or a test of the file. Without either, its suffix decides."""
    find_folders: Callable[[list[Source], Reading], Iterable[Source]] | None = None
    """For datasets of several files: those among all the files found, each as one source that has `files`."""
    write: Callable[[Iterable[EpisodeSet], Path], None] | None = None
    """Writes chunks of whole episodes to a temporary path, which gets its name once that has succeeded."""
    write_compressed: Callable[[Iterable[EpisodeSet], Path, str], None] | None = None
    """The same through one of Arrow's codecs. Without it, what `write` makes is compressed afterwards."""
    written_files: tuple[str, ...] = ()
    """If `write` fills a folder: patterns for the files that it makes there, beginning with their description."""
    is_ours: Callable[[Source], bool] | None = None
    """Whether `write` made this file, or this description of a folder. Only such are added to, or emptied."""
    is_lossless: bool = False
    """Whether all of a dataset comes back, so that it can be recorded in this format and replace its own source."""
    takes_frames: bool = False
    """Whether `write` takes large pictures as `Frames`, and reads them a piece at a time. Otherwise it gets arrays."""

    def recognises(self, source: Source, reading: Reading) -> bool:
        if isinstance(self.known_by, bytes):
            return bool(re.match(self.known_by, source.first_bytes))
        return self.known_by(source, reading) if self.known_by else self.is_named_by(source)

    def is_named_by(self, source: Source) -> bool:
        name = source.path.stem if source.path.suffix.lower() in COMPRESSED else source.name
        return name.lower().endswith(self.suffixes + self.read_suffixes)

    def fragments(self, source: Source, reading: Reading) -> Iterator[Fragment]:
        """What `read` yields, with its facts applied and its counts checked."""
        facts, header, episodes, steps = Facts(), None, 0, 0
        for item in self.read(source, reading):
            if isinstance(item, Facts):
                facts, header = item, item.header()
                continue
            if not isinstance(item, Fragment):
                item = episode_fragment(item, Place(source.name, "episode", episodes), reading)
                episodes += not item.is_episode  # it has ids of its own
            episodes += item.is_episode
            if header:
                steps += item.batch.count
                item = dataclasses.replace(item, batch=facts.with_tasks(item.batch, reading), header=header)
            yield item
        for unit, listed, found in (("episodes", facts.episodes, episodes), ("steps", facts.steps, steps)):
            if found < listed:
                raise DataError(f"it lists {listed} {unit}, but {found} are there. Copy the dataset again")
