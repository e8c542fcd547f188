"""LeRobot's folders: `meta/info.json`, the steps in Parquet under `data/`, and each camera's frames in videos."""

import collections
import contextlib
import copy
import dataclasses
import json
import math
from typing import Any

import numpy as np

from offline_rl.core.batch import Batch, Tree, take
from offline_rl.core.errors import DataError
from offline_rl.data.checks.formats import MISSING_CAMERAS, STATED_COUNTS
from offline_rl.data.decoding.pictures import cameras, encoded_pictures
from offline_rl.data.decoding.pictures.video import REMEDY, Video
from offline_rl.data.decoding.source import Source, folders
from offline_rl.data.formats import lerobot_features, lerobot_notes, lerobot_writing, parquet
from offline_rl.data.formats.base import Contents, Format
from offline_rl.data.read_options import Limits
from offline_rl.data.read_state import Place, Reading
from offline_rl.data.schema import column_names

Listed = dict[int, dict[str, Any]]
"""By its index, what `meta` says of each episode or task."""
Lengths = collections.Counter[int]
_MILLIMETRES = 1000


def _find_folders(found: list[Source], reading: Reading) -> list[Source]:
    named = (source for source in found if source.path.parts[-2:] == ("meta", "info.json"))
    return folders({x.path.parent.parent: x for x in named if b'"codebase_version"' in x.head(2**20)}, found)


def read(source: Source, reading: Reading) -> Contents:
    info, place, files = json.loads(source.read(reading.limits)), Place(source.name), source.files
    features, episodes, tasks = info["features"], _listed("episode", files, reading), _listed("task", files, reading)
    texts = {number: row.get("task", row.get("__index_level_0__")) for number, row in tasks.items()}
    texts = {number: text for number, text in texts.items() if text}  # LeRobot needs a task, so it may be blank
    notes = lerobot_notes.read(files, reading.limits)
    facts = dataclasses.replace(notes.facts, rate=float(info.get("fps") or 0) or None, tasks=texts)
    tables = {name: file for name, file in files.items() if name.startswith("data/") and name.endswith(".parquet")}
    known = ("meta/", "videos/", "images/", "README", "LICENSE")
    if others := [name for name in files if not (name in tables or name.startswith(known) or name.endswith(".mp4"))]:
        listed = ", ".join(others[:10]) + (", ..." if others[10:] else "")
        reading.note(place, f"beside {source.name}", f"these are not in LeRobot's layout, and are left out: {listed}")
    sound, lengths = _counted(list(tables.values()), reading)
    if len(sound) == len(tables):
        _check_counts(info, episodes, lengths, place, reading)
    pictures = [name for name, feature in features.items() if feature["dtype"] in ("video", "image")]
    unmapped = copy.copy(reading)  # --map may name cameras, which the tables lack
    unmapped.options = reading.options.replace(columns={})
    with contextlib.closing(_Videos(info, files, episodes, lengths, reading.limits)) as videos:
        for fragment in (fragment for file in sound for fragment in parquet.read(file, unmapped)):
            table = facts.with_tasks(fragment.batch.without(*pictures), reading)  # at once, since --map may name them
            table = Batch({name: _shaped(x, features.get(name, {}).get("shape")) for name, x in table.items()})
            table.update({name: table[name].reshape(-1, 1) for name in notes.vectors_of_one})
            wanted = cameras.wanted(pictures, table, reading)
            in_table = [name for name in wanted if encoded_pictures.are_in(fragment.batch.get(name))]
            absent = [name for name in wanted if not (name in in_table or videos.came_along)]
            if absent and "obs" not in reading.options.columns:
                reading.refuse(MISSING_CAMERAS, place, cameras=", ".join(absent))
                wanted = in_table
            names = _our_names(wanted, table, notes, reading)
            has_end_flags = bool(column_names.known(table, {}) & {"terminateds", "truncateds", "dones"})
            yield dataclasses.replace(
                facts,
                names=dataclasses.replace(facts.names, vectors=_entries(features, table, names)),
                metadata=facts.metadata | _metadata(info, {names.get(x, x): x for x in (*table, *wanted)}, reading),
                has_end_flags=has_end_flags,
            )
            row_bytes = sum(math.prod(features[name]["shape"]) for name in wanted)
            rows = max(reading.part_bytes // row_bytes, 1) if wanted else table.count
            for part in (slice(start, start + rows) for start in range(0, table.count, rows)):
                batch = table.rows(part)
                for name in wanted:
                    if name in in_table:
                        batch[name] = _images(take(fragment.batch[name], part), name, features[name], reading)
                    else:
                        batch[name] = videos.frames(name, batch)
                numbers = None if fragment.numbers is None else fragment.numbers[part]
                renamed = Batch({names.get(name, name): column for name, column in batch.items()})
                yield dataclasses.replace(fragment, batch=renamed, numbers=numbers)


def _listed(kind: str, files: dict[str, Source], reading: Reading) -> Listed:
    """From JSON Lines in version 2, and from Parquet in version 3."""
    rows = []
    for name, file in files.items():
        if name == f"meta/{kind}s.jsonl":
            rows += [json.loads(line) for line in file.read(reading.limits).splitlines() if line.strip()]
        elif name == f"meta/{kind}s.parquet" or (name.startswith(f"meta/{kind}s/") and name.endswith(".parquet")):
            with parquet.open_tables(file, reading) as (schema, tables):
                keys = [key for key in schema.names if not key.startswith("stats/")]
                rows += [row for table in tables for row in table.select(keys).to_pylist()]
    return {row[f"{kind}_index"]: row for row in rows}


def _counted(tables: list[Source], reading: Reading) -> tuple[list[Source], Lengths]:
    """The tables that can be opened, and the rows of each episode, counted before any video is decoded."""
    sound, lengths = [], Lengths()
    for file in tables:
        try:
            with parquet.open_tables(file, reading, ["episode_index"]) as (schema, parts):
                for part in parts if "episode_index" in schema.names else ():
                    lengths.update(np.ravel(part["episode_index"].to_pylist()).tolist())
            sound.append(file)
        except DataError as error:
            reading.damage(Place(file.name), str(error).replace(file.name, "it"))
    return sound, lengths


def _check_counts(info: dict[str, Any], episodes: Listed, lengths: Lengths, place: Place, reading: Reading) -> None:
    stated = {number: row["length"] for number, row in episodes.items() if "length" in row}
    count, frames = info.get("total_episodes") or len(stated), info.get("total_frames")
    if len(lengths) < count or (stated and len(lengths) != len(stated)):
        total = count if len(lengths) < count else len(stated)
        reading.refuse(STATED_COUNTS, place, listed=f"{total:,} episodes", found=f"{len(lengths):,}")
    elif wrong := [number for number, length in stated.items() if lengths[number] != length]:
        listed = f"{stated[wrong[0]]:,} rows for episode {wrong[0]}"
        reading.refuse(STATED_COUNTS, place, listed=listed, found=f"{lengths[wrong[0]]:,}")
    elif frames and not stated and lengths.total() != frames:
        reading.refuse(STATED_COUNTS, place, listed=f"{frames:,} rows", found=f"{lengths.total():,}")


def _our_names(wanted: list[str], table: Batch, notes: lerobot_notes.Notes, reading: Reading) -> dict[str, str]:
    names, mapping = cameras.observed_names(wanted, table, reading), reading.options.columns
    if notes.whole_observation in wanted and not any(key.partition(".")[0] == "obs" for key in mapping):
        names = {str(notes.whole_observation): "obs"}
    if "intervened" not in table and "intervention" not in str(mapping) and "intervened" not in mapping:
        names["intervention"] = "intervened"
    return names


def _metadata(info: dict[str, Any], spellings: dict[str, str], reading: Reading) -> dict[str, Any]:
    """What writing it back needs. `spellings` has each feature that is read, by the name under which it is yielded."""
    features = {name: feature for name, feature in info["features"].items() if name in spellings.values()}
    pictures = {name: feature for name, feature in features.items() if feature["dtype"] in ("video", "image")}
    depths = [x for x in pictures.values() if _settings(x).get("is_depth_map")]
    are_measured = all(x["dtype"] == "image" or "depth_max" in _settings(x) for x in depths)
    extras = column_names.recipes(spellings, {}).keys() - column_names.ALIASES.keys()
    entries = {name: _flattened(feature.get("names")) for name, feature in features.items() if name in extras}
    stated = {
        lerobot_features.ENTRIES: {name: own for name, own in entries.items() if len(own) > 1},
        lerobot_features.ROBOT_TYPE: info.get("robot_type"),
        lerobot_features.RENAMED: lerobot_features.renamed(spellings, list(pictures), reading.options.columns),
        lerobot_features.IN_MILLIMETRES: bool(depths) and are_measured,
    }
    return {key: value for key, value in stated.items() if value}


def _entries(features: dict[str, Any], table: Batch, renamed: dict[str, str]) -> dict[str, tuple[str, ...]]:
    vectors = {}
    for name, column in table.items():
        entries = _flattened(features.get(name, {}).get("names"))
        if entries and np.shape(column)[1:] == (len(set(entries)),) == (len(entries),):  # otherwise they name axes
            vectors[renamed.get(name, name)] = tuple(entries)
    return vectors


def _flattened(names: Any) -> list[str]:
    """A list, groups such as `{"motors": [...]}`, or each name with its position."""
    if isinstance(names, dict) and all(isinstance(position, int) for position in names.values()):
        return sorted(names, key=names.__getitem__)
    if isinstance(names, dict):
        listed = [(group, name) for group, members in names.items() for name in _flattened(members)]
        are_distinct = len({name for _, name in listed}) == len(listed)
        return [name if are_distinct else f"{group}.{name}" for group, name in listed]
    if isinstance(names, list):
        return [name for member in names for name in _flattened(member)]
    return [] if names is None else [str(names)]


def _shaped(column: np.ndarray, shape: list[int] | None) -> np.ndarray:
    flattened = shape and len(shape) > 1 and isinstance(column, np.ndarray) and column.shape[1:] == (math.prod(shape),)
    return column.reshape(-1, *shape) if shape and flattened else column


def _settings(feature: dict[str, Any]) -> dict[str, Any]:
    """Of a camera. Versions differ in where they keep them, and in a prefix."""
    stated = (feature.get("video_info") or {}) | (feature.get("info") or {})
    return {key.removeprefix("video."): value for key, value in stated.items()}


def _images(column: Tree, name: str, feature: dict[str, Any], reading: Reading) -> np.ndarray:
    images, settings = encoded_pictures.decoded(column, reading.limits, name), _settings(feature)
    if not settings.get("is_depth_map") or images.ndim != 3 or images.dtype == np.uint8:
        return images
    is_in_metres = settings.get("depth_unit", "m" if images.dtype.kind == "f" else "mm") == "m"
    return images[..., None].astype(np.float32) * (_MILLIMETRES if is_in_metres else 1)


def _depths(codes: np.ndarray, bits: int, settings: dict[str, Any]) -> np.ndarray:
    """In millimetres. The codes are evenly spaced between two depths in metres, or between their logarithms."""
    if not {"depth_min", "depth_max"} <= settings.keys():
        return codes.astype(np.float32)
    low, high, shift = settings["depth_min"], settings["depth_max"], settings.get("shift", 3.5)
    if settings.get("use_log", True):
        metres = np.geomspace(low + shift, high + shift, 2**bits) - shift
    else:
        metres = np.linspace(low, high, 2**bits)
    return (_MILLIMETRES * metres).astype(np.float32)[codes]


class _Videos:
    """Finds the frame of each row. One video of each camera is open at a time."""

    def __init__(
        self, info: dict[str, Any], files: dict[str, Source], episodes: Listed, lengths: Lengths, limits: Limits
    ) -> None:
        self.info, self.files, self.episodes, self.lengths, self.limits = info, files, episodes, lengths, limits
        self.came_along = info.get("video_path") and any(x.startswith("videos/") or x.endswith(".mp4") for x in files)
        self.opened: dict[str, Video] = {}

    def frames(self, camera: str, rows: Batch) -> np.ndarray:
        tolerance, settings, frames = 0.499 / self.info["fps"], _settings(self.info["features"][camera]), []
        columns = rows["episode_index"], rows["timestamp"], rows.get("frame_index", np.full(rows.count, -1))
        for episode, timestamp, step in zip(*(column.ravel().tolist() for column in columns)):
            path, start, stop = self._place(camera, episode)
            video, time = self._video(camera, path, bool(settings.get("is_depth_map"))), start + timestamp
            first, end = np.searchsorted(video.times, [start - tolerance, stop - tolerance])
            if 0 <= step < end - first == self.lengths[episode]:  # a frame per row, whatever the robot's clock said
                time = video.times[first + int(step)]
            elif time > stop - tolerance:  # the frame there is the next episode's
                raise DataError(
                    f"episode {episode} lasts {stop - start:.3f} s in the video {path}, but has a row at "
                    f"{timestamp:.3f} s. {REMEDY}"
                )
            frames.append(video.frame_at(time, tolerance))
        return _depths(np.stack(frames), video.bits, settings) if video.has_depth_codes else np.stack(frames)

    def _place(self, camera: str, episode: int) -> tuple[str, float, float]:
        """The episode's video, and the times between which it lies there."""
        template = self.info.get("video_path") or "videos"
        if "{file_index" not in template:  # version 2
            chunk = episode // self.info.get("chunks_size", 1000)
            return template.format(video_key=camera, episode_chunk=chunk, episode_index=episode), 0.0, math.inf
        if episode not in self.episodes:
            raise DataError(f"meta/episodes does not say where the video of episode {episode} is. Copy it again")
        keys = ("chunk_index", "file_index", "from_timestamp", "to_timestamp")
        chunk, file, start, stop = (self.episodes[episode][f"videos/{camera}/{key}"] for key in keys)
        return template.format(video_key=camera, chunk_index=chunk, file_index=file), start, stop

    def _video(self, camera: str, path: str, is_depth: bool) -> Video:
        if path not in self.files:
            raise DataError(f"the video {path} is missing. {REMEDY}")
        if camera in self.opened and self.opened[camera].name != self.files[path].name:
            self.opened.pop(camera).close()
        if camera not in self.opened:
            self.opened[camera] = Video(self.files[path], self.limits, is_depth)
        return self.opened[camera]

    def close(self) -> None:
        for video in self.opened.values():
            video.close()


FORMAT = Format(
    "lerobot",
    read,
    find_folders=_find_folders,
    write=lerobot_writing.write,
    written_files=lerobot_writing.FILES,
    is_ours=lerobot_notes.is_ours,
    takes_frames=True,
)
