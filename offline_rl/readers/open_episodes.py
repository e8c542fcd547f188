"""What has to be remembered of episodes from one collected batch to the next."""

from typing import Any

import numpy as np


class OpenEpisodes:
    """One number of the type `dtype` for each episode id: a dict that is read and written for many ids at once."""

    def __init__(self, dtype: Any) -> None:
        self._ids, self._values = np.zeros(0, np.int64), np.zeros(0, dtype)

    def add(self, ids: np.ndarray, values: np.ndarray) -> None:
        """Remember the `values` of these `ids`, which it does not hold yet."""
        order = np.argsort(ids := np.concatenate([self._ids, ids]))
        self._ids, self._values = ids[order], np.concatenate([self._values, values])[order]

    def pop(self, ids: np.ndarray, default: float) -> np.ndarray:
        """Give and forget the values of these `ids`. One that it does not hold has the `default`."""
        if not len(self._ids):
            return np.full(len(ids), default)
        places = np.minimum(self._ids.searchsorted(ids), len(self._ids) - 1)
        is_held, stays = self._ids[places] == ids, np.ones(len(self._ids), bool)
        values = np.where(is_held, self._values[places], default)
        stays[places[is_held]] = False
        self._ids, self._values = self._ids[stays], self._values[stays]
        return values
