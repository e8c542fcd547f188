"""Scoring a policy in an environment."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np

from offline_rl.acting.episodes import play
from offline_rl.acting.policy import Actor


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
        if (count := len(self.returns)) < 2:
            return None
        margin = student_quantile(count - 1) * float(np.std(self.returns, ddof=1)) / count**0.5
        return self.return_mean - margin, self.return_mean + margin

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


def student_quantile(freedom: int) -> float:
    """The t of a 95% interval."""
    from scipy.special import stdtrit  # slow to import

    return float(stdtrit(freedom, 0.975))


def score(
    env: gymnasium.Env, actor: Actor, seeds: Iterable[int], progress: Callable[[int], None] | None = None
) -> Evaluation:
    """Play one episode from each seed."""
    returns, lengths, outcomes = [], [], []
    for seed in seeds:
        total, length = 0.0, 0
        for step in play(env, actor, seed):
            total, length = total + step.reward, length + 1
        returns.append(total)
        lengths.append(length)
        outcomes.append(step.info.get("is_success", step.info.get("success")))
        if progress:
            progress(1)
    reported = any(outcome is not None for outcome in outcomes)
    return Evaluation(returns, lengths, [bool(outcome) for outcome in outcomes] if reported else [])
