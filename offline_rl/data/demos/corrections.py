"""Who took each step of supervised episodes, and how much a clone should learn from it."""

import numpy as np

from offline_rl.core.errors import DataError
from offline_rl.data.episode_set import AnySet, EpisodeSet, only_rows

INTERVENED = "intervened"
"""The column that is true where a supervisor acted in the policy's place. Plain demonstrations lack it."""
WEIGHT_COLUMNS = ("step_weights", "cloned_ahead")
"""Those that `with_weights` adds."""


def who_acted(episodes: EpisodeSet) -> tuple[np.ndarray, np.ndarray]:
    """Find the corrections, and the steps that needed them.

    An episode without a takeover is a demonstration, whoever played it. So it makes no difference whether a tool fills
    the column of plain demonstrations with false or leaves it empty.

    Args:
        episodes: Whole episodes, with or without the column `intervened`.

    Returns:
        Two masks over the steps: the supervisor's, and the policy's own in episodes where the supervisor took over.
    """
    flags = _flags(episodes)
    corrections = flags == 1
    return corrections, (flags == 0) & np.isin(_ids(episodes), _ids(episodes)[corrections])


def correction_weights(episodes: EpisodeSet, corrections: float = 1.0, own_steps: float = 0.0) -> np.ndarray:
    """Weight steps by `who_acted`.

    Args:
        episodes: Whole episodes.
        corrections: The weight of a supervisor's step.
        own_steps: The weight of the policy's own steps in an episode with a takeover.

    Returns:
        A weight for each step, which is 1 for demonstrations.
    """
    return np.select(who_acted(episodes), [corrections, own_steps], 1.0)


def with_weights(episodes: AnySet, weights: np.ndarray) -> AnySet:
    """Add the columns that a weighted imitation loss reads.

    Args:
        episodes: Unbroken episodes.
        weights: One for each step.

    Returns:
        The episodes with `step_weights`, and with `cloned_ahead`: how many steps pass before the next one of weight 0.
        A chunk of actions counts only so far. Where no such step follows in the episode, it is infinite.
    """
    rows, ends = np.arange(episodes.steps), np.repeat(episodes.offsets[1:], episodes.lengths)
    next_zero = np.minimum.accumulate(np.where(weights == 0, rows, np.inf)[::-1])[::-1]
    ahead = np.where(next_zero < ends, next_zero - rows, np.inf)
    return episodes.with_columns(step_weights=weights.astype(np.float32), cloned_ahead=ahead.astype(np.float32))


def with_own_steps_masked(episodes: AnySet) -> AnySet:
    """Give the steps that needed correcting the weight 0, and all others 1."""
    return with_weights(episodes, correction_weights(episodes))


def without_own_steps(episodes: AnySet) -> AnySet:
    """Leave out the steps that needed correcting, which leaves gaps in `t`."""
    if not (own := who_acted(episodes)[1]).any():
        return episodes
    kept = only_rows(episodes, ~own)
    return type(episodes)(kept.batch, kept.offsets, kept.header)


def _ids(episodes: EpisodeSet) -> np.ndarray:
    """A number for each step's episode, which stays the same across a gap in `t`."""
    return np.repeat(np.unique(episodes["eps_id"][episodes.first_rows], return_inverse=True)[1], episodes.lengths)


def _flags(episodes: EpisodeSet) -> np.ndarray:
    """1, 0, or NaN where nothing is said."""
    if INTERVENED not in episodes:
        return np.full(episodes.steps, np.nan)
    try:
        flags = np.array(episodes[INTERVENED].tolist(), float).reshape(episodes.steps)
        if (np.isin(flags, (0, 1)) | np.isnan(flags)).all():
            return flags
    except (ValueError, TypeError, AttributeError):
        pass
    raise DataError(
        f"The column '{INTERVENED}' marks a supervisor's steps, so each of its values must be true, false, 1, 0 or "
        "empty. If it means something else, rename it."
    )
