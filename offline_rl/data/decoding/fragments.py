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
    """Consecutive rows of a file, under the file's own column names.

    A format's `read` yields fragments where the file does not separate its episodes. They are then found from the
    ids, end flags or step numbers in the rows. A format of your own needs only the first three arguments.

    Args:
        batch: The rows, as one array per column.
        place: Where the rows lie, for error messages. With `numbers`, only its file and unit are used.
        numbers: The line or row number of each row in the file.
        is_episode: Whether the structure of the file makes these rows exactly one episode.
        header: The spaces and names that the file states. It is filled in from the `Facts` that `read` has yielded.
        is_ours: Whether this package wrote the rows, so that their names and dtypes need no interpretation.
        from_rllib: Whether RLlib wrote the rows, whose actions may then be normalised to [-1, 1].
        from_stable_baselines: Whether the rows are from a Stable-Baselines3 buffer, which normalises its actions.
        starts_anew: Whether the rows belong to another environment than those before them in the file.
        is_resampled: Whether the format has already applied `--every`, `--missing` and `--reward`.

    Example:
        ```python
        import numpy as np

        from offline_rl.data.formats import Fragment, Place

        rows = offline_rl.Batch(state=np.array([0.5, 0.7]), action=np.array([1, 0]), done=np.array([False, True]))
        fragment = Fragment(rows, Place("valve.log", "line"), np.array([2, 3]))
        ```
    """

    batch: Batch
    place: Place
    numbers: np.ndarray | None = None
    is_episode: bool = False
    header: Header = NO_HEADER
    is_ours: bool = False
    from_rllib: bool = False
    from_stable_baselines: bool = False
    starts_anew: bool = False
    is_resampled: bool = False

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
