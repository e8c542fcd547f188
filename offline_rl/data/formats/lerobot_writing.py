"""Writing a LeRobot folder, in version 3.

Frames go into the videos at once. The other columns wait on disk, since every table must have the same features, and
only the last episode shows which those are.
"""

import collections
import contextlib
import dataclasses
import io
import json
import math
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from offline_rl.core.batch import Batch, leaves, object_column
from offline_rl.core.environments import is_registered, make_env
from offline_rl.core.errors import DataError, OfflineRLError, warn
from offline_rl.data.episode_set import EpisodeSet, continues
from offline_rl.data.formats import late_columns, lerobot_notes, lerobot_tables, limited
from offline_rl.data.formats import lerobot_features as features
from offline_rl.data.formats.lerobot_features import Feature
from offline_rl.data.formats.lerobot_statistics import Statistics, pixels
from offline_rl.data.formats.lerobot_tables import Episode
from offline_rl.data.formats.lerobot_videos import FILES_PER_CHUNK, VIDEO_MEGABYTES, VIDEO_PATH, VideoWriter
from offline_rl.data.schema import layout
from offline_rl.data.schema.header import Header
from offline_rl.data.statistics.tally import Tally

FILES = (lerobot_notes.PATH, "meta/info.json", "meta/stats.json", "videos/*/chunk-*/file-*.mp4", *lerobot_tables.FILES)
_PART_BYTES = 8 * 2**20


def write(datasets: Iterable[EpisodeSet], path: Path) -> None:
    tally = Tally()
    first, datasets = limited.header_of(tally.counting(datasets))
    with contextlib.ExitStack() as stack:
        waiting = stack.enter_context(tempfile.TemporaryFile())
        folder = _Folder(path, _fps(first), waiting, stack)
        for dataset in datasets:
            assert tally.header
            if dataset.header.rate and not tally.header.rate:
                raise DataError("A LeRobot dataset has one rate, and these have several. Resample them with --every.")
            folder.add(dataset)
        folder.warn_of_losses()
        stored = folder.stored_features()
        lerobot_tables.write(_unpickled(waiting), stored, list(folder.tasks), path)
    header = tally.header or first
    statistics = {name: folder.statistics[name].of_dataset() for name in stored if name in folder.statistics}
    for name, content in (("info", folder.info(stored, header)), ("stats", statistics)):
        (path / f"meta/{name}.json").write_text(json.dumps(content, indent=4), encoding="utf-8")
    lerobot_notes.write(path, header, folder.common.values())


def _fps(header: Header) -> float:
    """That which the data states, or else that of the environment in which it was recorded."""
    rate = header.rate
    if not rate and is_registered(header.env_id) and not header.metadata.get("env_wrappers"):
        assert header.env_id
        with contextlib.suppress(OfflineRLError), make_env(header.env_id, args=header.metadata.get("env_args")) as env:
            interval = getattr(env.unwrapped, "dt", None)
            rate = 1 / interval if isinstance(interval, float) else env.metadata.get("render_fps")
    if not rate:
        raise DataError("LeRobot needs the steps per second, and the data does not state them. Give them with --fps N.")
    return round(rate) if math.isclose(rate, round(rate)) else rate


class _Folder:
    """Takes episodes, encodes their videos, and puts their other columns into the file `waiting`."""

    def __init__(self, root: Path, fps: float, waiting: IO[bytes], stack: contextlib.ExitStack) -> None:
        self.root, self.fps, self.waiting, self.stack = root, fps, waiting, stack
        self.omit, self.random = limited.Omissions("LeRobot"), np.random.default_rng(0)
        self.videos: dict[str, VideoWriter] = {}
        self.tasks: dict[str, int] = {}
        self.statistics: dict[str, Statistics] = collections.defaultdict(Statistics)
        self.common: dict[str, tuple[Feature, layout.Leaf]] = {}
        """By our path, the features that every episode so far has had."""
        self.unstated_flags = set(features.FLAGS)
        self.episodes = self.steps = self.breaks = self.final_observations = 0

    def add(self, dataset: EpisodeSet) -> None:
        starts, known = _starts(dataset), dataset.batch.get("has_new_obs", np.ones(dataset.steps, bool))
        lasts = np.append(starts[1:], dataset.steps) - 1
        self.breaks += len(starts) - dataset.episodes
        self.final_observations += int(known[lasts].sum())
        ended = dataset["terminateds"] | dataset["truncateds"]
        self.unstated_flags -= {"dones", "truncateds"} if dataset.header.has_end_flags or ended.any() else set()
        late = late_columns.of_steps(dataset.batch)
        for name in (late_columns.BLANKS.keys() & dataset.batch) - late.keys():
            self.omit(name, "which holds other values than its name says")
        self.unstated_flags -= late.keys()
        tasks, intervened = (late.get(name, [blank] * dataset.steps) for name, blank in late_columns.BLANKS.items())
        batch = Batch(dataset.batch, truncateds=dataset["truncateds"].copy(), intervened=np.array(intervened))
        # Beside episodes with flags, those of a format that has none would look unfinished.
        cuts = np.setdiff1d(lasts, dataset.last_rows) if dataset.header.has_end_flags else lasts[~ended[lasts]]
        batch["truncateds"][cuts] = True
        columns = self._in_common(features.of_steps(batch, dataset.header, self.omit))
        for rows in map(slice, starts, lasts + 1):
            self._add_episode({feature: column[rows] for feature, column in columns.items()}, tasks[rows])

    def _in_common(self, columns: dict[Feature, np.ndarray]) -> dict[Feature, np.ndarray]:
        own = {feature.path: (feature, layout.leaf_of(column)) for feature, column in columns.items()}
        before, self.common = self.common or own, {}
        for path in dict.fromkeys([*before, *own]):
            (feature, leaf), (other, other_leaf) = before.get(path) or own[path], own.get(path) or before[path]
            if path in before and path in own and (feature.kind, leaf.shape) == (other.kind, other_leaf.shape):
                dtype = leaf.dtype if leaf == other_leaf else np.result_type(leaf.dtype, other_leaf.dtype).name
                named = dataclasses.replace(feature, entries=feature.entries or other.entries)
                self.common[path] = named, layout.Leaf(dtype, leaf.shape)
            elif feature.is_optional:
                self.omit(path, "which only some episodes have")
            else:
                raise DataError(f"LeRobot needs {path} in one form in all episodes. Convert the sources apart.")
        return {self.common[each.path][0]: column for each, column in columns.items() if each.path in self.common}

    def _add_episode(self, columns: dict[Feature, np.ndarray], tasks: list[str]) -> None:
        count, steps = len(tasks), np.arange(len(tasks))
        numbers = np.array([self.tasks.setdefault(task, len(self.tasks)) for task in tasks])
        times = (steps / self.fps).astype(np.float32)
        indices = (times, steps, np.full(count, self.episodes), self.steps + steps, numbers)
        columns = columns | {Feature(name, name, "numbers"): x for name, x in zip(features.INDICES, indices)}
        row = {"episode_index": self.episodes, "tasks": list(dict.fromkeys(tasks)), "length": count}
        row |= {"dataset_from_index": self.steps, "dataset_to_index": self.steps + count}
        for feature in (feature for feature in columns if feature.kind == "video"):
            row |= self._video(feature.name, *columns[feature].shape[1:3]).begin_episode(count)
        size = max(_PART_BYTES // sum(x.dtype.itemsize * math.prod(x.shape[1:]) for x in columns.values()), 1)
        samples = collections.defaultdict(list)
        for start in range(0, count, size):
            part = {feature: np.asarray(column[start : start + size]) for feature, column in columns.items()}
            for feature in (feature for feature in part if feature.kind != "string"):
                samples[feature.name].append(self._sample(feature, part[feature], count))
            pickle.dump(self._for_table(part), self.waiting)
        statistics = {name: self.statistics[name].add(np.concatenate(x), count) for name, x in samples.items()}
        pickle.dump(Episode(row, statistics), self.waiting)
        self.episodes, self.steps = self.episodes + 1, self.steps + count

    def _video(self, name: str, height: int, width: int) -> VideoWriter:
        if name not in self.videos:
            self.videos[name] = VideoWriter(self.root, name, height, width, self.fps)
            self.stack.callback(self.videos[name].close)
        return self.videos[name]

    def _sample(self, feature: Feature, values: np.ndarray, steps: int) -> np.ndarray:
        if feature.kind == "video":
            return pixels(values, steps, self.random) / np.full((3, 1, 1), 255)
        return pixels(values[..., None], steps, self.random) if layout.leaf_of(values).is_picture else values

    def _for_table(self, part: dict[Feature, np.ndarray]) -> Batch:
        """What is left once the frames are in their videos."""
        columns = Batch()
        for feature, values in part.items():
            if feature.kind == "video":
                self.videos[feature.name].add(np.broadcast_to(values, (*values.shape[:3], 3)))
            else:
                columns[feature.name] = object_column(list(map(_tiff, values))) if feature.kind == "depth" else values
        return columns

    def warn_of_losses(self) -> None:
        if self.breaks:
            warn(
                f"LeRobot's episodes have no gaps, so a new one begins at each of the {self.breaks:,} that these have."
            )
        if self.final_observations:
            warn(f"LeRobot holds no final observations, so {self.final_observations:,} are left out. Parquet does.")

    def stored_features(self) -> dict[str, dict[str, Any]]:
        kept = (pair for path, pair in self.common.items() if path not in self.unstated_flags)
        stored = {feature.name: features.described(feature, leaf) for feature, leaf in kept}
        for name, video in self.videos.items():
            stored[name]["info"] = video.info
        return stored | {name: {"dtype": x, "shape": [1], "names": None} for name, x in features.INDICES.items()}

    def info(self, stored: dict[str, dict[str, Any]], header: Header) -> dict[str, Any]:
        return {
            "codebase_version": "v3.0",
            "robot_type": header.metadata.get(features.ROBOT_TYPE),
            "total_episodes": self.episodes,
            "total_frames": self.steps,
            "total_tasks": len(self.tasks),
            "chunks_size": FILES_PER_CHUNK,
            "data_files_size_in_mb": lerobot_tables.MEGABYTES,
            "video_files_size_in_mb": VIDEO_MEGABYTES,
            "fps": self.fps,
            "splits": {"train": f"0:{self.episodes}"},
            "data_path": lerobot_tables.DATA_PATH,
            "video_path": VIDEO_PATH if self.videos else None,
            "features": stored,
        }


def _starts(dataset: EpisodeSet) -> np.ndarray:
    """The rows that do not follow from the one before. In LeRobot, the next row is the next observation."""
    rows, pairs = np.arange(dataset.steps - 1), zip(leaves(dataset["obs"]), leaves(dataset["new_obs"]))
    vectors = [pair for pair in pairs if not layout.leaf_of(pair[0]).is_picture]
    observed = Batch(obs=tuple(obs for obs, _ in vectors), new_obs=tuple(new for _, new in vectors))
    is_unknown = ~dataset["has_new_obs"][:-1] if "has_new_obs" in dataset else False
    follows = (np.diff(dataset["t"]) == 1) & (continues(observed, rows, rows + 1) | is_unknown)
    return np.union1d(dataset.first_rows, rows[~follows] + 1)


def _tiff(depths: np.ndarray) -> bytes:
    from PIL import Image

    Image.fromarray(depths[..., 0]).save(file := io.BytesIO(), "TIFF", compression="tiff_adobe_deflate")
    return file.getvalue()


def _unpickled(file: IO[bytes]) -> Iterator[Any]:
    end, _ = file.tell(), file.seek(0)
    while file.tell() < end:
        yield pickle.load(file)  # only what `_Folder` wrote, to a file that has no name
