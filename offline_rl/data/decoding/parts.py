"""Some of a fragment's rows. Its column of times may still be in Arrow."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from offline_rl.core.batch import tree_map
from offline_rl.data.decoding import arrow
from offline_rl.data.decoding.fragments import Fragment


def rows(fragment: Fragment, index: np.ndarray) -> Fragment:
    batch = tree_map(lambda x: x[index] if isinstance(x, np.ndarray) else x.take(arrow.wrap(index)), fragment.batch)
    numbers = None if fragment.numbers is None else fragment.numbers[index]
    return dataclasses.replace(
        fragment, batch=batch, numbers=numbers, starts_anew=fragment.starts_anew and not index[0]
    )


def of(fragment: Fragment, size: int) -> Iterator[Fragment]:
    """With at most `size` rows each. A fragment that is an episode stays whole."""
    count, size = fragment.batch.count, max(size, 1)
    if count <= size or fragment.is_episode:
        return iter([fragment])
    return (rows(fragment, np.arange(start, min(start + size, count))) for start in range(0, count, size))
