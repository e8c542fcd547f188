"""Cutting the still steps from both ends of episodes."""

import numbers
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from offline_rl.core.batch import Batch, object_column
from offline_rl.data.episode_set import AnySet, EpisodeSet, assigned
from offline_rl.data.schema import column_names, layout
from offline_rl.data.statistics.signals import Signals, pooled, signals_of

SHORTEST_PAUSE = 3
"""Fewer still steps are a slow start or a slow stop."""
_CLOCKS = ("timestamp", "timestamps", "time", "frame_index")


class IdleEnds:
    """Finds the still steps of each episode in one pass over the data, and cuts them in another.

    Args:
        datasets: The chunks of the data, for the first pass.
    """

    def __init__(self, datasets: Iterable[EpisodeSet]) -> None:
        self.cuts: dict[int, tuple[int, int]] = {}
        """By an episode's place in the data, the steps to cut from its start and from its end."""
        self.motionless: list[int] = []
        """The places of the episodes that are still throughout."""
        self._clocks: set[str] | None = None
        """The columns of times that start from zero in every episode."""
        for signals in pooled(self._signals(datasets)):
            if not signals.moves[~signals.is_action].any():
                signals = signals.with_cameras_as_entries()
            self.cuts.update(_cuts(signals))
            self.motionless += signals.numbers[~signals.moves.any(axis=0)].tolist()

    def _signals(self, datasets: Iterable[EpisodeSet]) -> Iterator[Signals | None]:
        number = 0
        for dataset in datasets:
            clocks = {name for name in dataset.columns if _is_episode_clock(dataset, name)}
            self._clocks = clocks if self._clocks is None else clocks & self._clocks
            yield signals_of(dataset, number, dataset.batch.select("rewards"))
            number += dataset.episodes

    def trimmed(self, dataset: AnySet, places: np.ndarray) -> tuple[AnySet, np.ndarray]:
        """Cuts a chunk. Each episode keeps its outcome, and its steps and times count from its new start.

        Args:
            dataset: Episodes of the data.
            places: Their places in it.

        Returns:
            The episodes that have steps left, and their places.
        """
        heads, tails = np.array([self.cuts.get(place, (0, 0)) for place in places.tolist()], int).reshape(-1, 2).T
        if not (heads.any() or tails.any()):
            return dataset, places
        remains = heads + tails < dataset.lengths
        old_first, old_last = dataset.first_rows[remains], dataset.last_rows[remains]
        first, last = old_first + heads[remains], old_last - tails[remains]
        lengths = last - first + 1
        offsets = np.append(0, lengths.cumsum())
        batch = dataset.batch.rows(np.repeat(first - offsets[:-1], lengths) + np.arange(offsets[-1]))
        for name in ("t", *(self._clocks or ())):
            batch[name] = batch[name] - np.repeat(dataset[name][first] - dataset[name][old_first], lengths, axis=0)
        for name, outcome in _outcomes(dataset, last, old_first, old_last).items():
            batch[name] = assigned(batch[name], offsets[1:] - 1, outcome)
        return type(dataset)(batch, offsets, dataset.header), places[remains]


def _cuts(signals: Signals) -> Iterator[tuple[int, tuple[int, int]]]:
    limits = np.array([signals.tolerance(7, 0.02), signals.tolerance(3, 0.005), signals.tolerance(2, 0.0005)])
    for episode, number in enumerate(signals.numbers.tolist()):
        rows, length = slice(*signals.offsets[episode : episode + 2]), int(signals.lengths[episode])
        values = np.column_stack([signals.values[:, rows], signals.final_values[:, episode]])
        head, tail = _rest(values, *limits), _rest(values[:, ::-1], *limits)
        # A state at rest may be the one that the first move starts from. The step that first gives the final command
        # is kept: it may open a gripper, and it teaches to stop.
        start = int((head + signals.is_action).min(initial=length))
        stop = length - int((tail - signals.is_action).min(initial=length))
        if "rewards" in signals.columns and len(events := np.flatnonzero(_leaps(signals.columns["rewards"][rows]))):
            start, stop = min(start, events[0] + 1), max(stop, events[events < length - 2].max(initial=-2) + 2)
        if not signals.moves[:, episode].any():
            yield number, (length, 0)
        elif start < stop and any(cut := [int(x) * bool(x >= SHORTEST_PAUSE) for x in (start, length - stop)]):
            yield number, (cut[0], cut[1])


def _rest(values: np.ndarray, clear: np.ndarray, small: np.ndarray, negligible: np.ndarray) -> np.ndarray:
    """For each entry, the last position before it leaves its first value.

    A clear departure is traced back to where it began, so that the slow start of a motion is kept.
    """
    distance = np.abs(values - np.sort(values[:, :3])[:, 1:2])
    has_left = np.logical_or.accumulate(distance > clear[:, None], axis=1)
    is_not_growing = np.diff(distance, prepend=np.inf) <= 0
    is_at_rest = (distance <= negligible[:, None]) | ((distance <= small[:, None]) & is_not_growing)
    last = (np.arange(values.shape[1]) * (is_at_rest & ~has_left)).max(axis=1)
    return np.where(has_left[:, -1], last, values.shape[1])


def _leaps(rewards: np.ndarray) -> np.ndarray:
    """Between which steps the reward marks an event, such as a success, and does not merely follow the motion."""
    changes = np.abs(np.diff(rewards))
    return changes > max(10 * np.median(changes), 0.1 * np.ptp(rewards))


def _outcomes(dataset: EpisodeSet, last: np.ndarray, old_first: np.ndarray, old_last: np.ndarray) -> Batch:
    """What the new last steps take over from the old: end flags, a final reward, and flags such as `success`."""
    outcomes = dataset.batch.select("terminateds", "truncateds").rows(old_last)
    if "rewards" in dataset:
        rewards = dataset["rewards"]
        is_event = [new < old and _leaps(rewards[a : old + 1])[-1] for a, new, old in zip(old_first, last, old_last)]
        outcomes["rewards"] = rewards[np.where(is_event, old_last, last)]
    clocks = [name for name in dataset.columns if column_names.simplified(name) in _CLOCKS]
    for name, column in dataset.batch.without(*layout.CORE, "has_new_obs", *clocks).items():
        if name == "infos":
            outcomes[name] = object_column(list(map(_final_info, column[last], column[old_last])))
        elif isinstance(column, np.ndarray) and column.size == len(column) and column.dtype != object:
            is_flag = np.isin(column[last], (0, 1)) & np.isin(column[old_last], (0, 1))
            outcomes[name] = column[np.where(is_flag.ravel(), old_last, last)]
    return outcomes


def _final_info(own: dict[str, Any], final: dict[str, Any]) -> dict[str, Any]:
    def is_flag(value: Any) -> bool:
        return isinstance(value, numbers.Real | np.bool_) and value in (0, 1)

    return own | {key: x for key, x in final.items() if key not in own or (is_flag(x) and is_flag(own[key]))}


def _is_episode_clock(dataset: EpisodeSet, name: str) -> bool:
    """As LeRobot's `timestamp` is. A clock that runs on through the episodes stays true as it is."""
    column = dataset[name]
    if column_names.simplified(name) not in _CLOCKS or not isinstance(column, np.ndarray):
        return False
    first = dataset.first_rows[dataset.lengths > 1]
    return column.dtype.kind in "iuf" and bool((np.abs(column[first]) < column[first + 1] - column[first]).all())
