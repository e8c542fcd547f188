"""The column `task` of demonstrations: which tasks there are, and telling each step's observation its own."""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from offline_rl.core.batch import Batch
from offline_rl.core.errors import DataError
from offline_rl.core.spaces import TASK
from offline_rl.core.tasks import listed, number_of, tasks_of, text_of, with_task, with_tasks, without_task
from offline_rl.data.dataset import Dataset
from offline_rl.data.demos.spool import Spool
from offline_rl.data.episode_set import choose_episodes

AnyDemos = TypeVar("AnyDemos", bound=Dataset | Spool)

_MOST_TASKS = 1000
_FEWEST_IDS = 20
IGNORING = "To leave the column aside, rename it with --map note=task"


def episodes_per_task(demos: Dataset | Spool) -> dict[str | None, int]:
    """In how many episodes each task occurs. Steps that name none count under None."""
    counts = collections.Counter[str | None]()
    for pool in _pools(demos) if "task" in demos else ():
        texts, codes = _texts(pool)
        episodes = np.repeat(np.arange(pool.episodes), pool.lengths)
        pairs = np.unique(episodes * len(texts) + codes) % len(texts)
        counts.update(dict(zip(texts, np.bincount(pairs).tolist())))
    return dict(counts)


def varying_tasks(counts: dict[str | None, int]) -> list[str]:
    """Those that a policy has to tell apart, in order: all of `episodes_per_task`, unless there is only one."""
    if len(tasks := sorted(filter(None, counts))) < 2:
        return []
    once = [task for task in tasks if counts[task] == 1]
    if len(tasks) > _MOST_TASKS or (len(once) >= _FEWEST_IDS and 2 * len(once) > sum(counts.values())):
        raise DataError(
            f"The column 'task' has {len(tasks):,} different values, {len(once):,} of them in one episode only, such "
            f"as {(once or tasks)[0]!r}. A policy tells up to {_MOST_TASKS:,} tasks apart by their exact text, and "
            f"needs several episodes of each. Give episodes of one task the same text. {IGNORING}."
        )
    return tasks


def told(demos: AnyDemos, tasks: Sequence[str]) -> AnyDemos:
    """With the number of each step's task in its observations. Steps of other tasks, or of none, are refused."""
    if not tasks or tasks_of(demos.observation_space) == list(tasks):
        return demos
    counts = episodes_per_task(demos)
    if not counts or None in counts:
        raise DataError(
            f"The policy is told its task, and {counts.get(None, demos.episodes):,} of {demos.episodes:,} episodes "
            "have steps that name none. Label their file with `convert --task`, or leave them out. "
            f"The tasks are {listed(tasks)}."
        )
    for task in counts:
        number_of(task, tasks, "The data has it: leave those episodes out, or train a new policy on all tasks.")
    return _ToldSpool(demos, tasks) if isinstance(demos, Spool) else _told(demos, tasks)  # type: ignore[return-value]


def untold(data: Dataset) -> Dataset:
    """The inverse of `told`."""
    if not tasks_of(space := data.header.observation_space):
        return data
    batch = Batch(data.batch, obs=without_task(data["obs"]), new_obs=without_task(data["new_obs"]))
    return Dataset(batch, data.offsets, dataclasses.replace(data.header, observation_space=without_task(space)))


def episodes_by_task(demos: Dataset | Spool) -> np.ndarray:
    """`[tasks, episodes]`: whether the episode has steps of the task. Data that is told none counts as one task."""
    if not (tasks := tasks_of(demos.observation_space)):
        return np.ones((1, demos.episodes), bool)
    parts = []
    for pool in _pools(demos):
        parts.append(np.zeros((len(tasks), pool.episodes), bool))
        parts[-1][pool["obs"][TASK], np.repeat(np.arange(pool.episodes), pool.lengths)] = True
    return np.concatenate(parts, axis=1)


def split_keeping_tasks(
    demos: Any, fraction: float, seed: int, kinds: Callable[[Any], np.ndarray] = episodes_by_task
) -> tuple[Any, Any]:
    """As `demos.split`, but every task keeps an episode to learn from. So None may be left to hold out.

    `kinds` may add rows to `episodes_by_task`, for other kinds of episodes of which one has to stay.
    """
    kept, held_out = demos.split(fraction, seed)
    has = kinds(demos)
    if held_out.episodes <= 2 * fraction * demos.episodes and (kinds(kept).any(1) == has.any(1)).all():
        return kept, held_out
    chosen = choose_episodes(demos.episodes, fraction, seed)  # this parts copies too, where the split took them all
    for own in has:
        if own.any() and chosen[own].all():
            chosen[own.argmax()] = False
    return (demos.select(~chosen), demos.select(chosen)) if chosen.any() else (demos, None)


def _pools(demos: Dataset | Spool) -> Iterator[Dataset]:
    return demos.pools(None, whole_episodes=True) if isinstance(demos, Spool) else iter([demos])


def _texts(data: Dataset) -> tuple[list[str | None], np.ndarray]:
    """The different tasks, and each step's place among them. A column of fractions or vectors names none."""
    column: Any = data.batch.get("task")
    is_scalar = isinstance(column, np.ndarray) and column.size == len(column)
    if not is_scalar or (column.dtype.kind == "f" and (column % 1 > 0).any()):
        return [None], np.zeros(data.steps, np.int64)
    places: dict[str | None, int] = {}
    codes = np.array([places.setdefault(text_of(cell), len(places)) for cell in column.ravel().tolist()], np.int64)
    return list(places), codes


def _told(data: Dataset, tasks: Sequence[str]) -> Dataset:
    """A step's next observation keeps the step's task, as its value is that of going on with the same."""
    texts, codes = _texts(data := untold(data))
    numbers = np.array([number_of(text, tasks) for text in texts])[codes]
    batch = Batch(data.batch, obs=with_task(data["obs"], numbers), new_obs=with_task(data["new_obs"], numbers))
    space = with_tasks(data.observation_space, tasks)
    return Dataset(batch, data.offsets, dataclasses.replace(data.header, observation_space=space))


class _ToldSpool(Spool):
    """Shares another spool's file, and tells each pool as it is read."""

    def __init__(self, spool: Spool, tasks: Sequence[str]) -> None:
        vars(self).update(vars(spool))
        self.observation_space = with_tasks(without_task(spool.observation_space), tasks)
        self.header = dataclasses.replace(spool.header, observation_space=self.observation_space)

    def pools(self, rng: np.random.Generator | None = None, whole_episodes: bool = False) -> Iterator[Dataset]:
        return (_told(pool, tasks_of(self.observation_space)) for pool in super().pools(rng, whole_episodes))
