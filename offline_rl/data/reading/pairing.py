"""Pairing each observation with its action and its outcome, where a file's rows do not."""

import numpy as np

from offline_rl.core.batch import Batch, Tree, leaves, take
from offline_rl.data.checks import layouts, motion
from offline_rl.data.decoding.cells import values
from offline_rl.data.episode_set import EpisodeSet, assigned, marked, only_rows
from offline_rl.data.read_state import Place, Reading
from offline_rl.data.reading.dialects import FINAL
from offline_rl.data.reading.fillers import are_blank


def without_final_rows(found: EpisodeSet) -> EpisodeSet:
    """A row that holds only the final observation gives that, and the kind of end, to the step before it.

    In a table, that is also an episode's last row if it has no action. Its end may be flagged on either row.
    """
    last = found.last_rows[found.lengths > 1]
    is_blank = values.are_nan(take(found.batch.select("actions", "rewards"), last))
    blank = marked(found, last[is_blank & ~found["has_new_obs"][last] & ~found[FINAL][last]])
    if not (final := found[FINAL] | blank).any():
        return found
    rows = np.setdiff1d(np.flatnonzero(final), found.first_rows)
    given = {name: found[name][rows] | (blank[rows] & found[name][rows - 1]) for name in ("terminateds", "truncateds")}
    given |= {"new_obs": take(found["obs"], rows), "has_new_obs": True}
    return only_rows(found.with_columns(**assigned(found.batch.select(*given), rows - 1, given)), ~final)


def with_actions_moved_back(found: EpisodeSet) -> EpisodeSet:
    """For rows that hold the action and the reward which led to their observation, as DrQ's and Dreamer's do."""
    is_first = marked(found, found.first_rows)
    moved = only_rows(found, ~is_first)
    columns = {"obs": take(found["obs"], np.flatnonzero(~is_first) - 1), "new_obs": moved["obs"], "t": moved["t"] - 1}
    if np.size(discount := moved.batch.get("discount", ())) == moved.steps:  # 0 where the episode terminated
        is_last = marked(moved, moved.last_rows)
        columns["terminateds"] = moved["terminateds"] | (is_last & (np.ravel(discount) == 0))
        columns["truncateds"] = is_last & ~columns["terminateds"]
    return moved.with_columns(**columns, has_new_obs=np.ones(moved.steps, bool))


class NextObservations:
    """Takes those that a file lacks from the following step, within the episode only."""

    def __init__(self) -> None:
        self.pairs = self.jumps = 0
        self.first_jump: dict[str, int] = {}

    def __call__(self, batch: Batch, last_rows: np.ndarray) -> None:
        rows = np.flatnonzero(assigned(~batch["has_new_obs"], last_rows, False))
        follows = batch["t"][rows + 1] == batch["t"][rows] + 1
        self.pairs, self.jumps = self.pairs + len(rows), self.jumps + int((~follows).sum())
        if not self.first_jump and not follows.all():
            self.first_jump = dict(zip(("before", "after"), batch["t"][rows[follows.argmin()] :]))
        if len(rows := rows[follows]):
            batch["new_obs"] = assigned(batch["new_obs"], rows, take(batch["obs"], rows + 1))
            batch["has_new_obs"] = assigned(batch["has_new_obs"], rows, True)

    def check(self, place: Place, reading: Reading) -> None:
        if self.jumps > self.pairs / 2:
            reading.refuse(layouts.STEP_NUMBERS, place, **self.first_jump)


class DummyStarts:
    """Notices when every episode begins with an action and a reward of zero, more often than chance explains."""

    def __init__(self, reading: Reading) -> None:
        self.reading, self.possible = reading, not reading.assumes("previous-action", "as-is")
        self.episodes = self.others = self.blank_others = self.blank_seconds = 0
        self.errors = np.zeros(2)  # of explaining a change by the action in the row before, and in its own

    def add(self, found: EpisodeSet) -> None:
        first = found.first_rows
        outcomes = found.batch.select("actions", "rewards")
        self.possible = (
            self.possible and not found["has_new_obs"].any() and bool(are_blank(take(outcomes, first)).all())
        )
        if self.possible:
            # A policy may well begin with its action number 0 every time.
            is_real = any(leaf.dtype.kind == "f" for leaf in leaves(found["actions"]))
            blank = are_blank(outcomes if is_real else Batch(rewards=outcomes.get("rewards", np.zeros(found.steps))))
            self.episodes, self.others = self.episodes + found.episodes, self.others + found.steps - found.episodes
            self.blank_others += int(blank.sum()) - found.episodes
            seconds = first[found.lengths > 1] + 1
            if is_real:
                blank[seconds] |= _rise_gently(found["actions"], seconds)
                self.errors += _errors_of_pairings(found)
            self.blank_seconds += int(blank[seconds].sum())  # as when a person or a smooth path starts slowly

    def check(self, place: Place) -> None:
        rate = (self.blank_others + 1) / (self.others + 1)
        as_paired, moved_back = self.errors
        starts_still = 2 * self.blank_seconds > self.episodes or as_paired < 0.7 * moved_back
        if self.possible and rate**self.episodes < 0.01 and (not starts_still or moved_back < 0.1 * as_paired):
            self.reading.refuse(layouts.DUMMY_ACTIONS, place)


def _rise_gently(actions: Tree, seconds: np.ndarray) -> np.ndarray:
    """Which of these rows hold a small action, or one that lies halfway from zero to the next."""
    ruler = motion.Ruler(motion.entries(actions))
    second, third = (motion.entries(actions, np.minimum(seconds + n, len(leaves(actions)[0]) - 1)) for n in (0, 1))
    return (ruler.mean(second) < 0.3) | (ruler.mean(second - third / 2) < 0.25 * ruler.mean(second))


def _errors_of_pairings(found: EpisodeSet) -> np.ndarray:
    """Of a linear model of each change, given the observation and the action in the row before or the row after."""
    rows = np.setdiff1d(np.arange(min(found.steps, 2000)), found.last_rows)
    obs = motion.entries(found["obs"], rows)
    changes, errors = motion.entries(found["obs"], rows + 1) - obs, np.zeros(2)
    for shift in (0, 1):
        inputs = np.column_stack([obs, motion.entries(found["actions"], rows + shift), np.ones(len(rows))])
        if len(rows) > 5 * inputs.shape[1]:
            misses = changes - inputs @ np.linalg.lstsq(inputs, changes, rcond=None)[0]
            errors[shift] = motion.Ruler(changes).mean(misses).sum()
    return errors
