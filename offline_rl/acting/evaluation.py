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

    def as_dict(self) -> dict[str, Any]:
        return {
            "episodes": len(self.returns),
            "return_mean": self.return_mean,
            "return_std": float(np.std(self.returns)),
            "return_min": min(self.returns),
            "return_max": max(self.returns),
            "length_mean": float(np.mean(self.lengths)),
            "success_rate": self.success_rate,
            "returns": self.returns,
            "lengths": self.lengths,
        }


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
