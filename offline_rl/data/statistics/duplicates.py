"""Knowing an episode when it comes again."""

import hashlib
import zlib
from collections.abc import Iterable, Iterator

import numpy as np

from offline_rl.core import frames
from offline_rl.core.batch import leaves
from offline_rl.data.checks import motion
from offline_rl.data.episode_set import EpisodeSet

_COMPARED_AS = {"f": np.float32, "i": np.int64}  # whichever format each copy came through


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
    """Then, as in a grid world, equal episodes are to be expected."""
    return not motion.is_real(dataset["obs"])
