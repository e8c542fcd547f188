"""From fragments to datasets of whole episodes, holding a bounded number of steps at a time."""

import bisect
import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from offline_rl.core.batch import Batch
from offline_rl.core.errors import DataError
from offline_rl.data.checks import layouts
from offline_rl.data.decoding.fragments import CUT, Fragment
from offline_rl.data.episode_set import EpisodeSet, ends, only_rows
from offline_rl.data.read_state import Place, Reading
from offline_rl.data.reading import dialects, endings, fillers, ordering, pairing
from offline_rl.data.reading.actions import STABLE_BASELINES, WholeActions
from offline_rl.data.reading.boundaries import BY_ID, FILE, NUMBER, SERIAL, Segmenter, group
from offline_rl.data.reading.columns import LONE_DONE, MAYBE_DISCRETE, aligned, named
from offline_rl.data.reading.frame_keeping import FrameKeeper
from offline_rl.data.schema import layout
from offline_rl.data.schema.header import Header

_HAS_T = "$has_t"
_WORKING = (SERIAL, FILE, NUMBER, LONE_DONE, MAYBE_DISCRETE, dialects.FINAL, fillers.RESET, _HAS_T)
Reread = Callable[[Reading], Iterable[Fragment]]
"""Gives the same fragments once more."""


@dataclass
class Chunk:
    """Whole episodes, and where each of their rows came from."""

    dataset: EpisodeSet
    files: list[Place]
    origins: Batch
    normalizer: str | None = None
    """The library that wrote the actions, if it may have normalised them."""

    def place_of(self, row: int) -> Place:
        return self.files[self.origins[FILE][row]]._replace(number=int(self.origins[NUMBER][row]))


class Assembler:
    """Gathers fragments until they fill `budget` bytes, then gives the episodes that are complete."""

    def __init__(
        self, reading: Reading, budget: float, env_horizon: int | None = None, again: Reread | None = None
    ) -> None:
        self.reading, self.budget, self.again = reading, budget, again
        self.segmenter, self.time_limits = Segmenter(reading, env_horizon), endings.TimeLimits(reading, env_horizon)
        self.masks, self.resets = fillers.Masks(reading), fillers.Resets(reading)
        self.dummy_starts, self.next_observations = pairing.DummyStarts(reading), pairing.NextObservations()
        self.frames = FrameKeeper(reading)
        self.files: list[Place] = []
        self.header: Header | None = None
        self.core: layout.Layout = {}
        self.held: list[Batch] = []
        self.held_over = 0  # rows that the previous round found unfinished
        self.unfinished: dict[Any, tuple[int, int, int]] = {}  # of episodes given out: file, first and last t
        self.has_foreign_rows = self.has_end_flags = self.resets_in_last_steps = self.action_kind_is_known = False
        self.whole_actions, self.actions_are_discrete = WholeActions(), True
        self.normalizer: str | None = None

    def __call__(self, fragments: Iterable[Fragment]) -> Iterator[Chunk]:
        size, threshold = 0, self.budget
        for raw in fragments:
            fragment = named(raw, self.reading)
            if (
                fragment
                and (fragment := self.frames(fragment))
                and (fragment := self.masks(aligned(fragment, self.reading)))
                and (batch := self._admit(fragment))
            ):
                self.held.append(batch)
                size += layout.size_in_bytes(batch)
            if size > threshold:
                yield from self._release(final=False)
                # Scattered rows have to wait. Reading at least half as much again keeps the cost linear.
                waiting = sum(map(layout.size_in_bytes, self.held))
                size, threshold = 0, max(self.budget - waiting, waiting / 2)
        yield from self._release(final=True)
        if not self.files:
            return
        place = Place(self.files[0].file)  # the evidence for these checks adds up over all chunks
        self.resets.check()
        self.dummy_starts.check(place)
        if self.has_foreign_rows:
            self.next_observations.check(place, self.reading)
        self.time_limits.check(place, bool(self.header and self.header.rate))
        if self.actions_are_discrete:
            self.whole_actions.check(place, self.reading)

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
        self.time_limits.are_marked |= "truncateds" in batch
        has_kind = header.action_space is not None or bool(header.names.labels.keys() & set(header.names.actions))
        self.action_kind_is_known |= has_kind or fragment.is_ours or fragment.from_rllib
        self.normalizer = (
            "RLlib" if fragment.from_rllib else STABLE_BASELINES if fragment.from_stable_baselines else None
        )
        serials = self.segmenter(fragment)
        self.has_end_flags |= "terminateds" in batch or "truncateds" in batch
        if not self.files or self.files[-1][:2] != fragment.place[:2]:
            self.files.append(fragment.place)
        none = np.zeros(count, bool)
        defaults = {"new_obs": batch["obs"], "has_new_obs": ~none if "new_obs" in batch else none}
        defaults |= {"terminateds": none, "truncateds": batch.get(CUT, none), "eps_id": serials}
        defaults |= {"t": np.zeros(count, np.int64), LONE_DONE: none, MAYBE_DISCRETE: none, dialects.FINAL: none}
        numbers = np.full(count, fragment.place.number) if fragment.numbers is None else fragment.numbers
        origins = {SERIAL: serials, FILE: np.full(count, len(self.files) - 1, np.int32), NUMBER: numbers}
        origins[_HAS_T] = ~none if "t" in batch else none
        resets = self.resets(fragment)
        origins |= {fillers.RESET: resets} if self.reading.assumes("autoreset") else {}
        return Batch(defaults | batch.without("episode_starts", CUT) | origins)

    def _release(self, final: bool) -> Iterator[Chunk]:
        if not self.held:
            return
        batch, self.held = layout.join(self.held), []
        is_checked = self.has_foreign_rows and not self.reading.assumes("as-is")
        ids_may_name_units = is_checked and "eps_id" in self.reading.options.columns
        order, offsets = group(batch, bool(batch[_HAS_T].all()), ids_may_name_units)
        found = EpisodeSet(batch if order is None else batch.rows(order), offsets, self.header)
        del batch
        if is_checked and not self.resets_in_last_steps and not self.reading.lists_failed_checks:  # those report it
            self.resets_in_last_steps = endings.resets_within_last_steps(found)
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
            if is_checked:
                self._check_rows(found)
            if (found := self._one_step_per_row(found)).episodes:
                found = endings.without_final_observations(found) if self.resets_in_last_steps else found
                survey = self._surveyed if self.again and not final else None
                yield self._completed(self.time_limits(found, is_checked, survey))

    def _check_rows(self, found: EpisodeSet) -> None:
        place, reading = Place(self.files[found[FILE][-1]].file), self.reading
        ordering.check_order(found, bool((found[SERIAL] == BY_ID).any()) and not reading.options.time, place, reading)
        if not reading.assumes("padded") and fillers.looks_padded(found):
            reading.refuse(layouts.PADDING, place)
        if self.segmenter.may_miss_limits and (steps := endings.unmarked_limit(found)):
            reading.refuse(layouts.UNMARKED_LIMIT, place, steps=steps)

    def _one_step_per_row(self, found: EpisodeSet) -> EpisodeSet:
        if self.reading.assumes("padded"):
            found = fillers.without_unmarked_padding(found)
        if self.reading.assumes("autoreset"):
            found = only_rows(found, ~found[fillers.RESET])
        if self.reading.assumes("previous-action"):
            return pairing.with_actions_moved_back(found)
        self.dummy_starts.add(found)
        return pairing.without_final_rows(found)

    def _waiting(self, found: EpisodeSet, arrival: np.ndarray) -> np.ndarray:
        """Which episodes may yet get more rows: those that got some in this round, and are not evidently whole."""
        batch, first, last = found.batch, found.first_rows, found.last_rows
        whole = ends(batch)[last] & (~batch[_HAS_T][last] | (batch["t"][last] == found.lengths - 1))
        latest = np.maximum.reduceat(arrival, first)
        by_id = batch[SERIAL][first] == BY_ID
        return (by_id & ~whole & (latest >= self.held_over)) | (latest == len(arrival) - 1)

    def _check_not_resumed(self, found: EpisodeSet) -> None:
        """Refuse to split an episode whose rows lie further apart than the memory limit."""
        if self.budget == float("inf"):
            return
        batch, first, last = found.batch, found.first_rows, found.last_rows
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
        batch, first, last = found.batch, found.first_rows, found.last_rows
        t, has_t = batch["t"], batch[_HAS_T][first]
        lacks_start, lacks_end = ~has_t | (t[first] > t.min()), ~ends(batch)[last]
        damaged = has_t & (t[last] - t[first] + 1 != found.lengths)
        places = [problem.place for problem in self.reading.problems if problem.kind == "damaged"]
        for index, file in enumerate(self.files):
            bad = sorted(place.number for place in places if place[:2] == file[:2])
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
        batch, first, last = Batch(found.batch), found.first_rows, found.last_rows
        if not batch[_HAS_T].all():
            batch["t"] = np.where(batch[_HAS_T], batch["t"], np.arange(found.steps) - np.repeat(first, found.lengths))
        self.next_observations(batch, last)
        self.actions_are_discrete &= bool(batch[MAYBE_DISCRETE].all()) and _is_whole(batch["actions"])
        if self.actions_are_discrete:
            actions = batch["actions"][:, 0]
            batch["actions"] = actions.astype(np.int64) if actions.dtype.kind == "f" else actions
            if not (self.action_kind_is_known or self.reading.options.env or self.reading.options.actions):
                self.whole_actions.add(batch["actions"])
        columns = batch.without(*_WORKING, *(("has_new_obs",) if batch["has_new_obs"].all() else ()))
        header = found.header if self.has_end_flags else dataclasses.replace(found.header, has_end_flags=False)
        dataset = EpisodeSet(Batch(columns.select(*layout.CORE) | columns), found.offsets, header)
        return Chunk(dataset, self.files, batch.select(FILE, NUMBER), self.normalizer)

    def _surveyed(self) -> endings.LoneDones:
        """In a pass of its own, without the cameras if the file has other observations."""
        assert self.again
        for cameras in dict.fromkeys((False, self.reading.options.observes_cameras)):
            options = self.reading.options.replace(observes_cameras=cameras)
            reading = Reading(options, tolerates=True, quiet=True, lazy_frames=True)
            survey = Assembler(reading, self.budget, self.time_limits.horizon)
            collections.deque(survey(self.again(survey.reading)), maxlen=0)
            if survey.time_limits.lone_dones.longest:
                break
        return endings.LoneDones() if survey.time_limits.are_marked else survey.time_limits.lone_dones


def _without(found: EpisodeSet, waiting: np.ndarray) -> EpisodeSet:
    """Mostly it is the last episodes that wait, and then the others need no copying."""
    if not waiting[(first := waiting.argmax()) :].all():
        return found.select(~waiting)
    return EpisodeSet(found.batch.rows(slice(found.offsets[first])), found.offsets[: first + 1], found.header)


def _is_whole(numbers: np.ndarray) -> bool:
    return numbers.dtype.kind != "f" or bool(((numbers == np.rint(numbers)) & (np.abs(numbers) < 10_000)).all())
