"""Demonstrations that are too large for memory, kept in a temporary file and read back in random pools."""

import copy
import dataclasses
from collections.abc import Iterable, Iterator

import numpy as np

from offline_rl.core.batch import Batch, Tree
from offline_rl.core.frames import Pickles
from offline_rl.core.scratch import ScratchFile
from offline_rl.data.dataset import Dataset
from offline_rl.data.demos.stored_frames import bytes_in_memory
from offline_rl.data.episode_set import choose_episodes
from offline_rl.data.schema import layout
from offline_rl.data.statistics.tally import Tally

_PIECES_PER_POOL = 256  # at least, so that a pool of long episodes still mixes many of them
_PIECE = np.dtype([("episode", np.int64), ("offset", np.int64), ("size", np.int64), ("steps", np.int64)])


class Spool:
    """Answers the questions that training asks of a `Dataset`. Its columns are those of one random pool."""

    def __init__(self, datasets: Iterable[Dataset], budget: int) -> None:
        self.budget, self._file, self._pickles = budget, ScratchFile(), Pickles()
        tally, pieces, episode = Tally(), [], 0
        # Pickle is safe here: only this process's own arrays go in, and the file has no name to reach it by.
        file = self._file.file
        for dataset in tally.counting(datasets):
            length = max(budget * dataset.steps // (_PIECES_PER_POOL * bytes_in_memory(dataset.batch)), 8)
            found = []
            for start, stop in zip(dataset.first_rows.tolist(), dataset.offsets[1:].tolist()):
                for first in range(start, stop, length):
                    piece = dataset.batch.rows(slice(first, min(first + length, stop)))
                    found.append((episode, file.tell(), file.write(self._pickles.dumps(piece)), piece.count))
                episode += 1
            pieces.append(np.array(found, _PIECE))
        file.flush()
        assert tally.header
        self._pieces, self._returns = np.concatenate(pieces), tally.returns
        self.observation_space, self.action_space = tally.spaces
        self.env_id, self.names = tally.header.env_id, tally.header.names
        self.header = dataclasses.replace(
            tally.header, observation_space=self.observation_space, action_space=self.action_space
        )
        self.columns = list(tally.layout)

    @property
    def steps(self) -> int:
        return int(self._pieces["steps"].sum())

    @property
    def episodes(self) -> int:
        return len(np.unique(self._pieces["episode"]))

    @property
    def returns(self) -> np.ndarray:
        assert self._returns is not None
        return self._returns[np.unique(self._pieces["episode"])]

    @property
    def return_mean(self) -> float | None:
        return None if self._returns is None else float(self.returns.mean())

    def __contains__(self, column: object) -> bool:
        return column in self.columns

    def __getitem__(self, column: str) -> Tree:
        """A random sample of a column, enough for statistics."""
        return next(self.pools(np.random.default_rng(0)))[column]

    def select(self, episodes: np.ndarray) -> "Spool":
        part = copy.copy(self)
        part._pieces = self._pieces[np.isin(self._pieces["episode"], np.unique(self._pieces["episode"])[episodes])]
        return part

    def split(self, fraction: float, seed: int = 0) -> tuple["Spool", "Spool"]:
        held_out = choose_episodes(self.episodes, fraction, seed)
        return self.select(~held_out), self.select(held_out)

    def pools(self, rng: np.random.Generator | None = None, whole_episodes: bool = False) -> Iterator[Dataset]:
        """Every step once, in datasets within the budget: in order, or with `rng` each a random sample."""
        pieces = self._pieces
        units = np.unique(pieces["episode"], return_inverse=True)[1] if whole_episodes else np.arange(len(pieces))
        if rng is not None:
            units = rng.permutation(units[-1] + 1)[units]
            order = np.argsort(units, kind="stable")
            pieces, units = pieces[order], units[order]
        before = pieces["size"].cumsum() - pieces["size"]
        total = int(pieces["size"].sum())
        pool_bytes = total / -(-total // self.budget)  # equal pools, so that the last is no small one
        pool_of = before[np.searchsorted(units, units)] // pool_bytes
        for part in np.split(np.arange(len(pieces)), np.flatnonzero(np.diff(pool_of)) + 1):
            starts = np.flatnonzero(np.diff(units[part], prepend=-1))
            offsets = np.append(0, pieces["steps"][part].cumsum())
            yield Dataset(self._read(pieces[part]), np.append(offsets[starts], offsets[-1]), self.header)

    def _read(self, pieces: np.ndarray) -> Batch:
        stored = (self._file.read(offset, size) for _, offset, size, _ in pieces.tolist())
        return layout.join(list(map(self._pickles.loads, stored)))
