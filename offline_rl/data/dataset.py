"""Episodes in memory, with the ways to and from other forms."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack

import numpy as np
import pyarrow as pa
from gymnasium.spaces import Space

from offline_rl.core.batch import Tree
from offline_rl.data.decoding.arrow import to_table
from offline_rl.data.episode_set import EpisodeSet, choose_episodes
from offline_rl.data.read_options import ReadKeywords
from offline_rl.data.reading import in_memory
from offline_rl.data.schema import header, layout
from offline_rl.data.schema.header import Header
from offline_rl.data.statistics import duplicates
from offline_rl.data.writing.saving import write

if TYPE_CHECKING:
    import pandas as pd


class Dataset(EpisodeSet):
    """Recorded episodes in memory, stored as one array per column with one row per step.

    Make one with `load`, `from_arrays`, `from_pandas` or `from_arrow`. `dataset["obs"]` is a column, `"rewards" in
    dataset` tests for one, `len(dataset)` is the number of steps, and iterating yields one `Batch` per episode.

    Every dataset has the columns `obs`, `actions`, `new_obs`, `terminateds`, `truncateds`, `eps_id` and `t`. It has
    `rewards` if its source did. Where a next observation is unknown, the column `has_new_obs` is False and `new_obs`
    repeats `obs`. A column of a Dict or Tuple space is a dict or tuple of arrays.

    Args:
        batch: The steps of all episodes, one episode after another.
        offsets: The row at which each episode starts, followed by the total number of rows.
        header: The spaces, the environment id and the metadata. Without it, the spaces are inferred from the steps.

    Example:
        ```python
        dataset = offline_rl.load("datasets/pendulum-noisy.parquet")
        print(dataset.episodes, dataset["obs"].shape, dataset.action_space)
        for episode in dataset:
            print(episode["rewards"].sum())
        ```
    """

    @staticmethod
    def of(episodes: EpisodeSet) -> "Dataset":
        return Dataset(episodes.batch, episodes.offsets, episodes.header)

    @staticmethod
    def from_arrays(
        columns: Mapping[str, Any],
        observation_space: Space | None = None,
        action_space: Space | None = None,
        *,
        env_id: str | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> "Dataset":
        """Make a dataset from one array per column.

        Column names are recognised, and episodes are found, by the same rules as in a file.

        Args:
            columns: The arrays by column name, each with one row per step. Use a dict or a tuple of arrays for a Dict
                or Tuple space. Observations, actions, and either episode ids or end flags are required.
            observation_space: The space of the observations. By default it is inferred from them.
            action_space: The space of the actions. By default it is inferred from them.
            env_id: The Gymnasium id of the environment that the steps come from.
            metadata: Any further values to store with the dataset.

        Returns:
            The dataset.

        Example:
            ```python
            columns = {"obs": [[0.1], [0.2], [0.5]], "actions": [1, 0, 1], "rewards": [0, 1, 1], "eps_id": [0, 0, 1]}
            print(offline_rl.Dataset.from_arrays(columns).returns)
            ```
        """
        known = Header(observation_space, action_space, env_id, dict(metadata or {}))
        return Dataset.of(in_memory.from_arrays(columns, known))

    @staticmethod
    def from_arrow(table: pa.Table, **options: Unpack[ReadKeywords]) -> "Dataset":
        """Make a dataset from an Arrow table with one row per step.

        Args:
            table: The steps. Its columns are recognised as those of a Parquet file are.
            **options: The reading options of `load`, such as `columns` or `env`.

        Returns:
            The dataset.

        Example:
            ```python
            import pyarrow as pa

            table = pa.table({"level": [0.1, 0.2, 0.5], "action": [1, 0, 1], "episode": [0, 0, 1]})
            print(offline_rl.Dataset.from_arrow(table, columns={"obs": "level"}))
            ```
        """
        return Dataset.of(in_memory.from_arrow(table, options))

    @staticmethod
    def from_pandas(frame: "pd.DataFrame", **options: Unpack[ReadKeywords]) -> "Dataset":
        """Make a dataset from a pandas frame with one row per step.

        Args:
            frame: The steps. A named index counts as a column. A frame from `to_pandas` keeps its spaces.
            **options: The reading options of `load`, such as `columns` or `env`.

        Returns:
            The dataset.

        Example:
            ```python
            import pandas as pd

            frame = pd.DataFrame({"level": [0.1, 0.2, 0.5], "valve": [0.9, 0.7, 0.2], "episode": [0, 0, 1]})
            print(offline_rl.Dataset.from_pandas(frame, columns={"obs": "level", "actions": "valve"}))
            ```
        """
        return Dataset.of(in_memory.from_pandas(frame, options))

    def split(self, fraction: float, seed: int = 0) -> tuple[Self, Self]:
        """Divide the episodes at random into a training set and a held-out set.

        Neither part is empty. Exact copies of an episode go into the same part, unless all episodes are copies of one.

        Args:
            fraction: The share of the episodes to hold out, above 0 and below 1.
            seed: The seed of the random choice.

        Returns:
            The remaining episodes, and the held-out episodes.

        Example:
            ```python
            dataset = offline_rl.load("datasets/pendulum-noisy.parquet")
            training, held_out = dataset.split(0.2)
            ```
        """
        originals = duplicates.originals([self])
        originals = originals if originals.any() else np.arange(self.episodes)  # copies of one can only be divided
        held_out = choose_episodes(originals.max() + 1, fraction, seed)[originals]
        whole = self.with_spaces(self.observation_space, self.action_space)  # so that both parts agree on them
        return whole.select(~held_out), whole.select(held_out)

    def to_arrays(self) -> dict[str, Tree]:
        """Convert the dataset to a dict of NumPy arrays.

        Returns:
            The columns by name, each with one row per step. The arrays are the dataset's own, not copies.

        Example:
            ```python
            arrays = offline_rl.load("datasets/pendulum-noisy.parquet").to_arrays()
            print(arrays["actions"].shape)
            ```
        """
        return dict(self.batch)

    def to_arrow(self) -> pa.Table:
        """Convert the dataset to an Arrow table.

        Returns:
            A table with one row per step. The metadata of its schema holds the spaces, which `from_arrow` restores.

        Example:
            ```python
            table = offline_rl.load("datasets/pendulum-noisy.parquet").to_arrow()
            print(table.column_names)
            ```
        """
        return to_table(self.batch, self.description())

    def to_pandas(self) -> "pd.DataFrame":
        """Convert the dataset to a pandas frame.

        Returns:
            A frame with one row per step, in which a vector is an array in one cell. `frame.attrs` holds the spaces,
            which `from_pandas` restores.

        Example:
            ```python
            frame = offline_rl.load("datasets/pendulum-noisy.parquet").to_pandas()
            print(frame.groupby("eps_id")["rewards"].sum())
            ```
        """
        import pandas as pd

        scalar = {name: isinstance(x, np.ndarray) and x.ndim == 1 for name, x in self.batch.items()}
        frame = pd.DataFrame({name: x if scalar[name] else layout.as_objects(x) for name, x in self.batch.items()})
        frame.attrs[header.KEY] = self.description()
        return frame

    def save(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write the dataset to a file, or to a folder of Parquet shards.

        For a format that has no suffix, such as Minari or LeRobot, pass the dataset to `convert`.

        Args:
            path: A path or URI. Its suffix chooses the format: `.parquet`, `.jsonl`, `.csv`, `.npz` or `.hdf5`,
                optionally followed by `.gz` or `.zst`. A path that ends in `/` is a folder of shards.
            overwrite: Whether to replace an existing output. It is replaced only once the new one is complete.

        Example:
            ```python
            offline_rl.load("datasets/pendulum-noisy.parquet").save("pendulum.jsonl.gz")
            ```
        """
        write([self], path, overwrite=overwrite)
