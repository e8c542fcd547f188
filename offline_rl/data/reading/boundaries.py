"""Deciding which rows belong to which episode."""

from typing import Any

import numpy as np

from offline_rl.core.batch import Batch
from offline_rl.core.errors import DataError
from offline_rl.data.checks import layouts
from offline_rl.data.decoding.fragments import Fragment
from offline_rl.data.episode_set import continues, ends
from offline_rl.data.read_state import Reading
from offline_rl.data.reading.columns import LONE_DONE

SERIAL, FILE, NUMBER = "$serial", "$file", "$number"
"""Working columns: an episode's number where the file's structure or flags give it, or else -1; and the place."""
BY_ID = -1
_BLOCK = 3
"""Adjacent rows with one id, on average, from which episodes count as lying in blocks."""


class Segmenter:
    """Numbers the episodes that have no id, by their container, flags or step counts. A file's end ends one."""

    def __init__(self, reading: Reading, env_horizon: int | None) -> None:
        self.reading, self.env_horizon = reading, env_horizon
        self.serial = -1
        self.file = ""
        self.last: Batch | None = None  # the previous row
        self.length = 0  # of the open episode
        self.may_miss_limits = False
        self.open_ids: set[Any] = set()  # of the file's episodes that have had no end flag
        self.last_id: Any = None
        self.rows = self.blocks = 0

    def __call__(self, fragment: Fragment) -> np.ndarray:
        """Each row's episode number. It also flags the time limits that it finds."""
        batch, count = fragment.batch, fragment.batch.count
        if fragment.place.file != self.file or fragment.starts_anew:
            self.file, self.last, self.length = fragment.place.file, None, 0
            self.open_ids, self.last_id = set(), None
        if fragment.is_episode:
            self.serial, self.last = self.serial + 1, None
            return np.full(count, self.serial)
        if "eps_id" in batch and self.reading.assumes("reused-ids"):
            serials = self.serial + self._block_starts(batch["eps_id"]).cumsum()
            self.serial = int(serials[-1])
            return serials
        if "eps_id" in batch:
            if batch.keys().isdisjoint({"t", "new_obs", "agent_index", "agent_id"}):
                self._check_ids(fragment)
            return np.full(count, BY_ID, np.int8)
        markers = batch.select("terminateds", "truncateds", "episode_starts", "t")
        options = self.reading.options
        if not markers and not options.horizon and not options.episode_per_file:
            raise DataError(
                f"{self.file}: nothing says where episodes end. Name an id with --map eps_id=COLUMN or a flag with "
                "--map terminateds=COLUMN, give their length with --horizon N, or use --episode-per-file. "
                "For a continuous log, name its column of times with --time COLUMN."
            )
        unmarked_limits = (
            "truncateds" not in batch and LONE_DONE not in batch and not markers.select("t", "episode_starts")
        )
        starts = self._starts(batch, unmarked_limits and not options.episode_per_file)
        horizon = options.horizon or (self.env_horizon if unmarked_limits and markers else None)
        if horizon and "truncateds" not in batch:
            starts = self._cut_at(horizon, starts, batch)
        elif markers.keys() == {"terminateds"} and "new_obs" not in batch and not options.episode_per_file:
            self.may_miss_limits = True
        serials = self.serial + starts.cumsum()
        self.serial, self.last = int(serials[-1]), batch.rows(slice(-1, None))
        return serials

    def _block_starts(self, ids: np.ndarray) -> np.ndarray:
        starts, self.last_id = np.append(ids[0] != self.last_id, ids[1:] != ids[:-1]), ids[-1]
        return starts

    def _check_ids(self, fragment: Fragment) -> None:
        """Environments that take turns leave no blocks of rows, so there an id that comes back goes on."""
        ids, ended = fragment.batch["eps_id"], ends(fragment.batch)
        starts = self._block_starts(ids)
        self.rows, self.blocks = self.rows + len(ids), self.blocks + int(starts.sum())
        if self.rows < _BLOCK * self.blocks:
            return
        for row in np.flatnonzero(starts | ended).tolist():
            if starts[row] and ids[row] in self.open_ids:
                self.reading.refuse(layouts.REUSED_IDS, fragment.place_of(row), episode=ids[row])
            (self.open_ids.discard if ended[row] else self.open_ids.add)(ids[row])

    def _starts(self, batch: Batch, by_observations: bool) -> np.ndarray:
        previous = batch.rows(slice(0, 1)) if self.last is None else self.last
        starts = np.append(ends(previous), ends(batch)[:-1]) | batch.get("episode_starts", False)
        if "t" in batch:
            starts |= batch["t"] <= np.append(previous.get("t", -1), batch["t"][:-1])
        if by_observations and "new_obs" in batch and "new_obs" in previous:
            inner = np.arange(batch.count - 1)
            first = continues(Batch(new_obs=previous["new_obs"], obs=batch["obs"]), np.array([0]), np.array([0]))
            starts |= ~np.append(first, continues(batch, inner, inner + 1))
        starts[0] |= self.last is None
        return starts

    def _cut_at(self, horizon: int, starts: np.ndarray, batch: Batch) -> np.ndarray:
        index = np.arange(batch.count)
        position = index - np.maximum.accumulate(np.where(starts, index, -self.length))
        self.length = int(position[-1]) + 1
        at_limit = position % horizon == horizon - 1
        if LONE_DONE in batch:
            batch[LONE_DONE] = batch["terminateds"] = batch["terminateds"] & ~at_limit
        batch["truncateds"] = at_limit & ~batch.get("terminateds", np.zeros(batch.count, bool))
        return starts | (position % horizon == 0)


def group(batch: Batch, has_t: bool, ids_may_name_units: bool) -> tuple[np.ndarray | None, np.ndarray]:
    """The order that brings each episode's rows together, or None if they are so already, and the offsets."""
    keys = _keys(batch)
    t, file, ended = batch["t"].astype(np.int64, copy=False), batch[FILE], ends(batch)
    if has_t and (offsets := _plain_offsets(keys, t, file, ended)) is not None:
        return None, offsets
    order = np.argsort(keys, kind="stable") if (np.diff(keys) < 0).any() else np.arange(len(keys))
    same_key = np.diff(keys[order]) == 0
    shuffled = False
    if has_t and (same_key & (np.diff(t[order]) <= 0)).any():
        by_t = _by_step(keys, t, file)
        shuffled, order = bool((by_t != order).any()), by_t
    rows, following = order[:-1], order[1:]

    if has_t:
        joined = t[following] > t[rows]
        may_end = ended[rows] & (t[following] != t[rows] + 1)
    else:
        joined, may_end = np.ones(len(rows), bool), ended[rows]
        if len(rows) >= _BLOCK * np.count_nonzero(np.diff(keys)):
            may_end = may_end | (batch["has_new_obs"][rows] & (following != rows + 1))
    # An id comes back in a separate recording: after an end, or in another file. Only evidence joins those.
    crossing = file[rows] != file[following]
    for i in np.flatnonzero(same_key & joined & (may_end | crossing) & (batch[SERIAL][rows] == BY_ID)):
        evidence = batch["has_new_obs"][rows[i]] and continues(batch, rows[i : i + 1], following[i : i + 1])[0]
        if may_end[i]:
            adjacent = following[i] == rows[i] + 1 and not crossing[i]
            # Some logs flag every step at the goal. But a machine's id stays the same over many episodes.
            stays_flagged = ended[following[i]]
            goes_on = adjacent and not batch["has_new_obs"][rows[i]] and (stays_flagged or not ids_may_name_units)
            joined[i] = evidence or goes_on
        else:
            joined[i] = evidence or (has_t and t[following[i]] == t[rows[i]] + 1)
    offsets = np.flatnonzero(np.concatenate([[True], ~(same_key & joined), [True]]))

    first_rows = order[offsets[:-1]]
    ranks = np.argsort(batch["eps_id"][first_rows] if shuffled else first_rows, kind="stable")
    if (np.diff(ranks) < 0).any():
        lengths = np.diff(offsets)[ranks]
        moved = np.append(0, lengths.cumsum())
        order, offsets = (order[np.repeat(offsets[:-1][ranks] - moved[:-1], lengths) + np.arange(len(order))], moved)
    return (order if (np.diff(order) < 0).any() else None), offsets


def _plain_offsets(keys: np.ndarray, t: np.ndarray, file: np.ndarray, ended: np.ndarray) -> np.ndarray | None:
    """The usual case, which needs no sorting: each key's rows are adjacent, in order, and in one file."""
    same = keys[1:] == keys[:-1]
    offsets = np.flatnonzero(np.concatenate([[True], ~same, [True]]))
    may_end = (t[1:] <= t[:-1]) | ended[:-1] | (file[1:] != file[:-1])
    return offsets if len(offsets) == keys.max() + 2 and not (same & may_end).any() else None


def _keys(batch: Batch) -> np.ndarray:
    """One number per id, serial and agent, counted in order of first appearance."""
    if (batch[SERIAL] != BY_ID).all():  # serials only rise
        return np.append(False, np.diff(batch[SERIAL]) != 0).cumsum()
    parts, by_id = [batch[SERIAL]], batch[SERIAL] == BY_ID
    for part in batch.select("eps_id", "agent_index", "agent_id").values():
        if np.ndim(part) == 1:
            part = np.nan_to_num(part) if part.dtype.kind == "f" else part
            parts.append(part if by_id.all() else np.where(by_id, part, part[0]))
    runs = np.flatnonzero(np.append(True, np.any([part[1:] != part[:-1] for part in parts], axis=0)))
    numbers: dict[tuple, int] = {}
    labels = zip(*(map(str, part[runs]) if part.dtype == object else part[runs].tolist() for part in parts))
    keys = np.array([numbers.setdefault(label, len(numbers)) for label in labels], np.int32)
    return np.repeat(keys, np.diff(runs, append=batch.count))


def _by_step(keys: np.ndarray, t: np.ndarray, file: np.ndarray) -> np.ndarray:
    """Sort each id's rows by `t`. An id that repeats a `t` is several episodes: go by file, or else as found."""

    def repeats(*columns: np.ndarray) -> np.ndarray:
        order = np.lexsort((t, *columns))
        equal = np.logical_and.reduce([np.diff(column[order]) == 0 for column in (t, *columns)])
        return np.isin(keys, keys[order[1:][equal]])

    reused, reused_in_a_file = repeats(keys), repeats(file, keys)
    return np.lexsort((np.where(reused_in_a_file, 0, t), np.where(reused, file, 0), keys))
