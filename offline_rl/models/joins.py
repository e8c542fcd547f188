"""Joining a new plan to the commands before it, without a jerk.

A plan is sampled without knowing the last one, so the commands accelerate sharply where the two meet. Whatever exceeds
the plan's own mean acceleration is spread over its executed actions, by the correction with the least squared
acceleration. A plan that already continues well is left as it is, and so is one that is rough throughout, as torques
are. Nothing of the old plan's unexecuted actions is mixed in, so two modes are never averaged.
"""

import numpy as np
import torch
from torch import Tensor

from offline_rl.models.angles import Angles

SHORTEST = 3
"""With fewer executed actions, every acceleration spans a join."""
_WEIGHT_AT_JOIN = 2.0  # unweighted, the correction would accelerate most at the join itself


def corrections(executed: int, length: int) -> np.ndarray:
    """`[2, length]`: what to add to a plan for a unit of excess in either of the accelerations that span its join.

    The last two executed actions stay as planned, since the next plan reads its velocity from them.
    """
    moved = executed - 2
    second_differences = np.diff(np.pad(np.eye(moved), ((2, 2), (0, 0))), 2, axis=0)
    weights = np.r_[_WEIGHT_AT_JOIN, _WEIGHT_AT_JOIN, np.ones(moved)]
    solutions = -_WEIGHT_AT_JOIN * np.linalg.pinv(weights[:, None] * second_differences)[:, :2]
    return np.pad(solutions.T, ((0, 0), (0, length - moved)))


def joined(before: Tensor, plan: Tensor, angles: Angles, gaps: Tensor | None) -> Tensor:
    """`plan`, `[B, length, ...]`, corrected to follow `before`, the executed actions of the last one.

    Angles move the short way round. A switch, such as a gripper, may jump across its gap at any time.
    """
    executed = before.shape[1]
    commands = torch.cat([before[:, -2:], plan[:, :executed]], 1)
    velocities = angles.nearest(commands[:, 1:], commands[:, :-1]) - commands[:, :-1]
    if gaps is not None:
        velocities = velocities * ((gaps == 0) | (velocities.abs() < gaps / 2))
    accelerations = velocities[:, 1:] - velocities[:, :-1]
    at_join, usual = accelerations[:, :2], accelerations[:, 2:].abs().mean(1, keepdim=True)
    excess = at_join - at_join.minimum(usual).maximum(-usual)
    correction = excess.movedim(1, -1) @ plan.new_tensor(corrections(executed, plan.shape[1]))
    plan = plan + correction.movedim(-1, 1)
    return angles.wrapped(plan) if angles else plan
