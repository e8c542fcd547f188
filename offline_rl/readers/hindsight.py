"""Hindsight relabelling (Andrychowicz et al. 2017): a step is learned from as if what came of it had been its goal."""

from dataclasses import dataclass

import numpy as np
import torch

from offline_rl.core.batch import Batch
from offline_rl.core.goals import ACHIEVED, DESIRED, GoalRules
from offline_rl.readers.steps import Window
from offline_rl.readers.tensors import to_numpy, to_tensors


@dataclass(frozen=True)
class Hindsight:
    """A batch transform that gives all steps of a window one goal, which its episode achieved later.

    Args:
        share: The chance that a window is relabelled.
        rules: They give the new rewards and terminations. Cloning needs none.
        logged_goal_weight: A factor on the `step_weights`, if there are any, of windows that keep their goal.

    Example:
        `Reader("play.parquet", transform=Hindsight(0.8)).next()`
    """

    share: float
    rules: GoalRules | None = None
    logged_goal_weight: float = 1.0

    @property
    def columns(self) -> tuple[str, ...]:
        """What it reads beside the observations."""
        return ("new_obs", "infos") if self.rules and self.rules.reads_infos else ("new_obs",)

    def __call__(self, window: Window) -> Batch:
        steps = window.steps
        later = window.ahead(_for_values(window) if "terminateds" in steps else _for_cloning(window), "new_obs")
        chosen = to_tensors(window.rng.random(steps.count) < self.share, steps["mask"].device)
        if "has_new_obs" in steps:
            chosen = chosen & steps["has_new_obs"][:, window.start]
        original = steps["new_obs"][DESIRED]
        goals = later["new_obs"][ACHIEVED].to(original.dtype)[:, None]
        for name in ("obs", "new_obs"):
            steps[name][DESIRED] = torch.where(chosen.view(-1, *[1] * (goals.ndim - 1)), goals, steps[name][DESIRED])
        if "step_weights" in steps:
            steps["step_weights"] *= torch.where(chosen, 1.0, self.logged_goal_weight)[:, None]
        if self.rules and "rewards" in steps:
            steps.update(_outcomes(self.rules, steps, original, chosen))
        return steps


def _for_values(window: Window) -> np.ndarray:
    """Offsets to any later step, all equally likely: the paper's strategy `future`."""
    return window.rng.integers(window.steps_left() + 1)


def _for_cloning(window: Window) -> np.ndarray:
    """Offsets that are uniform in their logarithm, since an action says most about where the next few steps lead.

    They reach past a whole sequence, whose later actions would otherwise lead away from the goal.
    """
    left = window.steps_left()
    earliest = np.minimum(max(window.shape.seq_len - 1, 0), left)
    return earliest + ((left - earliest + 2) ** window.rng.random(len(left))).astype(np.int64) - 1


def _outcomes(rules: GoalRules, steps: Batch, original: torch.Tensor, chosen: torch.Tensor) -> Batch:
    """The rewards and terminations under the new goals. The environment computes them on the host."""
    rows = np.nonzero(to_numpy(chosen[:, None] & (steps["mask"] > 0)))
    achieved, desired, was = (to_numpy(x)[rows] for x in (*map(steps["new_obs"].get, (ACHIEVED, DESIRED)), original))
    infos = steps["infos"][rows] if rules.reads_infos else None
    outcomes = to_numpy(steps.select("rewards", "terminateds", "truncateds"))
    outcomes["rewards"] = outcomes["rewards"].astype(np.float32)
    outcomes["rewards"][rows] = rules.rewards(achieved, desired, infos)
    if "terminateds" in steps:
        ended = outcomes["terminateds"][rows]
        outcomes["terminateds"][rows] = ends = rules.terminateds(achieved, desired, infos, was, ended)
        if "truncateds" in steps:
            outcomes["truncateds"][rows] |= ended & ~ends
    return to_tensors(outcomes, original.device)
