"""The bootstrap over episodes."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from offline_rl.data.dataset import Dataset

_BLOCK = 2**20  # numbers in one block of resamples


@dataclass(frozen=True)
class Bootstrap:
    logs: Dataset
    seed: int

    def blocks(self, resamples: int) -> Iterator[np.ndarray]:
        """Arrays `[few, episodes]` of how often each resample holds each episode. The logs themselves come first."""
        episodes, rng = self.logs.episodes, np.random.default_rng(self.seed)
        size = max(1, _BLOCK // max(episodes, int(self.logs.lengths.max())))
        yield np.ones((1, episodes))
        for done in range(0, resamples, size):
            yield rng.multinomial(episodes, np.full(episodes, 1 / episodes), min(size, resamples - done)).astype(float)


def interval(values: np.ndarray) -> tuple[float, float]:
    """At 95%, from one value for the logs followed by one for each resample."""
    low, high = np.percentile(values[1:], [2.5, 97.5])
    return float(low), float(high)
