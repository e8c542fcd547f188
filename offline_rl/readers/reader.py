"""Batches of demonstrations."""

from collections.abc import Sequence

import numpy as np
import torch

from offline_rl.batch import Batch
from offline_rl.data.dataset import Dataset
from offline_rl.data.loading import Sources, as_dataset
from offline_rl.errors import DataError
from offline_rl.readers.steps import BatchShape, episodic_steps, sequence_starts


class Reader:
    """Draws batches of one size for ever, every step equally likely, whichever file or episode holds it.

    `source` is a dataset, a path, or a list of those. `columns` limits what the batches hold. Without a
    `seed`, one is drawn from torch's generator, which a run seeds differently in each of its processes.
    """

    def __init__(
        self,
        source: Sources,
        batch_size: int = 256,
        *,
        seed: int | None = None,
        device: torch.device | str = "cpu",
        shape: BatchShape | None = None,
        columns: Sequence[str] | None = None,
    ) -> None:
        self.shape = shape or BatchShape()
        self.rows_per_batch = self.shape.rows_for(batch_size)
        self.device = torch.device(device)
        self.columns = columns
        self.rng = np.random.default_rng(int(torch.randint(2**31, ())) if seed is None else seed)
        self._hold(as_dataset(source))

    def _hold(self, dataset: Dataset) -> None:
        # Recorded states belong to another network, and previous actions are derived afresh.
        batch = dataset.batch.without("state_in", "prev_actions", "prev_rewards", "mask", "burn_in")
        if self.columns is not None:
            batch = batch.select(*self.columns, "has_new_obs")
        self.steps = episodic_steps(batch, dataset.offsets[:-1], self.device)
        self.starts = sequence_starts(dataset.offsets[:-1], dataset.steps, self.shape.seq_len)
        if self.shape.n_step:
            self.starts = self.starts[self.steps.has_target[self.starts]]
        if not len(self.starts):
            raise DataError("No step of the demonstrations has a next observation to learn values from.")

    def next(self) -> Batch:
        rows = self.starts[self.rng.integers(len(self.starts), size=self.rows_per_batch)]
        return self.steps.batch(rows, self.shape)

    def sweep(self) -> list[Batch]:
        """Every step exactly once, in order."""
        edges = range(self.rows_per_batch, len(self.starts), self.rows_per_batch)
        return [self.steps.batch(rows, self.shape) for rows in np.split(self.starts, edges)]
