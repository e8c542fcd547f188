"""Batches of demonstrations."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from offline_rl.core.batch import Batch, object_column
from offline_rl.core.errors import DataError
from offline_rl.data.dataset import Dataset
from offline_rl.data.demos.gathering import gather, unbroken
from offline_rl.data.demos.spool import Spool
from offline_rl.data.loading import Sources
from offline_rl.readers.hindsight import Hindsight
from offline_rl.readers.steps import BatchShape, Steps, Transform, chained, episodic_steps, sequence_starts


class Reader:
    """An endless source of random batches from recorded episodes, as torch tensors.

    Every step is equally likely, whichever file or episode holds it. Data beyond the memory limit is held one random
    part at a time, and each part supplies as many draws as it has steps.

    Args:
        source: A path, a `Dataset` or a stream, or a list of them.
        batch_size: The number of steps in a batch. A batch of sequences has `batch_size // shape.seq_len` rows.
        seed: The seed for drawing steps. By default it comes from torch's generator, which a run seeds differently in
            each process.
        device: The device of the batches.
        shape: Whether batches hold single steps, n-step transitions, sequences or chunks. The default is single steps.
        columns: The columns that batches hold. The default is all.
        prepare: A function that changes or adds columns of whole episodes, before steps are drawn from them.
        transform: A function that takes each drawn `Window` and returns its changed `steps`.

    Example:
        ```python
        reader = offline_rl.Reader("datasets/cartpole-expert.parquet", batch_size=64, seed=0)
        assert reader.next()["obs"].shape == (64, 4)
        ```
    """

    def __init__(
        self,
        source: Sources | Spool,
        batch_size: int = 256,
        *,
        seed: int | None = None,
        device: torch.device | str = "cpu",
        shape: BatchShape | None = None,
        columns: Sequence[str] | None = None,
        prepare: Callable[[Dataset], Dataset] | None = None,
        transform: Transform | None = None,
    ) -> None:
        self.demos, self.shape, self.columns = gather(source), shape or BatchShape(), columns
        self.rows_per_batch, self.device = self.shape.rows_for(batch_size), torch.device(device)
        self.seed = int(torch.randint(2**31, ())) if seed is None else seed
        self.prepare, self.transform = prepare, transform
        self.rng = np.random.default_rng(self.seed)
        self._pools = self._endless_pools()
        self._held: tuple[Steps, np.ndarray] | None = None
        self.pools_held, self.draws_left, self.batches = 0, 0.0, 0
        self.drawn_ahead: list[Batch] = []
        """What `next` gives first. A traced loss cannot draw, so its batches are drawn for it."""

    def relabel(self, hindsight: Hindsight | None) -> None:
        """Put `hindsight`, if there is any, before the reader's own transform. Call it before the first draw."""
        if hindsight:
            self.transform = chained(hindsight, self.transform)
            self.columns = self.columns and (*self.columns, *hindsight.columns)

    def next(self) -> Batch:
        """Draw a batch at random, with replacement.

        Returns:
            The batch, as tensors on the reader's device.
        """
        self.batches += 1
        return self.drawn_ahead.pop(0) if self.drawn_ahead else self.draw(self.rows_per_batch)

    def draw(self, rows: int) -> Batch:
        if self.draws_left <= 0:
            self._hold_next_pool()
        assert self._held
        steps, starts = self._held
        self.draws_left -= rows
        return steps.read(starts[self.rng.integers(len(starts), size=rows)], self.shape, self.transform, self.rng)

    def sweep(self) -> Iterator[Batch]:
        """Every step exactly once, in order. A transform gets the same random numbers in every sweep."""
        rng = np.random.default_rng([self.seed, 2])
        for steps, starts in map(self._on_device, self._pass(None)):
            for start in range(0, len(starts), self.rows_per_batch):
                yield steps.read(starts[start : start + self.rows_per_batch], self.shape, self.transform, rng)

    def state_dict(self) -> dict[str, Any]:
        return {
            "rng": self.rng.bit_generator.state,
            "seed": self.seed,
            "pools": self.pools_held,
            "left": self.draws_left,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rng.bit_generator.state, self.seed = state["rng"], state["seed"]
        self._pools, self.pools_held, self.draws_left = self._endless_pools(), 0, 0
        if state["pools"]:
            self._pools, self.pools_held = itertools.islice(self._pools, state["pools"] - 1, None), state["pools"] - 1
            self._hold_next_pool()
            self.draws_left = state["left"]

    def _hold_next_pool(self) -> None:
        self._held = None  # make room first
        self._held = _, starts = self._on_device(next(self._pools))
        if not len(starts):
            raise DataError("No step of the demonstrations has a next observation to learn values from.")
        self.pools_held += 1
        self.draws_left = len(starts) if isinstance(self.demos, Spool) else float("inf")

    def _endless_pools(self) -> Iterator[Dataset]:
        rng = np.random.default_rng([self.seed, 1])
        while True:
            yield from self._pass(rng)

    def _pass(self, rng: np.random.Generator | None) -> Iterator[Dataset]:
        if isinstance(self.demos, Spool):
            whole = self.shape.seq_len or self.shape.chunk or self.prepare or self.transform
            return self.demos.pools(rng, whole_episodes=bool(whole))
        return iter([self.demos])

    def _on_device(self, dataset: Dataset) -> tuple[Steps, np.ndarray]:
        """The steps, and the rows from which a transition or a sequence may start."""
        dataset = self.prepare(unbroken(dataset)) if self.prepare else unbroken(dataset)
        # Recorded states belong to another network, and previous actions are derived afresh.
        batch = dataset.batch.without(
            "state_in", "prev_actions", "prev_rewards", "is_first", "mask", "burn_in", "past_obs", "future_actions"
        )
        if self.columns is not None:
            if "infos" in self.columns:
                batch.setdefault("infos", object_column([{}] * dataset.steps))
            batch = batch.select(*self.columns, "has_new_obs")
        steps = episodic_steps(batch, dataset.offsets[:-1], self.device)
        if self.transform:
            steps.index(np.arange(dataset.steps))
        starts = sequence_starts(dataset.offsets[:-1], dataset.steps, self.shape.seq_len)
        return steps, starts[steps.has_target[starts]] if self.shape.n_step else starts
