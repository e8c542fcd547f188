"""Single values that a fault in a sensor, a controller or a logger put into demonstrations."""

import dataclasses
import math
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from offline_rl.core.batch import Batch, Tree, leaves, named_leaves, with_leaves
from offline_rl.core.errors import warn
from offline_rl.data.episode_set import AnySet
from offline_rl.data.statistics.spikes import FACTORS, NEIGHBOURS, find_spikes

_MOST_ENTRIES = 1000  # more are a picture


def without_spikes(data: AnySet, starts: np.ndarray, fits_bounds: bool) -> AnySet:
    """With each spike replaced by the median of the steps around it. `starts` are the rows that follow no other.

    With `fits_bounds`, a bound of the actions that a spike had set is drawn in too.
    """
    is_sequence = data.steps >= NEIGHBOURS * len(starts)  # steps that stand alone are compared with one another
    offsets = np.append(starts if is_sequence else 0, data.steps)
    batch, found = Batch(data.batch), []
    for name in (name for name in FACTORS if name in batch):
        mended = []
        for path, leaf in named_leaves(batch[name], name):
            spikes = _spikes(leaf, offsets, FACTORS[name])
            if name == "rewards" and is_sequence:  # the outcome of an episode may be as rare and large as it likes
                spikes = {place: x for place, x in spikes.items() if place[0] + 1 not in data.offsets}
            mended.append(leaf.copy() if spikes else leaf)
            for place, value in spikes.items():
                mended[-1][place] = value
                found.append((path, place, leaf[place]))
        batch[name] = with_leaves(batch[name], iter(mended))
    if not found:
        return data
    following = map(_following, leaves(data["new_obs"]), leaves(data["obs"]), leaves(batch["obs"]))
    batch["new_obs"] = with_leaves(data["new_obs"], following)
    path, (row, *entry), value = found[0]
    warn(
        f"Training leaves out {len(found):,} spike{'s' * (len(found) > 1)} in the demonstrations, far from the steps "
        f"before and after. The first is {path}{entry or ''} = {value:.6g}, in episode {data['eps_id'][row]} at "
        f"t={data['t'][row]}. model.remove_spikes=false keeps such values."
    )
    space = data.header.action_space
    space = _drawn_in(space, data["actions"], batch["actions"]) if fits_bounds else space
    return type(data)(batch, data.offsets, dataclasses.replace(data.header, action_space=space))


def _spikes(column: np.ndarray, offsets: np.ndarray, factor: float) -> dict[tuple[int, ...], float]:
    """The place of each, and the value to put there."""
    if column.dtype.kind != "f" or math.prod(column.shape[1:]) > _MOST_ENTRIES:
        return {}
    spikes = {}
    for entry in np.ndindex(column.shape[1:]):
        for row, usual, excess in find_spikes(column[:, *entry], offsets, factor):
            # It fades out between once and twice the limit, so that the result changes smoothly with the data.
            spikes[row, *entry] = usual + (column[row, *entry] - usual) / excess * max(2 - excess, 0)
    return spikes


def _following(new_obs: np.ndarray, obs: np.ndarray, mended: np.ndarray) -> np.ndarray:
    """A spike is also the next observation of the step before."""
    if mended is obs:
        return new_obs
    return np.concatenate([np.where(new_obs[:-1] == obs[1:], mended[1:], new_obs[:-1]), new_obs[-1:]])


def _drawn_in(space: Any, actions: Tree, mended: Tree) -> Any:
    """Bounds that are the extremes of the data were inferred from it when it was converted."""
    if type(space) is not Box or mended is actions:
        return space
    low = np.where(space.low == actions.min(0), mended.min(0), space.low)
    high = np.where(space.high == actions.max(0), mended.max(0), space.high)
    return Box(low, high, space.shape, actions.dtype.type)
