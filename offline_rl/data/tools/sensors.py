"""Faults in what was measured: frozen sensors, spikes and motionless episodes.

Much that holds still is sound, such as a goal, a closed gripper or an object on the table. So each check compares an
episode with what the same entry does in the others.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from offline_rl.data.statistics.signals import Signals
from offline_rl.data.statistics.spikes import FACTORS, find_spikes

SHORTEST_FREEZE = 10
"""The steps in which something else must move while a sensor repeats itself. A motionless episode has as many."""
_RATIO = 4  # of a freeze to the longest hold that recurs
_FEWEST_CHANGES, _FEWEST_VALUES = 20, 20  # an entry with fewer is a switch or a choice
_LAG = 4


class Fault(NamedTuple):
    kind: str
    episode: int
    """Its position within the signals."""
    row: int
    entries: list[str]
    message: str
    """What follows the words for the episode and the step."""


def sensor_faults(signals: Signals) -> Iterator[Fault]:
    """The frozen sensors, spikes and motionless episodes in a pool of episodes.

    Args:
        signals: The episodes.

    Returns:
        At most one fault of each kind for each episode. It tells of the first place, and lists all entries.
    """
    still = list(_motionless(signals))
    yield from still
    explained, holds = {fault.episode for fault in still}, _Holds(signals)
    for found in (itertools.chain(holds.frozen_entries(), holds.frozen_cameras()), _spikes(signals)):
        ordered = sorted((fault for fault in found if fault.episode not in explained), key=lambda fault: fault.row)
        for _, group in itertools.groupby(ordered, lambda fault: fault.episode):
            first, *others = group
            entries = list(dict.fromkeys(entry for fault in (first, *others) for entry in fault.entries))
            more = f". The episode has {len(others)} more, in {_some(entries[1:] or entries)}" if others else ""
            yield first._replace(entries=entries, message=first.message + more)


def _some(entries: list[str]) -> str:
    return ", ".join(entries[:4]) + (f" and {len(entries) - 4} other entries" if entries[4:] else "")


def _episode_of(signals: Signals, rows: np.ndarray | int) -> np.ndarray:
    return np.searchsorted(signals.offsets, rows, "right") - 1


def _is_continuous(values: np.ndarray) -> bool:
    return len(np.unique(values[:: len(values) // 5000 + 1])) >= _FEWEST_VALUES


def _motionless(signals: Signals) -> Iterator[Fault]:
    """Where the observation is constant by design, or has few states, it is no fault that it stays."""
    is_state, has_cameras = ~signals.is_action, bool(signals.thumbnails)
    if has_cameras and not signals.moves[is_state].any():
        signals = signals.with_cameras_as_entries()
        is_state = ~signals.is_action
    moves, commands = signals.moves[is_state], signals.moves[signals.is_action].any(axis=0)
    is_still = ~moves.any(axis=0) & (signals.lengths >= SHORTEST_FREEZE) & ~(commands & has_cameras)
    if not is_still.any():
        return
    states = signals.values[is_state]
    if not moves.any():
        is_still &= ~commands & bool((states[:, signals.offsets[:-1]] % 1).any())
    elif not any(map(_is_continuous, states[moves.any(axis=1)])):
        return
    for episode in np.flatnonzero(is_still).tolist():
        what = "the actions change, but the observation does not move" if commands[episode] else "nothing moves"
        message = f"{what} in any of its {signals.lengths[episode]:,} steps"
        yield Fault("motionless", episode, int(signals.offsets[episode]), [], message)


def _spikes(signals: Signals) -> Iterator[Fault]:
    """Those that training would leave out entirely, unless they have a sound explanation."""
    for entry, dtype, values in zip(signals.entries, signals.dtypes, signals.values):
        factor = FACTORS[entry.path.partition(".")[0]]
        if dtype.kind != "f" or not (found := list(find_spikes(values, signals.offsets, factor))):
            continue
        others = np.delete(values, [spike.row for spike in found])
        low, high, is_sparse = others.min(), others.max(), 2 * np.count_nonzero(values) < len(values)
        for row, usual, excess in found:
            episode, value = int(_episode_of(signals, row)), float(values[row])
            is_pulse = is_sparse and usual == 0  # as of a contact force
            # At either end of an episode, a lasting change to an ordinary value looks like a spike.
            is_at_end = not signals.offsets[episode] + 2 <= row < signals.offsets[episode + 1] - 2
            is_change = is_at_end and abs(value - (low + high) / 2) < 0.6 * (high - low)
            if excess >= 2 and not (is_pulse or is_change or _wraps(value, usual)):
                message = f"{entry} has a spike: it is {value:.6g}, and about {usual:.4g} in the steps around it"
                yield Fault("spike", episode, row, [str(entry)], message)


def _wraps(value: float, usual: float) -> bool:
    """Whether they lie on the two sides of an angle's seam, in radians or in degrees."""
    low, high = sorted((value, usual))
    seams = ((start * turn, turn) for turn in (2.0001 * math.pi, 360) for start in (0, -0.5))
    return any(start <= low and high <= start + turn and high - low > 0.9 * turn for start, turn in seams)


class _Holds:
    """A hold is a run of steps, from the row `first` to the row `last`, in which a sensor repeats one reading."""

    def __init__(self, signals: Signals) -> None:
        self.signals, episodes = signals, len(signals.lengths)
        self.is_inner = np.ones(signals.offsets[-1] - 1, bool)
        """Whether a row and the next belong to one episode."""
        self.is_inner[signals.offsets[1:-1] - 1] = False
        self.rare = max(min(episodes // 4, math.isqrt(episodes)), int(signals.offsets[-1]) // 20_000, 1)
        """What happens more often than this is how the entry behaves."""

    def _runs(self, repeats: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        edges = np.flatnonzero(np.diff(repeats & self.is_inner, prepend=False, append=False))
        return edges[::2], edges[1::2]

    def _recurring(self, sizes: np.ndarray) -> float:
        return float(np.partition(sizes, -self.rare - 1)[-self.rare - 1]) if len(sizes) > self.rare else 0.0

    @functools.cached_property
    def _steps_in_motion(self) -> np.ndarray:
        """Before each row. Slow motion shows above the noise only over several steps."""
        signals, rows = self.signals, np.arange(len(self.is_inner))
        first, last = (np.repeat(x, signals.lengths)[:-1] for x in (signals.offsets[:-1], signals.offsets[1:] - 1))
        before, after = np.maximum(rows - _LAG, first), np.minimum(rows + _LAG, last)
        is_moving = np.zeros(len(rows), bool)
        for values, tolerance in zip(signals.values, signals.tolerance(5, 0.005)):
            is_moving |= (np.abs(values[after] - values[before]) > tolerance) & (values[1:] != values[:-1])
            if is_moving[self.is_inner].all():
                break
        return np.append(0, is_moving.cumsum())

    def _long(self, first: np.ndarray, last: np.ndarray) -> tuple[np.ndarray, float]:
        """Which holds last far longer than is usual, and what is usual. Only steps in which others move count."""
        steps = self._steps_in_motion[last] - self._steps_in_motion[first]
        usual = self._recurring(steps) + 1
        return steps + 1 >= max(SHORTEST_FREEZE, _RATIO * usual), usual

    def frozen_entries(self) -> Iterator[Fault]:
        signals = self.signals
        for index in np.flatnonzero(~signals.is_action & ~signals.is_discrete):
            values, entry = signals.values[index], signals.entries[index]
            repeats = values[1:] == values[:-1]
            if np.count_nonzero(repeats) < SHORTEST_FREEZE - 1:
                continue
            first, last = self._runs(repeats)
            if not (last - first + 1 >= SHORTEST_FREEZE).any():
                continue
            changes = np.abs(np.diff(values))[~repeats & self.is_inner]
            if len(changes) < _FEWEST_CHANGES or not _is_continuous(values):
                continue
            for hold, reason in self._frozen(values, changes, first, last).items():
                steps = last[hold] - first[hold] + 1
                message = f"{entry} is frozen at {values[first[hold]]:.6g} for {steps:,} steps, while {reason}"
                yield Fault("frozen", int(_episode_of(signals, first[hold])), int(first[hold]), [str(entry)], message)

    def _frozen(self, values: np.ndarray, changes: np.ndarray, first: np.ndarray, last: np.ndarray) -> dict[int, str]:
        """The holds of one entry that standing still does not explain, each with the evidence."""
        offsets, episodes = self.signals.offsets, _episode_of(self.signals, first)
        from_start, to_end = first == offsets[episodes], last == offsets[episodes + 1] - 1
        typical, large = np.quantile(changes[:: len(changes) // 20_000 + 1], [0.5, 0.9])
        # A sensor that comes back leaps to the truth, whereas a thing that was at rest sets off from where it was.
        catches_up = ~to_end & (np.abs(values[np.minimum(last + 1, len(values) - 1)] - values[last]) > 3 * large)
        is_long, usual = self._long(first, last)
        is_long &= (values.min() < values[first]) & (values[first] < values.max())  # otherwise it is at a limit
        period = (self.is_inner.sum() - (last - first)[is_long].sum()) / len(changes)  # above 1 for a slow sensor
        never_rests = usual <= 2 * period
        found = {}
        for hold in np.flatnonzero(is_long).tolist():
            lead = np.abs(np.diff(values[max(first[hold] - 4, offsets[episodes[hold]]) : first[hold] + 1]))
            fades = (np.diff(lead) <= 0).all() or lead.max() < typical / 10
            slows_down = len(lead) > 0 and lead[-1] < typical / 2 and fades
            may_rest = (
                slows_down or (from_start[hold] and not to_end[hold]) or self._is_left_alone(first[hold], last[hold])
            )
            if catches_up[hold] or (never_rests and not may_rest):
                found[hold] = "other signals move"
        if (command := self._command_of(values, first, last)) is not None:
            name, travels = command
            usual = self._recurring(travels[~(from_start & to_end)])
            is_ignored = (travels >= max(0.25, _RATIO * usual)) & (last - first + 1 >= SHORTEST_FREEZE)
            holds = np.flatnonzero(is_ignored & (catches_up | to_end)).tolist()
            found |= dict.fromkeys(holds, f"{name}, which it otherwise follows, moves on")
        return found

    def _is_left_alone(self, first: int, last: int) -> bool:
        """Whether a command that seldom stands still does so with the entry."""
        commands = self.signals.values[:, (first + last) // 2 : last]
        held = self.signals.values[self.signals.is_action & (np.ptp(commands, axis=1) == 0)]
        return bool(((held[:, 1:] != held[:, :-1]).mean(axis=1) > 0.5).any())

    def _command_of(self, values: np.ndarray, first: np.ndarray, last: np.ndarray) -> tuple[str, np.ndarray] | None:
        """The action that an entry follows under position control, and the share of its range that each hold spans."""
        signals, is_long = self.signals, last - first + 1 >= SHORTEST_FREEZE
        edges = np.bincount(first[is_long], minlength=len(values) + 1)
        edges -= np.bincount(last[is_long] + 1, minlength=len(values) + 1)
        free = np.flatnonzero(edges.cumsum()[:-1] == 0)
        rows, actions = free[:: len(free) // 5000 + 1], np.flatnonzero(signals.is_action & (signals.usual_range > 0))
        if len(rows) < _FEWEST_CHANGES or not len(actions):
            return None
        with np.errstate(all="ignore"):
            fits = np.nan_to_num(np.abs(np.corrcoef(values[rows], signals.values[np.ix_(actions, rows)])[0, 1:]))
        if fits.max() < (0.95 if len(rows) > 200 else 0.995):  # short runs agree by chance
            return None
        command = signals.values[index := actions[fits.argmax()]]
        command = command.clip(command[rows].min(), command[rows].max())  # beyond a limit, nothing follows
        bounds = np.column_stack([first, last]).ravel()
        travels = (np.maximum.reduceat(command, bounds) - np.minimum.reduceat(command, bounds))[::2]
        return str(signals.entries[index]), travels / signals.usual_range[index]

    def frozen_cameras(self) -> Iterator[Fault]:
        for path, cells in self.signals.thumbnails.items():
            if "goal" in path:  # as under Gymnasium's `desired_goal`
                continue
            changes = np.abs(np.diff(cells, axis=0)).max(axis=1)
            is_dead = not changes.any() and self.signals.moves[~self.signals.is_action].any()
            # A repeated frame comes out of a lossy video only nearly the same.
            blur = min(0.1 * np.quantile(changes[self.is_inner], 0.9), 0.01 * np.ptp(cells))
            found: dict[int, int] = {}
            for tolerance in (0, blur / 3, blur):
                first, last = self._runs(changes <= tolerance)
                is_same = np.abs(cells[last] - cells[first]).max(axis=1) <= 2 * tolerance
                first, last = first[is_same], last[is_same]
                if (last - first + 1 >= SHORTEST_FREEZE).any() and (is_dead or changes[self.is_inner].any()):
                    in_motion = self._steps_in_motion[last] - self._steps_in_motion[first] + 1 >= SHORTEST_FREEZE
                    is_frozen = in_motion if is_dead else self._long(first, last)[0]
                    for a, b in zip(first[is_frozen].tolist(), last[is_frozen].tolist()):
                        if not any(a <= stop and start <= b for start, stop in found.items()):
                            found[a] = b
            for start, stop in found.items():
                message = (
                    f"{path} is frozen: it repeats one frame for {stop - start + 1:,} steps, while other signals move"
                )
                yield Fault("frozen", int(_episode_of(self.signals, start)), start, [path], message)
