"""Keeping some episodes of a dataset, and some of their steps."""

from collections.abc import Iterator
from typing import Any, Unpack

import numpy as np

from offline_rl.core.errors import DataError, suggests_keywords
from offline_rl.data.dataset import Dataset
from offline_rl.data.loading import PathLike, Sources
from offline_rl.data.read_options import ReadKeywords
from offline_rl.data.tools.conditions import Condition
from offline_rl.data.tools.episode_numbers import Places, parse_places, past_the_end
from offline_rl.data.tools.idle import IdleEnds
from offline_rl.data.tools.overlap import check_output
from offline_rl.data.tools.reshaping import Progress, Totals, best_episodes, numbered_chunks, write_counted
from offline_rl.data.writing.saving import check_writable


@suggests_keywords
def filter_episodes(
    source: Sources,
    out: PathLike,
    *,
    drop: Places | None = None,
    where: str | None = None,
    trim_idle: bool = False,
    min_return: float | None = None,
    max_return: float | None = None,
    min_length: int | None = None,
    max_length: int | None = None,
    best_fraction: float | None = None,
    overwrite: bool = False,
    file_format: str | None = None,
    shard_bytes: int | None = None,
    fps: float | None = None,
    task: str | None = None,
    progress: Progress | None = None,
    **options: Unpack[ReadKeywords],
) -> Totals:
    """Write the episodes of a dataset that pass every filter.

    `drop` is applied first and `trim_idle` second. The other filters then see each episode as it would be written.
    An episode's number is its position in the source, counted from 0, and need not equal its `eps_id`.

    Args:
        source: A path, a `Dataset` or a stream, or a list of them.
        out: A path or URI. Its suffix chooses the format, and a final `/` makes it a folder of shards.
        drop: The numbers of the episodes to leave out: a list such as `[3, 17]`, or a text such as `"3,17,20-25"`.
        where: A condition that an episode must meet, such as `"length > 50 and any(infos.is_success)"`.
        trim_idle: Whether to remove the steps without motion at the start and the end of each episode. An episode in
            which nothing moves is left out.
        min_return: The lowest return to keep.
        max_return: The highest return to keep.
        min_length: The fewest steps that a kept episode may have.
        max_length: The most steps that a kept episode may have.
        best_fraction: Of the episodes that pass the other filters, the share with the highest returns to keep.
        overwrite: Whether to replace an existing output. It is replaced only once the new one is complete.
        file_format: The format, such as `"lerobot"` or `"minari"`, if the suffix of the output does not name it.
        shard_bytes: The size of each shard in a folder, measured in memory. The default is 64 MiB.
        fps: The number of steps per second, for data that does not state it.
        task: A text that becomes the `task` column of every step.
        progress: A function that is called with the number of steps in each chunk that has been read.
        **options: The reading options of `load`, such as `columns` or `env`.

    Returns:
        A dict with the `path`, `episodes`, `steps` and `return_mean` of what was written, and `left_out`, the numbers
        of the other episodes. With `trim_idle`, `trimmed` lists each written `episode` that lost steps, with how many
        from its `start` and its `end`, and `motionless` has the numbers of the episodes in which nothing moved.

    Example:
        ```python
        result = offline_rl.filter_episodes("datasets/pendulum-noisy.parquet", "best.parquet", best_fraction=0.3)
        print(result["return_mean"], result["left_out"])
        ```
    """
    by_return = (min_return, max_return, best_fraction) != (None, None, None)
    if not (by_return or trim_idle) and all(x is None for x in (drop, where, min_length, max_length)):
        raise DataError(
            "Say what to keep: --drop, --where, --trim-idle, --min-return, --max-return, --min-length, --max-length "
            "or --best-fraction."
        )
    if best_fraction is not None and not 0 < best_fraction <= 1:
        raise DataError(f"--best-fraction must be above 0 and at most 1, not {best_fraction}.")
    dropped, condition = (
        parse_places([] if drop is None else drop, "--drop"),
        None if where is None else Condition(where),
    )
    check_output(source, out, file_format, options)
    check_writable(out, overwrite, file_format)
    idle = IdleEnds(x for x, _ in numbered_chunks(source, options, progress)) if trim_idle else None
    passed: dict[int, float] = {}
    episodes = 0

    def passing() -> Iterator[tuple[Dataset, np.ndarray]]:
        """One pass. What only the end of the data shows is refused there, before the output gets its name."""
        nonlocal episodes
        lengths, returns = list[int](), list[float]()
        for dataset, places in numbered_chunks(source, options, progress):
            if by_return and "rewards" not in dataset:
                raise DataError("The dataset has no rewards, so it cannot be filtered by its returns.")
            episodes = int(places[-1]) + 1
            dataset, places = _only(dataset, places, ~_among(places, dropped))
            dataset, places = idle.trimmed(dataset, places) if idle else (dataset, places)
            if not dataset.episodes:
                continue
            own = dataset.returns if "rewards" in dataset else np.zeros(dataset.episodes)
            keep = _within(dataset.lengths, min_length, max_length) & _within(own, min_return, max_return)
            keep &= condition(dataset, places) if condition else True
            lengths += [dataset.lengths.min(), dataset.lengths.max()]
            returns += [own.min(), own.max()] if "rewards" in dataset else []
            passed.update(zip(places[keep].tolist(), own[keep].tolist()))
            yield _only(dataset, places, keep)
        if (last := max((each[-1] for each in dropped), default=0)) >= episodes:
            raise past_the_end("--drop", last, episodes)
        if condition:
            condition.finish()
        if not passed:
            spans = f" Lengths span {min(lengths)} to {max(lengths)}" if lengths else " All are dropped or motionless"
            spans += f", and returns {min(returns):.6g} to {max(returns):.6g}" if returns else ""
            raise DataError(f"No episode passes the filter, so nothing was written.{spans}.")

    best = None
    if best_fraction is not None:
        best = np.concatenate([places for _, places in passing()])
        best = best[best_episodes(np.array([passed[place] for place in best.tolist()]), best_fraction)]
    datasets = (x if best is None else x.select(np.isin(places, best)) for x, places in passing())
    totals = write_counted(
        datasets, out, overwrite=overwrite, file_format=file_format, shard_bytes=shard_bytes, fps=fps, task=task
    )
    written = set(passed if best is None else best.tolist())
    totals["left_out"] = [place for place in range(episodes) if place not in written]
    return totals | (_cuts(idle, written) if idle else {})


def _cuts(idle: IdleEnds, written: set[int]) -> dict[str, Any]:
    trimmed = [{"episode": x, "start": start, "end": end} for x, (start, end) in idle.cuts.items() if x in written]
    return {"trimmed": trimmed, "motionless": idle.motionless}


def _only(dataset: Dataset, places: np.ndarray, keep: np.ndarray) -> tuple[Dataset, np.ndarray]:
    return (dataset, places) if keep.all() else (dataset.select(keep), places[keep])


def _among(places: np.ndarray, ranges: list[range]) -> np.ndarray:
    found = np.zeros(len(places), bool)
    for each in ranges:
        found[max(each.start - places[0], 0) : max(each.stop - places[0], 0)] = True
    return found


def _within(values: np.ndarray, low: float | None, high: float | None) -> np.ndarray:
    return (values >= (-np.inf if low is None else low)) & (values <= (np.inf if high is None else high))
