"""Importance sampling (Precup et al. 2000) and the doubly robust estimator (Jiang and Li 2016).

Arrays are `[episodes, T]`, padded at the end with rewards and values of 0 and ratios of 1. `counts` is
`[resamples, episodes]`: how often each resample holds each episode. Each function gives one estimate per resample.
"""

import numpy as np

_MOST_LOG_WEIGHT = 300.0  # keeps sums and squares finite


def cumulative_weights(log_ratios: np.ndarray) -> np.ndarray:
    """At each step, how much likelier the episode so far is under the evaluated policy."""
    return np.exp(np.minimum(log_ratios.cumsum(axis=1), _MOST_LOG_WEIGHT))


def _discounts(gamma: float, rewards: np.ndarray) -> np.ndarray:
    return gamma ** np.arange(rewards.shape[1])


def ordinary(counts: np.ndarray, weights: np.ndarray, rewards: np.ndarray, gamma: float) -> np.ndarray:
    """Per-decision: each reward is weighted by the ratios up to its own step. Unbiased, but often wild."""
    return counts @ ((weights * rewards) @ _discounts(gamma, rewards)) / counts.sum(axis=1)


def weighted(counts: np.ndarray, weights: np.ndarray, rewards: np.ndarray, gamma: float) -> np.ndarray:
    """The same with each step's weights scaled to sum to 1. Slightly biased, and far steadier."""
    totals = counts @ weights
    return (counts @ (weights * rewards) / np.where(totals > 0, totals, 1)) @ _discounts(gamma, rewards)


def doubly_robust(
    counts: np.ndarray, weights: np.ndarray, rewards: np.ndarray, q: np.ndarray, v: np.ndarray, gamma: float
) -> np.ndarray:
    """The model's estimate, corrected by its weighted errors. `q` is of the logged action, and `v` of the policy's."""
    before = np.pad(weights[:, :-1], ((0, 0), (1, 0)), constant_values=1)
    return counts @ ((weights * (rewards - q) + before * v) @ _discounts(gamma, rewards)) / counts.sum(axis=1)


def effective_sample_size(weights: np.ndarray) -> float:
    """How many episodes of the evaluated policy the logs are worth: `sum(w)^2 / sum(w^2)` over whole episodes."""
    final = weights[:, -1] / (weights[:, -1].max() or 1)
    return float(final.sum() ** 2 / (np.square(final).sum() or 1))
