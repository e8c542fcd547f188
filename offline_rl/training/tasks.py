"""Planning a run whose policy is told its task: which tasks there are, and what names them in the environment."""

import contextlib
import dataclasses

from offline_rl.core.environments import Environment, environment_failure
from offline_rl.core.errors import OfflineRLError
from offline_rl.core.tasks import EnvironmentWithTasks, listed, number_of, tasks_of
from offline_rl.data.demos.tasks import IGNORING
from offline_rl.readers.demonstrations import Demonstrations
from offline_rl.training.request import Request


def check_tasks(request: Request, demos: Demonstrations | None, tasks: list[str]) -> None:
    """Refuse a `--task` that is unknown or has no effect, and a policy of `--init` that cannot tell the tasks apart."""
    shown = list(demos.episodes_per_task) if demos else []
    if request.init and len(shown) > 1 and not tasks_of(request.init.spaces[0]) and not request.init.has_custom_policy:
        raise OfflineRLError(
            f"The demonstrations have several tasks, and the policy of {request.init.path} has no input for a task. "
            f"Train without --init. {IGNORING}. The tasks are {listed(shown)}."
        )
    if request.task is not None:
        if request.env is None:
            raise OfflineRLError("--task names the task in an environment. Name one with --env, or leave it out.")
        number_of(request.task, tasks or shown or (request.init.known_tasks if request.init else []))


def telling(env: Environment, tasks: list[str], wanted: str | None, learns_from_its_rewards: bool) -> Environment:
    """The environment whose observations hold the task.

    One that names no task rewards the same thing whatever the policy is told. So the tasks can be tried in turn
    there, but not learned from its rewards.
    """
    if not tasks and wanted is None:
        return env
    told = EnvironmentWithTasks(**vars(env), tasks=tasks, wanted=wanted)
    if wanted is not None:
        return told
    with contextlib.closing(told()) as made, environment_failure():
        made.reset(seed=0)
    if learns_from_its_rewards and not made.names_task:
        raise OfflineRLError(
            f"The policy is told its task, and {env} does not say which one its rewards are for. Name that with "
            f'--task, or have reset() give info["task"]. The tasks are {listed(tasks)}.'
        )
    return dataclasses.replace(told, ignores_task=not made.names_task)
