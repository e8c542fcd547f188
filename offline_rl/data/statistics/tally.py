"""Running totals over chunks of a dataset."""

import collections
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from gymnasium.spaces import Space

from offline_rl.core import frames
from offline_rl.core.batch import Batch, extremes, tree_map
from offline_rl.core.errors import DataError
from offline_rl.core.tasks import text_of
from offline_rl.data.episode_set import AnySet, EpisodeSet
from offline_rl.data.schema import layout
from offline_rl.data.schema.header import Header


def first_tasks(dataset: EpisodeSet) -> list[str | None]:
    """The task of each episode's first step, or None where it has none.

    Args:
        dataset: The episodes.
    """
    if getattr(dataset.batch.get("task"), "ndim", 0) != 1:
        return [None] * dataset.episodes
    return list(map(text_of, dataset["task"][dataset.first_rows].tolist()))


def _deciding(column: np.ndarray) -> np.ndarray:
    """Two rows that give the same inferred space as all. That of a large picture does not depend on its values."""
    is_known = frames.is_large(column) and (column.dtype == np.uint8 or column.dtype.kind == "f")
    return np.asarray(column[np.zeros(2, int)]) if is_known else extremes(column)


class Tally:
    """Counts episodes as they pass, and works out the spaces of the whole."""

    def __init__(self) -> None:
        self.header: Header | None = None
        self.layout: layout.Layout = {}
        self.terminated = self.truncated = 0
        self.tasks: list[str | None] = []
        """Of each episode, that of its first step."""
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
        self.tasks += first_tasks(dataset)
        self._lengths.append(dataset.lengths)
        if "rewards" in dataset:
            self._returns.append(dataset.returns)
        if self.header.observation_space is None or self.header.action_space is None:
            own_extremes = tree_map(_deciding, dataset.batch.select("obs", "new_obs", "actions"))
            self._extremes = [tree_map(extremes, layout.join([*self._extremes, own_extremes]))]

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

    def by_task(self) -> list[dict[str, Any]]:
        """For each `task`, if any, its `episodes`, `steps`, `return_mean` and the `places` of its episodes."""
        places, lengths, returns = collections.defaultdict(list), self.lengths, self.returns
        for place, task in enumerate(self.tasks if any(self.tasks) else ()):
            places[task].append(place)
        return [
            {
                "task": task,
                "episodes": len(own),
                "steps": int(lengths[own].sum()),
                "return_mean": None if returns is None else float(returns[own].mean()),
                "places": own,
            }
            for task, own in sorted(places.items(), key=lambda item: (item[0] is None, item[0]))
        ]

    def totals(self) -> dict[str, Any]:
        lengths, returns = self.lengths, self.returns
        return {
            "steps": int(lengths.sum()),
            "episodes": len(lengths),
            "return_mean": None if returns is None else float(returns.mean()),
        }
