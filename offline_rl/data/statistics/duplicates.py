"""Knowing an episode when it comes again."""

import collections
import hashlib
import zlib
from collections.abc import Iterable, Iterator

import numpy as np

from offline_rl.core import frames
from offline_rl.core.batch import leaves
from offline_rl.data.checks import motion
from offline_rl.data.episode_set import EpisodeSet

_COMPARED_AS = {"f": np.float32, "i": np.int64}  # whichever format each copy came through
_FAMILIAR_SHARE = 0.05
_MOST_COPIES, _SHORT = 4, 10


def fingerprints(dataset: EpisodeSet) -> Iterator[bytes]:
    """Of each episode's observations, actions and rewards."""
    compared = leaves(dataset.batch.select("obs", "actions", "rewards"))
    with np.errstate(over="ignore"):
        columns = [_digests(x) if frames.is_large(x) else _comparable(x) for x in compared]
    for start, stop in zip(dataset.first_rows, dataset.offsets[1:]):
        yield hashlib.blake2b(b"".join(x[start:stop].tobytes() for x in columns), digest_size=16).digest()


def _comparable(column: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(column, _COMPARED_AS.get(column.dtype.kind))


def _digests(pictures: np.ndarray) -> np.ndarray:
    """A checksum for each frame, so that the frames need not be held."""
    return np.array([zlib.crc32(_comparable(frame).data) for frame in pictures], np.uint32)


def originals(datasets: Iterable[EpisodeSet]) -> np.ndarray:
    """For each episode, which of the distinct ones it is. Those that are equal by chance count as distinct."""
    numbers: dict[object, int] = {}
    chunks = ([object() for _ in x.lengths] if has_few_states(x) else fingerprints(x) for x in datasets)
    return np.array([numbers.setdefault(key, len(numbers)) for keys in chunks for key in keys])


def has_few_states(dataset: EpisodeSet) -> bool:
    """Then, as in a grid world or a log of offers, equal episodes are to be expected."""
    if not motion.is_real(dataset["obs"]):
        return True
    offsets = dataset.offsets[dataset.offsets <= motion.SAMPLE]
    if len(offsets) < 3 or any(leaf.ndim > 2 for leaf in leaves(dataset["obs"])):
        return False
    sample = dataset.batch.select("obs", "actions", "rewards").rows(slice(offsets[-1]))
    return _states_recur(EpisodeSet(sample, offsets))


def _states_recur(dataset: EpisodeSet) -> bool:
    """Floats may have few values too, as labels and price levels do. Copying a file is no such recurrence."""
    distinct = dict(zip(fingerprints(dataset), zip(dataset.first_rows, dataset.offsets[1:]))).values()
    if dataset.episodes > _MOST_COPIES * len(distinct) and dataset.steps < _SHORT * dataset.episodes:
        return True
    rows = np.hstack([leaf.reshape(len(leaf), -1) for leaf in leaves(dataset["obs"])], dtype=np.float64)
    visited = [set(map(bytes, rows[start:stop])) for start, stop in distinct]
    visitors = collections.Counter(state for states in visited for state in states)
    # An episode is familiar if different ones visit all of its states. A fixed first state is not enough.
    familiar = sum(all(visitors[state] > 1 for state in states) for states in visited)
    return familiar >= max(2, _FAMILIAR_SHARE * len(visited))
