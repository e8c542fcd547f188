"""What every estimator returns, and how that becomes a value, a gain and their 95% intervals."""

from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np

from offline_rl.acting.evaluation import student_quantile
from offline_rl.data.dataset import Dataset

ENOUGH_EPISODES = 20
IN_SAMPLE = (
    "The run learned from these very rewards, so it may have picked the actions that were lucky in them. "
    "Hold episodes out with `offline-rl split`, and judge it on those."
)
_NEVER_DRAWN = 3.7  # an outcome that n draws do not show may still have a chance of 3.7 / n, at 97.5%


class Unsupported(Exception):
    """The logs cannot support an estimate. The message is the reason that stands in its place."""


@dataclass(frozen=True)
class Estimate:
    value: float
    influence: np.ndarray
    """How much each logged step's luck adds to the value. Its spread over episodes is the sampling error."""
    leverage: tuple[float, float] = (0.0, 0.0)
    """How far one more extreme outcome would move the value down, and up. A rare one may be missing by chance."""
    unseen: float = 0.0
    """The chance that an episode of the policy takes a turn whose outcome the logs do not show."""
    model_error: float = 0.0
    """The half-width that the fitted model adds to the sampling error."""
    optimism: float = 0.0
    """How much of the value may be owed to a policy that was fitted to these logs' luck, or to a model's faults."""
    pessimism: float = 0.0
    """How much such faults may have taken off it."""


@dataclass(frozen=True)
class Fit:
    """An estimate, with the model that the doubly robust estimator corrects."""

    estimate: Estimate
    starts: np.ndarray
    """The policy's value at the start of each episode."""
    errors: np.ndarray
    """`r + gamma * V(s') - Q(s, a)` at each logged step, or 0 where what follows it is unknown."""


def leverage(weights: np.ndarray, surprises: np.ndarray) -> tuple[float, float]:
    """The worst and best surprise at a typical weight: one over the effective count, if they sum to 1."""
    typical = np.square(weights).sum() / (np.abs(weights).sum() or 1)
    return float(typical * max(-surprises.min(), 0)), float(typical * max(surprises.max(), 0))


def independent_parts(logs: Dataset) -> np.ndarray:
    """The first steps of the episodes. Where those are few, long ones are divided into blocks."""
    if logs.episodes >= ENOUGH_EPISODES:
        return logs.offsets[:-1]
    return np.union1d(logs.offsets[:-1], np.arange(0, logs.steps, max(1, logs.steps // ENOUGH_EPISODES)))


def sampling_error(influence: np.ndarray, parts: np.ndarray) -> float:
    """The half-width of Student's interval, with Satterthwaite's degrees of freedom: few if few parts carry it."""
    squares, count = np.square(np.add.reduceat(influence, parts)), len(parts)
    if count < 2 or not squares.any():
        return 0.0
    kurtosis = count * np.square(squares / squares.sum()).sum()
    freedom = min(count - 1, 2 * count / max(kurtosis - 1, 1e-9))
    return student_quantile(freedom) * float(np.sqrt(squares.sum() * count / (count - 1)))


def figures(
    found: Estimate,
    logged: Estimate | None,
    parts: np.ndarray,
    extremes: tuple[float, float],
    possible: tuple[float, float],
    comparisons: int = 1,
) -> dict[str, Any]:
    """`extremes` are the lowest and the highest logged return, and `possible` what the rewards could add up to.

    The intervals of so many `comparisons` hold together (Bonferroni), and so does that of whichever is picked.
    """
    widening = NormalDist().inv_cdf(1 - 0.025 / comparisons) / NormalDist().inv_cdf(0.975)

    def margins(influence: np.ndarray, model_error: float) -> np.ndarray:
        reach = np.maximum([value - extremes[0], extremes[1] - value], 0)
        # Without a floor, a rounding error in noiseless logs would pass for a gain.
        error = np.hypot(sampling_error(influence, parts), model_error) + 1e-6 * abs(value)
        rare = _NEVER_DRAWN * np.array(found.leverage)  # this also skews the interval as the outcomes are skewed
        return np.array([-1, 1]) * (
            widening * np.hypot(error, rare) + found.unseen * reach + [found.optimism, found.pessimism]
        )

    value = float(np.clip(found.value, *possible))
    around, rounding = margins(found.influence, found.model_error), 1e-3 * max(abs(value), *np.abs(extremes))
    if not around[0] - rounding <= value - found.value <= around[1] + rounding:
        raise Unsupported(
            f"It arrives at {found.value:.4g}, outside the range of {possible[0]:.4g} to {possible[1]:.4g} "
            "that the logged rewards allow."
        )
    if np.ptp(interval := np.clip(value + around, *possible)) > 0.9 * (possible[1] - possible[0]) + rounding:
        raise Unsupported(
            "Its interval spans about all that the rewards allow. It takes more episodes, or ones that go where "
            "the policy does."
        )
    result = {"value": value, "interval": interval.tolist()}
    if logged is None:
        return withheld(None) | result
    paired = margins(found.influence - logged.influence, np.hypot(found.model_error, logged.model_error))
    gain = value - logged.value
    return result | {"gain": gain, "gain_interval": (gain + paired).tolist(), "reason": None}


def withheld(reason: str | None) -> dict[str, Any]:
    return {"value": None, "interval": None, "gain": None, "gain_interval": None, "reason": reason}
