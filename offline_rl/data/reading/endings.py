"""Telling time limits from terminations, and final observations from the starts of other episodes."""

import collections
import math
from collections.abc import Callable

import numpy as np

from offline_rl.core.batch import Batch, take
from offline_rl.data.checks import layouts, motion
from offline_rl.data.episode_set import EpisodeSet, assigned, ends
from offline_rl.data.read_state import Place, Reading
from offline_rl.data.reading.columns import LONE_DONE

SHORTEST_LIMIT = 10
"""Episodes of one length below this are a bandit's or a short game's."""


class LastSteps:
    """Of episodes of one length. A game that ends by its rules shows that in its last reward or observation."""

    def __init__(self) -> None:
        self.count = self.paid = 0
        self.marks: np.ndarray | None = None
        """The entries that every last observation shares and no earlier one has, as a clock does. Others are NaN."""

    def add(self, found: EpisodeSet, episodes: np.ndarray) -> None:
        for episode in episodes[: max(100 - self.count, 0)]:
            steps, self.count = found.episode(episode), self.count + 1
            if "rewards" in steps and steps.count > 1:
                excess = np.abs(steps["rewards"] - np.median(steps["rewards"][:-1]))
                self.paid += bool(excess[-1] > 3 * excess[:-1].max())
            obs = motion.entries(steps["obs"], slice(None))
            obs = np.column_stack([obs, np.abs(obs).sum(axis=1)])  # a board that fills up is a clock too
            marks = np.where((obs[:-1] == obs[-1]).any(axis=0), np.nan, obs[-1])
            self.marks = marks if self.marks is None else np.where(marks == self.marks, marks, np.nan)

    @property
    def show_the_end(self) -> bool:
        has_clock = self.count > 1 and self.marks is not None and not np.isnan(self.marks).all()
        return has_clock or 3 * self.paid >= self.count


class LoneDones:
    """Finds the time limit behind a `done` flag that does not say why episodes end."""

    def __init__(self) -> None:
        self.lengths: collections.Counter[int] = collections.Counter()
        self.longest, self.last_steps = 0, LastSteps()

    def add(self, found: EpisodeSet, is_done: np.ndarray) -> None:
        self.lengths.update(found.lengths[is_done].tolist())
        if (longest := int(found.lengths.max())) > self.longest:
            self.longest, self.last_steps = longest, LastSteps()
        self.last_steps.add(found, np.flatnonzero(is_done & (found.lengths == self.longest)))

    @property
    def limit(self) -> int | None:
        """The greatest length, if more episodes end there than chance explains and nothing in them marks an end."""
        limit, count = self.longest, self.lengths[self.longest]
        if limit < SHORTEST_LIMIT or count < 2 or self.last_steps.show_the_end:
            return None
        nearby = sum(n for length, n in self.lengths.items() if 0.8 * limit <= length < limit)
        expected = (nearby + 1) / (0.2 * limit)
        log_chance = (count - 1) * math.log(expected) - math.lgamma(count)  # Poisson, of so many ties
        log_chance -= math.log(10) * (limit % 10 == 0)  # people choose round limits
        return limit if count > expected and log_chance < math.log(0.005) else None


class TimeLimits:
    """Makes each episode's end a termination or a truncation, as far as anything tells."""

    def __init__(self, reading: Reading, env_horizon: int | None) -> None:
        self.reading, self.horizon = reading, reading.options.horizon or env_horizon
        self.lone_dones, self.at_limit = LoneDones(), LastSteps()
        self.are_marked = self.are_surveyed = self.some_is_no_termination = False

    def __call__(self, found: EpisodeSet, is_checked: bool, survey: Callable[[], LoneDones] | None) -> EpisodeSet:
        """`survey` sees the episodes of all chunks, since the first already needs the limit that their lengths show."""
        last, lengths, options, limit = found.last_rows, found.lengths, self.reading.options, self.horizon
        terminated, truncated, lone = (found[name][last] for name in ("terminateds", "truncateds", LONE_DONE))
        if self.reading.assumes("terminal"):
            terminated, truncated = True, False
        else:
            if is_checked and not (options.horizon or self.are_marked or self.are_surveyed):
                self.lone_dones.add(found, lone)
                if survey and lone.any() and self.lone_dones.longest != limit:
                    self.lone_dones, self.are_surveyed = survey(), True
            limited = lone & np.isin(lengths, [limit or 0, self.lone_dones.limit or 0])
            limited |= ~terminated & (lengths == (options.horizon or 0))
            terminated, truncated = terminated & ~limited, truncated | limited
            if is_checked and "terminateds" not in options.columns:
                at_limit = (truncated | (lengths == (limit or 0))) & (lengths >= min(limit or np.inf, SHORTEST_LIMIT))
                self.some_is_no_termination |= not terminated[at_limit].all()
                self.at_limit.add(found, np.flatnonzero(at_limit & (not self.some_is_no_termination)))
        flags = {"terminateds": terminated, "truncateds": truncated}
        changed = assigned(found.batch.select(*flags), last, flags)
        return EpisodeSet(Batch(found.batch | changed), found.offsets, found.header)

    def check(self, place: Place, has_rate: bool) -> None:
        """A file that states a rate is a recording in real time, whose episodes are stopped by the clock."""
        # Where no episode ends earlier, only a long and round length, as of Gymnasium's limits, rules a game out.
        limit, is_one_length = self.lone_dones.limit, len(self.lone_dones.lengths) == 1
        if limit and limit != self.horizon and is_one_length and (limit < 100 or limit % 50) and not has_rate:
            self.reading.refuse(layouts.ONE_LENGTH, place, steps=limit)
        enough = 3 if self.are_marked else 1
        if self.at_limit.count >= enough and not (self.some_is_no_termination or self.at_limit.show_the_end):
            self.reading.refuse(layouts.TERMINAL_AT_THE_LIMIT, place)


def unmarked_limit(found: EpisodeSet) -> int | None:
    """The number of steps after which the observations always leap, as they do at a reset."""
    position = (np.arange(found.steps) - np.repeat(found.first_rows, found.lengths))[: motion.SAMPLE]
    inner = position[1:] > 0
    if inner.sum() < SHORTEST_LIMIT or not motion.is_real(found["obs"]):
        return None
    changes = np.diff(motion.entries(found["obs"]), axis=0)[inner]
    sizes, position = motion.Ruler(changes).of_most(changes), position[1:][inner]
    leaps = sizes > max(2, np.quantile(sizes, 0.9))
    rows, hits = np.bincount(position), np.bincount(position, leaps)
    for steps in np.flatnonzero(hits[SHORTEST_LIMIT:]) + SHORTEST_LIMIT:
        tried, hit = int(rows[steps::steps].sum()), int(hits[steps::steps].sum())
        if hit >= 0.6 * tried and math.log(math.comb(tried, hit)) + hit * math.log(leaps.mean()) < math.log(1e-7):
            return int(steps)
    return None


def resets_within_last_steps(found: EpisodeSet) -> bool:
    """Whether the last steps leap to where other episodes start, as under Gymnasium's same-step autoreset."""
    last, known = found.last_rows, found["has_new_obs"]
    last = last[ends(found.batch)[last] & known[last]][:1000]
    if not len(last) or not motion.is_real(found["obs"]):
        return False
    starts = set(map(bytes, motion.entries(found["obs"], found.first_rows[: motion.SAMPLE])))
    finals = motion.entries(found["new_obs"], last)
    if 2 * (restarts := np.array([bytes(final) in starts for final in finals])).sum() < len(last):
        return False
    if not len(others := np.flatnonzero((known & ~ends(found.batch))[: motion.SAMPLE])):
        return False
    # A log that was merely cut into episodes continues too, but without a leap.
    usual = motion.entries(found["new_obs"], others) - motion.entries(found["obs"], others)
    ruler = motion.Ruler(usual)
    leap, sizes = np.median(ruler.mean((finals - motion.entries(found["obs"], last))[restarts])), ruler.mean(usual)
    return bool(leap > max(2 * np.median(sizes), np.quantile(sizes, 0.95 if restarts.sum() > 2 else 1)))


def without_final_observations(found: EpisodeSet) -> EpisodeSet:
    ended = ends(found.batch)
    new_obs = assigned(found["new_obs"], ended, take(found["obs"], ended))
    return found.with_columns(new_obs=new_obs, has_new_obs=found["has_new_obs"] & ~ended)
