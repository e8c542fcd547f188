"""`inspect`: what a dataset or one of its episodes holds, in figures and as a video."""

import operator
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from offline_rl.core.errors import DataError, suggests_keywords
from offline_rl.data.dataset import Dataset
from offline_rl.data.loading import PathLike, Sources
from offline_rl.data.read_options import ReadKeywords
from offline_rl.data.tools.episode_numbers import past_the_end
from offline_rl.data.tools.reshaping import numbered_chunks
from offline_rl.data.tools.summary import summarize


@suggests_keywords
def inspect(
    path: Sources,
    *,
    episode: int | None = None,
    video: PathLike | None = None,
    list_episodes: bool = False,
    overwrite: bool = False,
    **options: Unpack[ReadKeywords],
) -> dict[str, Any]:
    """Summarise a dataset or one of its episodes. The data is read in chunks, so it need not fit in memory.

    Args:
        path: Anything that `load` takes, a `Dataset` or a stream, or a list of them.
        episode: The number of the one episode to describe, which is its position in the data, counted from 0.
        video: An `.mp4`, `.webm` or `.gif` file to write, which shows that episode's cameras beside plots of its states
            and actions. It needs `episode`.
        list_episodes: Whether to add a row for every episode to the result.
        overwrite: Whether to replace an existing video.
        **options: The reading options of `load`, such as `columns` or `env`.

    Returns:
        The dict that `offline-rl inspect --json` prints. It has `episodes` and `steps`, statistics such as
        `return_mean` and `length_max`, the spaces as text, `names`, `tasks`, `metadata` and `column_statistics`.
        With `episode` or `list_episodes`, `episode_list` has each episode's number (`episode`), `eps_id`, `steps`,
        `return`, `end` and `task`.

    Example:
        ```python
        summary = offline_rl.inspect("datasets/pendulum-noisy.parquet", list_episodes=True)
        print(summary["return_mean"], summary["episode_list"][0])
        ```
    """
    if overwrite and video is None:
        raise DataError("--overwrite replaces a video. Name one with --video.")
    if episode is None:
        if video is not None:
            raise DataError("--video shows one episode. Choose it, as in --episode 0. --list-episodes lists them.")
        return summarize(numbered_chunks(path, options), list_episodes)
    if operator.index(episode) < 0:
        raise DataError(f"--episode counts from 0, so it cannot be {episode}.")
    if video is not None:
        from offline_rl.acting.video import check_video_path
        from offline_rl.data.tools.overlap import refuse_replacing
        from offline_rl.reporting.episode_video import write_episode_video

        check_video_path(Path(video), overwrite)
        refuse_replacing(path, video)
    chosen = _episode(path, episode, options)
    result = summarize([(chosen, np.array([episode]))], lists_episodes=True)
    if video is not None:
        write_episode_video(chosen, episode, Path(video))
        result["video"] = str(video)
    return result


def _episode(source: Sources, place: int, options: ReadKeywords) -> Dataset:
    """Reading stops once it is found."""
    for dataset, places in numbered_chunks(source, options):
        if place in places:
            return dataset.select(places == place)
    raise past_the_end("--episode", place, int(places[-1]) + 1)
