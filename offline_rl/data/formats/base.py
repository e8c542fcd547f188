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
    """What a file states about its steps. A format's `read` yields it before the steps that it describes.

    Args:
        observation_space: The space of the observations. By default it is inferred from the data.
        action_space: The space of the actions. By default it is inferred from the data.
        env_id: The Gymnasium id of the environment that the steps come from.
        metadata: Any further values, which become the dataset's `metadata`.
        names: The names of the entries of the file's vectors.
        rate: The number of steps per second.
        has_end_flags: Set it to False if the format never marks terminations or truncations. `validate` then does not
            report an episode without a flag as unfinished.
        joins_as_is: Whether to join these steps to other data even if names or rates differ. `--assume as-is` sets it,
            and a format need not.
        tasks: The text of the task for each number in the column `task_index`.
        episodes: The number of episodes that the file lists. It is refused as cut off if `read` yields fewer.
        steps: The number of rows that the file lists. It is refused as cut off if `read` yields fewer.

    Example:
        ```python
        from offline_rl.data.formats import Facts, Names

        facts = Facts(rate=30, names=Names(vectors={"state": ("hip", "knee")}), has_end_flags=False)
        ```
    """

    tasks: Mapping[int, Any] = dataclasses.field(default_factory=dict)
    episodes: int = 0
    steps: int = 0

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
    """How one kind of file or folder is recognised, read and perhaps written. Pass it to `register`.

    Column aliases, `--map`, the checks, streaming, archives and compression are applied to every format alike.

    Args:
        name: The name that `--format` takes.
        read: A generator function `read(source, reading)`. It yields any `Facts`, and then the steps under the file's
            own column names: a dict of columns for each episode, or `Fragment`s of rows that are not yet divided into
            episodes. It raises `DataError` if the file is damaged.
        suffixes: The endings of its files' names, in lower case. A file with one of them is expected to hold steps,
            and an output with one of them is written in this format.
        read_suffixes: Further endings, which are read but never written.
        known_by: A regular expression, as bytes, that matches the start of its files, or a function
            `known_by(source, reading)` that tests a file. By default the suffix decides.
        find_folders: For datasets of several files, a function `find_folders(found, reading)`. It gets all the files
            under a path, and returns one `Source` for each dataset among them, as `folders` makes it.
        write: A function `write(datasets, path)` that writes chunks of whole episodes to a temporary path. The output
            gets its real name once the function has returned.
        write_compressed: A function `write_compressed(datasets, path, codec)` that writes through one of Arrow's
            codecs. By default, the output of `write` is compressed afterwards.
        written_files: If `write` fills a folder, glob patterns for the files that it makes there. The first is the
            file that describes the dataset.
        is_ours: A function `is_ours(source)` that says whether `write` made this file, or this description of a folder.
            Only then may `--append` add to the file, or `--overwrite` replace the folder.
        is_lossless: Whether a dataset is read back exactly as it was written. Only then can one record in this format,
            or replace a source by its own conversion.
        takes_frames: Whether `write` accepts large pictures as `Frames`, which it reads a piece at a time. By default
            it gets arrays.

    Example:
        ```python
        from pathlib import Path

        from offline_rl.data.formats import Format, register


        def read(source, reading):
            with source.open() as file:
                for line in file:  # one episode of state:action pairs
                    states, actions = zip(*(map(float, pair.split(b":")) for pair in line.split()))
                    yield {"state": list(states), "action": list(actions)}


        register(Format("pairs", read, suffixes=(".pairs",)))
        Path("valve.pairs").write_text("0.5:0.1 0.7:0.2")
        print(offline_rl.load("valve.pairs"))
        ```
    """

    name: str
    read: Callable[[Source, Reading], Contents]
    suffixes: tuple[str, ...] = ()
    read_suffixes: tuple[str, ...] = ()
    known_by: bytes | Callable[[Source, Reading], bool] | None = None
    find_folders: Callable[[list[Source], Reading], Iterable[Source]] | None = None
    write: Callable[[Iterable[EpisodeSet], Path], None] | None = None
    write_compressed: Callable[[Iterable[EpisodeSet], Path, str], None] | None = None
    written_files: tuple[str, ...] = ()
    is_ours: Callable[[Source], bool] | None = None
    is_lossless: bool = False
    takes_frames: bool = False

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
