"""Importance sampling (Precup et al. 2000) and the doubly robust estimator (Jiang and Li 2016).

`counts` is `[resamples, episodes]`: how often each resample holds each episode. An estimator maps it to one estimate
per resample.
"""

from collections.abc import Callable, Iterator

import numpy as np

from offline_rl.data.dataset import Dataset
from offline_rl.estimation.endings import discounted_returns

Estimator = Callable[[np.ndarray], np.ndarray]

_MOST_LOG_WEIGHT = 300.0  # keeps sums and squares finite


def _tables(logs: Dataset) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Episodes of similar length side by side: their numbers, their steps `[episodes, T]`, and which are not padding.

    Lengths within a table differ by less than a factor of 2, so padding never outgrows the steps. It repeats the last.
    """
    sizes = np.ceil(np.log2(logs.lengths))
    for size in np.unique(sizes):
        episodes = np.flatnonzero(sizes == size)
        lengths = logs.lengths[episodes, None]
        times = np.arange(lengths.max())
        yield episodes, logs.offsets[episodes, None] + np.minimum(times, lengths - 1), times < lengths


def cumulative_weights(logs: Dataset, log_ratios: np.ndarray) -> np.ndarray:
    """At each step, how much likelier the episode so far is under the evaluated policy."""
    sums = np.empty(logs.steps)
    for _, steps, real in _tables(logs):
        sums[steps[real]] = log_ratios[steps].cumsum(axis=1, dtype=float)[real]
    return np.exp(np.minimum(sums, _MOST_LOG_WEIGHT))


def ordinary(logs: Dataset, weights: np.ndarray, gamma: float) -> Estimator:
    """Per-decision: each reward is weighted by the ratios up to its own step. Unbiased, but often wild."""
    returns = discounted_returns(logs, weights * logs["rewards"], gamma)
    return lambda counts: counts @ returns / logs.episodes


def weighted(logs: Dataset, weights: np.ndarray, gamma: float) -> Estimator:
    """The same with each step's weights scaled to sum to 1. Slightly biased, and far steadier.

    An episode that has ended keeps its last weight, and earns nothing.
    """
    tables = [(at, weights[steps], weights[steps] * logs["rewards"][steps] * real) for at, steps, real in _tables(logs)]
    discounts = gamma ** np.arange(logs.lengths.max())

    def estimator(counts: np.ndarray) -> np.ndarray:
        earned, totals = np.zeros((2, len(counts), len(discounts)))
        for episodes, their_weights, their_rewards in tables:
            width, sums = their_weights.shape[1], counts[:, episodes] @ their_weights
            earned[:, :width] += counts[:, episodes] @ their_rewards
            totals[:, :width] += sums
            totals[:, width:] += sums[:, -1:]
        return earned / np.where(totals > 0, totals, 1) @ discounts

    return estimator


def doubly_robust(
    logs: Dataset, weights: np.ndarray, starts: np.ndarray, errors: np.ndarray, gamma: float
) -> Estimator:
    """A model's value of each episode's start, corrected by its weighted errors `r + gamma * V(s') - Q(s, a)`."""
    returns = starts + discounted_returns(logs, weights * errors, gamma)
    return lambda counts: counts @ returns / logs.episodes


def effective_sample_size(logs: Dataset, weights: np.ndarray) -> float:
    """How many episodes of the evaluated policy the logs are worth: `sum(w)^2 / sum(w^2)` over whole episodes."""
    final = weights[logs.offsets[1:] - 1]
    final = final / (final.max() or 1)
    return float(final.sum() ** 2 / (np.square(final).sum() or 1))


def stray_mean_ratio(log_ratios: np.ndarray) -> float | None:
    """The mean of the steps' ratios, if it is clearly not the 1 that right probabilities and full coverage give."""
    ratios = np.exp(np.minimum(log_ratios, _MOST_LOG_WEIGHT))
    # Few steps can all miss the rare large ratios, and then their spread says nothing.
    margin = 4 * ratios.std() / np.sqrt(len(ratios)) + 10 / len(ratios) + 0.02
    return float(ratios.mean()) if abs(ratios.mean() - 1) > margin else None
