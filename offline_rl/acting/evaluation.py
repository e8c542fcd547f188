"""Scoring a policy in an environment."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from offline_rl.acting.controllers import side_by_side
from offline_rl.acting.policy import Actor
from offline_rl.acting.rollout import Episodes
from offline_rl.acting.vector_env import VectorEnv
from offline_rl.core.infos import successes
from offline_rl.core.spaces import TASK
from offline_rl.core.tasks import tasks_of
from offline_rl.core.vectorized import Step


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate` in an environment: the outcome of each episode, with means and confidence intervals.

    Args:
        returns: The undiscounted return of each episode.
        lengths: The number of steps in each episode.
        successes: `info["is_success"]` or `info["success"]` at the last step of each episode. The list is empty if the
            environment reports neither.
        successes_once: Whether that flag was true at any step of each episode.
        tasks: The task with which each episode began. The list is empty unless the policy is told its task.

    Example:
        ```python
        evaluation = offline_rl.evaluate("run", episodes=5)
        print(evaluation.return_mean, evaluation.return_interval, evaluation.lengths)
        ```
    """

    returns: list[float]
    lengths: list[int]
    successes: list[bool]
    successes_once: list[bool] = field(default_factory=list, kw_only=True)
    tasks: list[str] = field(default_factory=list, kw_only=True)

    @property
    def return_mean(self) -> float:
        """The mean of the episodes' returns."""
        return float(np.mean(self.returns))

    @property
    def success_rate(self) -> float | None:
        """The fraction of episodes that ended in success, or None if the environment does not report success."""
        return float(np.mean(self.successes)) if self.successes else None

    @property
    def success_once_rate(self) -> float | None:
        """The fraction of episodes that succeeded at any step, or None if the environment does not report success."""
        return float(np.mean(self.successes_once)) if self.successes_once else None

    @property
    def by_task(self) -> "dict[str, Evaluation]":
        """An `Evaluation` of each task's episodes, by the task's text. It is empty for a policy without tasks."""
        return {task: self._of_task(task) for task in sorted(set(self.tasks))}

    def _of_task(self, task: str) -> "Evaluation":
        def kept(column: list[Any]) -> list[Any]:
            return [x for x, own in zip(column, self.tasks) if own == task]

        once = kept(self.successes_once)
        return Evaluation(kept(self.returns), kept(self.lengths), kept(self.successes), successes_once=once)

    @property
    def return_interval(self) -> tuple[float, float] | None:
        """The 95% confidence interval of the mean return, by Student's t, or None for a single episode."""
        return mean_interval(self.returns)

    @property
    def success_interval(self) -> tuple[float, float] | None:
        """Wilson's 95% interval of the success rate, or None if the environment does not report success."""
        if (rate := self.success_rate) is None:
            return None
        k = 1.959964**2 / len(self.successes)
        center, margin = rate + k / 2, (k * rate * (1 - rate) + k**2 / 4) ** 0.5
        return max((center - margin) / (1 + k), 0.0), min((center + margin) / (1 + k), 1.0)

    @property
    def merit(self) -> tuple[float, float]:
        """Policies are ranked by success where the environment reports it, and then by return."""
        return self.success_rate or 0.0, self.return_mean

    def beats(self, other: "Evaluation") -> bool:
        """Whether it is better on the same seeds, by more than the standard error of the difference."""
        by_success = self.merit[0] != other.merit[0] and len(self.successes) == len(other.successes)
        ours, theirs = (np.array(x.successes if by_success else x.returns, float) for x in (self, other))
        gains = ours - theirs
        return bool(gains.mean() > gains.std() / len(gains) ** 0.5)

    def brief(self) -> str:
        return f"{self.return_mean:.4g}" + ("" if self.success_rate is None else f" ({self.success_rate:.0%} success)")

    def as_dict(self) -> dict[str, Any]:
        """Give the result as plain values, as `offline-rl evaluate --json` prints them.

        Returns:
            `episodes`, `return_mean`, `return_interval`, `return_std`, `return_min`, `return_max`, `length_mean`,
            `success_rate`, `success_interval`, `success_once_rate`, `returns` and `lengths`. For a policy with tasks,
            `tasks` lists the same entries for each task.
        """
        return {
            "episodes": len(self.returns),
            "return_mean": self.return_mean,
            "return_interval": self.return_interval and list(self.return_interval),
            "return_std": float(np.std(self.returns)),
            "return_min": min(self.returns),
            "return_max": max(self.returns),
            "length_mean": float(np.mean(self.lengths)),
            "success_rate": self.success_rate,
            "success_interval": self.success_interval and list(self.success_interval),
            "success_once_rate": self.success_once_rate,
            "returns": self.returns,
            "lengths": self.lengths,
        } | ({"tasks": [{"task": task, **own.as_dict()} for task, own in self.by_task.items()]} if self.tasks else {})


@dataclass(frozen=True)
class GroupEvaluation(Evaluation):
    """The episodes of several seeds' policies. Intervals are over the seeds, which differ more than episodes show."""

    runs: dict[str, Evaluation]

    @classmethod
    def of(cls, runs: dict[str, Evaluation]) -> "GroupEvaluation":
        joined = {
            each.name: [x for run in runs.values() for x in getattr(run, each.name)] for each in fields(Evaluation)
        }
        return cls(**joined, runs=runs)

    def _of_task(self, task: str) -> "GroupEvaluation":
        return self.of({path: run._of_task(task) for path, run in self.runs.items() if task in run.tasks})

    @property
    def return_interval(self) -> tuple[float, float] | None:
        return mean_interval([run.return_mean for run in self.runs.values()])

    @property
    def success_interval(self) -> tuple[float, float] | None:
        """No narrower than that of the episodes, as seeds may happen to agree."""
        of_seeds = mean_interval([run.success_rate or 0.0 for run in self.runs.values()])
        if (of_episodes := super().success_interval) is None or of_seeds is None:
            return of_episodes
        return max(min(of_seeds[0], of_episodes[0]), 0.0), min(max(of_seeds[1], of_episodes[1]), 1.0)

    def as_dict(self) -> dict[str, Any]:
        return super().as_dict() | {"runs": [{"run": path, **run.as_dict()} for path, run in self.runs.items()]}


def mean_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Student's 95% interval. One value gives none."""
    if (count := len(values)) < 2:
        return None
    mean, margin = float(np.mean(values)), student_quantile(count - 1) * float(np.std(values, ddof=1)) / count**0.5
    return mean - margin, mean + margin


def difference_interval(first: Sequence[float], second: Sequence[float]) -> tuple[float, float] | None:
    """Welch's 95% interval for the difference of two means."""
    if min(len(first), len(second)) < 2:
        return None
    errors = [(float(np.var(values, ddof=1)) / len(values), len(values) - 1) for values in (first, second)]
    gap, variance = float(np.mean(first) - np.mean(second)), sum(error for error, _ in errors)
    margin = variance and student_quantile(variance**2 / sum(error**2 / n for error, n in errors)) * variance**0.5
    return gap - margin, gap + margin


def student_quantile(freedom: float) -> float:
    """The t of a 95% interval."""
    from scipy.special import stdtrit  # slow to import

    return float(stdtrit(freedom, 0.975))


def score(
    envs: VectorEnv,
    actor: Actor,
    seeds: Sequence[int],
    progress: Callable[[int], None] | None = None,
    on_step: Callable[[Step, np.ndarray], None] | None = None,
) -> Evaluation:
    """Play one episode from each seed, as many side by side as there are copies.

    Every copy plays one episode to its end before any begins another, so that short episodes count no more than long.
    `on_step` is given each step, and which of its rows are real.
    """
    returns, lengths, tasks, known = [], [], [], tasks_of(envs.observation_space)
    at_end, once = np.full((2, len(seeds)), np.nan)
    width = side_by_side(actor, envs.num_envs)
    for start in range(0, len(seeds), width):
        episodes, rows = Episodes(envs, actor, own := seeds[start : start + width]), slice(start, start + width)
        tasks += [known[number] for number in episodes.obs[TASK]] if known else []
        real = episodes.active
        for step in episodes:
            if (outcomes := successes(step.infos)) is not None:
                once[rows] = np.fmax(once[rows], np.where(real, outcomes, np.nan))
                at_end[rows] = np.where(step.terminateds | step.truncateds, outcomes, at_end[rows])
            if on_step:
                on_step(step, real)
            real = episodes.active
        returns += episodes.returns.tolist()
        lengths += episodes.lengths.tolist()
        if progress:
            progress(len(own))
    return Evaluation(returns, lengths, _if_reported(at_end), successes_once=_if_reported(once), tasks=tasks)


def _if_reported(outcomes: np.ndarray) -> list[bool]:
    return [] if np.isnan(outcomes).all() else (outcomes == 1).tolist()
