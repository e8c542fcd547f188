"""Options for many copies of the environment. They lie over the recipe, whose values are in the task's `given`."""

import numpy as np

from offline_rl.algorithms import task as tasks
from offline_rl.algorithms.recipes.recipe import If, Parts
from offline_rl.algorithms.recipes.replay import STARTS
from offline_rl.algorithms.task import Task, starts_skilled


def _copies(task: Task) -> int:
    return task.given["num_envs"] * max(task.workers, 1)


def _has_many_copies(task: Task) -> bool:
    return task.given["num_envs"] > 16


def _rollout_batch(task: Task) -> int:
    return max(task.given["train_batch_size"], _copies(task) * int(np.clip(task.steps // (40 * _copies(task)), 4, 32)))


def _minibatch(task: Task) -> int:
    size = task.given["sgd_minibatch_size"]
    return size if tasks.has_pictures(task) else max(size, task.given["train_batch_size"] // 8)


def _passes(task: Task) -> int:
    enough = max(round(500 * task.given["train_batch_size"] / task.steps), 4)
    return min(enough, task.given["num_sgd_iter"]) if _copies(task) >= 64 else task.given["num_sgd_iter"]


def _fragment(task: Task) -> int:
    usual = task.given["rollout_fragment_length"]
    return usual if starts_skilled(task) else min(max(task.steps // (1000 * task.given["num_envs"]), 2), usual)


def _updates_per_step(task: Task) -> float:
    share = min(max((16 / _copies(task)) ** 0.5, 30_000 / task.steps), 1)
    return float(f"{share * task.given['updates_per_step']:.2g}")


def _first_steps(key: str) -> If:
    def steps(task: Task) -> int:
        return max(task.given[key], min(8 * _copies(task), task.steps // 10))

    return If(
        lambda t: t.given.get(key),
        {key: (steps, "Each environment copy has to take several steps of an episode first.")},
    )


_MANY_FOR_ROLLOUTS: Parts = [
    {
        "train_batch_size": (
            _rollout_batch,
            "Each environment copy takes 4 to 32 steps per round, aiming at about 40 rounds of updates.",
        )
    },
    {"sgd_minibatch_size": (_minibatch, "Each pass over a large batch then makes eight updates.")},
    {
        "num_sgd_iter": (
            _passes,
            "A long run with many environment copies collects new steps cheaply, so it makes fewer passes.",
        )
    },
]
MANY_ROLLOUTS: Parts = [If(_has_many_copies, [part]) for part in _MANY_FOR_ROLLOUTS]
MANY_FRAGMENTS: Parts = [
    If(
        _has_many_copies,
        {
            "rollout_fragment_length": (
                _fragment,
                "With many environment copies, long fragments would leave the run too few updates.",
            )
        },
    )
]
_MANY_FOR_REPLAY: Parts = [
    {
        "rollout_fragment_length": (
            lambda t: min(max(128 // t.given["num_envs"], 1), t.given["rollout_fragment_length"]),
            "Many environment copies collect enough in a few steps between rounds of updates.",
        ),
        "updates_per_step": (
            _updates_per_step,
            "Many environment copies make steps cheap compared with updates, so each step gets fewer updates.",
        ),
    },
    _first_steps(STARTS),
    _first_steps("exploration_config.random_timesteps"),
]
MANY_FOR_REPLAY: Parts = [If(_has_many_copies, _MANY_FOR_REPLAY)]
