"""Finding the later steps of many rows' episodes at once, however the episodes are interleaved or written over."""

import itertools

import numpy as np

NO_ROW = -1


class EpisodeIndex:
    """A store's rows, sorted by when their episode began and then by time. Adding sorts only the open episodes anew."""

    def __init__(self, size: int) -> None:
        self._episode_of, self._position_of = np.zeros(size, np.int64), np.zeros(size, np.int64)
        # Rows that were written over keep their old positions until these two are full.
        self._rows, self._episodes = np.zeros(2 * size, np.int64), np.zeros(2 * size, np.int64)
        self._count, self._numbers = 0, itertools.count()

    def add(self, rows: np.ndarray, previous: np.ndarray) -> None:
        """Take in rows that were just written.

        Args:
            rows: Each episode's in the order of time.
            previous: The row before each in its episode, or `NO_ROW`.
        """
        breaks = np.flatnonzero(previous[1:] != rows[:-1]) + 1
        for part, before in zip(np.split(rows, breaks), previous[np.r_[0, breaks]].tolist()):
            self._episode_of[part] = next(self._numbers) if before == NO_ROW else self._episode_of[before]
        self._position_of[rows] = NO_ROW
        is_full = self._count + len(rows) > len(self._rows)
        start = 0 if is_full else int(self._ends(self._episode_of[rows].min()))
        moved = self._rows[start : self._count]
        rows = np.concatenate([moved[self._position_of[moved] == np.arange(start, self._count)], rows])
        rows = rows[np.argsort(self._episode_of[rows], kind="stable")]
        self._count = start + len(rows)
        self._rows[start : self._count], self._episodes[start : self._count] = rows, self._episode_of[rows]
        self._position_of[rows] = np.arange(start, self._count)

    def steps_left(self, rows: np.ndarray) -> np.ndarray:
        """How many stored steps follow each of `rows` in its episode."""
        return self._ends(self._episode_of[rows]) - 1 - self._position_of[rows]

    def ahead(self, rows: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """The rows that lie `offsets` steps after `rows`, where no offset exceeds `steps_left`."""
        return self._rows[self._position_of[rows] + offsets]

    def _ends(self, episodes: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._episodes[: self._count], episodes, "right")
