"""What a format's reader gives: rows as the file has them, not yet named our way or grouped into episodes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from offline_rl.core.batch import Batch, Tree, named_leaves, tree_map
from offline_rl.core.errors import DataError
from offline_rl.data.decoding import arrow
from offline_rl.data.read_state import Place
from offline_rl.data.schema.header import Header

NO_HEADER = Header()
CUT = "$cut"
"""Marks the rows at which reading truncates a log, where the file itself does not mark time limits."""


@dataclass
class Fragment:
    batch: Batch
    place: Place
    """Of the whole fragment, or with `numbers` of its first row."""
    numbers: np.ndarray | None = None
    """Each row's own line or row number, where rows have one."""
    is_episode: bool = False
    """Whether the file's structure makes this exactly one episode."""
    header: Header = NO_HEADER
    is_ours: bool = False
    """Written by this package, so that names and dtypes stand as they are."""
    from_rllib: bool = False
    from_stable_baselines: bool = False
    starts_anew: bool = False
    """Whether its rows are another environment's than those before it in the file."""
    is_resampled: bool = False
    """Whether its reader has made the steps itself, and applied `--every`, `--missing` and `--reward`."""

    def place_of(self, row: int) -> Place:
        return self.place if self.numbers is None else self.place._replace(number=int(self.numbers[row]))

    def rows(self, index: np.ndarray) -> "Fragment":
        """Its column of times may still be in Arrow."""
        batch = tree_map(lambda x: x[index] if hasattr(x, "dtype") else x.take(arrow.wrap(index)), self.batch)
        numbers = None if self.numbers is None else self.numbers[index]
        return replace(self, batch=batch, numbers=numbers, starts_anew=self.starts_anew and not index[0])

    def parts(self, size: int) -> Iterator["Fragment"]:
        """With at most `size` rows each. An episode stays whole."""
        count, size = self.batch.count, max(size, 1)
        if count <= size or self.is_episode:
            return iter([self])
        return (self.rows(np.arange(start, min(start + size, count))) for start in range(0, count, size))


class BadRows(DataError):
    """Some rows of a column cannot be read. Whoever knows where they lie adds the place."""

    def __init__(self, messages: dict[int, str]) -> None:
        super().__init__(next(iter(messages.values())))
        self.messages = messages


def check_lengths(batch: Batch) -> None:
    lengths = {}
    for name, leaf in named_leaves(batch):
        if not np.ndim(leaf):
            raise DataError(f"{name} is a single value, where a list with one for each step should be")
        lengths[name] = len(leaf)
    usual = max(set(lengths.values()), key=list(lengths.values()).count, default=0)
    for name, length in lengths.items():
        if length != usual:
            raise DataError(f"the columns are ragged: {name} has {length} rows, and the others {usual}")


def nested(arrays: dict[str, Tree]) -> Batch:
    """The inverse of naming with `/`."""
    root: dict[str, Tree] = {}
    for path, array in arrays.items():
        *groups, name = path.split("/")
        group = root
        for key in groups:
            group = group.setdefault(key, {})
        group[name] = array
    return Batch(root)
