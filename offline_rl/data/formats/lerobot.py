"""LeRobot's folders: `meta/info.json`, the steps in Parquet under `data/`, and each camera's frames in videos."""

import contextlib
import copy
import dataclasses
import io
import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from offline_rl.core.batch import Batch, Tree
from offline_rl.core.errors import DataError
from offline_rl.data.formats import cameras, parquet
from offline_rl.data.formats.fragments import Fragment
from offline_rl.data.formats.source import Source
from offline_rl.data.formats.video import Video
from offline_rl.data.read_options import Limits, Place, Reading


def members(source: Source, found: list[Source]) -> list[Source]:
    """The files of the dataset that `source` describes, if it is a LeRobot dataset's description."""
    if source.path.parts[-2:] != ("meta", "info.json") or b'"codebase_version"' not in source.head(2**20):
        return []
    return [other for other in found if other.path.is_relative_to(source.path.parent.parent)]


def read(source: Source, parts: list[Source], reading: Reading) -> Iterator[Fragment]:
    info = json.loads(source.read(reading.limits))
    files = {part.path.relative_to(source.path.parent.parent).as_posix(): part for part in parts}
    features = info["features"]
    pictures = [name for name, feature in features.items() if feature["dtype"] in ("video", "image")]
    with contextlib.closing(_Videos(info, files, reading)) as videos:
        for fragment in _tables(files, reading):
            table = fragment.batch.without(*pictures)
            table = Batch({name: _shaped(x, features.get(name, {}).get("shape")) for name, x in table.items()})
            wanted = cameras.wanted(pictures, table, reading)
            absent = [name for name in wanted if not (_has_images(fragment.batch.get(name)) or videos.came_along)]
            if absent and "obs" not in reading.options.columns:
                message = f"it was copied without its videos or images, so these are left out: {', '.join(absent)}"
                reading.note(Place(source.name), "left out", message)
                wanted = [name for name in wanted if name not in absent]
            names = cameras.observed_names(wanted, table, reading)
            row_bytes = sum(math.prod(features[name]["shape"]) for name in wanted)
            rows = max(reading.part_bytes // row_bytes, 1) if wanted else table.count
            for part in (slice(start, start + rows) for start in range(0, table.count, rows)):
                batch = table.rows(part)
                for name in wanted:
                    if _has_images(fragment.batch.get(name)):
                        cells = fragment.batch[name]["bytes"][part]
                        batch[name] = np.stack([_image(cell, reading.limits) for cell in cells])
                    else:
                        batch[name] = videos.frames(name, batch)
                numbers = None if fragment.numbers is None else fragment.numbers[part]
                renamed = Batch({names.get(name, name): column for name, column in batch.items()})
                yield dataclasses.replace(fragment, batch=renamed, numbers=numbers)


def _tables(files: dict[str, Source], reading: Reading) -> Iterator[Fragment]:
    unmapped = copy.copy(reading)  # --map may name cameras, which the tables lack
    unmapped.options = dataclasses.replace(reading.options, columns={})
    for name, file in files.items():
        if name.startswith("data/") and name.endswith(".parquet"):
            yield from parquet.read(file, unmapped)


def _shaped(column: np.ndarray, shape: list[int] | None) -> np.ndarray:
    flattened = shape and len(shape) > 1 and isinstance(column, np.ndarray) and column.shape[1:] == (math.prod(shape),)
    return column.reshape(-1, *shape) if shape and flattened else column


def _has_images(column: Tree) -> bool:
    """Features of the kind `image` are PNG or JPEG files inside the table."""
    return isinstance(column, dict) and "bytes" in column and column["bytes"][0] is not None


def _image(data: bytes, limits: Limits) -> np.ndarray:
    from PIL import Image

    image = Image.open(io.BytesIO(data), formats=["PNG", "JPEG"])
    limits.check("unpacked_bytes", 4 * image.width * image.height, "the size of an image")
    return np.asarray(image.convert("RGB") if image.mode == "P" else image)


class _Videos:
    """Finds the frame of each row. One video of each camera is open at a time."""

    def __init__(self, info: dict[str, Any], files: dict[str, Source], reading: Reading) -> None:
        self.info, self.files, self.reading = info, files, reading
        self.came_along = bool(info.get("video_path")) and any(
            name.startswith("videos/") or name.endswith(".mp4") for name in files
        )
        self.opened: dict[str, Video] = {}
        self.episodes: dict[int, dict[str, Any]] = {}

    def frames(self, camera: str, rows: Batch) -> np.ndarray:
        tolerance, frames = 0.499 / self.info["fps"], []
        for episode, timestamp in zip(rows["episode_index"].ravel().tolist(), rows["timestamp"].ravel().tolist()):
            path, start, stop = self._place(camera, episode)
            if start + timestamp > stop - tolerance:  # the frame there is the next episode's
                raise DataError(
                    f"episode {episode} lasts {stop - start:.3f} s in the video {path}, but has a row at "
                    f"{timestamp:.3f} s. Copy or download it again, or leave this camera out with --map obs=..."
                )
            frames.append(self._video(camera, path).frame_at(start + timestamp, tolerance))
        return np.stack(frames)

    def _place(self, camera: str, episode: int) -> tuple[str, float, float]:
        """The episode's video, and the times between which it lies there."""
        template = self.info.get("video_path") or "videos"
        if "{file_index" not in template:  # version 2
            chunk = episode // self.info.get("chunks_size", 1000)
            return template.format(video_key=camera, episode_chunk=chunk, episode_index=episode), 0.0, math.inf
        self.episodes = self.episodes or dict(self._listed_episodes())
        if episode not in self.episodes:
            raise DataError(f"meta/episodes does not say where the video of episode {episode} is. Copy it again")
        chunk, file, start, stop = (
            self.episodes[episode][f"videos/{camera}/{key}"]
            for key in ("chunk_index", "file_index", "from_timestamp", "to_timestamp")
        )
        return template.format(video_key=camera, chunk_index=chunk, file_index=file), start, stop

    def _listed_episodes(self) -> Iterator[tuple[int, dict[str, Any]]]:
        for name, file in self.files.items():
            if name.startswith("meta/episodes/") and name.endswith(".parquet"):
                with parquet.open_tables(file, self.reading) as (schema, tables):
                    keys = [key for key in schema.names if key == "episode_index" or key.startswith("videos/")]
                    for table in tables:
                        yield from ((row["episode_index"], row) for row in table.select(keys).to_pylist())

    def _video(self, camera: str, path: str) -> Video:
        if path not in self.files:
            raise DataError(
                f"the video {path} is missing. Copy or download it, or leave this camera out with --map obs=..."
            )
        if camera in self.opened and self.opened[camera].name != self.files[path].name:
            self.opened.pop(camera).close()
        if camera not in self.opened:
            self.opened[camera] = Video(self.files[path], self.reading.limits)
        return self.opened[camera]

    def close(self) -> None:
        for video in self.opened.values():
            video.close()
