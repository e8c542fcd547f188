"""Scoring a policy in an environment."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from offline_rl.acting.policy import Actor
from offline_rl.acting.rollout import Episodes
from offline_rl.acting.vector_env import Step, VectorEnv


@dataclass(frozen=True)
class Evaluation:
    """The outcome of each episode that a policy played."""

    returns: list[float]
    lengths: list[int]
    successes: list[bool]
    """`info["is_success"]` or `info["success"]` at the last step of each episode, where the environment gives it."""

    @property
    def return_mean(self) -> float:
        return float(np.mean(self.returns))

    @property
    def success_rate(self) -> float | None:
        return float(np.mean(self.successes)) if self.successes else None

    @property
    def return_interval(self) -> tuple[float, float] | None:
        """Student's 95% interval for the mean return. One episode gives none."""
        return mean_interval(self.returns)

    @property
    def success_interval(self) -> tuple[float, float] | None:
        """Wilson's 95% interval, which keeps a width when every episode ends alike."""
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
            "returns": self.returns,
            "lengths": self.lengths,
        }


@dataclass(frozen=True)
class GroupEvaluation(Evaluation):
    """The episodes of several seeds' policies. Intervals are over the seeds, which differ more than episodes show."""

    runs: dict[str, Evaluation]

    @classmethod
    def of(cls, runs: dict[str, Evaluation]) -> "GroupEvaluation":
        returns, lengths, successes = (
            [x for run in runs.values() for x in getattr(run, name)] for name in ("returns", "lengths", "successes")
        )
        return cls(returns, lengths, successes, runs)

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

    `on_step` is given each step, and which of its rows are real.
    """
    returns, lengths, outcomes = [], [], []
    for start in range(0, len(seeds), envs.num_envs):
        episodes = Episodes(envs, actor, own := seeds[start : start + envs.num_envs])
        for step in episodes:
            if on_step:
                on_step(step, episodes.active | step.terminateds | step.truncateds)
        returns += episodes.returns[: len(own)].tolist()
        lengths += episodes.lengths
        outcomes += [info.get("is_success", info.get("success")) for info in episodes.last_infos]
        if progress:
            progress(len(own))
    reported = any(outcome is not None for outcome in outcomes)
    return Evaluation(returns, lengths, [bool(outcome) for outcome in outcomes] if reported else [])
