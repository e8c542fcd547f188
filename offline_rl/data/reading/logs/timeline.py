"""Putting a log's rows in the order of their times, and finding where they do not follow each other."""

from collections.abc import Callable

import numpy as np

from offline_rl.data.formats.times import DAY, HOUR


def usual_interval(ids: np.ndarray, times: np.ndarray) -> float:
    """Of rows that are in order. Infinite where no two rows differ."""
    steps = np.diff(times)[np.diff(ids) == 0]
    return float(np.quantile(steps[steps > 0], 0.5, method="lower")) if (steps > 0).any() else np.inf


def order_of(ids: np.ndarray, times: np.ndarray) -> np.ndarray:
    steps = np.diff(ids)
    in_order = ((steps > 0) | ((steps == 0) & (np.diff(times) >= 0))).all()
    return np.arange(len(ids)) if in_order else np.lexsort((times, ids))


def same_time(ids: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Which rows have the time of the one before."""
    return np.append(False, (np.diff(ids) == 0) & (np.diff(times) == 0))[: len(ids)]


def repeats(twins: np.ndarray, content: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Which rows equal an earlier one of their time. `twins` is `same_time`, and `content` gives rows as numbers."""
    rows = np.flatnonzero(twins | np.append(twins[1:], False))
    keys = np.column_stack([(~twins).cumsum()[rows], content(rows)])
    repeated = np.zeros(len(twins), bool)
    repeated[rows] = True
    repeated[rows[np.unique(np.nan_to_num(keys, nan=np.inf), axis=0, return_index=True)[1]]] = False
    return repeated


def without_clock_changes(ids: np.ndarray, times: np.ndarray, arrival: np.ndarray) -> tuple[np.ndarray, int]:
    """Local times that run on where the clock was put back, and how often it was.

    Then the file, in its own order, steps back by an hour less the usual interval, early on a Sunday.
    """
    usual, order = usual_interval(ids, times), np.lexsort((arrival, ids))
    if np.median(np.diff(times[order])) < 0:  # newest first
        order = order[::-1]
    ordered = times[order]
    is_sunday_night = (ordered[1:] // DAY % 7 == 3) & (ordered[1:] % DAY < 4 * HOUR)
    put_back = is_sunday_night & (np.diff(ids[order]) == 0) & (np.abs(np.diff(ordered) + HOUR - usual) < usual / 2)
    put_back &= usual <= HOUR
    steady = np.empty_like(times)
    steady[order] = ordered + HOUR * np.append(0, put_back.cumsum())
    return steady, int(put_back.sum())


def misses(times: np.ndarray, usual: float, every: float | None) -> np.ndarray:
    """Which rows do not follow the one before. Resampling bridges what is shorter than its interval."""
    steps = np.diff(times, prepend=times[0] - min(usual, 1e300))
    return steps > max(every, 1.5 * usual) if every else np.abs(steps - usual) > usual / 2


def slots(times: np.ndarray, usual: float, every: float) -> np.ndarray:
    """The interval that each time falls into. Edges lie between rows, so that jitter moves none across."""
    step = every / max(round(every / usual), 1)
    phase = (times[0] + step / 2) % step - step / 2
    return np.floor((times - phase + step / 2) / every)
