"""Episodes that an offline learner does not train on, so that it can be judged on them."""

import dataclasses

import numpy as np

from offline_rl.core.errors import OfflineRLError, warn
from offline_rl.core.seeding import derive_seed
from offline_rl.data.demos.gathering import Demos, pools
from offline_rl.data.demos.tasks import split_keeping_tasks
from offline_rl.training.plan import Plan


def holding_out(plan: Plan, share: float | None) -> tuple[Plan, Demos | None]:
    """The plan without a share of its episodes, and those. They are the same whatever the run's seed."""
    if not share:
        return plan, None
    if not 0 < share < 1:
        raise OfflineRLError(f"--hold-out is a share of the episodes, from 0 to below 1, and not {share}.")
    if plan.kind.source.is_online:
        raise OfflineRLError(f"--hold-out is for the offline learners, and {plan.algorithm} learns in an environment.")
    assert plan.demos and plan.task.demos is not None
    logs = plan.demos.data
    kept, held_out = split_keeping_tasks(logs, share, derive_seed(0, "held out")) if logs.episodes > 1 else (logs, None)
    if held_out is None:
        warn("The demonstrations have too few episodes to hold any out.")
        return plan, None
    if plan.task.demos is not logs:  # it learns from other rewards than the logged ones
        kept = plan.task.demos.select(~np.isin(episode_ids(logs), episode_ids(held_out)))
    return dataclasses.replace(plan, task=dataclasses.replace(plan.task, demos=kept)), held_out


def episode_ids(demos: Demos) -> list[int]:
    return [x for pool in pools(demos, whole_episodes=True) for x in pool["eps_id"][pool.first_rows].tolist()]
