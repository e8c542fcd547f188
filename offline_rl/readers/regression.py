"""A regression that takes a moment, for judging demonstrations before any network is trained."""

import numpy as np

from offline_rl.core import spaces
from offline_rl.core.batch import take
from offline_rl.data.dataset import Dataset
from offline_rl.readers.nearest import as_vectors, standardizing

PREDICTABLE = 0.05
"""A share of the variance, well above what noise gives."""
_FEATURES = 256
_MOST_ROWS = 8192
_PENALTIES = (1e-5, 1e-3, 1e-1, 10.0)


class Regression:
    """Ridge regression on the inputs and on random ReLU features of them. Rows are in the order of time.

    Neighbouring rows resemble each other, so it is tested on whole blocks that it has not seen.
    """

    def __init__(self, inputs: np.ndarray, targets: np.ndarray) -> None:
        rng = np.random.default_rng(0)
        self.mean, self.scale = standardizing(inputs)
        self.directions = rng.normal(size=(inputs.shape[1], _FEATURES)) / inputs.shape[1] ** 0.5
        self.offsets = rng.normal(size=_FEATURES)
        self.usual = targets.mean(0)
        features, targets = self._features(inputs), targets - self.usual
        halves = [blocks(len(inputs)) == half for half in (0, 1)]
        sums = [(features[rows].T @ features[rows], features[rows].T @ targets[rows]) for rows in halves]

        def weights(gram: np.ndarray, moments: np.ndarray, penalty: float) -> np.ndarray:
            return np.linalg.solve(gram + penalty * len(inputs) * np.eye(len(gram)), moments)

        errors = {}
        for penalty in _PENALTIES:
            from_first, from_second = (features @ weights(*each, penalty) for each in sums)
            errors[penalty] = targets - np.where(halves[0][:, None], from_second, from_first)
        varying = targets.var(0) > 0
        left = {x: (errors[x][:, varying] ** 2).mean(0) / targets[:, varying].var(0) for x in _PENALTIES}
        best = min(_PENALTIES, key=lambda penalty: left[penalty].sum())
        self.weights = weights(sums[0][0] + sums[1][0], sums[0][1] + sums[1][1], best)
        self.errors = errors[best]
        """On each row, when it was held out."""
        self.explained = float(np.maximum(1 - left[best], 0).mean()) if varying.any() else 0.0
        """The share of the targets' variance that it predicts there."""

    @property
    def is_predictive(self) -> bool:
        return self.explained >= PREDICTABLE

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        return self.usual + self._features(inputs) @ self.weights

    def _features(self, inputs: np.ndarray) -> np.ndarray:
        x = np.clip((inputs - self.mean) * self.scale, -10, 10)
        bent = np.maximum(x @ self.directions + self.offsets, 0) / 4
        return np.column_stack([x, bent, np.ones(len(x))])


def blocks(count: int) -> np.ndarray:
    """0 or 1 for each row, taking turns in ten blocks."""
    return 10 * np.arange(count) // count % 2


def spread_rows(data: Dataset) -> slice:
    """Enough for statistics, from all parts of the data."""
    return slice(None, None, -(-data.steps // _MOST_ROWS))


def quick_clone(demos: Dataset) -> Regression | None:
    """From observations to actions, as vectors. None where pictures may hold what the teacher went by."""
    if spaces.has_pictures(demos.observation_space):
        return None
    steps = take(demos.batch.select("obs", "actions"), spread_rows(demos))
    return Regression(
        as_vectors(demos.observation_space, steps["obs"]), as_vectors(demos.action_space, steps["actions"])
    )
