"""Episodes in memory: what reading gives and writing takes. `Dataset` adds the ways to both."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self, TypeVar

import numpy as np
from gymnasium.spaces import Space

from offline_rl.core import spaces
from offline_rl.core.batch import Batch, Tree, as_column, leaves, object_column, take, tree_map
from offline_rl.core.errors import DataError
from offline_rl.core.frames import Frames, by_pieces
from offline_rl.core.names import Names
from offline_rl.data.schema import alignment, header, layout
from offline_rl.data.schema.header import Header


class EpisodeSet:
    """Whole episodes laid end to end: a batch of steps, where each episode starts, and the spaces."""

    def __init__(self, batch: Batch, offsets: np.ndarray, header: Header | None = None) -> None:
        self.batch, self.offsets, self.header = batch, offsets, header or Header()

    # What it holds

    @property
    def steps(self) -> int:
        """The total number of steps."""
        return int(self.offsets[-1])

    @property
    def episodes(self) -> int:
        """The number of episodes."""
        return len(self.offsets) - 1

    @property
    def columns(self) -> list[str]:
        """The names of the columns."""
        return list(self.batch)

    @functools.cached_property
    def observation_space(self) -> Space:
        """The Gymnasium space of the observations. It is inferred from them if the source did not state it."""
        if self.header.observation_space is not None:
            return self.header.observation_space

        def deciding(leaf: np.ndarray) -> np.ndarray:
            return leaf[:1] if leaf.dtype.kind == "f" else leaf  # real numbers get no bounds

        seen = layout.join([Batch(obs=tree_map(deciding, self.batch[name])) for name in ("obs", "new_obs")])
        return spaces.infer(seen["obs"], actions=False)

    @functools.cached_property
    def action_space(self) -> Space:
        """The Gymnasium space of the actions. It is inferred from them if the source did not state it."""
        declared = self.header.action_space
        declared = alignment.labelled_space(self.names) if declared is None else declared
        return spaces.infer(self.batch["actions"], actions=True) if declared is None else declared

    @property
    def env_id(self) -> str | None:
        """The Gymnasium id of the environment that the steps come from, or None if it is unknown."""
        return self.header.env_id

    @property
    def metadata(self) -> dict[str, Any]:
        """Further values that are stored with the dataset, such as `env_args` and `reward_formula`."""
        return self.header.metadata

    @property
    def names(self) -> Names:
        """The names of the observation and action entries, as `names.obs` and `names.actions`. They may be empty."""
        return self.header.names

    @property
    def lengths(self) -> np.ndarray:
        """The number of steps in each episode."""
        return np.diff(self.offsets)

    @property
    def first_rows(self) -> np.ndarray:
        """The row of each episode's first step."""
        return self.offsets[:-1]

    @property
    def last_rows(self) -> np.ndarray:
        """The row of each episode's last step."""
        return self.offsets[1:] - 1

    @property
    def returns(self) -> np.ndarray:
        """The undiscounted sum of each episode's rewards. Raises `DataError` if there are no rewards."""
        if "rewards" not in self.batch:
            raise DataError("The dataset has no rewards. If a column holds them, name it with --map rewards=COLUMN.")
        return np.add.reduceat(self.batch["rewards"].astype(np.float64), self.first_rows)

    @property
    def return_mean(self) -> float | None:
        """The mean of `returns`, or None if there are no rewards."""
        return float(self.returns.mean()) if "rewards" in self.batch else None

    def description(self) -> dict[str, Any]:
        return header.describe(self.header, (self.observation_space, self.action_space), layout.layout_of(self.batch))

    def __len__(self) -> int:
        return self.steps

    def __getitem__(self, column: str) -> Tree:
        return self.batch[column]

    def __contains__(self, column: object) -> bool:
        return column in self.batch

    def __iter__(self) -> Iterator[Batch]:
        return (self.episode(index) for index in range(self.episodes))

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({self.episodes:,} episodes, {self.steps:,} steps, columns {', '.join(self.batch)})"
        )

    # Parts

    def episode(self, index: int) -> Batch:
        """Get the steps of one episode.

        Args:
            index: The position of the episode, counted from 0, or from the end if negative. It is not the `eps_id`.

        Returns:
            A batch with every column, and one row per step of that episode.

        Example:
            ```python
            dataset = offline_rl.load("datasets/pendulum-noisy.parquet")
            print(dataset.episode(-1)["actions"].shape)
            ```
        """
        index = range(self.episodes)[index]
        return self.batch.rows(slice(self.offsets[index], self.offsets[index + 1]))

    def rows_of(self, episodes: np.ndarray) -> np.ndarray:
        lengths = self.lengths[episodes]
        return np.repeat(self.first_rows[episodes] - (lengths.cumsum() - lengths), lengths) + np.arange(lengths.sum())

    def select(self, episodes: Sequence[int] | np.ndarray) -> Self:
        """Make a dataset of some of the episodes.

        Args:
            episodes: The positions of the episodes to keep, or a boolean mask with one entry per episode.

        Returns:
            A new dataset with those episodes, in the order given.

        Example:
            ```python
            dataset = offline_rl.load("datasets/pendulum-noisy.parquet")
            better_half = dataset.select(dataset.returns > dataset.return_mean)
            ```
        """
        episodes = np.asarray(episodes, None if len(episodes) else np.int64)
        offsets = np.append(0, self.lengths[episodes].cumsum())
        return type(self)(self.batch.rows(self.rows_of(episodes)), offsets, self.header)

    def with_columns(self, **columns: Tree) -> Self:
        """Make a dataset with added or replaced columns.

        Args:
            **columns: The arrays by column name, each with one row per step.

        Returns:
            A new dataset. This one is left unchanged.

        Example:
            ```python
            dataset = offline_rl.load("datasets/pendulum-noisy.parquet")
            scaled = dataset.with_columns(rewards=dataset["rewards"] / 10)
            ```
        """
        batch = Batch(self.batch, **as_column(columns))
        if any(len(leaf) != self.steps for leaf in leaves(batch)):
            raise DataError(f"Every column needs {self.steps} rows, one per step.")
        return type(self)(batch, self.offsets, alignment.still_fitting(self.header, batch))

    def with_spaces(self, observation_space: Space, action_space: Space) -> Self:
        """Make a dataset that has other spaces.

        Observations and actions are converted to the shapes and dtypes of the spaces. They are neither rescaled nor
        clipped to the bounds.

        Args:
            observation_space: The space for the columns `obs` and `new_obs`.
            action_space: The space for the column `actions`.

        Returns:
            A new dataset. This one is left unchanged.

        Example:
            ```python
            from gymnasium.spaces import Box

            dataset = offline_rl.load("datasets/pendulum-noisy.parquet")
            wider = dataset.with_spaces(dataset.observation_space, Box(-3, 3, (1,)))
            ```
        """
        batch = Batch(self.batch)
        for name, space in (("obs", observation_space), ("new_obs", observation_space), ("actions", action_space)):
            batch[name] = spaces.conform(space, batch[name], name)
        known = dataclasses.replace(self.header, observation_space=observation_space, action_space=action_space)
        return type(self)(batch, self.offsets, alignment.still_fitting(known, batch))

    @classmethod
    def concatenate(cls, datasets: Sequence[Self]) -> Self:
        """Join datasets into one.

        Named entries are put in the order of the first dataset. An episode whose id is already taken gets a new id.

        Args:
            datasets: The datasets to join. Spaces, names and rates must agree wherever they are stated.

        Returns:
            A dataset with the episodes of all, in order.

        Example:
            ```python
            dataset = offline_rl.load("datasets/pendulum-noisy.parquet")
            joined = offline_rl.Dataset.concatenate([dataset.select([0, 1]), dataset.select([5])])
            ```
        """
        if len(datasets) == 1:
            return datasets[0]
        names = alignment.common([(dataset.batch, dataset.header) for dataset in datasets])
        datasets = [aligned(dataset, names) for dataset in datasets]
        lengths = np.concatenate([dataset.lengths for dataset in datasets])
        batch = layout.join([dataset.batch for dataset in datasets])
        merged = functools.reduce(Header.merged, [dataset.header for dataset in datasets])
        joined = cls(batch, np.append(0, lengths.cumsum()), merged)
        return DistinctIds()(joined)


AnySet = TypeVar("AnySet", bound=EpisodeSet)


def aligned(episodes: AnySet, names: Names) -> AnySet:
    """With columns in the order of `names`, and labels under its codes. Other names and labels are refused."""
    batch, known = alignment.align(episodes.batch, episodes.header, names)
    return episodes if known is episodes.header else type(episodes)(batch, episodes.offsets, known)


def in_one_order(sets: Sequence[Iterable[AnySet]]) -> list[Iterator[AnySet]]:
    """The chunks of several sources, aligned. The first chunk of each knows all of its labels."""
    remaining = [iter(chunks) for chunks in sets]
    firsts = [next(chunks) for chunks in remaining]
    try:
        names = alignment.common([(first.batch, first.header) for first in firsts])
    except DataError as error:
        raise DataError(f"The datasets do not fit together: {error}.") from None
    return [(aligned(chunk, names) for chunk in itertools.chain([firsts.pop(0)], chunks)) for chunks in remaining]


def choose_episodes(count: int, fraction: float, seed: int) -> np.ndarray:
    """A mask over `count` episodes that picks a random `fraction`, but at least one and never all."""
    if count < 2 or not 0 < fraction < 1:
        raise DataError(
            f"Splitting needs 2 or more episodes and a fraction between 0 and 1, not {count} and {fraction}."
        )
    return np.random.default_rng(seed).permutation(count) < np.clip(round(fraction * count), 1, count - 1)


class DistinctIds:
    """Passes datasets through, renumbering the episodes whose ids it has already seen."""

    def __init__(self) -> None:
        self.seen: set[str | int] = set()
        self.next_number = 0

    def __call__(self, dataset: AnySet) -> AnySet:
        column = dataset.batch["eps_id"]
        ids = column[dataset.first_rows].tolist()
        if column.dtype != object:
            self.next_number = max(self.next_number, max(ids, default=0) + 1)
        distinct, taken = [], set(ids)
        if len(taken) == len(ids) and taken.isdisjoint(self.seen):
            self.seen |= taken
            return dataset
        for original in ids:
            new = original
            while new in self.seen or (new != original and new in taken):
                new = f"{original}-{self.next_number}" if isinstance(original, str) else self.next_number
                self.next_number += 1
            self.seen.add(new)
            distinct.append(new)
        numbers = object_column(distinct) if column.dtype == object else np.array(distinct)
        return dataset.with_columns(eps_id=np.repeat(numbers, dataset.lengths))


def only_rows(dataset: EpisodeSet, kept: np.ndarray) -> EpisodeSet:
    """The rows where this mask is true. An episode that loses all its rows is gone."""
    offsets = np.unique(np.append(0, kept.cumsum())[dataset.offsets])
    return EpisodeSet(dataset.batch.rows(kept), offsets, dataset.header)


def ends(batch: Batch) -> np.ndarray:
    """The rows that have an end flag, of those that the batch holds."""
    return batch.get("terminateds", np.zeros(batch.count, bool)) | batch.get("truncateds", False)


def marked(dataset: EpisodeSet, rows: np.ndarray) -> np.ndarray:
    """Rows as a mask."""
    return assigned(np.zeros(dataset.steps, bool), rows, True)


def assigned(column: Tree, rows: np.ndarray, values: Tree) -> Tree:
    """A copy that has other values in these rows."""
    column = tree_map(np.copy, column)
    tree_map(lambda leaf, own: leaf.__setitem__(rows, own), column, values)
    return column


def continues(batch: Batch, rows: np.ndarray, next_rows: np.ndarray) -> np.ndarray:
    """Whether each row's `new_obs` is the other row's `obs`, up to rounding."""
    same = np.ones(len(rows), bool)
    for new, following in zip(leaves(take(batch["new_obs"], rows)), leaves(take(batch["obs"], next_rows))):
        if isinstance(new, Frames) and isinstance(following, Frames):  # mostly they are the very same frames
            apart = np.flatnonzero((new.sources != following.sources) | (new.positions != following.positions))
            same[apart] &= by_pieces(lambda pair: _are_close(*pair), (new[apart], following[apart]))
        else:
            same &= _are_close(new, following)
    return same


def _are_close(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    equal = ours == theirs
    if ours.dtype.kind == "f" and not equal.all():
        equal = np.isclose(ours, theirs, rtol=1e-4, atol=1e-6) | ~np.isfinite(ours + theirs)
    return equal.all(axis=tuple(range(1, equal.ndim)))
