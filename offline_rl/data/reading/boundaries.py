"""Deciding which rows belong to which episode."""

import numpy as np

from offline_rl.core.batch import Batch
from offline_rl.core.errors import DataError
from offline_rl.data.episode_set import continues, ends
from offline_rl.data.formats.fragments import Fragment
from offline_rl.data.read_options import Place, Reading
from offline_rl.data.reading.columns import LONE_DONE

SERIAL, FILE, NUMBER = "$serial", "$file", "$number"
"""Working columns: an episode's number where the file's structure or flags settle it, or else -1; and the place."""
BY_ID = -1


class Segmenter:
    """Numbers the episodes that have no id, by their container, flags or step counts. A file's end ends one."""

    def __init__(self, reading: Reading, env_horizon: int | None) -> None:
        self.reading, self.env_horizon = reading, env_horizon
        self.serial = -1
        self.file = ""
        self.last: Batch | None = None  # the previous row
        self.length = 0  # of the open episode

    def __call__(self, fragment: Fragment) -> np.ndarray:
        """Each row's episode number. It also flags the time limits that it finds."""
        batch, count = fragment.batch, fragment.batch.count
        if fragment.place.file != self.file or fragment.starts_anew:
            self.file, self.last, self.length = fragment.place.file, None, 0
        if fragment.is_episode:
            self.serial, self.last = self.serial + 1, None
            return np.full(count, self.serial)
        if "eps_id" in batch:
            return np.full(count, BY_ID, np.int8)
        markers = batch.select("terminateds", "truncateds", "episode_starts", "t")
        options = self.reading.options
        if not markers and not options.horizon and not options.episode_per_file:
            raise DataError(
                f"{self.file}: nothing says where episodes end. Name an id with --map eps_id=COLUMN or a flag with "
                "--map terminateds=COLUMN, give their length with --horizon N, or use --episode-per-file. "
                "For a continuous log, name its column of times with --time COLUMN."
            )
        self._question_interleaving(batch)
        unmarked_limits = (
            "truncateds" not in batch and LONE_DONE not in batch and not markers.select("t", "episode_starts")
        )
        starts = self._starts(batch, unmarked_limits and not options.episode_per_file)
        horizon = options.horizon or (self.env_horizon if unmarked_limits and markers else None)
        if horizon and "truncateds" not in batch:
            starts = self._cut_at(horizon, starts, batch)
        elif unmarked_limits and "new_obs" not in batch and not options.episode_per_file:
            message = "no column marks time limits, so episodes may run together. Give their length with --horizon N"
            self.reading.note(Place(self.file), "doubtful end", message)
        serials = self.serial + starts.cumsum()
        self.serial, self.last = int(serials[-1]), batch.rows(slice(-1, None))
        return serials

    def _question_interleaving(self, batch: Batch) -> None:
        for name in batch.keys() & {"env", "env_id", "env_index", "env_idx", "env_num", "worker", "worker_id"}:
            if np.ndim(lane := batch[name]) == 1 and (lane[1:] != lane[:-1]).sum() > max(batch.count / 2, 1):
                message = f"{name} changes from row to row. If it tells environments apart, use --map eps_id={name}"
                self.reading.note(Place(self.file), "interleaved", message)

    def _starts(self, batch: Batch, by_observations: bool) -> np.ndarray:
        columns = ("terminateds", "truncateds", "t", *(("obs", "new_obs") if by_observations else ()))
        rows = batch.select(*columns)
        previous = rows.rows(slice(0, 1)) if self.last is None else self.last.select(*columns)
        flagged = np.zeros(batch.count, bool)
        for name in rows.keys() & {"terminateds", "truncateds"}:
            flagged |= np.append(previous.get(name, False), rows[name][:-1])
        starts = flagged | batch.get("episode_starts", False)
        if "t" in rows:
            starts |= rows["t"] <= np.append(previous.get("t", -1), rows["t"][:-1])
        if "new_obs" in rows and "new_obs" in previous:
            inner = np.arange(batch.count - 1)
            first = continues(Batch(new_obs=previous["new_obs"], obs=rows["obs"]), np.array([0]), np.array([0]))
            starts |= ~np.append(first, continues(rows, inner, inner + 1))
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


def group(batch: Batch, has_t: bool) -> tuple[np.ndarray | None, np.ndarray]:
    """The order that brings each episode's rows together, or None if they are so already, and the offsets."""
    keys = _keys(batch)
    t, file = batch["t"].astype(np.int64, copy=False), batch[FILE]
    if has_t and (offsets := _plain_offsets(keys, t, file, ends(batch))) is not None:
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
        doubtful = ends(batch)[rows] & (t[following] != t[rows] + 1)
    else:
        joined, doubtful = np.ones(len(rows), bool), ends(batch)[rows]
    # An id comes back in a separate recording: after an end, or in another file. Only evidence joins those.
    crossing = file[rows] != file[following]
    for i in np.flatnonzero(same_key & joined & (doubtful | crossing) & (batch[SERIAL][rows] == BY_ID)):
        evidence = batch["has_new_obs"][rows[i]] and continues(batch, rows[i : i + 1], following[i : i + 1])[0]
        if doubtful[i]:
            adjacent = following[i] == rows[i] + 1 and not crossing[i]
            joined[i] = evidence or (adjacent and not batch["has_new_obs"][rows[i]])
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
    doubtful = (t[1:] <= t[:-1]) | ended[:-1] | (file[1:] != file[:-1])
    return offsets if len(offsets) == keys.max() + 2 and not (same & doubtful).any() else None


def _keys(batch: Batch) -> np.ndarray:
    """One number per id, serial and agent, counted in order of first appearance."""
    parts = [batch[SERIAL], batch["eps_id"]]
    parts += [batch[name] for name in ("agent_index", "agent_id") if np.ndim(batch.get(name, 0)) == 1]
    parts = [part if part is parts[0] else _only_by_id(part, batch[SERIAL]) for part in parts]
    changes = np.zeros(batch.count, bool)
    changes[0] = True
    for part in parts:
        changes[1:] |= part[1:] != part[:-1]
    runs = np.flatnonzero(changes)
    numbers: dict[tuple, int] = {}
    labels = zip(*(map(str, part[runs]) if part.dtype == object else part[runs].tolist() for part in parts))
    keys = np.array([numbers.setdefault(label, len(numbers)) for label in labels], np.int32)
    return np.repeat(keys, np.diff(runs, append=batch.count))


def _only_by_id(part: np.ndarray, serials: np.ndarray) -> np.ndarray:
    part = np.nan_to_num(part) if part.dtype.kind == "f" else part
    return part if (serials == BY_ID).all() else np.where(serials == BY_ID, part, part[0])


def _by_step(keys: np.ndarray, t: np.ndarray, file: np.ndarray) -> np.ndarray:
    """Sort each id's rows by `t`. An id that repeats a `t` is several episodes: go by file, or else as found."""

    def repeats(*columns: np.ndarray) -> np.ndarray:
        order = np.lexsort((t, *columns))
        equal = np.logical_and.reduce([np.diff(column[order]) == 0 for column in (t, *columns)])
        return np.isin(keys, keys[order[1:][equal]])

    reused, reused_in_a_file = repeats(keys), repeats(file, keys)
    return np.lexsort((np.where(reused_in_a_file, 0, t), np.where(reused, file, 0), keys))
