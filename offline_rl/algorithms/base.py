"""What an algorithm is: a config, groups of parameters, and a map from a batch to one loss per group."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from gymnasium.spaces import Space
from torch import Tensor, nn

from offline_rl.algorithms.config import AlgorithmConfig, Task
from offline_rl.core.batch import Batch
from offline_rl.data.dataset import Dataset
from offline_rl.models.model import Losses, Model
from offline_rl.readers.steps import BatchShape


@dataclass(frozen=True)
class ParameterGroup:
    """Parameters that one loss moves, through one Adam optimizer."""

    parameters: list[nn.Parameter]
    grad_clip: float = 0.0
    eps: float = 1e-8


class Objective(NamedTuple):
    losses: Losses
    metrics: dict[str, Any]
    td_errors: Tensor | None = None


class Algorithm(nn.Module):
    """Holds every network that training needs. It never steps an optimizer and never reads from the device."""

    Config: ClassVar[type[AlgorithmConfig]]
    columns: ClassVar[tuple[str, ...]] = ("obs", "actions", "rewards", "new_obs", "terminateds", "truncateds")
    """What its losses read of recorded steps."""
    steering_metrics: ClassVar[Collection[str]] = ()
    """The metrics that the loop, or `after_update`, needs from every update."""

    def __init__(self, config: Any, model: Model) -> None:
        super().__init__()
        self.config, self.model = config, model

    @classmethod
    def supports(cls, action_space: Space) -> bool:
        return True

    @classmethod
    def defaults(cls, task: Task) -> dict[str, Any]:
        """Where the defaults for this task differ from the config's own, by dotted key."""
        return {}

    def batch_shape(self) -> BatchShape:
        """How recorded steps are put into its batches."""
        return self.model.batch_shape()

    @property
    def prepares(self) -> bool:
        """Whether `prepare` has work to do."""
        return type(self).prepare is not Algorithm.prepare

    def prepare(self, episodes: Dataset) -> Dataset:
        """Recorded episodes with whatever columns its losses need besides."""
        return episodes

    def parameter_groups(self) -> dict[str, ParameterGroup]:
        raise NotImplementedError

    def learning_rates(self, steps: int, total_steps: int) -> dict[str, float]:
        raise NotImplementedError

    def losses(self, batch: Batch, wanted: Collection[str] = ("policy", "value")) -> Objective:
        """One loss per parameter group. Those not `wanted` may be left out."""
        raise NotImplementedError

    def advance(self, steps: int) -> dict[str, float]:
        """Move scheduled coefficients to a step count, and give them for the log."""
        return {}

    def resting_groups(self, steps: int, updates: int) -> set[str]:
        """The groups that sit out the next update."""
        return set()

    def after_update(self, updates: int, metrics: Mapping[str, Any]) -> None:
        """Called when update number `updates`, counted from 0, has moved the parameters."""

    def loss_scale(self, batch: Batch) -> Tensor | float | None:
        """The factor by which the losses exceed means over steps, if they do."""
        return None


def excluding(parameters: Iterable[nn.Parameter], *others: Iterable[nn.Parameter]) -> list[nn.Parameter]:
    taken = {id(parameter) for group in others for parameter in group}
    return [parameter for parameter in parameters if id(parameter) not in taken]


def decayed(rate: float, final_fraction: float, steps: int, total_steps: int) -> float:
    """A rate that falls linearly over the run to `final_fraction` of itself."""
    return rate * (1 - (1 - final_fraction) * min(steps / total_steps, 1))
