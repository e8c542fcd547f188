"""Stored steps, and the shapes in which learners read them: transitions, windows and sequences."""

from dataclasses import dataclass

import numpy as np
import torch

from offline_rl.core.batch import Batch, tree_map
from offline_rl.core.returns import n_step
from offline_rl.readers.tensors import gather, home_for, to_tensors

NO_ROW = -1


@dataclass(frozen=True)
class BatchShape:
    """How steps are put into a batch."""

    seq_len: int = 0
    """Sequences of this length, `[B, T]`; 0 gives single steps, `[B]`."""
    burn_in: int = 0
    """Steps before each sequence that warm up the model's state."""
    n_step: int = 0
    """Rewrite `rewards` and `new_obs` to span up to this many steps, and add `discounts`; 0 leaves them."""
    gamma: float = 1.0
    history: int = 1
    chunk: int = 0
    """Windows: add `past_obs`, `[B, history - 1]` with the newest first, and `future_actions`, `[B, chunk - 1]`."""

    def rows_for(self, steps: int) -> int:
        """How many rows a batch of about `steps` steps has."""
        return max(1, steps // self.seq_len) if self.seq_len else steps


class Steps:
    """Columns on a device, or on the host if they are too large for it. Links join each row to its neighbours.

    Because of the links, an episode's rows need not be adjacent, and no window ever crosses its end.
    """

    def __init__(self, columns: Batch, device: torch.device) -> None:
        count = columns.count
        self.device, self.home = device, home_for(columns, device)
        self.columns: Batch = to_tensors(columns, self.home)
        self.next_row = np.full(count, NO_ROW)
        self.previous_row = np.full(count, NO_ROW)
        self.rewards = np.array(columns.get("rewards", np.zeros(count)), np.float32)
        self.terminateds = np.array(columns.get("terminateds", np.zeros(count)), bool)
        # False where neither a next observation nor a termination settles the step's target.
        self.has_target = np.array(columns.get("has_new_obs", np.ones(count)), bool) | self.terminateds

    def link(self, rows: np.ndarray, next_rows: np.ndarray) -> None:
        self.next_row[rows] = next_rows
        self.previous_row[next_rows] = rows

    def batch(self, rows: np.ndarray, shape: BatchShape) -> Batch:
        """One transition, or one sequence, from each of `rows`."""
        if shape.seq_len:
            return self._sequences(rows, shape)
        batch = self._transitions(rows, shape) if shape.n_step else self._rows(self.columns, rows)
        if shape.chunk:
            past, future = (
                _follow_to_edge(self.previous_row, rows, shape.history),
                _follow_to_edge(self.next_row, rows, shape.chunk),
            )
            batch["past_obs"] = self._rows(self.columns.select("obs"), past[:, 1:])["obs"]
            batch["future_actions"] = self._rows(self.columns.select("actions"), future[:, 1:])["actions"]
        return batch

    def _transitions(self, rows: np.ndarray, shape: BatchShape) -> Batch:
        window = _follow(self.next_row, rows, shape.n_step)
        targets, lengths = self._n_step(window, shape.gamma)
        last = window[lengths - 1, np.arange(len(rows))]
        ends = self.columns.select("new_obs", "terminateds", "truncateds")
        return Batch(**self._rows(self.columns.without("rewards", *ends), rows), **self._rows(ends, last), **targets)

    def _rows(self, columns: Batch, rows: np.ndarray) -> Batch:
        picked = gather(columns, rows, self.home)
        return picked if self.home == self.device else to_tensors(picked, self.device)

    def _sequences(self, starts: np.ndarray, shape: BatchShape) -> Batch:
        window = _follow(self.next_row, starts, shape.seq_len).T
        if shape.n_step:
            window = np.where(self.has_target[window], window, NO_ROW)
        batch = self._padded(window, starts)
        if "state_in" in batch:
            batch["state_in"] = tree_map(lambda state: state[:, 0], batch["state_in"])
        if shape.burn_in:
            before = _follow(self.previous_row, starts, shape.burn_in + 1)[:0:-1].T
            whole = before[:, :1] != NO_ROW  # a sequence has its full burn-in, or none
            batch["burn_in"] = self._padded(np.where(whole, before, NO_ROW), starts)
        if shape.n_step:
            padded = np.pad(window, ((0, 0), (0, shape.n_step - 1)), constant_values=NO_ROW)
            ahead = np.stack([padded[:, k : k + shape.seq_len] for k in range(shape.n_step)])
            targets, lengths = self._n_step(ahead, shape.gamma)
            # A recurrent target needs the whole way to `new_obs`, so the steps stay and this says where to look.
            last = np.arange(shape.seq_len) + np.maximum(lengths - 1, 0)
            batch.update(targets, step_rewards=batch["rewards"], last_step=to_tensors(last, self.device))
        return batch

    def _padded(self, window: np.ndarray, filler: np.ndarray) -> Batch:
        """The rows of `window`, with a mask. Padding repeats a real row, so that it is valid input."""
        real = window != NO_ROW
        rows = np.where(real, window, filler[:, None])
        batch = self._rows(self.columns, rows)
        batch["mask"] = to_tensors(real.astype(np.float32), self.device)
        if "prev_actions" not in batch:
            previous = self.previous_row[rows]
            before = self._rows(self.columns.select("actions", "rewards"), np.maximum(previous, 0))
            batch.update({f"prev_{name}": column for name, column in before.items()})
            batch["is_first"] = to_tensors(previous == NO_ROW, self.device)
        return batch

    def _n_step(self, window: np.ndarray, gamma: float) -> tuple[Batch, np.ndarray]:
        usable = (window != NO_ROW) & self.has_target[window]
        rewards, lengths, discounts = n_step(self.rewards[window], self.terminateds[window], usable, gamma)
        return to_tensors(Batch(rewards=rewards, discounts=discounts), self.device), lengths


def episodic_steps(columns: Batch, starts: np.ndarray, device: torch.device) -> Steps:
    """Steps whose episodes, or fragments of episodes, lie end to end and begin at the rows `starts`."""
    steps = Steps(columns, device)
    continuing = np.ones(columns.count, bool)
    continuing[starts] = False
    rows = np.flatnonzero(continuing)
    steps.link(rows - 1, rows)
    return steps


def sequence_starts(starts: np.ndarray, count: int, seq_len: int) -> np.ndarray:
    """Cut episodes every `seq_len` steps, so that each step lies in exactly one sequence."""
    position = np.arange(count) - np.repeat(starts, np.diff(starts, append=count))
    return np.flatnonzero(position % max(seq_len, 1) == 0)


def _follow(links: np.ndarray, rows: np.ndarray, length: int) -> np.ndarray:
    """`[length, B]`: the rows reached by following links, then `NO_ROW`."""
    window = [rows]
    for _ in range(length - 1):
        window.append(np.where(window[-1] == NO_ROW, NO_ROW, links[window[-1]]))
    return np.stack(window)


def _follow_to_edge(links: np.ndarray, rows: np.ndarray, length: int) -> np.ndarray:
    """`[B, length]`: the same, but where the episode ends its last row is repeated."""
    window = _follow(links, rows, length)
    reached = np.minimum(np.arange(length)[:, None], (window != NO_ROW).sum(0) - 1)
    return np.take_along_axis(window, reached, 0).T
