"""Gathering demonstrations for training: fitted to the spaces, checked, and in memory if they are small enough."""

import collections
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from gymnasium.spaces import Box, Space

from offline_rl.core import spaces
from offline_rl.core.batch import leaves, named_leaves
from offline_rl.core.errors import DataError, warn
from offline_rl.core.names import Names
from offline_rl.data import layout
from offline_rl.data.dataset import Dataset
from offline_rl.data.episode_set import DistinctIds, aligned, in_one_order
from offline_rl.data.loading import Sources, Stream, datasets_of, listed, source_names, with_defaults
from offline_rl.data.read_options import Limits
from offline_rl.data.reading.chunks import joined
from offline_rl.data.reading.fitting import fit, with_obs_keys
from offline_rl.data.spool import Spool

Demos: TypeAlias = Dataset | Spool


def gather(
    sources: Sources | Spool,
    both: tuple[Space, Space] | None = None,
    obs_keys: Sequence[str] = (),
    names: Names | None = None,
) -> Demos:
    """`both` is an observation space and an action space, and `names` are a run's. Datasets in memory stay there."""
    if isinstance(sources, Spool):
        return sources
    parts = listed(sources)
    if not parts:
        raise DataError("Give at least one set of demonstrations.")
    budgets = [part.options.limits.memory_bytes for part in parts if isinstance(part, Stream)]
    budget, in_memory = max(budgets, default=Limits().memory_bytes), all(isinstance(part, Dataset) for part in parts)
    if both and not obs_keys and not spaces.has_pictures(both[0]):
        parts = [with_defaults(part, {"observes_cameras": False}) for part in parts]
    # Spaces go by position, so the columns have to be in order before they are fitted to them.
    sets = _in_one_order([_aligned(part, names or Names()) for part in parts])
    fitted = [_fitted(chunks, part, both, obs_keys) for chunks, part in zip(sets, parts)]
    chunks, held, size = _agreeing_on_rewards(fitted), [], 0
    for chunk in chunks:
        held.append(chunk)
        if (size := size + layout.size_in_bytes(chunk.batch)) > budget and not in_memory:
            emptied = (held.pop(0) for _ in range(len(held)))
            return Spool(map(DistinctIds(), itertools.chain(emptied, chunks)), budget)
    return joined(held, source_names(sources))


def pools(demos: Demos, whole_episodes: bool = False) -> Iterator[Dataset]:
    """Every step once, a part at a time."""
    return demos.pools(None, whole_episodes) if isinstance(demos, Spool) else iter([demos])


def digest(demos: Demos) -> str:
    """A fingerprint of the numbers that training reads, the same however they were stored or cut into pools."""
    hashes: dict[str, Any] = collections.defaultdict(hashlib.sha256)
    for pool in pools(demos):
        for name, leaf in named_leaves(pool.batch.without("eps_id")):
            if leaf.dtype != object:
                hashes[name].update(np.ascontiguousarray(leaf).data)
    return hashlib.sha256(b"".join(hashes[name].digest() for name in sorted(hashes))).hexdigest()[:32]


def _aligned(source: Sources, names: Names) -> Iterator[Dataset]:
    for chunk in datasets_of(source, {}):
        try:
            yield aligned(chunk, names)
        except DataError as error:
            raise DataError(f"The data in {', '.join(source_names(source))} does not fit the run: {error}.") from None


def _in_one_order(sets: list[Iterator[Dataset]]) -> list[Iterator[Dataset]]:
    firsts = [next(chunks) for chunks in sets]
    names = next(in_one_order([[first] for first in firsts])).names
    return [(aligned(chunk, names) for chunk in itertools.chain([firsts.pop(0)], chunks)) for chunks in sets]


def _fitted(
    chunks: Iterator[Dataset], source: Sources, both: tuple[Space, Space] | None, obs_keys: Sequence[str]
) -> Iterator[Dataset]:
    name, clipped = ", ".join(source_names(source)), 0
    for chunk in chunks:
        chunk = with_obs_keys(chunk, obs_keys)
        try:
            chunk = fit(chunk, *both) if both else chunk
        except DataError as error:
            raise DataError(f"The demonstrations {name} do not fit the environment's spaces: {error}.") from None
        space = chunk.header.action_space
        for (path, column), leaf in zip(
            named_leaves(chunk["actions"], "actions"), spaces.leaf_spaces(space) if space else ()
        ):
            if (outside := spaces.outside(leaf, column)).any() and not isinstance(leaf, Box):
                raise DataError(f"{name} has the {path} {column[outside][0]}, outside {leaf}. Check --env.")
            clipped += int(outside.sum())
        yield chunk.with_columns(actions=spaces.clip(space, chunk["actions"])) if clipped else chunk
    if clipped:
        warn(f"{clipped:,} actions in {name} lie outside the action space, and are clipped. Are they in other units?")


def _agreeing_on_rewards(sets: list[Iterator[Dataset]]) -> Iterator[Dataset]:
    firsts = [next(chunks) for chunks in sets]
    mixed = len({"rewards" in first for first in firsts}) > 1
    if mixed:
        warn("Only some of the demonstrations have rewards, so no rewards are used.")
    for chunks in sets:
        for chunk in itertools.chain([firsts.pop(0)], chunks):
            yield Dataset(chunk.batch.without("rewards"), chunk.offsets, chunk.header) if mixed else chunk


def check_legal(demos: Demos, mask_key: str) -> None:
    """An action that its own mask forbids has no likelihood to learn from."""
    if spaces.action_mask(spaces.space_tree(demos.observation_space), mask_key) is None:
        return
    for pool in pools(demos):
        mask, position = pool["obs"][mask_key], 0
        for leaf, column in zip(spaces.leaf_spaces(pool.action_space), leaves(pool["actions"])):
            if isinstance(leaf, Box):
                continue
            low, high = (bound.astype(np.int64).ravel() for bound in spaces.bounds(leaf))
            ends = position + np.cumsum(high - low + 1)
            if not isinstance(mask, np.ndarray) or mask.ndim != 2 or (position := ends[-1]) > mask.shape[1]:
                return  # not a mask for these actions, as the model will say
            chosen = column.reshape(pool.steps, -1) - high + ends - 1
            if (illegal := np.flatnonzero((np.take_along_axis(mask, chosen, 1) == 0).any(axis=1))).size:
                raise DataError(
                    f"The demonstrations take {len(illegal):,} actions that their '{mask_key}' forbids, first in "
                    f"episode {pool['eps_id'][illegal[0]]} at t={pool['t'][illegal[0]]}. Correct the masks."
                )
