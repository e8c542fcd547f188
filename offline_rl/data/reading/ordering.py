"""Checks that each row of an episode follows from the one before it."""

import re

import numpy as np

from offline_rl.data.checks import layouts, motion
from offline_rl.data.episode_set import EpisodeSet, continues, ends
from offline_rl.data.read_state import Place, Reading
from offline_rl.data.schema import column_names, layout

UNIT_TITLE = re.compile(
    "(env|environment|worker|unit|machine|tank|vessel|reactor|device|robot|vehicle|asset|plant|site|building|patient"
    "|subject|seed|run)_?(id|index|idx|num|number|no|name)?|id"
)
_CYCLE = re.compile("time|date|minute|hour|day|week|month|season|shift|phase|period|step")
_CLOCK = re.compile(
    r"(source_t|ts|clock|elapsed|date|((date|sim|wall|unix|elapsed)_?)?time|(.*time_?)?stamp)(_?[(\[]?([mun]?s|sec|utc)[)\]]?)?"
)
_STAMP = re.compile(r"\d{4}([-/.]\d\d?){2}|(\d\d?[-/.]){2}\d{2,4}\b|.{0,20}\d{4}.{0,20}\d:\d\d")
_SAMPLE = 2000


def check_order(found: EpisodeSet, has_ids: bool, place: Place, reading: Reading) -> None:
    columns = {
        name: column.reshape(-1)
        for name, column in found.batch.without(*layout.CORE, "has_new_obs").items()
        if isinstance(column, np.ndarray) and column.size == len(column) and not name.startswith("$")
    }
    clocks = {name: column for name, column in columns.items() if _is_clock(name, column)}
    labels = {name: column for name, column in columns.items() if _may_name_units(name, column)}
    if not (clocks or labels) or not (rows := _paired_by_position(found, has_ids)).size:
        return
    for name, column in labels.items():
        changes = rows[(column[1:] != column[:-1])[rows]]
        is_named = bool(UNIT_TITLE.fullmatch(column_names.simplified(name)))
        if len(changes) > len(rows) / 4:
            are_units = _take_turns(found, column[:_SAMPLE], is_named)
        elif are_units := len(changes) > 0 and _in_blocks(found, column, changes):
            restarts = any((_directions(clock, changes[:_SAMPLE]) < 0).all() for clock in clocks.values())
            are_units = is_named or restarts or _leaps_at(found, changes, rows)
        if are_units:
            reading.refuse(layouts.SEVERAL_UNITS, place, column=name, key="agent_index" if has_ids else "eps_id")
    for name, clock in clocks.items() if not reading.options.time else ():
        directions = _directions(clock, rows[:_SAMPLE])
        if (falls := (directions < 0).sum()) > 1 and falls > np.count_nonzero(directions) / 4:
            reading.refuse(layouts.BACKWARDS, place, column=name.removeprefix("source_"))


def _paired_by_position(found: EpisodeSet, has_ids: bool) -> np.ndarray:
    """The rows that only their position joins to the next, or that stand alone without an end."""
    paired = ~ends(found.batch)
    paired[found.offsets[1:][found.lengths > 1] - 1] = paired[-1] = False
    if has_ids:  # as in a bandit's log, where each row has its own
        paired[:-1] &= found["eps_id"][1:] == found["eps_id"][:-1]
    stored = np.flatnonzero(paired & found["has_new_obs"])
    if continues(found.batch, stored[:_SAMPLE], stored[:_SAMPLE] + 1).all():
        paired[stored] = False
    return np.flatnonzero(paired)


def _is_clock(name: str, column: np.ndarray) -> bool:
    if _CLOCK.fullmatch(column_names.simplified(name)):
        return True
    return column.dtype.kind in "OM" and not isinstance(column[0], dict) and bool(_STAMP.match(str(column[0])))


def _directions(clock: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The sign of the time from each row to the next, or 0 where it depends on the order of day and month."""
    if clock.dtype.kind in "iuf":
        return 1 * (clock[rows + 1] > clock[rows]) - (clock[rows + 1] < clock[rows])
    signs = []
    for pair in zip(clock[rows], clock[rows + 1]):
        before, after = (re.findall(r"(?<=:\d\d)\.\d+|\d+", str(stamp)) for stamp in pair)
        steps = [float(b) - float(a) for a, b in zip(before, after) if a != b]
        is_plain = len(steps) == 1 or (steps and len(before[0]) == 4)  # one field differs, or the year comes first
        signs.append(np.sign(steps[0]) if is_plain else 0)
    return np.array(signs)


def _may_name_units(name: str, column: np.ndarray) -> bool:
    name = column_names.simplified(name)
    if UNIT_TITLE.fullmatch(name):
        return bool((column == column).all())
    return (column.dtype.kind in "iu" or isinstance(column[0], str)) and not _CYCLE.search(name)


def _take_turns(found: EpisodeSet, column: np.ndarray, is_named: bool) -> bool:
    """Whether the rows with one value belong together more than neighbouring rows do."""
    values, codes = np.unique(column.astype(str), return_inverse=True)
    if not 1 < len(values) <= len(column) / 3:
        return False
    order = np.argsort(codes, kind="stable")
    same = np.diff(codes[order]) == 0
    gaps = np.diff(order)[same]
    in_turns = np.bincount(gaps)[2:].max(initial=0) > 0.8 * len(gaps)
    obs = motion.entries(found["obs"], slice(len(column)))
    across, within = np.diff(obs, axis=0)[np.diff(codes) != 0], np.diff(obs[order], axis=0)[same]
    ruler = motion.Ruler(across)
    are_closer = np.median(ruler.mean(within)) < np.median(ruler.mean(across)) / 2
    if is_named:
        return bool(in_turns or are_closer)
    episodes = np.searchsorted(found.offsets, order, "right")
    if (np.diff(episodes)[same] == 0).mean() < 0.5:  # it may name the stages of each episode
        return False
    own_rows = obs[codes == np.bincount(codes).argmax()]
    return bool(are_closer and len(column) >= 30 and (in_turns or motion.drifts(own_rows)))


def _in_blocks(found: EpisodeSet, column: np.ndarray, changes: np.ndarray) -> bool:
    """Whether no value comes back within an episode."""
    starts = np.union1d(found.first_rows, changes + 1)
    episodes = np.searchsorted(found.offsets, starts, "right")
    return len(set(zip(episodes.tolist(), map(str, column[starts])))) == len(starts)


def _leaps_at(found: EpisodeSet, changes: np.ndarray, rows: np.ndarray) -> bool:
    others = np.setdiff1d(rows[:_SAMPLE], changes)
    if len(others) < 20 or not motion.is_real(found["obs"]):
        return False
    usual, at_changes = (
        motion.entries(found["obs"], x + 1) - motion.entries(found["obs"], x) for x in (others, changes[:_SAMPLE])
    )
    ruler = motion.Ruler(usual)
    return bool(np.median(ruler.of_most(at_changes)) > 3 * ruler.of_most(usual).max())
