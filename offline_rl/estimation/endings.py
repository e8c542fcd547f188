"""How the logged episodes end: by themselves, at a time limit, or cut short, as by an outage."""

from typing import NamedTuple

import gymnasium
import numpy as np

from offline_rl.data.dataset import Dataset

NEGLIGIBLE = 0.01
"""A share of the value, or of the actions, that is not worth a warning."""


class Endings(NamedTuple):
    limit: int | None
    """The time limit, if the logs show one. Returns count up to it and no further."""
    cut: np.ndarray
    """For each episode, whether its return goes on after its last step."""


def endings_of(logs: Dataset) -> Endings:
    last, longest = logs.offsets[1:] - 1, int(logs.lengths.max())
    unfinished = ~logs["terminateds"][last]
    stopped = logs.lengths[unfinished | logs["truncateds"][last]]
    spec = gymnasium.registry.get(logs.env_id or "")  # unlike gymnasium.spec, this imports nothing
    if _pile_up(stopped, longest) or (spec and spec.max_episode_steps == longest and longest in stopped):
        return Endings(longest, unfinished & (logs.lengths < longest))
    return Endings(None, unfinished)


def _pile_up(lengths: np.ndarray, longest: int) -> bool:
    """Whether several have the greatest length, and over twice as many as have any other length near it."""
    counts = np.bincount(lengths, minlength=longest + 1)
    return bool(counts[longest] > max(1, 2 * counts[longest // 2 : longest].max()))


def ending_notes(logs: Dataset, endings: Endings, gamma: float, names: list[str]) -> list[str]:
    """Warnings for the figures that these endings put in doubt."""
    notes, longest, cut = [], int(logs.lengths.max()), logs.lengths[endings.cut]
    if endings.limit is None:
        missing = gamma**cut
    elif gamma < 1:
        missing = (gamma**cut - gamma**longest) / (1 - gamma**longest)
    else:
        missing = 1 - cut / longest
    # A cut in the longest episode may be a time limit that only one episode met, which matters however rare it is.
    if missing.sum() / logs.episodes > NEGLIGIBLE or (longest in cut and gamma**longest > NEGLIGIBLE):
        limit = f"before the time limit of {longest:,} steps" if endings.limit else "and the logs show no time limit"
        short = ", ".join([*(name for name in ("is", "wis") if name in names), "logged_value"])
        note = f"{len(cut):,} of {logs.episodes:,} episodes are cut short, {limit}. "
        note += f"The rewards after a cut are missing from {short}"
        modelled = " and ".join(name for name in ("fqe", "dr") if name in names)
        notes.append(f"{note}, and are estimated in {modelled}." if modelled else f"{note}.")
    if "fqe" in names and not endings.limit and longest > 1 and _pile_up(logs.lengths, longest):
        notes.append(
            f"{(logs.lengths == longest).sum():,} episodes terminate after exactly {longest:,} steps. If that is a "
            "time limit, mark those ends as truncated: fqe takes them to follow from the observation."
        )
    return notes


def positions(logs: Dataset) -> np.ndarray:
    """Each step's number within its episode."""
    return np.arange(logs.steps) - np.repeat(logs.offsets[:-1], logs.lengths)


def discounted_returns(logs: Dataset, values: np.ndarray, gamma: float) -> np.ndarray:
    """Each episode's discounted sum of one value per step."""
    return np.add.reduceat(values * float(gamma) ** positions(logs), logs.offsets[:-1])
