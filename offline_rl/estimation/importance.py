"""Importance sampling (Precup et al. 2000) and the doubly robust estimator (Jiang and Li 2016)."""

import numpy as np

from offline_rl.data.dataset import Dataset
from offline_rl.estimation import clipping
from offline_rl.estimation.endings import NEGLIGIBLE, at_starts, discounted_returns, positions
from offline_rl.estimation.estimate import ENOUGH_EPISODES, Estimate, Unsupported, leverage
from offline_rl.estimation.logged import Choices, has_boxes

_MOST_LOG_WEIGHT = 150.0  # keeps sums and fourth powers finite
_FEWEST_EPISODES = 5


def obstacle(logs: Dataset, choices: Choices) -> str | None:
    """Why there are no importance weights."""
    if "action_logp" not in logs:
        return "Importance weights need the column action_logp, which the logs lack."
    logged = logs["action_logp"]
    if not isinstance(logged, np.ndarray) or logged.dtype == object or not np.isfinite(logged).all():
        return "Importance weights need a finite action_logp at every step, which the logs lack."
    if not logged.any():
        return "The logs' action_logp is 0 throughout, so they show no other action than the one taken."
    if not has_boxes(logs.action_space) and logged.max() > 1e-4:
        return (
            "The logs' action_logp rises above 0, which no logarithm of a probability does. "
            "Give plain probabilities with --map action_prob=COLUMN."
        )
    if choices.log_probs is None:
        return "Importance weights need a density, which deterministic actions lack. A run's has one with --stochastic."
    return None


class Weights:
    """At each step, how much likelier the episode so far is under the evaluated policy."""

    def __init__(self, logs: Dataset, choices: Choices, gamma: float) -> None:
        assert choices.log_probs is not None
        self.logs, self.choices, self.gamma, self.times = logs, choices, gamma, positions(logs)
        self.log_ratios = choices.log_probs - logs["action_logp"].reshape(logs.steps, -1).sum(axis=1, dtype=float)
        self.weights = self._products(self.log_ratios)
        # Whole episodes' weights, as far as the discount reaches.
        reach = np.sum(gamma ** np.arange(logs.lengths.max()) >= NEGLIGIBLE)
        self.final = self.weights[logs.offsets[:-1] + np.minimum(logs.lengths, reach) - 1]
        self.effective_sample_size = float(self.final.sum() ** 2 / (np.square(self.final).sum() or 1))

    def ordinary(self) -> Estimate:
        """Per-decision: each reward is weighted by the ratios up to its own step. Unbiased, but often wild."""
        return self._mean(discounted_returns(self.logs, self.weights * self.logs["rewards"], self.gamma))

    def weighted(self) -> Estimate:
        """The same with each step's weights scaled to sum to 1. An episode that has ended keeps its last weight."""
        logs, last = self.logs, self.logs.offsets[1:] - 1
        totals = np.bincount(self.times, self.weights) + np.bincount(logs.lengths, self.weights[last]).cumsum()[:-1]
        scales = self.gamma ** np.arange(len(totals)) / np.where(totals > 0, totals, np.inf)
        earned = np.bincount(self.times, self.weights * logs["rewards"])
        means = earned / np.where(totals > 0, totals, np.inf)
        influence = scales[self.times] * self.weights * (logs["rewards"] - means[self.times])
        influence[last] -= self.weights[last] * np.append((scales * means)[::-1].cumsum()[::-1], 0)[logs.lengths]
        return self._estimate(float(scales @ earned), influence)

    def doubly_robust(self, starts: np.ndarray, errors: np.ndarray) -> Estimate:
        """A model's value of each episode's start, corrected by its weighted errors `r + gamma * V(s') - Q(s, a)`."""
        return self._mean(starts + discounted_returns(self.logs, self.weights * errors, self.gamma))

    def check(self) -> None:
        """Raises unless the weights stand for the evaluated policy's episodes."""
        logs, clipped = self.logs, self.choices.clipped
        if (size := self.effective_sample_size) < np.clip(logs.episodes / 2, _FEWEST_EPISODES, ENOUGH_EPISODES):
            raise Unsupported(
                f"The effective sample size is {size:.1f} of {logs.episodes:,} episodes. "
                "It takes more episodes, or a policy that is closer to the logged one."
            )
        with np.errstate(divide="ignore"):
            on_bounds = self._share_after(np.log(~clipping.is_on_a_bound(logs.action_space, logs["actions"])))
            altered = 0 if clipped is None else self._share_after(np.log1p(-1.0 * clipped[: logs.steps]))
        if on_bounds > NEGLIGIBLE:
            raise Unsupported(
                "Logged actions lie on a bound, where action_logp may be the density before clipping or the "
                "probability of being clipped."
            )
        if altered > NEGLIGIBLE:
            raise Unsupported("The policy's actions are clipped, and the logs show no action on a bound.")
        for ratios in (np.exp(np.minimum(self.log_ratios, _MOST_LOG_WEIGHT)), self.final):
            # Few steps can all miss the rare large ratios, and then their spread says nothing.
            if abs(ratios.mean() - 1) > 4 * ratios.std() / np.sqrt(len(ratios)) + 10 / len(ratios) + 0.02:
                raise Unsupported(
                    f"The importance ratios average {ratios.mean():.3g}, where 1 is expected. Either the policy takes "
                    "actions that the logged one hardly ever does, or action_logp is wrong."
                )

    def _mean(self, returns: np.ndarray) -> Estimate:
        return self._estimate(float(returns.mean()), at_starts(self.logs, returns))

    def _estimate(self, value: float, influence: np.ndarray) -> Estimate:
        returns = discounted_returns(self.logs, self.logs["rewards"], self.gamma)
        return Estimate(value, influence, leverage(self.final / self.final.sum(), returns - value))

    def _share_after(self, log_chances: np.ndarray) -> float:
        """The share of the discounted steps at or after an event, from the log-chances that it does not happen."""
        return 1 - float(np.average(self._products(log_chances), weights=float(self.gamma) ** self.times))

    def _products(self, log_factors: np.ndarray) -> np.ndarray:
        def within_episodes(values: np.ndarray) -> np.ndarray:
            sums = np.append(0, values.cumsum(dtype=float))
            return sums[1:] - np.repeat(sums[self.logs.offsets[:-1]], self.logs.lengths)

        is_zero = log_factors < -10 * _MOST_LOG_WEIGHT
        sums = within_episodes(np.where(is_zero, 0, log_factors))
        return np.exp(np.minimum(sums, _MOST_LOG_WEIGHT)) * (within_episodes(is_zero) == 0)
