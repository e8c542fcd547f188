"""Rows that are no steps: padding, a buffer's unfilled rows, and those on which a vector environment only resets."""

import dataclasses

import numpy as np

from offline_rl.core.batch import Batch, Tree, leaves, take
from offline_rl.core.errors import DataError
from offline_rl.core.frames import by_pieces
from offline_rl.data.checks import layouts, motion
from offline_rl.data.decoding.cells import values
from offline_rl.data.decoding.fragments import Fragment
from offline_rl.data.episode_set import EpisodeSet, assigned, continues, ends, only_rows
from offline_rl.data.read_state import Place, Reading
from offline_rl.data.schema import column_names

RESET = "$reset"
"""Marks the rows that look like resets."""
_NAMED_BY_USERS = ("is_step", "is_pad")


class Masks:
    """A mask may mean other things, such as the opposite of an end flag. Unless its name is plain, the rows decide."""

    def __init__(self, reading: Reading) -> None:
        self.reading, self.ended_in_padding = reading, False

    def __call__(self, fragment: Fragment) -> Fragment | None:
        """Without the rows that a column marks as padding."""
        try:
            found = (self._steps(fragment, name) for name in fragment.batch if column_names.is_mask(name))
            real = next((real for real in found if real is not None), None)
        except DataError as error:
            self.reading.damage(fragment.place, str(error))
            return None
        after_padding, self.ended_in_padding = self.ended_in_padding, real is not None and not real[-1]
        if real is None and not after_padding:
            return fragment
        batch = fragment.batch.without(*_NAMED_BY_USERS)
        real = np.ones(batch.count, bool) if real is None else real
        resumes = real & np.append(after_padding, ~real[:-1])
        if resumes.any():  # padding lies between episodes
            batch["episode_starts"] = resumes | batch.get("episode_starts", False)
        numbers = None if fragment.numbers is None else fragment.numbers[real]
        return dataclasses.replace(fragment, batch=batch.rows(real), numbers=numbers) if real.any() else None

    def _steps(self, fragment: Fragment, name: str) -> np.ndarray | None:
        """Which rows are real, if this column says so."""
        batch, meaning = fragment.batch, column_names.MASKS[column_names.simplified(name)]
        if name not in _NAMED_BY_USERS and (fragment.is_ours or not _holds_flags(batch[name])):
            return None
        mask = values.flags(batch[name], name)
        if meaning is not None:
            if _splits_an_episode(fragment, mask == meaning):
                raise DataError(f"{name} leaves out rows inside an episode. Name their numbers with --map t=COLUMN")
            return mask == meaning
        readings = (mask, ~mask) if "pad" in name.lower() else (mask,)
        if any(real.all() for real in readings) or self.reading.assumes("as-is"):
            return None
        for real in readings:
            if _are_filler(batch, ~real) and not _splits_an_episode(fragment, real):
                if fragment.numbers is not None:  # in a table of steps, padding is unusual enough to mention
                    message = f"the rows that {name} marks as padding are left out"
                    self.reading.note(Place(fragment.place.file), "padding left out", message)
                return real
        if not _mirrors_ends(batch, mask):
            self.reading.refuse(layouts.MASK, Place(fragment.place.file), column=name)
        return None


def _holds_flags(column: Tree) -> bool:
    return isinstance(column, np.ndarray) and column.size == len(column) and bool(((column == 0) | (column == 1)).all())


def _mirrors_ends(batch: Batch, mask: np.ndarray) -> bool:
    """Whether it is false just where episodes end or start, as the masks of value targets are."""
    flags = list(batch.select("terminateds", "truncateds").values())
    return any((mask != ended).all() or (mask[1:] != ended[:-1]).all() for ended in flags and [*flags, ends(batch)])


def _splits_an_episode(fragment: Fragment, real: np.ndarray) -> bool:
    """Whether leaving the other rows out would make neighbours of two steps that are none."""
    rows, batch = np.flatnonzero(real), fragment.batch
    gaps = np.flatnonzero(np.diff(rows) > 1)
    if "t" in batch or "new_obs" in batch:
        return False
    if "eps_id" in batch:
        return bool((batch["eps_id"][rows[gaps]] == batch["eps_id"][rows[gaps + 1]]).any())
    return fragment.is_episode and len(gaps) > 0


def _are_filler(batch: Batch, padding: np.ndarray) -> bool:
    """Whether each of these rows has an observation of one value throughout, or repeats the row before."""
    rows = np.flatnonzero(padding)
    filler = np.zeros(len(rows), bool)
    for column in batch.select("obs", "new_obs").values():
        own, before = values.side_by_side(take(column, rows)), values.side_by_side(take(column, rows - 1))
        is_uniform = (own == own[:, :1]).all(axis=1) & (own.shape[1] > 1 or own[:, 0] <= 0)
        filler |= is_uniform | np.isnan(own).all(axis=1) | (own == before).all(axis=1)
    # The first row of padding may hold the final observation.
    return bool((filler | (padding[rows - 1] == 0) & np.append(filler[1:], False)).all())


def are_blank(column: Tree) -> np.ndarray:
    """Which rows hold only zeros or NaN."""
    blank = [by_pieces(lambda x: ~np.nan_to_num(x).any(axis=tuple(range(1, x.ndim))), leaf) for leaf in leaves(column)]
    return np.logical_and.reduce(blank)


def _are_blank_steps(batch: Batch) -> np.ndarray:
    into_nothing = batch["has_new_obs"] & are_blank(batch["new_obs"]) & ~ends(batch)
    return are_blank(batch.select("actions", "rewards")) & (are_blank(batch["obs"]) | into_nothing)


def without_unmarked_padding(found: EpisodeSet) -> EpisodeSet:
    """Without the rows after an end flag, and the blank ones in which an episode ends."""
    ended = ends(found.batch)
    ends_before = np.cumsum(ended) - ended
    after_the_end = ends_before > np.repeat(ends_before[found.first_rows], found.lengths)
    real_before = np.append(0, np.cumsum(~_are_blank_steps(found.batch)))
    trailing = real_before[:-1] == np.repeat(real_before[found.offsets[1:]], found.lengths)
    return only_rows(found, ~trailing & ~after_the_end & ~np.repeat(_are_leftovers(found), found.lengths))


def _are_leftovers(found: EpisodeSet) -> np.ndarray:
    """Which episodes are one row over and over, after another's end flag and without one of their own."""
    ended = ends(found.batch)[found.last_rows]
    leftovers = np.append(False, ended[:-1]) & ~ended & (found.lengths > 1)
    for episode in np.flatnonzero(leftovers).tolist():
        rows = motion.entries(found.episode(episode).select("obs", "actions"))
        leftovers[episode] = (rows[1:] == rows[-1]).all() and (len(rows) > 2 or not rows.any())
    return leftovers


def looks_padded(found: EpisodeSet) -> bool:
    """Rows of zeros could be steps, so only the user can have them left out."""
    if not motion.is_real(found["obs"]):
        return False
    if _are_leftovers(found).any():
        return True
    last, ended = found.last_rows, ends(found.batch)
    if not are_blank(take(found.batch.select("actions", "rewards"), last)).any():
        return False
    blank = _are_blank_steps(found.batch)
    last_real = np.maximum.accumulate(np.where(blank, -1, np.arange(found.steps)))[last]
    tails = np.minimum(last - last_real, found.lengths)
    least = 2 if sum(leaf[0].size for leaf in leaves(found["obs"])) == 1 else 1  # one number is zero by chance
    if (blank[1:] & blank[:-1] & ended[1:] & ended[:-1]).sum() > 1 and 2 * ended[~blank].mean() < 1:
        return True  # flagged as ends too
    padded = (tails >= least) & ~ended[last] & (last_real >= 0) & ((tails < found.lengths) | (last == last[-1]))
    if len(set(found.lengths[padded])) != 1:
        return False
    # A robot that slows down to zero is near it before it gets there.
    sample = motion.entries(found["obs"], np.flatnonzero(~blank)[: motion.SAMPLE])
    ruler = motion.Ruler(sample)
    return bool(np.median(ruler.mean(motion.entries(found["obs"], last_real[padded]))) > 0.3)


class Resets:
    """Gymnasium's vector environments spend the step after an end on resetting. It ignores its action, and earns 0."""

    def __init__(self, reading: Reading) -> None:
        self.reading = reading
        self.file, self.last_row = "", Batch()
        self.steps = self.unpaid = self.after_ends = self.like_resets = 0
        self.saw_terminal_start = self.first_step_pays = False

    def __call__(self, fragment: Fragment) -> np.ndarray:
        """Which rows look like such a step."""
        batch = fragment.batch
        markers = batch.select("terminateds", "truncateds")
        is_recorded = fragment.is_ours or fragment.from_rllib  # by collectors that know of resets
        if not markers or (is_recorded and not self.reading.assumes("autoreset")):
            return np.zeros(batch.count, bool)
        ended, goes_on = ends(batch), self.file == fragment.place.file and not fragment.starts_anew
        unpaid = np.nan_to_num(batch["rewards"]) == 0 if "rewards" in batch else np.ones(batch.count, bool)
        rows = np.flatnonzero(ended[:-1]) + 1
        outcomes = batch.select(*markers, "new_obs")
        like_resets = self._like_resets(outcomes.rows(rows - 1), batch, rows, unpaid)
        if goes_on and self.last_row:
            like_resets = np.append(self._like_resets(self.last_row, batch, np.array([0]), unpaid), like_resets)
            rows = np.append(0, rows)
        self.first_step_pays |= not goes_on and not unpaid[0]
        self.file, self.last_row = fragment.place.file, outcomes.rows([-1]) if ended[-1] else Batch()
        self.steps, self.unpaid = self.steps + batch.count, self.unpaid + int(unpaid.sum())
        self.after_ends, self.like_resets = self.after_ends + len(rows), self.like_resets + int(like_resets.sum())
        return assigned(np.zeros(batch.count, bool), rows[like_resets], True)

    def _like_resets(self, before: Batch, batch: Batch, rows: np.ndarray, unpaid: np.ndarray) -> np.ndarray:
        alike = unpaid[rows]
        if alike.any() and "new_obs" in before:
            pairs = Batch(new_obs=before["new_obs"], obs=take(batch["obs"], rows))
            alike &= continues(pairs, np.arange(len(rows)), np.arange(len(rows)))
            # No step starts from a terminal state and leads away from it.
            if motion.is_real(pairs) and "new_obs" in batch:
                moves = ~continues(batch, rows, rows)
                self.saw_terminal_start |= bool((alike & moves & before.get("terminateds", False)).any())
        return alike

    def check(self) -> None:
        """Once all rows are seen. A reward of 0 shows nothing where rewards are sparse, or every episode begins so."""
        if self.reading.assumes("autoreset", "previous-action") or not 0 < self.after_ends == self.like_resets:
            return
        chance = ((self.unpaid - self.after_ends + 1) / (self.steps - self.after_ends + 1)) ** self.after_ends
        if (chance < 0.01 and self.first_step_pays) or self.saw_terminal_start:
            self.reading.refuse(layouts.RESET_ROWS, Place(self.file))
