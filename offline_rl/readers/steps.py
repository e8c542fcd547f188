"""Stored steps, and the shapes in which learners read them: transitions, chunks and sequences, perhaps transformed."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from offline_rl.core.batch import Batch, Tree, named_leaves, tree_map
from offline_rl.core.errors import OfflineRLError
from offline_rl.core.returns import n_step
from offline_rl.readers.episode_index import NO_ROW, EpisodeIndex
from offline_rl.readers.tensors import gather, home_for, to_numpy, to_stored, to_tensors


@dataclass(frozen=True)
class BatchShape:
    """How a `Reader` arranges steps in a batch: as single steps, n-step transitions, sequences or chunks.

    Example:
        ```python
        shape = offline_rl.BatchShape(n_step=3, gamma=0.99)
        batch = offline_rl.Reader("datasets/pendulum-noisy.parquet", shape=shape).next()
        print(batch["rewards"], batch["discounts"])
        ```
    """

    seq_len: int = 0
    """The length T of sequences, which come as `[B, T]` with a `mask`. 0 gives single steps, `[B]`."""
    burn_in: int = 0
    """The number of steps before each sequence that are added as the column `burn_in`, to warm up a recurrent state."""
    n_step: int = 0
    """Make `rewards` and `new_obs` span up to this many steps, and add the column `discounts`. 0 leaves them as
    stored."""
    gamma: float = 1.0
    """The discount factor of the n-step sums."""
    history: int = 1
    """With `chunk`, the number of observations per row. The earlier ones are `past_obs`, `[B, history - 1]`, newest
    first."""
    chunk: int = 0
    """The number of consecutive actions per row. The later ones are `future_actions`, `[B, chunk - 1]`. 0 adds none."""

    def rows_for(self, steps: int) -> int:
        """How many rows a batch of about `steps` steps has."""
        return max(1, steps // self.seq_len) if self.seq_len else steps


@dataclass(frozen=True)
class Window:
    """The consecutive steps around each drawn step, as a batch transform receives them.

    The transform returns `steps` with changed or added columns. N-step sums are taken afterwards.

    Example:
        ```python
        def clip_rewards(window):
            window.steps["rewards"] = window.steps["rewards"].clamp(-1, 1)
            return window.steps


        batch = offline_rl.Reader("datasets/pendulum-noisy.parquet", transform=clip_rewards).next()
        assert batch["rewards"].min() >= -1
        ```
    """

    steps: Batch
    """A copy of the steps as tensors `[B, T]` on the training device. Its `mask` is 0 beyond the ends of the
    episode."""
    start: int
    """The index of the drawn step on the axis T. Any steps before it are a burn-in or an observation history."""
    rng: np.random.Generator
    """A random generator that the run seeds, and saves for resuming."""
    shape: BatchShape
    """The shape of the batch that will be made from this window."""
    _store: "Steps"
    _rows: np.ndarray

    @functools.cached_property
    def _steps_left(self) -> np.ndarray:
        return self._store.episodes.steps_left(self._rows)

    def steps_left(self) -> np.ndarray:
        """Count the stored steps that follow each drawn step in its episode.

        Returns:
            One count per row, `[B]`.
        """
        return self._steps_left.copy()

    def ahead(self, offsets: np.ndarray | int, *columns: str) -> Batch:
        """Read later steps from the episodes of the drawn steps, as they are stored.

        Args:
            offsets: How many steps later, for each row or for all. Beyond its end, an episode gives its last step.
            *columns: The columns to read. The default is all.

        Returns:
            One step for each row, `[B]`.
        """
        if np.min(offsets) < 0:
            raise OfflineRLError("Window.ahead takes offsets of 0 or more.")
        store = self._store
        rows = store.episodes.ahead(self._rows, np.minimum(offsets, self._steps_left))
        return store.take(store.columns.select(*columns) if columns else store.columns, rows)


Transform = Callable[[Window], Batch]
"""Gives the window's steps with other or further columns."""


def chained(first: Transform | None, second: Transform | None) -> Transform | None:
    """A transform that applies `first` and then `second`, of which either may be missing."""
    if first is None or second is None:
        return first or second
    return lambda window: second(dataclasses.replace(window, steps=first(window)))


class Steps:
    """Columns on a device, or on the host if they are too large for it. Links join each row to its neighbours.

    Because of the links, an episode's rows need not be adjacent, and no window ever crosses its end.
    """

    def __init__(self, columns: Batch, device: torch.device, home: torch.device | None = None) -> None:
        count, on_host = columns.count, to_numpy(columns.select("rewards", "terminateds", "has_new_obs"))
        self.device, self.home = device, home or home_for(columns, device)
        self.columns: Batch = to_stored(columns, self.home)
        self.next_row = np.full(count, NO_ROW)
        self.previous_row = np.full(count, NO_ROW)
        self.rewards = np.array(on_host.get("rewards", np.zeros(count)), np.float32)
        self.terminateds = np.array(on_host.get("terminateds", np.zeros(count)), bool)
        # False where neither a next observation nor a termination gives the step's target.
        self.has_target = np.array(on_host.get("has_new_obs", np.ones(count)), bool) | self.terminateds

    @functools.cached_property
    def episodes(self) -> EpisodeIndex:
        """What a transform looks ahead with. It knows the rows that were given to `index`."""
        return EpisodeIndex(len(self.next_row))

    def index(self, rows: np.ndarray) -> None:
        """Let transforms find `rows`, which are linked already, and in the order of time within each episode."""
        self.episodes.add(rows, self.previous_row[rows])

    def link(self, rows: np.ndarray, next_rows: np.ndarray) -> None:
        self.next_row[rows] = next_rows
        self.previous_row[next_rows] = rows

    def unlink(self, rows: np.ndarray) -> None:
        """Forget the oldest rows, which are about to be written over."""
        orphans = self.next_row[rows]
        self.previous_row[orphans[orphans != NO_ROW]] = NO_ROW
        self.next_row[rows] = self.previous_row[rows] = NO_ROW

    def read(self, rows: np.ndarray, shape: BatchShape, transform: Transform | None, rng: np.random.Generator) -> Batch:
        """`batch`, after any transform. Its windows become a small store of their own, and are read from that."""
        if transform is None:
            return self.batch(rows, shape)
        start = shape.burn_in + 1 if shape.seq_len else shape.history - 1  # a sequence needs the action before it too
        before = _follow(self.previous_row, rows, start + 1)[:0:-1]
        after = _follow(self.next_row, rows, shape.seq_len or max(shape.n_step, shape.chunk, 1))
        window = np.concatenate([before, after]).T
        real = window != NO_ROW
        stored = np.where(real, window, rows[:, None])
        steps = self.take(self.columns, stored)
        steps["mask"] = to_tensors(real.astype(np.float32), self.device)
        changed = transform(Window(steps, start, rng, shape, self, rows))
        steps = _checked(changed, window.shape, self.columns, self.device)
        if "terminateds" in steps and "has_new_obs" in self.columns:  # a drawn step without new_obs stays terminal
            logged = self.take(self.columns.select("terminateds", "has_new_obs"), rows)
            steps["terminateds"][:, start] |= logged["terminateds"] & ~logged["has_new_obs"]
        small = Steps(tree_map(lambda x: x.reshape(window.size, *x.shape[2:]), steps), self.device, self.device)
        places = np.arange(window.size).reshape(window.shape)
        goes_on = real[:, :-1] & real[:, 1:]
        goes_on[:, start:] &= ~small.terminateds[places[:, start:-1]]
        small.link(places[:, :-1][goes_on], places[:, 1:][goes_on])
        return small.batch(places[:, start], shape)

    def batch(self, rows: np.ndarray, shape: BatchShape) -> Batch:
        """One transition, or one sequence, from each of `rows`."""
        if shape.seq_len:
            return self._sequences(rows, shape)
        batch = self._transitions(rows, shape) if shape.n_step else self.take(self.columns, rows)
        if shape.chunk:
            batch["past_obs"] = self._up_to_edge("obs", self.previous_row, rows, shape.history)
            batch["future_actions"] = self._up_to_edge("actions", self.next_row, rows, shape.chunk)
        return batch

    def _up_to_edge(self, name: str, links: np.ndarray, rows: np.ndarray, length: int) -> Tree:
        """`[B, length - 1]`: a column at the rows that the links lead to. An episode's outermost row is repeated."""
        window = _follow(links, rows, length)
        reached = np.minimum(np.arange(1, length)[:, None], (window != NO_ROW).sum(0) - 1)
        return self.take(self.columns.select(name), np.take_along_axis(window, reached, 0).T)[name]

    def _transitions(self, rows: np.ndarray, shape: BatchShape) -> Batch:
        window = _follow(self.next_row, rows, shape.n_step)
        targets, lengths = self._n_step(window, shape.gamma)
        last = window[lengths - 1, np.arange(len(rows))]
        ends = self.columns.select("new_obs", "terminateds", "truncateds")
        return Batch(**self.take(self.columns.without("rewards", *ends), rows), **self.take(ends, last), **targets)

    def take(self, columns: Batch, rows: np.ndarray) -> Batch:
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
        batch = self.take(self.columns, rows)
        batch["mask"] = to_tensors(real.astype(np.float32), self.device)
        if "prev_actions" not in batch:
            previous = self.previous_row[rows]
            before = self.take(self.columns.select("actions", "rewards"), np.maximum(previous, 0))
            batch.update({f"prev_{name}": column for name, column in before.items()})
            batch["is_first"] = to_tensors(previous == NO_ROW, self.device)
        return batch

    def _n_step(self, window: np.ndarray, gamma: float) -> tuple[Batch, np.ndarray]:
        usable = (window != NO_ROW) & self.has_target[window]
        rewards, lengths, discounts = n_step(self.rewards[window], self.terminateds[window], usable, gamma)
        return to_tensors(Batch(rewards=rewards, discounts=discounts), self.device), lengths


def _checked(steps: Batch, shape: tuple[int, ...], stored: Batch, device: torch.device) -> Batch:
    """What a transform gave, with the types that losses expect of the columns that it may have computed."""
    if not isinstance(steps, dict) or not stored.keys() <= steps.keys():
        raise OfflineRLError(f"A batch transform must return the window's steps, with the columns {sorted(stored)}.")
    for name, leaf in named_leaves(steps):
        if tuple(np.shape(leaf)[:2]) != shape:
            raise OfflineRLError(
                f"A batch transform gave '{name}' the shape {list(np.shape(leaf))}, where the window is {list(shape)}."
            )
    steps = to_tensors(Batch(steps).without("mask"), device)
    types = {"rewards": torch.float32, "terminateds": torch.bool}
    steps.update({name: column.to(types[name]) for name, column in steps.select(*types).items()})
    return steps


def episodic_steps(columns: Batch, starts: np.ndarray, device: torch.device) -> Steps:
    """Steps whose episodes, or fragments of episodes, lie end to end and begin at the rows `starts`."""
    steps = Steps(columns, device)
    rows = np.delete(np.arange(columns.count), starts)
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
