"""Returns and advantages, as pure functions of arrays with time on the first axis."""

import numpy as np

_NEGLIGIBLE = 1e-3  # of a large reward


def without_glitches(rewards: np.ndarray) -> np.ndarray:
    """With a cap on the largest thousandth of those that are not 0."""
    sizes = np.abs(rewards[rewards != 0], dtype=float)
    cap = np.quantile(sizes, 0.999, method="lower") if sizes.size else 0.0
    return np.clip(rewards.astype(float), -cap, cap)


def typical_size(rewards: np.ndarray) -> float:
    """The mean size of those that are not 0, so that rare rewards count as they are.

    Those that are tiny beside the largest count partly as 0.
    """
    sizes = np.abs(without_glitches(rewards[rewards != 0]))
    return float(sizes.sum() / np.minimum(sizes / (_NEGLIGIBLE * sizes.max()), 1).sum()) if sizes.size else 1.0


def discounted_sums(values: np.ndarray, discounts: np.ndarray) -> np.ndarray:
    """`sums[t] = values[t] + discounts[t] * sums[t + 1]`, with nothing after the last step."""
    sums, discounts, reach = np.array(values, float), np.array(discounts, float), 1
    while reach < len(sums) and discounts[:-reach].any():  # each pass doubles the number of steps in a sum
        sums[:-reach] += discounts[:-reach] * sums[reach:]
        discounts[:-reach] = discounts[:-reach] * discounts[reach:]
        reach *= 2
    return sums.astype(np.float32)


def advantages_and_targets(
    rewards: np.ndarray,
    values: np.ndarray,
    next_values: np.ndarray,
    terminateds: np.ndarray,
    cuts: np.ndarray,
    gamma: float,
    lambda_: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Generalised advantage estimation (Schulman et al. 2016, eq. 16), and the critic's targets.

    Two masks do two jobs. `terminateds` stops bootstrapping, because nothing follows a terminal state.
    `cuts` marks every row whose successor is not the next row (terminations, time limits and the ends of
    fragments), and stops the trace. With `lambda_` 1 this is the bootstrapped return minus the value.
    """
    deltas = rewards + gamma * np.where(terminateds, 0, next_values) - values
    advantages = discounted_sums(deltas, np.where(cuts | terminateds, 0, gamma * lambda_))
    return advantages, advantages + values


def n_step(
    rewards: np.ndarray, terminateds: np.ndarray, usable: np.ndarray, gamma: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sum windows `[n, ...]` of consecutive steps, of which a leading part is `usable`.

    Gives each window's discounted reward, its number of steps k, and the factor `gamma^k * (1 - terminated)`
    for the value that follows it. A window cut short by a time limit is thus discounted by its own length.
    """
    powers = gamma ** np.arange(len(rewards), dtype=np.float32).reshape(-1, *[1] * (rewards.ndim - 1))
    lengths = usable.sum(axis=0)
    discounts = np.where((terminateds & usable).any(axis=0), 0, gamma**lengths)
    return np.where(usable, powers * rewards, 0).sum(axis=0), lengths, discounts.astype(np.float32)
