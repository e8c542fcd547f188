"""Running totals over chunks of a dataset."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from gymnasium.spaces import Space

from offline_rl.core.batch import Batch, extremes, tree_map
from offline_rl.core.errors import DataError
from offline_rl.data.episode_set import AnySet, EpisodeSet
from offline_rl.data.schema import layout
from offline_rl.data.schema.header import Header


class Tally:
    """Counts episodes as they pass, and works out the spaces of the whole."""

    def __init__(self) -> None:
        self.header: Header | None = None
        self.layout: layout.Layout = {}
        self.terminated = self.truncated = 0
        self._lengths: list[np.ndarray] = []
        self._returns: list[np.ndarray] = []
        self._extremes: list[Batch] = []

    def add(self, dataset: EpisodeSet) -> None:
        own, last = layout.layout_of(dataset.batch), dataset.last_rows
        try:
            self.layout = layout.widen(self.layout or own, own)
            self.header = self.header.merged(dataset.header) if self.header else dataset.header
        except DataError as error:
            raise DataError(f"The datasets do not fit together: {error}.") from None
        self.terminated += int(dataset["terminateds"][last].sum())
        self.truncated += int((dataset["truncateds"][last] & ~dataset["terminateds"][last]).sum())
        self._lengths.append(dataset.lengths)
        if "rewards" in dataset:
            self._returns.append(dataset.returns)
        if self.header.observation_space is None or self.header.action_space is None:
            columns = dataset.batch.select("obs", "new_obs", "actions")
            self._extremes.append(tree_map(extremes, columns))

    def counting(self, datasets: Iterable[AnySet]) -> Iterator[AnySet]:
        for dataset in datasets:
            self.add(dataset)
            yield dataset

    @property
    def lengths(self) -> np.ndarray:
        return np.concatenate(self._lengths)

    @property
    def returns(self) -> np.ndarray | None:
        return np.concatenate(self._returns) if self._returns else None

    @property
    def spaces(self) -> tuple[Space, Space]:
        spanned = EpisodeSet(layout.join(self._extremes) if self._extremes else Batch(), np.zeros(1), self.header)
        return spanned.observation_space, spanned.action_space

    def totals(self) -> dict[str, Any]:
        lengths, returns = self.lengths, self.returns
        return {
            "steps": int(lengths.sum()),
            "episodes": len(lengths),
            "return_mean": None if returns is None else float(returns.mean()),
        }
