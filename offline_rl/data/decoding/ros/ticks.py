"""The moments at which a bag's topics are sampled. There are none while a topic has not begun, or is silent."""

from typing import NamedTuple

import numpy as np

from offline_rl.data.decoding.ros.storage import SECOND

OUTAGE = 3
"""A pause of over this many steps, and of over this many of the topic's usual intervals. Messages arrive unevenly."""


class Activity(NamedTuple):
    """The periods in which a topic is published. Each lasts one usual interval beyond its last message."""

    starts: np.ndarray
    stops: np.ndarray


def usual_interval(times: np.ndarray) -> int:
    """The median. It is 0 where no two times differ."""
    pauses = np.diff(np.unique(times))
    return int(np.quantile(pauses, 0.5, method="lower")) if len(pauses) else 0


def activity(times: np.ndarray, step: int) -> Activity:
    usual = usual_interval(times) or step
    lasts = np.append(np.flatnonzero(np.diff(times) > OUTAGE * max(usual, step)), len(times) - 1)
    return Activity(times[np.append(0, lasts[:-1] + 1)], times[lasts] + usual)


def common(topics: list[Activity], start: int, stop: int) -> list[tuple[int, int]]:
    """The periods between these times in which all the topics are published."""
    topics = [*topics, Activity(np.array([start]), np.array([max(start, stop)]))]
    starts, stops = (np.concatenate(part) for part in zip(*topics))
    edges, changes = np.append(stops, starts), np.repeat([-1, 1], len(starts))
    order = np.argsort(edges, kind="stable")
    begins = np.flatnonzero(changes[order].cumsum() == len(topics))
    return list(zip(edges[order][begins].tolist(), edges[order][begins + 1].tolist()))


def rate(periods: list[np.ndarray]) -> float | None:
    """Of these ticks, per second. One within 1% of a whole number is that of a timer."""
    seconds = sum(int(ticks[-1] - ticks[0]) for ticks in periods) / SECOND
    if not seconds:
        return None
    measured = sum(len(ticks) - 1 for ticks in periods) / seconds
    return float(round(measured)) if abs(measured - round(measured)) <= 0.01 * measured else measured
