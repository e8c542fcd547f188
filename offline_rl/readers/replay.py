"""A ring buffer of the learner's own experience."""

from typing import Any

import numpy as np
import torch

from offline_rl.core.arrays import on_host
from offline_rl.core.batch import Batch, tree_map
from offline_rl.readers.open_episodes import OpenEpisodes
from offline_rl.readers.priorities import Priorities
from offline_rl.readers.steps import NO_ROW, BatchShape, Steps, Transform
from offline_rl.readers.tensors import send, to_numpy, to_tensors


class ReplayBuffer:
    """Keeps the latest `capacity` steps, on the device if they fit.

    With `alpha` above 0 a row is drawn in proportion to `(|TD error| + eps)^alpha`, and its importance weight
    is `(N * P)^-beta` over the greatest such weight in the buffer. A sequence counts as its first row.
    """

    def __init__(
        self,
        capacity: int,
        shape: BatchShape,
        *,
        seed: int,
        device: torch.device,
        alpha: float = 0.0,
        beta: float = 0.4,
        eps: float = 1e-6,
        transform: Transform | None = None,
    ) -> None:
        self.capacity, self.shape, self.device, self.transform = capacity, shape, device, transform
        self.alpha, self.beta, self.eps = alpha, beta, eps
        self.rng = np.random.default_rng(seed)
        self.priorities = Priorities(capacity) if alpha or shape.seq_len else None
        self.max_priority = 1.0
        self.added = 0
        self.steps: Steps
        self._last_row_of = OpenEpisodes(np.int64)  # counted without wrapping

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def add(self, batch: Batch) -> np.ndarray:
        """Store steps from a collector, joined to their episodes by `eps_id`. Gives the new rows that can be drawn."""
        batch = batch.rows(slice(-self.capacity, None)) if batch.count > self.capacity else batch
        columns = batch.without("eps_id", "t")
        if not self.added:
            self._allocate(columns)
        rows = np.arange(self.added, self.added + batch.count) % self.capacity
        self._write(rows, columns)
        self._link(batch)
        if self.transform:
            self.steps.index(rows)
        drawable = batch["t"] % max(self.shape.seq_len, 1) == 0
        if self.priorities:
            self.priorities[rows] = drawable * self.max_priority**self.alpha
        self.added += batch.count
        return rows[drawable]

    def _allocate(self, like: Batch) -> None:
        empty = tree_map(lambda leaf: np.zeros((self.capacity, *leaf.shape[1:]), on_host(leaf[:0]).dtype), like)
        self.steps = Steps(empty, self.device)

    def _write(self, rows: np.ndarray, columns: Batch) -> None:
        steps = self.steps
        steps.unlink(rows)
        steps.rewards[rows], steps.terminateds[rows] = columns["rewards"], columns["terminateds"]
        index = send(torch.from_numpy(rows), steps.home)

        def write(stored: Any, new: Any) -> None:
            if isinstance(stored, np.ndarray):
                stored[rows] = new
            else:
                stored.index_copy_(0, index, new)

        tree_map(write, steps.columns, to_tensors(columns, steps.home))

    def _link(self, batch: Batch) -> None:
        ids, rows = batch["eps_id"], np.arange(self.added, self.added + batch.count)
        order = np.argsort(ids, kind="stable")
        ids, rows, ended = ids[order], rows[order], (batch["terminateds"] | batch["truncateds"])[order]
        is_edge = np.ones(len(ids) + 1, bool)  # between the rows of two episodes
        is_edge[1:-1] = (ids[1:] != ids[:-1]) | ended[:-1]
        previous, firsts, goes_on = np.append(NO_ROW, rows[:-1]), is_edge[:-1], is_edge[1:] & ~ended
        previous[firsts] = self._last_row_of.pop(ids[firsts], NO_ROW)
        is_stored = previous >= max(self.added + batch.count - self.capacity, 0)
        self.steps.link(previous[is_stored] % self.capacity, rows[is_stored] % self.capacity)
        self._last_row_of.add(ids[goes_on], rows[goes_on])

    def sample(self, count: int) -> tuple[Batch, np.ndarray]:
        """A batch of `count` rows with their importance `weights`, and where the rows lie."""
        if self.priorities:
            rows = self.priorities.sample(count, self.rng)
            weights = (self.priorities[rows] / self.priorities.least) ** -self.beta
        else:
            rows, weights = self.rng.integers(len(self), size=count), np.ones(count)
        return self.batch(rows, weights), rows

    def batch(self, rows: np.ndarray, weights: np.ndarray) -> Batch:
        batch = self.steps.read(rows, self.shape, self.transform, self.rng)
        batch["weights"] = to_tensors(weights[:, None] if self.shape.seq_len else weights, self.device)
        return batch

    def update_priorities(self, rows: np.ndarray, td_errors: torch.Tensor) -> None:
        if self.priorities and self.alpha:
            priorities = td_errors.abs().reshape(len(rows), -1).amax(1).cpu().numpy() + self.eps
            if np.isfinite(priorities).all():  # a diverged critic is reported by the run, not from here
                self.priorities[rows] = priorities.astype(float) ** self.alpha
                self.max_priority = max(self.max_priority, float(priorities.max()))

    def state_dict(self) -> dict[str, Any]:
        """Only the rows in use. Episodes that are open now are not continued after loading."""
        state = {"rng": self.rng.bit_generator.state, "max_priority": self.max_priority, "added": self.added}
        if not self.added:
            return state
        used = slice(len(self))
        state |= {"columns": to_numpy(self.steps.columns.rows(used)), "next_row": self.steps.next_row[used]}
        return state | {"priorities": self.priorities and self.priorities[np.arange(len(self))]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rng.bit_generator.state, self.max_priority = state["rng"], state["max_priority"]
        if not state["added"]:
            return
        columns, next_row = Batch(state["columns"]), state["next_row"]
        rows = np.arange(columns.count)
        # A run that is extended has a larger ring, which must not count the rows that the old one dropped.
        self.added = state["added"] if columns.count == self.capacity else columns.count
        self._allocate(columns)
        self._write(rows, columns)
        self.steps.link(rows[next_row != NO_ROW], next_row[next_row != NO_ROW])
        if self.transform:
            self.steps.index(np.roll(rows, -state["added"]))
        if self.priorities:
            self.priorities[rows] = state["priorities"]
