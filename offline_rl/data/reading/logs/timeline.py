"""Putting a log's rows in the order of their times, and finding where they do not follow each other."""

import datetime
import zoneinfo
from collections.abc import Callable

import numpy as np

from offline_rl.data.decoding.cells.times import DAY, HOUR

_ZONES = (
    *("Europe/London", "Europe/Berlin", "Europe/Helsinki", "America/New_York", "Australia/Sydney", "Pacific/Auckland"),
    *("America/Santiago", "America/Sao_Paulo", "America/Mexico_City", "Asia/Jerusalem", "Africa/Cairo"),
)
"""One for each rule by which clocks are changed."""
_FEWEST_STEPS = 10


def usual_interval(ids: np.ndarray, times: np.ndarray) -> float:
    """Of rows that are in order. Infinite where no two rows differ."""
    steps = np.diff(times)[np.diff(ids) == 0]
    return float(np.quantile(steps[steps > 0], 0.5, method="lower")) if (steps > 0).any() else np.inf


def usual_by_file(ids: np.ndarray, times: np.ndarray, files: np.ndarray, usual: float) -> np.ndarray:
    """By row, since a logger may be set to another rate. A short file has the `usual` interval of all."""
    found, order = np.full(len(ids), usual), np.argsort(files, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(files[order])) + 1) if files.any() else ():
        if len(rows) > _FEWEST_STEPS and (own := usual_interval(ids[rows], times[rows])) < np.inf:
            found[rows] = own
    return found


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
    firsts = np.unique(np.nan_to_num(keys, nan=np.inf), axis=0, return_index=True)[1]
    return np.isin(np.arange(len(twins)), np.delete(rows, firsts))


def as_written(ids: np.ndarray, times: np.ndarray, files: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The order in which each id's rows stand in their files, reversed in a file that has the newest first."""
    if (np.diff(rows) > 0).all():
        return np.arange(len(rows))
    order = np.lexsort((rows, files, ids))
    direction = np.bincount(files[order][1:], np.sign(np.diff(times[order])), files.max() + 1)
    return order if (direction >= 0).all() else np.lexsort((np.where(direction[files] < 0, -rows, rows), files, ids))


def clock_changes(ids: np.ndarray, times: np.ndarray, usual: float) -> np.ndarray:
    """By row, the hours that the clock was just put back (1) or forward (-1). Rows are in the order `as_written`.

    Their local times then step by an hour less or more than usual: back early on a Sunday, or across a real change.
    """
    changes, steps, follows = np.zeros(len(times), int), np.diff(times), np.diff(ids) == 0
    if usual > 1.1 * HOUR or (steps[follows] < 0).sum() > max(0.1 * follows.sum(), (~follows).sum() + 1):
        return changes
    for row in np.flatnonzero(follows & (np.abs(np.abs(steps - usual) - HOUR) < usual / 2)):
        before, after = times[row : row + 2]
        if steps[row] > usual:
            changes[row + 1] = -int(_change_at((before + after) / 2) < 0)
        else:
            changes[row + 1] = (after // DAY % 7 == 3 and after % DAY < 4 * HOUR) or _change_at(after + 60) > 0
    return changes


def in_repeated_hour(ids: np.ndarray, times: np.ndarray, usual: float) -> np.ndarray:
    """Which rows, in order, lie in an hour that came twice and holds too many of them."""
    found, hours = np.zeros(len(times), bool), (times + usual / 2) // HOUR
    edges = np.flatnonzero(np.concatenate([[True], (np.diff(hours) != 0) | (np.diff(ids) != 0), [True]]))
    for i in np.flatnonzero(np.diff(edges) > 1.5 * HOUR / usual) if usual <= HOUR / 2 else ():
        found[edges[i] : edges[i + 1]] = _change_at(hours[edges[i]] * HOUR + HOUR / 2) > 0
    return found


def _change_at(local: float) -> float:
    """Above 0 if that time came twice somewhere, and below 0 if it was skipped."""
    naive = datetime.datetime(1970, 1, 1) + datetime.timedelta(seconds=local)
    moments = (naive.replace(tzinfo=zoneinfo.ZoneInfo(zone)) for zone in _ZONES)
    return next(filter(None, (moment.replace(fold=1).timestamp() - moment.timestamp() for moment in moments)), 0)


def misses(times: np.ndarray, usual: np.ndarray, every: float | None) -> np.ndarray:
    """Which rows do not follow the one before. Resampling bridges what is shorter than its interval."""
    steps, usual = np.diff(times), usual[1:]
    return np.append(False, steps > np.maximum(every, 1.5 * usual) if every else np.abs(steps - usual) > usual / 2)


def rounded_up(times: np.ndarray, usual: float, starts: np.ndarray, shows_seconds: bool) -> np.ndarray:
    """Which rows only seem to follow a missing one.

    A logger that samples every 1.05 s and writes whole seconds steps by 2 s at every twentieth row. Rows that are
    really lost come at no such fixed distances.
    """
    found, ticks = np.zeros(len(times), bool), np.diff(times, prepend=times[0]) / usual
    if not np.isclose(usual, [1 if shows_seconds else 60, 0.1, 0.01, 0.001], rtol=0.001, atol=0).any():
        return found
    is_double = (np.abs(ticks - 2) < 0.01) & ~starts
    doubles, parts = np.flatnonzero(is_double), (starts | (np.abs(ticks - 1) >= 0.01) & ~is_double).cumsum()
    distances, together = np.diff(doubles), np.diff(parts[doubles]) == 0
    if together.sum() >= 4:
        period = np.median(distances[together])
        is_regular = together & (np.abs(distances - period) <= 1)
        if is_regular.sum() >= 0.8 * together.sum() and len(doubles) * period >= 0.8 * len(times):
            is_far = ~together | (distances >= period - 1)
            found[doubles] = np.append(is_regular, False) | np.append(False, is_regular)
            found[doubles] |= np.append(is_far, True) & np.append(True, is_far)
    return found


def slots(times: np.ndarray, usual: float, every: float) -> np.ndarray:
    """The interval that each time falls into. Edges lie between rows, so that jitter moves none across."""
    step = every / max(round(every / usual), 1)
    phase = (times[0] + step / 2) % step - step / 2
    return np.floor((times - phase + step / 2) / every)
