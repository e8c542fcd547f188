"""Reading datasets, whole or a chunk at a time."""

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias, Unpack

from offline_rl.core.addresses import without_credentials
from offline_rl.core.errors import DataError
from offline_rl.core.pictures import Shrinker
from offline_rl.data.dataset import Dataset
from offline_rl.data.episode_set import DistinctIds, in_one_order
from offline_rl.data.formats import minari
from offline_rl.data.read_options import ReadKeywords, ReadOptions
from offline_rl.data.read_state import Reading
from offline_rl.data.reading.chunks import joined, read_chunks, sound_datasets

PathLike: TypeAlias = str | os.PathLike[str]


class Stream:
    """A dataset that stays in its files. Iterating reads them, and gives datasets of whole episodes.

    Each of `paths` is a file, folder, glob, archive or URI, and counts as a separate recording.
    """

    def __init__(self, paths: PathLike | Sequence[PathLike], **options: Any) -> None:
        parts = listed(paths)
        if any(isinstance(part, Dataset) or (isinstance(part, Stream) and len(parts) > 1) for part in parts):
            raise DataError("Only paths and whole Minari datasets are read together. Use Dataset.concatenate or merge.")
        self.paths = paths_of(parts)
        self.options = ReadOptions(**(options_of(parts[0]) if parts else {}) | options)
        if not self.paths:
            raise DataError("Give at least one path to read.")

    def __iter__(self) -> Iterator[Dataset]:
        return self.datasets(self.options.limits.memory_bytes)

    def datasets(self, budget: float, **of_frames: Any) -> Iterator[Dataset]:
        reading = Reading(self.options, **of_frames)
        chunks = read_chunks(self.paths, reading, budget)
        return map(Dataset.of, sound_datasets(chunks, reading, ", ".join(source_names(self))))


def stream(path: PathLike | Sequence[PathLike], **options: Unpack[ReadKeywords]) -> Stream:
    """Open a dataset without loading it, to be read one chunk at a time.

    Use it for data that is larger than memory. Also use it to attach reading options to a path for `train`, `improve`
    and `ope`, which take a stream wherever they take a path.

    Args:
        path: Anything that `load` takes.
        **options: The reading options of `load`, such as `columns` or `env`. The limit `memory_bytes` sets the
            size of a chunk, which is about 64 MiB by default.

    Returns:
        An iterable of `Dataset` chunks, each of whole episodes. Every iteration reads the files again.

    Example:
        ```python
        for chunk in offline_rl.stream("datasets/pendulum-noisy.parquet", limits={"memory_bytes": 50_000}):
            print(chunk.episodes, chunk.return_mean)
        ```
    """
    return Stream(path, **options)


def load(path: PathLike | Sequence[PathLike], **options: Unpack[ReadKeywords]) -> Dataset:
    """Read a whole dataset into memory.

    The format is recognised from the content. `docs/datasets.md` lists the formats and all reading options.

    Args:
        path: A file, a folder, a glob, a zip or tar archive, a URI, the id of a local Minari dataset or a
            `MinariDataset`. A list of these is read as one dataset.
        **options: The reading options. `columns` says which of the file's columns hold what, as in
            `{"obs": ["x", "y"], "actions": "force"}`. `env` and `env_args` name an environment to take the spaces from.
            `horizon`, `episode_per_file` and `assume` say where episodes end and how rows are laid out. `actions`,
            `action_units` and `policy` say what the actions are. `time`, `dates`, `every`, `missing`, `reward` and
            `encoding` are for exported tables. `salvage` skips damaged episodes, and `limits` changes the size limits.

    Returns:
        The dataset.

    Raises:
        DataError: If a file is damaged or ambiguous. The message names the place and the remedy.

    Example:
        ```python
        dataset = offline_rl.load("datasets/pendulum-noisy.parquet")
        print(dataset.episodes, dataset.steps, dataset.return_mean)
        ```
    """
    source = Stream(path, **options)
    return joined(list(source.datasets(float("inf"))), source_names(source))


Source: TypeAlias = Dataset | Stream | PathLike
Sources: TypeAlias = Source | Sequence[Source]


def listed(sources: Sources) -> list[Source]:
    """A `MinariDataset` becomes the path of its folder, or a stream if it has only some of the episodes there."""
    is_one = isinstance(sources, Dataset | Stream | str | os.PathLike) or minari.is_dataset(sources)
    parts: Any = [sources] if is_one else sources
    located = (minari.located(part) if minari.is_dataset(part) else (part, None) for part in parts)
    return [part if episodes is None else Stream(part, minari_episodes=episodes) for part, episodes in located]


def paths_of(sources: Sources) -> list[str]:
    groups = (s.paths if isinstance(s, Stream) else [] if isinstance(s, Dataset) else [s] for s in listed(sources))
    return [os.fspath(path) for group in groups for path in group]


def source_names(sources: Sources) -> list[str]:
    return [without_credentials(name) for source in listed(sources) for name in paths_of(source) or ["(in memory)"]]


def datasets_of(
    sources: Sources, options: Mapping[str, Any], lazy_frames: bool = False, shrinker: Shrinker | None = None
) -> Iterator[Dataset]:
    """Chunks of whole episodes, with distinct ids, from paths, streams and datasets in memory.

    With `lazy_frames` or a `shrinker`, large pictures from files come as `Frames`.
    """

    def chunks(source: Stream) -> Iterator[Dataset]:
        return source.datasets(source.options.limits.memory_bytes, lazy_frames=lazy_frames, shrinker=shrinker)

    parts = listed(sources)
    paths = [part for part in parts if not isinstance(part, Dataset | Stream)]
    if len(paths) == len(parts) or minari.is_dataset(sources):
        return chunks(Stream(parts, **options))  # type: ignore[arg-type]
    if options:
        raise DataError(
            f"Options for reading ({', '.join(options)}) apply to paths. Give them to load or stream instead."
        )
    groups = [[x] if isinstance(x, Dataset) else chunks(x if isinstance(x, Stream) else Stream(x)) for x in parts]
    return map(DistinctIds(), itertools.chain(*in_one_order(groups)))


def options_of(source: Source) -> dict[str, Any]:
    """Those that are set."""
    return source.options.given if isinstance(source, Stream) else {}


def with_defaults(source: Source, defaults: Mapping[str, Any]) -> Source:
    if isinstance(source, Dataset):
        return source
    return Stream(source.paths if isinstance(source, Stream) else source, **{**defaults, **options_of(source)})
