"""Episodes in memory."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.spaces import Space

from offline_rl.core import spaces
from offline_rl.core.batch import Batch, Tree, as_column, leaves, object_column
from offline_rl.core.errors import DataError
from offline_rl.data import header, layout
from offline_rl.data.header import Header

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa


class Dataset:
    """Whole episodes laid end to end: a batch of steps, where each episode starts, and the spaces.

    Get one from `load`, `from_arrays`, `from_pandas` or `from_arrow`. `dataset["obs"]` is a column, and iterating
    gives one batch per episode. `rewards` may be absent. Where some next observations are unknown, a column
    `has_new_obs` is False and `new_obs` repeats `obs`.
    """

    def __init__(self, batch: Batch, offsets: np.ndarray, header: Header | None = None) -> None:
        self.batch, self.offsets, self.header = batch, offsets, header or Header()

    # What it holds

    @property
    def steps(self) -> int:
        return int(self.offsets[-1])

    @property
    def episodes(self) -> int:
        return len(self.offsets) - 1

    @property
    def columns(self) -> list[str]:
        return list(self.batch)

    @functools.cached_property
    def observation_space(self) -> Space:
        if self.header.observation_space is not None:
            return self.header.observation_space
        seen = layout.join([Batch(obs=self.batch["obs"]), Batch(obs=self.batch["new_obs"])])
        return spaces.infer(seen["obs"], actions=False)

    @functools.cached_property
    def action_space(self) -> Space:
        declared = self.header.action_space
        return spaces.infer(self.batch["actions"], actions=True) if declared is None else declared

    @property
    def env_id(self) -> str | None:
        return self.header.env_id

    @property
    def metadata(self) -> dict[str, Any]:
        return self.header.metadata

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    @property
    def returns(self) -> np.ndarray:
        """The sum of each episode's rewards."""
        if "rewards" not in self.batch:
            raise DataError("The dataset has no rewards. If a column holds them, name it with --map rewards=COLUMN.")
        return np.add.reduceat(self.batch["rewards"].astype(np.float64), self.offsets[:-1])

    @property
    def return_mean(self) -> float | None:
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
        return f"Dataset({self.episodes:,} episodes, {self.steps:,} steps, columns {', '.join(self.batch)})"

    # Parts

    def episode(self, index: int) -> Batch:
        index = range(self.episodes)[index]
        return self.batch.rows(slice(self.offsets[index], self.offsets[index + 1]))

    def rows_of(self, episodes: np.ndarray) -> np.ndarray:
        lengths = self.lengths[episodes]
        return np.repeat(self.offsets[:-1][episodes] - (lengths.cumsum() - lengths), lengths) + np.arange(lengths.sum())

    def select(self, episodes: Sequence[int] | np.ndarray) -> "Dataset":
        """The episodes at these positions, or where this mask is true."""
        episodes = np.asarray(episodes, None if len(episodes) else np.int64)
        offsets = np.append(0, self.lengths[episodes].cumsum())
        return Dataset(self.batch.rows(self.rows_of(episodes)), offsets, self.header)

    def split(self, fraction: float, seed: int = 0) -> tuple["Dataset", "Dataset"]:
        """The remaining episodes, and a random `fraction` of them. Each part gets at least one."""
        held_out = choose_episodes(self.episodes, fraction, seed)
        whole = self.with_spaces(self.observation_space, self.action_space)  # so that both parts agree on them
        return whole.select(~held_out), whole.select(held_out)

    def with_columns(self, **columns: Tree) -> "Dataset":
        """A dataset with these columns added or replaced."""
        batch = Batch(self.batch, **as_column(columns))
        if any(len(leaf) != self.steps for leaf in leaves(batch)):
            raise DataError(f"Every column needs {self.steps} rows, one per step.")
        return Dataset(batch, self.offsets, self.header)

    def with_spaces(self, observation_space: Space, action_space: Space) -> "Dataset":
        """The same steps in the shapes and dtypes of these spaces."""
        batch = Batch(self.batch)
        for name, space in (("obs", observation_space), ("new_obs", observation_space), ("actions", action_space)):
            batch[name] = spaces.conform(space, batch[name], name)
        return Dataset(batch, self.offsets, Header(observation_space, action_space, self.env_id, self.metadata))

    @staticmethod
    def concatenate(datasets: Sequence["Dataset"]) -> "Dataset":
        """All their episodes. One whose id is already taken gets a new id."""
        if len(datasets) == 1:
            return datasets[0]
        lengths = np.concatenate([dataset.lengths for dataset in datasets])
        joined = Dataset(
            layout.join([dataset.batch for dataset in datasets]),
            np.append(0, lengths.cumsum()),
            functools.reduce(Header.merged, [dataset.header for dataset in datasets]),
        )
        return DistinctIds()(joined)

    # To and from other forms. These modules build on this one, so they are imported when called.

    @staticmethod
    def from_arrays(
        columns: Mapping[str, Any],
        observation_space: Space | None = None,
        action_space: Space | None = None,
        *,
        env_id: str | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> "Dataset":
        """From one array per column, in dicts and tuples for nested spaces. Episodes are found as in a file."""
        from offline_rl.data.reading.in_memory import from_arrays

        return from_arrays(columns, Header(observation_space, action_space, env_id, dict(metadata or {})))

    @staticmethod
    def from_arrow(table: "pa.Table", **options: Any) -> "Dataset":
        """From a table of steps. Takes the options of `load`."""
        from offline_rl.data.reading.in_memory import from_arrow

        return from_arrow(table, options)

    @staticmethod
    def from_pandas(frame: "pd.DataFrame", **options: Any) -> "Dataset":
        """From a frame of steps. Takes the options of `load`."""
        from offline_rl.data.reading.in_memory import from_pandas

        return from_pandas(frame, options)

    def to_arrays(self) -> dict[str, Tree]:
        return dict(self.batch)

    def to_arrow(self) -> "pa.Table":
        """The table that a Parquet file holds."""
        from offline_rl.data.formats.arrow import to_table

        return to_table(self.batch, self.description())

    def to_pandas(self) -> "pd.DataFrame":
        """One row per step. Vectors are arrays in cells, and `attrs` holds the spaces."""
        import pandas as pd

        scalar = {name: isinstance(x, np.ndarray) and x.ndim == 1 for name, x in self.batch.items()}
        frame = pd.DataFrame({name: x if scalar[name] else layout.as_objects(x) for name, x in self.batch.items()})
        frame.attrs[header.KEY] = self.description()
        return frame

    def save(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write the format that the suffix names."""
        from offline_rl.data.writing.saving import write

        write([self], path, overwrite=overwrite)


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

    def __call__(self, dataset: Dataset) -> Dataset:
        column = dataset.batch["eps_id"]
        ids = column[dataset.offsets[:-1]].tolist()
        if column.dtype != object:
            self.next_number = max(self.next_number, max(ids, default=0) + 1)
        distinct, taken = [], set(ids)
        for original in ids:
            new = original
            while new in self.seen or (new != original and new in taken):
                new = f"{original}-{self.next_number}" if isinstance(original, str) else self.next_number
                self.next_number += 1
            self.seen.add(new)
            distinct.append(new)
        if distinct == ids:
            return dataset
        numbers = object_column(distinct) if column.dtype == object else np.array(distinct)
        return dataset.with_columns(eps_id=np.repeat(numbers, dataset.lengths))
