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
    """Whole episodes laid end to end. Get one from `load`, `from_arrays`, `from_pandas` or `from_arrow`.

    `dataset["obs"]` is a column, and iterating gives one batch per episode. `rewards` may be absent. Where some next
    observations are unknown, a column `has_new_obs` is False and `new_obs` repeats `obs`.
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
        """From one array per column, in dicts and tuples for nested spaces. Episodes are found as in a file."""
        known = Header(observation_space, action_space, env_id, dict(metadata or {}))
        return Dataset.of(in_memory.from_arrays(columns, known))

    @staticmethod
    def from_arrow(table: pa.Table, **options: Unpack[ReadKeywords]) -> "Dataset":
        """From a table of steps. Takes the options of `load`."""
        return Dataset.of(in_memory.from_arrow(table, options))

    @staticmethod
    def from_pandas(frame: "pd.DataFrame", **options: Unpack[ReadKeywords]) -> "Dataset":
        """From a frame of steps. Takes the options of `load`."""
        return Dataset.of(in_memory.from_pandas(frame, options))

    def split(self, fraction: float, seed: int = 0) -> tuple[Self, Self]:
        """The remaining episodes, and a random `fraction` of them. Neither part is empty, and copies stay together."""
        originals = duplicates.originals([self])
        originals = originals if originals.any() else np.arange(self.episodes)  # copies of one can only be divided
        held_out = choose_episodes(originals.max() + 1, fraction, seed)[originals]
        whole = self.with_spaces(self.observation_space, self.action_space)  # so that both parts agree on them
        return whole.select(~held_out), whole.select(held_out)

    def to_arrays(self) -> dict[str, Tree]:
        return dict(self.batch)

    def to_arrow(self) -> pa.Table:
        """The table that a Parquet file holds."""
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
        write([self], path, overwrite=overwrite)
