"""Gathering demonstrations for training: fitted to the spaces, checked, and in memory if they are small enough."""

import collections
import dataclasses
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from gymnasium.spaces import Box, Space

from offline_rl.core import spaces
from offline_rl.core.batch import Batch, leaves, named_leaves
from offline_rl.core.errors import DataError, warn
from offline_rl.core.frames import pieces
from offline_rl.core.names import Names
from offline_rl.core.pictures import Shrinker
from offline_rl.core.tasks import tasks_of, without_task
from offline_rl.data.dataset import Dataset
from offline_rl.data.demos.spikes import without_spikes
from offline_rl.data.demos.spool import Spool
from offline_rl.data.demos.stored_frames import StoredOnce, bytes_in_memory
from offline_rl.data.demos.tasks import told, untold
from offline_rl.data.episode_set import DistinctIds, aligned, in_one_order
from offline_rl.data.loading import Sources, Stream, datasets_of, listed, options_of, source_names, with_defaults
from offline_rl.data.read_options import Limits
from offline_rl.data.reading.chunks import joined
from offline_rl.data.reading.fitting import fit, with_obs_keys

Demos: TypeAlias = Dataset | Spool


def gather(
    sources: Sources | Spool,
    both: tuple[Space, Space] | None = None,
    obs_keys: Sequence[str] = (),
    names: Names | None = None,
    *,
    checks_units: bool = False,
    needs_rewards: bool = False,
    removes_spikes: bool = False,
    shrinker: Shrinker | None = None,
) -> Demos:
    """`both` is an observation space and an action space, and `names` are a run's. Datasets in memory stay there.

    With a `shrinker`, the result has its pictures and their space. Those from files are then `Frames`, stored once.
    """
    if isinstance(sources, Spool):
        return sources
    parts = listed(sources)
    if not parts:
        raise DataError("Give at least one set of demonstrations.")
    tasks = tasks_of(both[0]) if both else []
    if both:  # the task joins the observations last, once they fit
        parts, both = [untold(x) if isinstance(x, Dataset) else x for x in parts], (without_task(both[0]), both[1])
    budgets = [part.options.limits.memory_bytes for part in parts if isinstance(part, Stream)]
    budget, in_memory = max(budgets, default=Limits().memory_bytes), all(isinstance(part, Dataset) for part in parts)
    if both and not obs_keys and not spaces.has_pictures(both[0]):
        parts = [with_defaults(part, {"observes_cameras": False}) for part in parts]
    if both and shrinker:
        shrinker.expect(both[0])
    # Spaces go by position, so the columns have to be in order before they are fitted to them.
    sets = in_one_order([_aligned(part, names or Names(), shrinker) for part in parts])
    fitted = [
        _fitted(chunks, part, both, obs_keys, checks_units and not is_taken_as_is(part), shrinker)
        for chunks, part in zip(sets, parts)
    ]

    def finished(data: Dataset, is_whole: bool = False) -> Dataset:
        if removes_spikes:
            data = without_spikes(data, unbroken(data).first_rows, fits_bounds=is_whole and both is None)
        return _clipped(data)

    chunks, held, size = _agreeing_on_rewards(fitted, parts, needs_rewards), [], 0
    chunks = map(StoredOnce(budget), chunks) if shrinker and not in_memory else chunks
    for chunk in chunks:
        held.append(chunk)
        if (size := size + bytes_in_memory(chunk.batch)) > budget and not in_memory:
            emptied = (held.pop(0) for _ in range(len(held)))
            return told(Spool(map(DistinctIds(), map(finished, itertools.chain(emptied, chunks))), budget), tasks)
    return told(finished(joined(held, source_names(sources)), is_whole=True), tasks)


def is_taken_as_is(sources: Sources) -> bool:
    return all("as-is" in options_of(source).get("assume", ()) for source in listed(sources))


def unbroken(data: Dataset) -> Dataset:
    """With episodes cut where `t` skips steps. One that is numbered in larger strides throughout skips none."""
    strides = np.diff(data["t"].astype(np.float64), prepend=-np.inf)
    strides[data.first_rows] = np.inf
    usual = np.where(data.lengths > 2, np.minimum.reduceat(strides, data.first_rows), 1)
    starts = np.flatnonzero(strides > 1.5 * np.repeat(usual.clip(min=1), data.lengths))
    return data if len(starts) == data.episodes else Dataset(data.batch, np.append(starts, data.steps), data.header)


def pools(demos: Demos, whole_episodes: bool = False) -> Iterator[Dataset]:
    """Every step once, a part at a time."""
    return demos.pools(None, whole_episodes) if isinstance(demos, Spool) else iter([demos])


def digest(demos: Demos) -> str:
    """A fingerprint of the numbers that training reads, the same however they were stored or cut into pools."""
    hashes: dict[str, Any] = collections.defaultdict(hashlib.sha256)
    for pool in pools(demos):
        for name, leaf in named_leaves(pool.batch.without("eps_id")):
            if leaf.dtype != object:
                for piece in pieces(leaf):
                    hashes[name].update(np.ascontiguousarray(piece).data)
    return hashlib.sha256(b"".join(hashes[name].digest() for name in sorted(hashes))).hexdigest()[:32]


def _aligned(source: Sources, names: Names, shrinker: Shrinker | None) -> Iterator[Dataset]:
    for chunk in datasets_of(source, {}, shrinker=shrinker):
        try:
            yield aligned(chunk, names)
        except DataError as error:
            raise DataError(f"The data in {', '.join(source_names(source))} does not fit the run: {error}.") from None


def _fitted(
    chunks: Iterator[Dataset],
    source: Sources,
    both: tuple[Space, Space] | None,
    obs_keys: Sequence[str],
    checks_units: bool,
    shrinker: Shrinker | None,
) -> Iterator[Dataset]:
    name, clipped = ", ".join(source_names(source)), 0
    for chunk in chunks:
        chunk = with_obs_keys(chunk, obs_keys)
        if shrinker and not both and isinstance(source, Dataset):
            chunk = _shrunk(chunk, shrinker)
        try:
            chunk = fit(chunk, *both, shrinker) if both else chunk
        except DataError as error:
            raise DataError(f"The demonstrations {name} do not fit the environment's spaces: {error}.") from None
        space = chunk.header.action_space
        for (path, column), leaf in zip(
            named_leaves(chunk["actions"], "actions"), spaces.leaf_spaces(space) if space else ()
        ):
            if (outside := spaces.outside(leaf, column)).any() and not isinstance(leaf, Box):
                raise DataError(f"{name} has the {path} {column[outside][0]}, outside {leaf}. Check --env.")
            if checks_units and both and outside.any():
                _check_units(f"{path} in {name}", leaf, column, "action_logp" in chunk)
            clipped += int(outside.sum())
        yield chunk
    if clipped:
        warn(f"{clipped:,} actions in {name} lie outside the action space. They are clipped, as they are in acting.")


def _shrunk(data: Dataset, shrinker: Shrinker) -> Dataset:
    """Of a dataset in memory. Files are shrunk as they are read."""
    shrinker.expect(data.observation_space)
    if not shrinker.small:
        return data
    declared = data.header.observation_space
    header = dataclasses.replace(data.header, observation_space=None if declared is None else shrinker.space(declared))
    return Dataset(
        Batch(data.batch, obs=shrinker(data["obs"]), new_obs=shrinker(data["new_obs"])), data.offsets, header
    )


def _check_units(subject: str, space: Box, column: np.ndarray, are_samples: bool) -> None:
    """Samples of a policy, logged before they were clipped, often lie outside the bounds, but seldom far."""
    rows, low, high = column.reshape(len(column), -1), space.low.ravel().astype(float), space.high.ravel().astype(float)
    excess = np.maximum(low - rows, rows - high)
    width = np.where(np.isfinite(high - low), high - low, np.abs(np.where(np.isfinite(low), low, high)))
    moving = (rows != 0).sum(0)  # 0 is the same in every unit
    outside, far = ((excess > share * width).sum(0) for share in (0.05, 3))
    is_off = (far > np.maximum(moving / 10, 3)) | ((outside > np.maximum(moving / 3, 10)) & (not are_samples))
    for entry in np.flatnonzero(is_off)[:1]:
        raise DataError(
            f"Entry {entry} of the {subject} runs from {rows[:, entry].min():.4g} to {rows[:, entry].max():.4g}, and "
            f"lies outside the action space's {low[entry]:.4g} to {high[entry]:.4g} in {outside[entry]:,} of "
            f"{len(rows):,} steps. If it is in other units, convert it to the environment's. If the environment "
            "clipped these commands, clip them too, or read the file with --assume as-is."
        )


def _clipped(data: Dataset) -> Dataset:
    space = data.header.action_space
    parts = zip(spaces.leaf_spaces(space) if space else (), leaves(data["actions"]))
    is_outside = any(isinstance(leaf, Box) and spaces.outside(leaf, column).any() for leaf, column in parts)
    return data.with_columns(actions=spaces.clip(space, data["actions"])) if is_outside else data


def _agreeing_on_rewards(
    sets: list[Iterator[Dataset]], sources: Sequence[Sources], needs_rewards: bool
) -> Iterator[Dataset]:
    firsts = [next(chunks) for chunks in sets]
    lacking = [", ".join(source_names(source)) for source, first in zip(sources, firsts) if "rewards" not in first]
    if mixed := 0 < len(lacking) < len(sets):
        cause = f"Only some of the demonstrations have rewards: there are none in {', '.join(lacking)}"
        if needs_rewards:
            raise DataError(f"{cause}. Leave those out, name their rewards with --map rewards=COLUMN, or use bc.")
        warn(f"{cause}. So all are used without rewards.")
    for chunks in sets:
        for chunk in itertools.chain([firsts.pop(0)], chunks):
            yield Dataset(chunk.batch.without("rewards"), chunk.offsets, chunk.header) if mixed else chunk


def check_rewards_have_targets(data: Dataset) -> None:
    """Steps without a next observation are left out of value learning, which matters if they hold the rewards."""
    if "rewards" not in data or not (lost := ~(data.batch.get("has_new_obs", True) | data["terminateds"])).any():
        return
    unusual = np.abs(data["rewards"] - np.median(data["rewards"]), dtype=float)
    share, largest = (part / (unusual.sum() or 1) for part in (unusual[lost].sum(), unusual[lost].max()))
    # In a heavy tail, one large reward may fall on such a step by chance.
    if share > 0.99 or share - largest > max(0.1, 2 * lost.mean()):
        raise DataError(
            f"{share:.0%} of what sets rewards apart lies on last steps that neither terminate nor have a next "
            "observation, so values cannot be learned from it. If the task ends there, use --assume terminal. "
            "Otherwise record the final observations, or learn without those steps with --assume as-is."
        )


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
