"""Cloning in chunks of actions (Chi et al. 2023), by flow matching (Lipman et al. 2023, eq. 23).

x_0 ~ N(0, I);  x_1 = the next actions;  t ~ U(0, 1)
loss = mean(|v((1 - t) x_0 + t x_1, t | history) - (x_1 - x_0)|^2)

The policy that is evaluated and saved has a running average of the weights.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Self, cast

import torch
from gymnasium.spaces import Box, Space
from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from offline_rl.algorithms.base import ParameterGroup, excluding
from offline_rl.algorithms.cloning import Cloning, CloningConfig
from offline_rl.algorithms.recipes import If
from offline_rl.algorithms.task import Task
from offline_rl.core import seeding
from offline_rl.core.batch import Batch
from offline_rl.core.spaces import Simplex
from offline_rl.models.model import Model
from offline_rl.models.targets import Targets

_WARM_UP = 0.05  # of the run
_MOST_DECAY = 0.3
_FEW_EPISODES = If(
    lambda task: task.demos is not None and task.demos.episodes < 5,
    {"validation_fraction": (0.0, "With fewer than five episodes, all of them are needed for training.")},
)


def _weight_decay(task: Task) -> float:
    updates_per_step = task.steps / (task.demos.steps if task.demos is not None else 1)
    return round(min(max(_MOST_DECAY * (updates_per_step / 1.5) ** 2, 0.01), _MOST_DECAY), 3)


_DECAY = {"weight_decay": (_weight_decay, "Many passes over the data would overfit, and few need the full capacity.")}


class FlowConfig(CloningConfig):
    defaults: ClassVar[dict[str, Any]] = {
        "model.chunks.length": 16,
        "model.fcnet_hiddens": [],
        "model.vf_share_layers": True,
    }
    fitted = (*CloningConfig.fitted, _FEW_EPISODES, _DECAY)
    learns_chunks = True

    lr: PositiveFloat = 2e-3
    """The peak learning rate. The rate rises linearly over the first twentieth of the run, and then falls to 0 along a
    cosine."""
    weight_decay: NonNegativeFloat = _MOST_DECAY
    """The weight decay of AdamW, which limits overfitting. The default grows with the square of the updates per
    demonstrated step, from 0.01 to 0.3 at 1.5 of them. It does not apply to parameters that a subclass of `Model` adds.
    0 turns it off."""
    grad_clip: NonNegativeFloat = 0.0
    """The largest norm of each optimizer's gradient. Larger gradients are scaled down. 0 turns clipping off."""
    average_decay: float = Field(default=0.999, ge=0, lt=1)
    """The decay, per update, of the exponential moving average of the weights. The averaged policy is the one that is
    evaluated and saved. Early updates use a lower decay, and 0 turns averaging off."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.model.chunks.length:
            raise ValueError("flow needs a model.chunks.length of 1 or more")
        if self.model.chunks.steered:
            raise ValueError("flow cannot train a steered policy. Start from the flow run that it came from")
        return self

    def idle_options(self, task: Task) -> dict[str, str]:
        return super().idle_options(task) | self.model.idle_without_value()


class Flow(Cloning):
    """Imitation by flow matching over chunks of Box actions, as is usual for robots. Its name is `flow`.

    Args:
        config: The run's options.
        model: The policy to train, with `model.chunks.length` above 0.

    Example:
        ```python
        offline_rl.train("flow", demos="datasets/pendulum-noisy.parquet", steps=10_000, out="run")
        ```
    """

    Config = FlowConfig
    config: FlowConfig

    def __init__(self, config: FlowConfig, model: Model) -> None:
        super().__init__(config, model)
        self.targets = Targets(model=model)

    @classmethod
    def supports(cls, action_space: Space) -> bool:
        return isinstance(action_space, Box) and not isinstance(action_space, Simplex)

    @property
    def acting_model(self) -> Model:
        """The moving average of the model, which is the policy that is evaluated and saved."""
        return cast(Model, self.targets["model"])

    def parameter_groups(self) -> dict[str, ParameterGroup]:
        added = excluding(self.model.parameters(), *(part.parameters() for part in self.model.networks))
        own = excluding(self.model.parameters(), added)
        return {"policy": ParameterGroup(own, self.config.grad_clip, decay=self.config.weight_decay, spared=added)}

    def learning_rates(self, steps: int, total_steps: int) -> dict[str, float]:
        rising, falling = (steps + 1) / (_WARM_UP * total_steps), (1 + math.cos(math.pi * steps / total_steps)) / 2
        return {"policy": self.config.lr * min(rising, falling)}

    def after_update(self, updates: int, metrics: Mapping[str, Any]) -> None:
        self.targets.follow(max(1 - self.config.average_decay, (1 + updates) ** -0.75))

    def validate(self, batches: Iterable[Batch]) -> dict[str, float]:
        """With the same noise at every row, so that rows compare, and without using up that of training."""
        device = self.model.device
        before = seeding.global_state(device)
        torch.manual_seed(0)
        metrics = super().validate(batches)
        seeding.set_global_state(before, device)
        return metrics
