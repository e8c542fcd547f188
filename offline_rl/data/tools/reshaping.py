"""Reshaping datasets of any size. Each tool takes the options of `load`, and gives totals of what it wrote."""

import math
import os
from collections.abc import Callable, Iterator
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
    progress: Progress | None


@suggests_keywords
def convert(
    source: Sources,
    out: PathLike,
    *,
    overwrite: bool = False,
    file_format: str | None = None,
    shard_bytes: int | None = None,
    progress: Progress | None = None,
    **options: Unpack[ReadKeywords],
) -> Totals:
    """Write `source` in the format that `file_format`, or else the suffix of `out`, names."""
    check_output(source, out, file_format, options)
    return _copy(
        source, options, None, out, progress, overwrite=overwrite, file_format=file_format, shard_bytes=shard_bytes
    )


@suggests_keywords
def merge(sources: Sources, out: PathLike, **options: Unpack[ConvertKeywords]) -> Totals:
    """Join datasets. Episodes stay apart, and an id that is taken is replaced. Takes the keywords of `convert`."""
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
    progress: Progress | None = None,
    **options: Unpack[ReadKeywords],
) -> tuple[Totals, Totals]:
    """Write a random `fraction` of the episodes to `held_out`, and the others to `out`. Copies stay together."""
    if overlaps(os.fspath(out), held_out) or overlaps(os.fspath(held_out), out):
        raise DataError("The two parts of a split need different paths, neither inside the other.")
    for path in (out, held_out):
        refuse_overlap(source, path)
        check_writable(path, overwrite)
    originals = duplicates.originals(datasets_of(source, options))
    chosen = choose_episodes(originals.max() + 1, fraction, seed)[originals]
    return (
        _copy(source, options, ~chosen, out, progress, overwrite=overwrite),
        _copy(source, options, chosen, held_out, progress, overwrite=overwrite),
    )


@suggests_keywords
def filter_episodes(
    source: Sources,
    out: PathLike,
    *,
    min_return: float | None = None,
    max_return: float | None = None,
    min_length: int | None = None,
    max_length: int | None = None,
    best_fraction: float | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
    **options: Unpack[ReadKeywords],
) -> Totals:
    """Keep the episodes within the bounds, which are inclusive, and of those the `best_fraction` by return."""
    by_return = (min_return, max_return, best_fraction) != (None, None, None)
    if not by_return and min_length is None and max_length is None:
        raise DataError("Say what to keep: --min-return, --max-return, --min-length, --max-length or --best-fraction.")
    if best_fraction is not None and not 0 < best_fraction <= 1:
        raise DataError(f"--best-fraction must be above 0 and at most 1, not {best_fraction}.")
    check_output(source, out, None, options)
    check_writable(out, overwrite)
    tally = Tally()
    for dataset in datasets_of(source, options):
        tally.add(dataset)
    lengths, returns = tally.lengths, tally.returns
    keep = _within(lengths, min_length, max_length)
    if by_return:
        if returns is None:
            raise DataError("The dataset has no rewards, so it can be filtered by length only.")
        keep &= _within(returns, min_return, max_return)
        if best_fraction is not None:
            keep = best_episodes(returns, best_fraction, keep)
    if not keep.any():
        spans = f"Lengths span {lengths.min()} to {lengths.max()}"
        spans += "" if returns is None else f", and returns {returns.min():.6g} to {returns.max():.6g}"
        raise DataError(f"No episode passes the filter, so nothing was written. {spans}.")
    return _copy(source, options, keep, out, progress, overwrite=overwrite)


def best_episodes(returns: np.ndarray, fraction: float, among: np.ndarray | None = None) -> np.ndarray:
    """A mask of the best `fraction`, rounded up. Of equals, the earlier come first."""
    candidates = np.arange(len(returns)) if among is None else np.flatnonzero(among)
    ranked = candidates[np.argsort(-returns[candidates], kind="stable")]
    return np.isin(np.arange(len(returns)), ranked[: math.ceil(round(fraction * len(candidates), 9))])


def _within(values: np.ndarray, low: float | None, high: float | None) -> np.ndarray:
    return (values >= (-np.inf if low is None else low)) & (values <= (np.inf if high is None else high))


def _copy(
    source: Sources,
    options: ReadKeywords,
    keep: np.ndarray | None,
    out: PathLike,
    progress: Progress | None,
    **writing: Any,
) -> Totals:
    def chosen() -> Iterator[Dataset]:
        position = 0
        for dataset in datasets_of(source, options):
            part = dataset if keep is None else dataset.select(keep[position : position + dataset.episodes])
            position += dataset.episodes
            if progress:
                progress(dataset.steps)
            if part.episodes:
                yield part

    tally = Tally()
    write(tally.counting(chosen()), out, **writing)
    return {"path": source_names(out)[0], **tally.totals()}
