"""Planning a run in a vector environment: how many copies it has, and where its tensors stay."""

from collections.abc import Mapping
from typing import Any

import torch

from offline_rl.algorithms.base import Algorithm
from offline_rl.algorithms.config import OnlineConfig, RunConfig
from offline_rl.core.environments import Environment, Facts, is_id
from offline_rl.core.errors import OfflineRLError, warn
from offline_rl.core.tasks import EnvironmentWithTasks


def copies_option(
    kind: type[Algorithm], env: Environment | None, facts: Facts | None, given: Mapping[str, Any]
) -> dict[str, tuple[Any, str]]:
    """`num_envs` with its reason, where a function decides it. What the vector environment cannot do is refused.

    Args:
        kind: The algorithm.
        env: The run's environment.
        facts: What was found out about it.
        given: The user's options, by dotted key.
    """
    if not (env and facts and facts.copies and kind.source.is_online):
        return {}
    if isinstance(env, EnvironmentWithTasks):
        raise OfflineRLError(
            "A task is named or asked for at each reset, and a vector environment resets its copies itself. "
            "Train in the plain environment, with --set num_envs."
        )
    if is_id(env.env):
        return {}
    if given.get("num_envs", facts.copies) != facts.copies:
        raise OfflineRLError(
            f"num_envs is {given['num_envs']}, and {env} gives a vector environment of {facts.copies} copies. "
            "Leave the option out, or change the function."
        )
    if given.get("evaluation_envs"):
        warn(f"The option 'evaluation_envs' has no effect, because {env} decides the number of copies.")
    return {"num_envs": (facts.copies, "This is the number of copies in the vector environment.")}


def device_name(asked: str, facts: Facts | None, config: RunConfig) -> str:
    """The device that was `asked` for, where "auto" is the GPU of an environment whose tensors are on one."""
    is_on_gpu = facts and facts.device and facts.device.type == "cuda"
    return str(facts.device) if facts and is_on_gpu and asked == "auto" and isinstance(config, OnlineConfig) else asked


def keeps_tensors(facts: Facts | None, device: torch.device, config: Any) -> bool:
    """Whether the environment's tensors are on the learner's GPU, and nothing in `config` reads them in NumPy."""
    if not (facts and facts.device and facts.device.type == device.type == "cuda" and isinstance(config, OnlineConfig)):
        return False
    model, relabels = config.model, hasattr(config, "hindsight") and config.hindsight.share
    is_read = relabels or config.imitation.reward == "nearest" or model.pretrained_encoder or model.chunks.length
    return (facts.device.index or 0) == (device.index or 0) and not (is_read or model.image_size)
