"""States and actions as signals over time, with the noise and the range that tell motion from rest in any units."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from offline_rl.core import frames
from offline_rl.core.batch import Batch, leaves, named_leaves, take
from offline_rl.data.episode_set import EpisodeSet
from offline_rl.data.schema import layout
from offline_rl.data.statistics.entries import Entry, entries_of, is_camera, is_vector

SHORTEST = 5
"""An episode of fewer steps shows neither rest nor motion."""
POOL_SIZE = 4_000_000
"""Numbers enough to tell what is usual."""
_SAMPLE = 5000
_CELLS, _SAMPLES_PER_CELL = 12, 4
_MEDIAN_BEND = 0.6745 * 6**0.5  # of white noise: the median size of its second differences, in standard deviations


@dataclasses.dataclass
class Signals:
    """Whole episodes, each of at least `SHORTEST` steps."""

    entries: list[Entry]
    """Those of the observation, and then those of the action."""
    dtypes: list[np.dtype]
    values: np.ndarray
    """`[entries, steps]`."""
    final_values: np.ndarray
    """`[entries, episodes]`: the final observation, and the last action once more."""
    lengths: np.ndarray
    numbers: np.ndarray
    """Of the episodes, by their place in the data."""
    thumbnails: dict[str, np.ndarray]
    """Of each camera, `[steps, cells]`."""
    columns: Batch
    """Whatever else the caller wants to know of each step."""

    @functools.cached_property
    def offsets(self) -> np.ndarray:
        return np.append(0, self.lengths.cumsum())

    @functools.cached_property
    def is_action(self) -> np.ndarray:
        return np.array([entry.path.startswith("actions") for entry in self.entries], bool)

    @functools.cached_property
    def is_discrete(self) -> np.ndarray:
        """Whether an entry is the number of a choice or a state, in which every change counts."""
        return np.array([kind.kind != "f" and not x.position for x, kind in zip(self.entries, self.dtypes)], bool)

    @functools.cached_property
    def ranges(self) -> np.ndarray:
        """`[entries, episodes]`: from the least value to the greatest."""
        starts = self.offsets[:-1]
        highest = np.maximum(np.maximum.reduceat(self.values, starts, axis=1), self.final_values)
        return highest - np.minimum(np.minimum.reduceat(self.values, starts, axis=1), self.final_values)

    @functools.cached_property
    def usual_range(self) -> np.ndarray:
        """Of each entry, in an episode that makes good use of it."""
        return np.quantile(self.ranges, 0.75, axis=1, method="higher")

    @functools.cached_property
    def noise(self) -> np.ndarray:
        """The standard deviation of each entry at rest."""
        values, offsets = self.values, self.offsets
        inner = np.delete(np.arange(offsets[-1]), np.r_[offsets[:-1], offsets[1:] - 1])
        rows, reach = inner[:: len(inner) // _SAMPLE + 1], np.arange(1, min(self.lengths.min() - 1, 7))
        heads, tails = (offsets[:-1, None] + reach).ravel(), (offsets[1:, None] - 1 - reach).ravel()

        def jitter(at: np.ndarray) -> np.ndarray:
            """Smooth motion hardly shows in second differences."""
            return np.median(np.abs(values[:, at - 1] - 2 * values[:, at] + values[:, at + 1]), axis=1) / _MEDIAN_BEND

        # Jerky motion looks like noise, but then the ends are quieter. They give few samples, hence the margin.
        noise = np.minimum(jitter(rows), 3 * np.minimum(jitter(heads[:_SAMPLE]), jitter(tails[:_SAMPLE])))
        # An encoder that stands between two counts flickers too seldom for a median.
        before, after = values[:, rows] - values[:, rows - 1], values[:, rows + 1] - values[:, rows]
        changes, flickers = (before != 0).sum(axis=1), ((before != 0) & (after == -before)).sum(axis=1)
        count = np.abs(before).sum(axis=1) / changes.clip(min=1)
        noise = np.where((flickers > 2) & (4 * flickers > changes), np.maximum(noise, count / 3), noise)
        # Where nothing rises above its jitter, as under random commands, the jitter is the signal.
        rises = (self.usual_range > 12 * noise) & (changes / len(rows) > np.minimum(5 / self.lengths.mean(), 0.5))
        is_noise = np.where(self.is_action, rises[self.is_action].any(), rises[~self.is_action].any())
        rounding = 2e-7 * np.abs(values[:, rows]).max(axis=1) * (values.dtype == np.float32)
        return np.maximum(noise * is_noise, rounding)

    def tolerance(self, deviations: float, share: float) -> np.ndarray:
        """The change in each entry that is too small to count.

        Args:
            deviations: It is at least so many times the entry's noise.
            share: It is at least this share of the entry's usual range.

        Returns:
            One number for each entry, in its units.
        """
        return np.maximum(deviations * self.noise, share * self.usual_range) * ~self.is_discrete

    @functools.cached_property
    def moves(self) -> np.ndarray:
        """`[entries, episodes]`: whether an entry goes anywhere."""
        return self.ranges > self.tolerance(9, 0.005)[:, None]

    def with_cameras_as_entries(self) -> "Signals":
        """For data whose motion only the cameras show. Each cell of a thumbnail becomes an entry."""
        cells = [Entry(path, (i,), None) for path, x in self.thumbnails.items() for i in range(x.shape[1])]
        seen = np.concatenate([np.zeros((0, self.offsets[-1]), np.float32), *(x.T for x in self.thumbnails.values())])
        return dataclasses.replace(
            self,
            entries=cells + self.entries,
            dtypes=[seen.dtype] * len(cells) + self.dtypes,
            values=np.concatenate([seen, self.values]),
            final_values=np.concatenate([seen[:, self.offsets[1:] - 1], self.final_values]),
            thumbnails={},
        )


def signals_of(dataset: EpisodeSet, first_number: int, columns: Mapping[str, np.ndarray]) -> Signals | None:
    """The signals of a chunk's episodes. Short ones, and those with values that are not finite, are left out.

    Args:
        dataset: The chunk.
        first_number: The place of its first episode in the data.
        columns: Other columns to keep with the steps.

    Returns:
        None if no episode is left.
    """
    is_kept = dataset.lengths >= SHORTEST
    if not is_kept.any():
        return None
    named = [*named_leaves(dataset["obs"], "obs"), *named_leaves(dataset["actions"], "actions")]
    finals = leaves(take((dataset["new_obs"], dataset["actions"]), dataset.last_rows))
    vectors = {path: (column, final) for (path, column), final in zip(named, finals) if is_vector(column)}
    entries = [entry for path, (column, _) in vectors.items() for entry in entries_of(path, column, dataset.names)]
    values = _by_entry([column for column, _ in vectors.values()], dataset.steps)
    final_values = _by_entry([final for _, final in vectors.values()], dataset.episodes)
    is_kept &= np.logical_and.reduceat(np.isfinite(values).all(axis=0), dataset.first_rows)
    is_kept &= np.isfinite(final_values).all(axis=0)
    rows = slice(None) if is_kept.all() else dataset.rows_of(np.flatnonzero(is_kept))
    if not is_kept.any():
        return None
    return Signals(
        entries,
        [vectors[entry.path][0].dtype for entry in entries],
        values[:, rows],
        final_values[:, is_kept],
        dataset.lengths[is_kept],
        first_number + np.flatnonzero(is_kept),
        {path: frames.by_pieces(_thumbnails, x)[rows] for path, x in named if path[:3] == "obs" and is_camera(x)},
        Batch({name: column[rows].copy() for name, column in columns.items()}),
    )


def pooled(chunks: Iterable[Signals | None]) -> Iterator[Signals]:
    """Joins the signals of consecutive chunks, since a chunk with cameras may hold a single episode.

    Args:
        chunks: What `signals_of` gave.

    Returns:
        Pools of `POOL_SIZE` numbers or more, unless the data has fewer.
    """
    held, size, boundary = list[Signals](), 0, 0
    for chunk in filter(None, chunks):
        if held and _shape(chunk) != _shape(held[0]):
            yield _joined(held)
            held, size, boundary = [], 0, 0
        held.append(chunk)
        size += chunk.values.size + sum(x.size for x in chunk.thumbnails.values())
        if size >= POOL_SIZE:  # a full pool waits for the next, so that a small remainder can still join it
            if boundary:
                yield _joined(held[:boundary])
            held = held[boundary:]
            size, boundary = 0, len(held)
    if held:
        yield _joined(held)


def _shape(signals: Signals) -> Any:
    return signals.entries, list(signals.columns), {path: x.shape[1] for path, x in signals.thumbnails.items()}


def _joined(parts: Sequence[Signals]) -> Signals:
    if len(parts) == 1:
        return parts[0]
    return dataclasses.replace(
        parts[0],
        values=np.concatenate([part.values for part in parts], axis=1),
        final_values=np.concatenate([part.final_values for part in parts], axis=1),
        lengths=np.concatenate([part.lengths for part in parts]),
        numbers=np.concatenate([part.numbers for part in parts]),
        thumbnails={path: np.concatenate([part.thumbnails[path] for part in parts]) for path in parts[0].thumbnails},
        columns=layout.join([part.columns for part in parts]),
    )


def _by_entry(columns: list[np.ndarray], rows: int) -> np.ndarray:
    flat = [np.zeros((rows, 0), np.float32), *(column.reshape(rows, -1) for column in columns)]
    values = np.empty((sum(x.shape[1] for x in flat), rows), np.result_type(*flat))
    for start in range(0, rows, 2048):  # transposing is several times faster within the cache
        np.concatenate([x[start : start + 2048].T for x in flat], out=values[:, start : start + 2048])
    return values


def _thumbnails(pictures: np.ndarray) -> np.ndarray:
    """The mean brightness of each cell of a grid, from evenly spread pixels."""
    down, across = sorted(np.argsort(pictures.shape[1:], kind="stable")[-2:] + 1)
    pictures = np.moveaxis(pictures, (down, across), (1, 2))
    rows, columns = (np.linspace(0, side - 1, _CELLS * _SAMPLES_PER_CELL).astype(int) for side in pictures.shape[1:3])
    pixels = pictures.take(rows, 1).take(columns, 2).reshape(len(pictures), _CELLS, _SAMPLES_PER_CELL, _CELLS, -1)
    sums = pixels.sum(axis=2, dtype=np.float32).sum(axis=3).reshape(len(pictures), -1)
    return np.nan_to_num(sums / (_SAMPLES_PER_CELL * pixels.shape[-1]), posinf=0, neginf=0)
