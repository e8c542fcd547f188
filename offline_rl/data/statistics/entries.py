"""The single numbers of a column, by the names under which messages, formulas and plots know them."""

import re
from typing import Any, NamedTuple

import numpy as np

from offline_rl.core.names import Names
from offline_rl.data.schema.layout import leaf_of

_MOST_ENTRIES = 1000


class Entry(NamedTuple):
    """One number of each step."""

    path: str
    """Of its array, such as `obs.state`."""
    position: tuple[int, ...]
    name: str | None
    """What the file calls it."""

    def __str__(self) -> str:
        return f"{self.path}{list(self.position) or ''}" + (f" ({self.name})" if self.name else "")


def entries_of(path: str, column: Any, names: Names) -> list[Entry]:
    """The entries of one array, in the order of `column.reshape(len(column), -1)`.

    Args:
        path: The array's place in a batch, such as `obs.state`.
        column: The array, with one row for each step.
        names: The dataset's names.

    Returns:
        One `Entry` for each number of a row.
    """
    positions, own = list(np.ndindex(column.shape[1:])), re.sub("^new_obs", "obs", path)
    listed = {"obs": names.obs, "actions": names.actions}.get(own) or names.vectors.get(own, ())
    within = {f"{vector}[{i}]": name for vector, members in names.vectors.items() for i, name in enumerate(members)}
    known = [within.get(name, name) for name in listed] if len(listed) == len(positions) else [None] * len(positions)
    return [Entry(path, position, name) for position, name in zip(positions, known)]


def is_camera(column: Any) -> bool:
    """Whether the rows of an array are pictures.

    Args:
        column: The array, with one row for each step.
    """
    return column.ndim > 2 and leaf_of(column).is_picture


def is_vector(column: Any) -> bool:
    """Whether the rows of an array are numbers, few enough to be looked at one by one.

    Args:
        column: The array, with one row for each step.
    """
    return column.dtype != object and not is_camera(column) and 0 < column.size <= _MOST_ENTRIES * len(column)
