"""A user's policy class as something to train. It owns its networks, and makes its own updates."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field, PositiveInt

from offline_rl.algorithms.base import Algorithm
from offline_rl.algorithms.config import RunConfig
from offline_rl.algorithms.sources import Source
from offline_rl.core.options import dotted


class OwnPolicyConfig(RunConfig):
    train_batch_size: PositiveInt = 2048
    """Steps collected for each call of `learn_on_batch`."""
    num_envs: PositiveInt = 1
    """Environments per process."""
    policy_config: dict[str, Any] = Field(default={})
    """Keyword arguments for the policy's class."""

    @classmethod
    def inherited(cls, earlier: Mapping[str, Any]) -> dict[str, Any]:
        return dotted({"policy_config": earlier["policy_config"]})


class OwnPolicy(Algorithm):
    """It stands for the class in a plan, and is never built."""

    Config = OwnPolicyConfig
    source = Source.OWN_POLICY
