"""From fragments to datasets of whole episodes, holding a bounded number of steps at a time."""

import bisect
import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from offline_rl.core.batch import Batch, take, tree_map
from offline_rl.core.errors import DataError
from offline_rl.data import layout
from offline_rl.data.episode_set import EpisodeSet, ends, only_rows
from offline_rl.data.formats.fragments import Fragment
from offline_rl.data.header import Header
from offline_rl.data.read_options import Place, Reading
from offline_rl.data.reading import dialects, fillers, pairing
from offline_rl.data.reading.boundaries import BY_ID, FILE, NUMBER, SERIAL, Segmenter, group
from offline_rl.data.reading.columns import LONE_DONE, MAYBE_DISCRETE, standardize

_HAS_T = "$has_t"
_WORKING = (SERIAL, FILE, NUMBER, LONE_DONE, MAYBE_DISCRETE, dialects.FINAL, fillers.RESET, _HAS_T)


@dataclass
class Chunk:
    """Whole episodes, and where each of their rows came from."""

    dataset: EpisodeSet
    files: list[Place]
    origins: Batch

    def place_of(self, row: int) -> Place:
        return self.files[self.origins[FILE][row]]._replace(number=int(self.origins[NUMBER][row]))

    def select(self, episodes: np.ndarray) -> "Chunk":
        return Chunk(self.dataset.select(episodes), self.files, self.origins.rows(self.dataset.rows_of(episodes)))


class Assembler:
    """Gathers fragments until they fill `budget` bytes, then gives the episodes that are complete."""

    def __init__(self, reading: Reading, budget: float, env_horizon: int | None = None) -> None:
        self.reading, self.budget = reading, budget
        self.horizon = reading.options.horizon or env_horizon
        self.segmenter = Segmenter(reading, env_horizon)
        self.masks, self.resets = fillers.Masks(reading), fillers.Resets(reading)
        self.dummy_starts = pairing.DummyStarts(reading)
        self.files: list[Place] = []
        self.header: Header | None = None
        self.core: layout.Layout = {}
        self.held: list[Batch] = []
        self.held_over = 0  # rows that the previous round found unfinished
        self.unfinished: dict[Any, tuple[int, int, int]] = {}  # of episodes given out: file, first and last t
        self.time_limits_are_marked, self.actions_are_discrete = False, True
        self.has_foreign_rows = False
        self.first_lone_done: Place | None = None

    def __call__(self, fragments: Iterable[Fragment]) -> Iterator[Chunk]:
        size, threshold = 0, self.budget
        for raw in fragments:
            fragment = standardize(dialects.translate(raw, self.reading), self.reading)
            if fragment and (fragment := self.masks(fragment)) and (batch := self._admit(fragment)):
                self.held.append(batch)
                size += layout.size_in_bytes(batch)
            if size > threshold:
                yield from self._release(final=False)
                # Scattered rows have to wait. Reading at least half as much again keeps the cost linear.
                size, threshold = 0, max(self.budget, sum(map(layout.size_in_bytes, self.held)) / 2)
        yield from self._release(final=True)
        if self.first_lone_done and not self.time_limits_are_marked and not self.reading.assumes("terminal"):
            message = (
                "a lone done flag does not say whether an episode terminated or met a time limit. "
                "Such ends are taken as terminations; if some are time limits, give the limit with --horizon N"
            )
            self.reading.note(self.first_lone_done, "doubtful end", message)
        if self.files:
            self.resets.doubt()
            self.dummy_starts.doubt(Place(self.files[0].file))

    def _admit(self, fragment: Fragment) -> Batch | None:
        """The fragment's rows with every core column, if they agree with those before them."""
        batch, count = fragment.batch, fragment.batch.count
        actions = batch["actions"]
        if fragment.is_ours and isinstance(actions, np.ndarray) and actions.ndim == 1 and actions.dtype.kind != "f":
            # In the form that foreign files have here, so that a folder may hold both.
            batch = Batch(batch, actions=actions[:, None], **{MAYBE_DISCRETE: np.ones(count, bool)})
        try:
            core = layout.layout_of(batch.select("obs", "actions", "rewards"))
            if "new_obs" in batch:
                layout.widen({"new_obs": core["obs"]}, layout.layout_of(batch.select("new_obs")))
            core = layout.widen(self.core or core, core)
            header = fragment.header
            if self.reading.options.env is not None:  # its spaces will replace these
                header = dataclasses.replace(header, observation_space=None, action_space=None)
            self.header, self.core = self.header.merged(header) if self.header else header, core
        except DataError as error:
            self.reading.damage(fragment.place, str(error))
            return None

        self.has_foreign_rows |= not fragment.is_ours
        self.time_limits_are_marked |= "truncateds" in batch
        serials = self.segmenter(fragment)
        if not self.files or self.files[-1][:2] != fragment.place[:2]:
            self.files.append(fragment.place)
        none = np.zeros(count, bool)
        defaults = {"new_obs": batch["obs"], "has_new_obs": ~none if "new_obs" in batch else none}
        defaults |= {"terminateds": none, "truncateds": none, "eps_id": serials}
        defaults["t"] = batch["t"] if "t" in batch else np.zeros(count, np.int64)
        numbers = np.full(count, fragment.place.number) if fragment.numbers is None else fragment.numbers
        origins = {SERIAL: serials, FILE: np.full(count, len(self.files) - 1, np.int32), NUMBER: numbers}
        origins |= {name: batch.get(name, none) for name in (LONE_DONE, MAYBE_DISCRETE, dialects.FINAL)}
        origins |= {_HAS_T: ~none if "t" in batch else none}
        resets = self.resets(fragment)
        origins |= {fillers.RESET: resets} if self.reading.assumes("autoreset") else {}
        return Batch(defaults | batch.without("episode_starts") | origins)

    def _release(self, final: bool) -> Iterator[Chunk]:
        if not self.held:
            return
        batch, self.held = layout.join(self.held), []
        order, offsets = group(batch, bool(batch[_HAS_T].all()))
        found = EpisodeSet(batch if order is None else batch.rows(order), offsets, self.header)
        del batch
        if not final:
            waiting = self._waiting(found, arrival := np.arange(found.steps) if order is None else order)
            rows = found.rows_of(waiting)
            self.held_over = len(rows)
            if len(rows):
                self.held = [found.batch.rows(rows[np.argsort(arrival[rows])])]
                found = _without(found, waiting)
        if self.reading.problems and found.episodes:
            found = self._without_damaged(found)
        if found.episodes:
            self._check_not_resumed(found)
            if (found := self._one_step_per_row(found)).episodes:
                yield self._completed(found)

    def _one_step_per_row(self, found: EpisodeSet) -> EpisodeSet:
        if self.reading.assumes("padded"):
            found = fillers.without_unmarked_padding(found)
        elif self.has_foreign_rows:
            fillers.question_blank_ends(found, Place(self.files[found[FILE][-1]].file), self.reading)
        if self.reading.assumes("autoreset"):
            found = only_rows(found, ~found[fillers.RESET])
        if self.reading.assumes("previous-action"):
            return pairing.with_actions_moved_back(found)
        self.dummy_starts.add(found)
        return pairing.without_final_rows(pairing.with_blank_rows_as_final(found))

    def _waiting(self, found: EpisodeSet, arrival: np.ndarray) -> np.ndarray:
        """Which episodes may yet get more rows: those that got some in this round, and are not evidently whole."""
        batch, first, last = found.batch, found.offsets[:-1], found.offsets[1:] - 1
        whole = ends(batch)[last] & (~batch[_HAS_T][last] | (batch["t"][last] == found.lengths - 1))
        latest = np.maximum.reduceat(arrival, first)
        by_id = batch[SERIAL][first] == BY_ID
        return (by_id & ~whole & (latest >= self.held_over)) | (latest == len(arrival) - 1)

    def _check_not_resumed(self, found: EpisodeSet) -> None:
        """Refuse to split an episode whose rows lie further apart than the memory limit."""
        if self.budget == float("inf"):
            return
        batch, first, last = found.batch, found.offsets[:-1], found.offsets[1:] - 1
        t, ended = batch["t"], ends(batch)
        whole = ended[last] & (t[first] == 0)
        for i in np.flatnonzero((batch[SERIAL][first] == BY_ID) & (~whole | bool(self.unfinished))):
            a, b = first[i], last[i]
            key = (batch["eps_id"][a], str(batch["agent_index"][a]) if "agent_index" in batch else None)
            if before := self.unfinished.pop(key, None):
                apart = t[a] > before[2] or t[b] < before[1]
                if apart if batch[_HAS_T][a] else before[0] == batch[FILE][a]:
                    place = self.files[batch[FILE][a]]._replace(number=int(batch[NUMBER][a]))
                    what = f"the distance between the rows of episode {key[0]}"
                    raise DataError(f"{place}: {self.reading.limits.exceeded('memory_bytes', what)}.")
            if not whole[i]:
                self.unfinished[key] = (int(batch[FILE][b]), int(t[a]), int(t[b]))

    def _without_damaged(self, found: EpisodeSet) -> EpisodeSet:
        """Leave out the episodes that may have had steps in a place that could not be read."""
        batch, first, last = found.batch, found.offsets[:-1], found.offsets[1:] - 1
        t, has_t = batch["t"], batch[_HAS_T][first]
        lacks_start, lacks_end = ~has_t | (t[first] > t.min()), ~ends(batch)[last]
        gapped = has_t & (t[last] - t[first] + 1 != found.lengths)
        damaged = gapped.copy()
        for index, file in enumerate(self.files):
            bad = sorted(
                p.place.number for p in self.reading.problems if p.place[:2] == file[:2] and p.kind == "damaged"
            )
            read = np.unique(batch[NUMBER][batch[FILE] == index]).tolist() if bad else []
            for i in np.flatnonzero(batch[FILE][first] == index) if bad else ():
                a, b = int(batch[NUMBER][first[i]]), int(batch[NUMBER][last[i]])
                if a == b and batch[SERIAL][first[i]] != BY_ID and found.lengths[i] > 1:
                    continue  # the whole episode lies in one sound place
                before, after = bisect.bisect_left(read, a), bisect.bisect_right(read, b)
                low = (read[before - 1] if before else 0) if lacks_start[i] else a
                high = (read[after] if after < len(read) else float("inf")) if lacks_end[i] else b
                inside = bisect.bisect_left(bad, b) - bisect.bisect_right(bad, a)
                around = bisect.bisect_left(bad, high) - bisect.bisect_right(bad, low)
                damaged[i] |= around > (inside if has_t[i] else 0)
        self.reading.dropped_episodes += int(damaged.sum())
        return found.select(~damaged)

    def _completed(self, found: EpisodeSet) -> Chunk:
        batch, first, last = Batch(found.batch), found.offsets[:-1], found.offsets[1:] - 1
        if not batch[_HAS_T].all():
            batch["t"] = np.where(batch[_HAS_T], batch["t"], np.arange(found.steps) - np.repeat(first, found.lengths))
        if not batch["has_new_obs"].all():  # take it from the following step, within the episode only
            lacking = ~batch["has_new_obs"]
            lacking[last] = False
            rows = np.flatnonzero(lacking)
            follows = batch["t"][rows + 1] == batch["t"][rows] + 1
            if follows.sum() < len(rows) / 2:
                self._question_step_numbers(batch, rows[~follows][0])
            rows = rows[follows]
            batch["new_obs"], batch["has_new_obs"] = (tree_map(np.copy, batch["new_obs"]), batch["has_new_obs"].copy())
            tree_map(lambda new, obs: new.__setitem__(rows, take(obs, rows + 1)), batch["new_obs"], batch["obs"])
            batch["has_new_obs"][rows] = True
        self.actions_are_discrete &= bool(batch[MAYBE_DISCRETE].all()) and _is_whole(batch["actions"])
        if self.actions_are_discrete:
            actions = batch["actions"][:, 0]
            batch["actions"] = actions.astype(np.int64) if actions.dtype.kind == "f" else actions
        if (lone := batch[LONE_DONE][last]).any():
            if self.horizon:
                limited = np.isin(np.arange(found.steps), last[lone & (found.lengths == self.horizon)])
                batch["terminateds"] = batch["terminateds"] & ~limited
                batch["truncateds"] = batch["truncateds"] | limited
            else:
                self.first_lone_done = self.first_lone_done or Place(self.files[batch[FILE][last[lone][0]]].file)
        if self.reading.assumes("terminal"):
            is_last = np.isin(np.arange(found.steps), last)
            batch["terminateds"], batch["truncateds"] = batch["terminateds"] | is_last, batch["truncateds"] & ~is_last
        elif self.horizon and not self.time_limits_are_marked:
            self._question_terminations(batch, last[found.lengths == self.horizon])
        if stated := self.reading.options.horizon:
            unmarked = last[~ends(batch)[last] & (found.lengths == stated)]
            batch["truncateds"] = batch["truncateds"] | np.isin(np.arange(found.steps), unmarked)
        columns = batch.without(*_WORKING, *(("has_new_obs",) if batch["has_new_obs"].all() else ()))
        ordered = Batch(columns.select(*layout.CORE) | columns)
        return Chunk(EpisodeSet(ordered, found.offsets, found.header), self.files, batch.select(FILE, NUMBER))

    def _question_step_numbers(self, batch: Batch, row: int) -> None:
        message = (
            f"its step number jumps from {batch['t'][row]} to {batch['t'][row + 1]}, and likewise at most rows, so "
            "they get no next observation. If that column is a clock and the rows follow each other, give it "
            "another name with --map clock=COLUMN"
        )
        self.reading.note(Place(self.files[batch[FILE][row]].file), "clock", message)

    def _question_terminations(self, batch: Batch, at_limit: np.ndarray) -> None:
        if len(rows := at_limit[batch["terminateds"][at_limit]]) and not self.reading.assumes("as-is"):
            message = (
                f"episodes terminate exactly at the time limit of {self.horizon:,} steps, and no column marks time "
                "limits. If its flag is set at those too, use --map dones=COLUMN; if not, --assume as-is"
            )
            self.reading.note(Place(self.files[batch[FILE][rows[0]]].file), "terminations at the limit", message)


def _without(found: EpisodeSet, waiting: np.ndarray) -> EpisodeSet:
    """Mostly it is the last episodes that wait, and then the others need no copying."""
    if not waiting[(first := waiting.argmax()) :].all():
        return found.select(~waiting)
    return EpisodeSet(found.batch.rows(slice(found.offsets[first])), found.offsets[: first + 1], found.header)


def _is_whole(numbers: np.ndarray) -> bool:
    return numbers.dtype.kind != "f" or bool(((numbers == np.rint(numbers)) & (np.abs(numbers) < 10_000)).all())
