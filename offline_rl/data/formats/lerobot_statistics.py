"""The statistics by which LeRobot's policies normalise a feature: of each episode, and of the whole dataset."""

import math

import numpy as np

_QUANTILES = {f"q{percent:02d}": percent / 100 for percent in (1, 10, 50, 90, 99)}
_MOST_NUMBERS = 2**21
"""Of a feature, from which its quantiles are taken."""
_PIXELS_PER_EPISODE = 20_000


def pixels(pictures: np.ndarray, steps: int, random: np.random.Generator) -> np.ndarray:
    """A sample of `[N, ..., channels]`, a part of an episode of `steps`. Each pixel is `[channels, 1, 1]`."""
    flat = pictures.reshape(-1, pictures.shape[-1])
    return flat[random.integers(len(flat), size=math.ceil(_PIXELS_PER_EPISODE * len(pictures) / steps)), :, None, None]


class Statistics:
    """Of one feature. Its memory does not grow with the dataset."""

    def __init__(self) -> None:
        self.count = 0
        self.total: dict[str, np.ndarray] = {}
        self.sample: list[np.ndarray] = []
        self.share, self.held = 1.0, 0
        self.random = np.random.default_rng(0)

    def add(self, values: np.ndarray, steps: int) -> dict[str, list]:
        """Takes an episode's values, or a sample of its pixels, and gives that episode's statistics."""
        values = values.astype(np.float64).reshape(len(values), *values.shape[1:] or [1])
        own = {"min": values.min(0), "max": values.max(0), "mean": values.mean(0), "std": values.std(0)}
        total, weight = self.total or own, steps / (self.count + steps)
        shift = own["mean"] - total["mean"]
        variance = (1 - weight) * (total["std"] ** 2 + weight * shift**2) + weight * own["std"] ** 2
        self.total = {
            "min": np.minimum(total["min"], own["min"]),
            "max": np.maximum(total["max"], own["max"]),
            "mean": total["mean"] + weight * shift,
            "std": np.sqrt(variance),
        }
        self.count += steps
        self._keep(values)
        return _listed(own, values, steps)

    def _keep(self, values: np.ndarray) -> None:
        self.sample.append(values[self.random.random(len(values)) < self.share])
        self.held += self.sample[-1].size
        while self.held > max(_MOST_NUMBERS, 100 * values[0].size):
            rows = np.concatenate(self.sample)
            self.sample = [rows[self.random.random(len(rows)) < 0.5]]
            self.share, self.held = self.share / 2, self.sample[0].size

    def of_dataset(self) -> dict[str, list]:
        return _listed(self.total, np.concatenate(self.sample), self.count)


def _listed(moments: dict[str, np.ndarray], values: np.ndarray, count: int) -> dict[str, list]:
    quantiles = dict(zip(_QUANTILES, np.quantile(values, list(_QUANTILES.values()), axis=0)))
    return {name: value.tolist() for name, value in (moments | quantiles).items()} | {"count": [count]}
