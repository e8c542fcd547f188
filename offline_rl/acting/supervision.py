"""A supervisor watches a policy, and takes over where it sees fit."""

from collections.abc import Callable
from typing import Any

from offline_rl.acting.vector_env import VectorEnv
from offline_rl.core.batch import Tree
from offline_rl.core.errors import DataError, OfflineRLError, located
from offline_rl.data.writing.recorder import one_row

Supervisor = Callable[[Any], Any]
"""From one raw observation to an action, or to None to let the policy act. Its `reset()`, if any, starts episodes."""


def takeover(supervisor: Supervisor, envs: VectorEnv) -> Tree | None:
    """Ask a supervisor about the latest observation.

    Args:
        supervisor: The one to ask.
        envs: One copy of the environment.

    Returns:
        Its action as a column of one row, or None if the policy may act.
    """
    try:
        action = supervisor(envs.single_obs(0))
    except OfflineRLError:
        raise
    except Exception as error:
        raise OfflineRLError(f"The supervisor failed with {located(error)}") from error
    try:
        return None if action is None else one_row(envs.action_space, action, "the action")
    except DataError as error:
        raise OfflineRLError(f"The supervisor must give an action of the environment, or None: {error}") from None
