"""Judging a run on logged episodes, by how far its actions are from the logged ones. It needs no environment."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from offline_rl.core.batch import Batch, concatenate, object_column
from offline_rl.core.errors import DataError
from offline_rl.core.tasks import listed, text_of
from offline_rl.data.dataset import Dataset
from offline_rl.data.demos.corrections import who_acted
from offline_rl.data.demos.gathering import unbroken
from offline_rl.data.loading import Sources
from offline_rl.runs.following import (
    ActionEntries,
    episodes_for,
    flat,
    follow,
    read_logs,
    untraced_policy,
    was_trained_on,
)
from offline_rl.runs.run import Checkpoint, Run


@dataclass(frozen=True)
class ActionErrors:
    """How far a policy's actions are from logged actions, as `evaluate(demos=...)` returns it.

    Each error is a list with one number per entry of the action. The number is the mean absolute difference in the
    entry's units, or for a discrete entry the fraction of mistakes.

    Example:
        ```python
        errors = offline_rl.evaluate("run", demos="datasets/cartpole-expert.parquet")
        print(errors.action_error, errors.baseline_error)
        ```
    """

    names: list[str]
    """The names of the action's entries."""
    action_error: list[float]
    """The error of the policy's actions."""
    baseline_error: list[float] | None
    """The error of repeating the previous logged action. It is None if no step has a previous one."""
    relative_error: float
    """The mean over the entries of `action_error`, each divided by the error of a logged action drawn at random."""
    judged_on: Literal["unseen", "training", "all"]
    """Which episodes the errors are from. "unseen" means those that the run did not train on, "training" that there are
    no such episodes, and "all" that it is unknown which episodes the run trained on."""
    episodes: int
    """The number of episodes that the errors are from."""
    steps: int
    """The number of steps that the errors are from."""
    training_episodes: list[int] | None
    """The numbers, from 0, of the episodes in the data that the run trained on. It is None if they are unknown."""
    training_error: list[float] | None
    """The error of the policy's actions on the episodes that it trained on, if the data has any."""
    by_task: "dict[str, ActionErrors]" = field(default_factory=dict)
    """The errors for each task, if the logs have several."""
    runs: "dict[str, ActionErrors]" = field(default_factory=dict)
    """For a group of seeds, the errors of each run. The group's errors are their means, and its counts their sums."""

    @property
    def merit(self) -> float:
        """Checkpoints are ranked by it."""
        return -self.relative_error

    @classmethod
    def of_group(cls, runs: "dict[str, ActionErrors]") -> "ActionErrors":
        """Average the errors of several seeds' runs, given by their paths."""
        parts = list(runs.values())

        def mean(name: str) -> Any:
            values = [getattr(part, name) for part in parts]
            return None if None in values else np.mean(values, axis=0).tolist()

        kinds = {part.judged_on for part in parts}
        return cls(
            names=parts[0].names,
            **{name: mean(name) for name in ("action_error", "baseline_error", "relative_error", "training_error")},
            judged_on=kinds.pop() if len(kinds) == 1 else "all",
            episodes=sum(part.episodes for part in parts),
            steps=sum(part.steps for part in parts),
            training_episodes=None,  # each seed holds out others
            by_task={task: cls.of_group({k: x.by_task[task] for k, x in runs.items()}) for task in parts[0].by_task},
            runs=runs,
        )

    def as_dict(self) -> dict[str, Any]:
        """Convert the errors to what `evaluate --demos --json` prints.

        Returns:
            The fields as plain values, with any errors by task under `tasks` and by seed under `runs`.
        """
        parts = {
            "tasks": [{"task": task, **own.as_dict()} for task, own in self.by_task.items()],
            "runs": [{"run": path, **own.as_dict()} for path, own in self.runs.items()],
        }
        figures = {name: value for name, value in vars(self).items() if name not in ("by_task", "runs")}
        return figures | {name: part for name, part in parts.items() if part}


def action_errors(
    run: Run,
    demos: Sources,
    checkpoints: Sequence[Checkpoint],
    task: str | None = None,
    progress: Callable[[int], None] | None = None,
) -> list[ActionErrors]:
    """Take a run's policies through logged episodes, which are read once.

    Args:
        run: The run.
        demos: The logs.
        checkpoints: The policies to judge.
        task: Judge only the steps of this task. Logs that name no task are taken to be of it.
        progress: Called with the number of episodes that a policy has just been through.

    Returns:
        The errors of each checkpoint.
    """
    agent, logs = untraced_policy(run, checkpoints[0]), read_logs(run, demos)
    parts = [_describe(run, episodes) for episodes in episodes_for(run, logs, task)]
    steps = concatenate(parts)
    steps["episode"] = steps["starts_episode"].cumsum() - 1
    is_judged = ~steps["needed_correcting"] & (task is None or steps["task"] == text_of(task))
    if not is_judged.any():
        raise DataError(f"The data has no step of the task {task!r}. It has {listed(_tasks_in(steps))}.")
    entries = ActionEntries.of(agent, steps["actions"], np.append(np.flatnonzero(steps["is_first"]), steps.count))
    results: list[ActionErrors] = []
    for checkpoint in checkpoints:
        agent, own = untraced_policy(run, checkpoint) if results else agent, np.empty_like(steps["actions"])
        start = 0
        for episodes in episodes_for(run, logs, task):
            for visit in follow(agent, episodes):
                own[start + visit.rows] = flat(visit.actions)
            start += episodes.steps
            if progress:
                progress(episodes.episodes)
        steps["errors"] = entries.errors(own, steps["actions"])
        tasks = _tasks_in(steps.rows(is_judged))
        by_task = {x: _summary(steps, is_judged & (steps["task"] == x), entries) for x in tasks if len(tasks) > 1}
        results.append(dataclasses.replace(_summary(steps, is_judged, entries), by_task=by_task))
    return results


def _describe(run: Run, episodes: Dataset) -> Batch:
    """All that the figures need to know of each step, which is little enough to hold for all of them."""
    rows, trained = np.arange(episodes.steps), was_trained_on(run, episodes)
    tasks = episodes["task"].ravel().tolist() if "task" in episodes else []
    return Batch(
        actions=flat(episodes["actions"]),
        starts_episode=np.isin(rows, episodes.first_rows),
        is_first=np.isin(rows, unbroken(episodes).first_rows),
        needed_correcting=who_acted(episodes)[1],
        trained=np.full(len(rows), np.nan) if trained is None else np.repeat(trained, episodes.lengths).astype(float),
        task=object_column(list(map(text_of, tasks)) if len(tasks) == len(rows) else [None] * len(rows)),
    )


def _tasks_in(steps: Batch) -> list[str]:
    return sorted(filter(None, set(steps["task"])))


def _summary(steps: Batch, chosen: np.ndarray, entries: ActionEntries) -> ActionErrors:
    """Of the `chosen` steps. Training episodes flatter a policy, so they count only where there are no others."""
    trained, unseen = (chosen & (steps["trained"] == value) for value in (1, 0))
    judged_on: Any = "unseen" if unseen.any() else "training" if trained.any() else "all"
    rows = np.flatnonzero(unseen if unseen.any() else chosen)
    actions, later = steps["actions"], rows[~steps["is_first"][rows]]
    error = steps["errors"][rows].mean(0)
    by_chance = entries.errors(actions[rows], actions[np.random.default_rng(0).permutation(rows)]).mean(0)
    varies = by_chance > 0
    return ActionErrors(
        names=entries.names,
        action_error=error.tolist(),
        baseline_error=entries.errors(actions[later - 1], actions[later]).mean(0).tolist() if len(later) else None,
        relative_error=float(np.mean(error[varies] / by_chance[varies] if varies.any() else error)),
        judged_on=judged_on,
        episodes=len(np.unique(steps["episode"][rows])),
        steps=len(rows),
        training_episodes=None if judged_on == "all" else np.unique(steps["episode"][trained]).tolist(),
        training_error=steps["errors"][trained].mean(0).tolist() if trained.any() else None,
    )
