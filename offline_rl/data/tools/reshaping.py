"""Reshaping datasets of any size. Each tool takes the options of `load`, and gives totals of what it wrote."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Unpack

import numpy as np

from offline_rl.core.errors import DataError, suggests_keywords
from offline_rl.data.dataset import Dataset
from offline_rl.data.episode_set import choose_episodes
from offline_rl.data.loading import PathLike, Sources, datasets_of, source_names
from offline_rl.data.read_options import ReadKeywords
from offline_rl.data.statistics import duplicates
from offline_rl.data.statistics.tally import Tally
from offline_rl.data.tools.overlap import check_output, overlaps, refuse_overlap
from offline_rl.data.writing.saving import check_writable, write

Progress = Callable[[int], None]
Totals = dict[str, Any]


class ConvertKeywords(ReadKeywords, total=False):
    overwrite: bool
    file_format: str | None
    shard_bytes: int | None
    fps: float | None
    task: str | None
    progress: Progress | None


@suggests_keywords
def convert(
    source: Sources,
    out: PathLike,
    *,
    overwrite: bool = False,
    file_format: str | None = None,
    shard_bytes: int | None = None,
    fps: float | None = None,
    task: str | None = None,
    progress: Progress | None = None,
    **options: Unpack[ReadKeywords],
) -> Totals:
    """Write a dataset in another format. The data is read in chunks, so it need not fit in memory.

    Args:
        source: A path, a `Dataset` or a stream, or a list of them.
        out: A path or URI. Its suffix chooses the format, and a final `/` makes it a folder of shards.
        overwrite: Whether to replace an existing output. It is replaced only once the new one is complete.
        file_format: The format, such as `"lerobot"` or `"minari"`, if the suffix of the output does not name it.
        shard_bytes: The size of each shard in a folder, measured in memory. The default is 64 MiB.
        fps: The number of steps per second, for data that does not state it.
        task: A text that becomes the `task` column of every step.
        progress: A function that is called with the number of steps in each chunk that has been read.
        **options: The reading options of `load`, such as `columns` or `env`.

    Returns:
        A dict with the `path`, `episodes`, `steps` and `return_mean` of what was written.

    Example:
        ```python
        print(offline_rl.convert("datasets/mountaincar-noisy.jsonl", "mountaincar.parquet"))
        ```
    """
    check_output(source, out, file_format, options)
    datasets = (dataset for dataset, _ in numbered_chunks(source, options, progress))
    return write_counted(
        datasets, out, overwrite=overwrite, file_format=file_format, shard_bytes=shard_bytes, fps=fps, task=task
    )


@suggests_keywords
def merge(sources: Sources, out: PathLike, **options: Unpack[ConvertKeywords]) -> Totals:
    """Join several datasets into one output. An episode whose id is already taken gets a new id.

    Args:
        sources: A list of paths, datasets or streams. Spaces, names and rates must agree wherever they are stated.
        out: A path or URI. Its suffix chooses the format, and a final `/` makes it a folder of shards.
        **options: The keywords of `convert`, such as `overwrite` and `file_format`, and the reading options of `load`.

    Returns:
        A dict with the `path`, `episodes`, `steps` and `return_mean` of what was written.

    Example:
        ```python
        offline_rl.record("Pendulum-v1", "random", episodes=1, out="more.jsonl")
        print(offline_rl.merge(["datasets/pendulum-noisy.parquet", "more.jsonl"], "all.parquet"))
        ```
    """
    return convert(sources, out, **options)


@suggests_keywords
def split(
    source: Sources,
    out: PathLike,
    held_out: PathLike,
    *,
    fraction: float = 0.1,
    seed: int = 0,
    overwrite: bool = False,
    file_format: str | None = None,
    shard_bytes: int | None = None,
    fps: float | None = None,
    task: str | None = None,
    progress: Progress | None = None,
    **options: Unpack[ReadKeywords],
) -> tuple[Totals, Totals]:
    """Divide a dataset at random into a training set and a held-out set, and write both.

    Episodes stay whole, exact copies of an episode go into the same part, and neither part is empty.

    Args:
        source: A path, a `Dataset` or a stream, or a list of them.
        out: Where to write the training set.
        held_out: Where to write the held-out set.
        fraction: The share of the episodes to hold out, above 0 and below 1.
        seed: The seed of the random choice.
        overwrite: Whether to replace an existing output. It is replaced only once the new one is complete.
        file_format: The format, such as `"lerobot"` or `"minari"`, if the suffix of the output does not name it.
        shard_bytes: The size of each shard in a folder, measured in memory. The default is 64 MiB.
        fps: The number of steps per second, for data that does not state it.
        task: A text that becomes the `task` column of every step.
        progress: A function that is called with the number of steps in each chunk that has been read.
        **options: The reading options of `load`, such as `columns` or `env`.

    Returns:
        One dict for `out` and one for `held_out`, each with `path`, `episodes`, `steps` and `return_mean`.

    Example:
        ```python
        offline_rl.split("datasets/pendulum-noisy.parquet", "train.parquet", "test.parquet", fraction=0.2)
        ```
    """
    if overlaps(os.fspath(out), held_out, file_format) or overlaps(os.fspath(held_out), out, file_format):
        raise DataError("The two parts of a split need different paths, neither inside the other.")
    for path in (out, held_out):
        refuse_overlap(source, path, file_format)
        check_writable(path, overwrite, file_format)
    originals = duplicates.originals(dataset for dataset, _ in numbered_chunks(source, options))
    chosen = choose_episodes(originals.max() + 1, fraction, seed)[originals]

    def part(keep: np.ndarray, path: PathLike) -> Totals:
        datasets = (dataset.select(keep[places]) for dataset, places in numbered_chunks(source, options, progress))
        return write_counted(
            datasets, path, overwrite=overwrite, file_format=file_format, shard_bytes=shard_bytes, fps=fps, task=task
        )

    return part(~chosen, out), part(chosen, held_out)


def best_episodes(returns: np.ndarray, fraction: float, among: np.ndarray | None = None) -> np.ndarray:
    """A mask of the best `fraction`, rounded up. Of equals, the earlier come first."""
    candidates = np.arange(len(returns)) if among is None else np.flatnonzero(among)
    ranked = candidates[np.argsort(-returns[candidates], kind="stable")]
    return np.isin(np.arange(len(returns)), ranked[: math.ceil(round(fraction * len(candidates), 9))])


def numbered_chunks(
    source: Sources, options: ReadKeywords, progress: Progress | None = None
) -> Iterator[tuple[Dataset, np.ndarray]]:
    """One pass over the data, in which large pictures stay out of memory.

    Args:
        source: The data.
        options: Those of `load`.
        progress: Is called with the number of steps of each chunk.

    Returns:
        Each chunk, with the places of its episodes in the data.
    """
    count = 0
    for dataset in datasets_of(source, options, lazy_frames=True):
        if progress:
            progress(dataset.steps)
        yield dataset, count + np.arange(dataset.episodes)
        count += dataset.episodes


def write_counted(datasets: Iterable[Dataset], out: PathLike, **writing: Any) -> Totals:
    """Writes chunks, of which none is asked for before `out` has been found writable.

    Args:
        datasets: The chunks.
        out: Where to write.
        **writing: The keywords of `saving.write`.

    Returns:
        The totals of what was written.
    """
    tally = Tally()
    write(tally.counting(dataset for dataset in datasets if dataset.episodes), out, **writing)
    return {"path": source_names(out)[0], **tally.totals()}
