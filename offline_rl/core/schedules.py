"""Values that change with the step count."""

from collections.abc import Sequence

import numpy as np


def value_at(schedule: float | Sequence[Sequence[float]], step: int) -> float:
    """A constant, or `[step, value]` points joined by lines and held level beyond both ends."""
    if isinstance(schedule, int | float):
        return float(schedule)
    steps, values = zip(*schedule)
    return float(np.interp(step, steps, values))


def crosses(interval: int, before: int, after: int) -> bool:
    """Whether a count passed a multiple of `interval` on its way from `before` to `after`. 0 means never."""
    return interval > 0 and after // interval > before // interval


def decayed(rate: float, final_fraction: float, steps: int, total_steps: int) -> float:
    """A rate that falls linearly over the run to `final_fraction` of itself."""
    return rate * (1 - (1 - final_fraction) * min(steps / total_steps, 1))
