"""What an algorithm is: options, a source of batches, groups of parameters, and one loss per group."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from gymnasium.spaces import Space
from torch import Tensor, nn

from offline_rl.acting.model_policy import ModelPolicy
from offline_rl.acting.policy import TrainablePolicy
from offline_rl.algorithms.config import AlgorithmConfig
from offline_rl.algorithms.sources import OwnPolicyConfig, Source
from offline_rl.algorithms.task import Task
from offline_rl.core.batch import Batch
from offline_rl.core.errors import OfflineRLError
from offline_rl.data.dataset import Dataset
from offline_rl.data.demos.gathering import Demos
from offline_rl.models.model import Losses, Model
from offline_rl.readers.steps import BatchShape, Transform

Weights = Mapping[str, Mapping[str, Tensor]]
"""A checkpoint: the state of each of an algorithm's networks, by the name of its attribute."""


@dataclass(frozen=True)
class ParameterGroup:
    """Parameters that one loss moves, through one Adam optimizer."""

    parameters: list[nn.Parameter]
    grad_clip: float = 0.0
    eps: float = 1e-8
    decay: float = 0.0
    spared: Sequence[nn.Parameter] = ()
    """Further parameters, which do not decay."""


class Objective(NamedTuple):
    """One loss per parameter group, numbers for the log, and for prioritised replay each row's TD error."""

    losses: Losses
    metrics: dict[str, Any]
    td_errors: Tensor | None = None


class Algorithm(nn.Module):
    """Holds every network that training needs. It never steps an optimizer and never reads from the device.

    `docs/extending.md` lists the further methods that some loops call if a subclass has them.
    """

    Config: ClassVar[Any] = AlgorithmConfig
    """Its options and recipes. Those of its `source` are added."""
    source: ClassVar[Source] = Source.LOGS
    columns: ClassVar[tuple[str, ...]] = ("obs", "actions", "rewards", "new_obs", "terminateds", "truncateds")
    """What its losses read of a batch."""
    traceable: ClassVar[bool] = False
    """A subclass sets it if `losses` keeps no Python state and does not branch on values, so that it may be traced."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if hasattr(cls, "resting_groups"):
            raise OfflineRLError(
                f"{cls.__name__} defines resting_groups, which is never called. Name it frozen_groups."
            )
        if not issubclass(cls.Config, needed := cls.source.config):
            bases = (needed,) if issubclass(needed, cls.Config) else (cls.Config, needed)
            cls.Config = type(
                "Config", bases, {"__module__": cls.__module__, "__qualname__": f"{cls.__qualname__}.Config"}
            )

    def __init__(self, config: Any, model: Model) -> None:
        super().__init__()
        self.config, self.model = config, model

    # Before it is built

    @classmethod
    def supports(cls, action_space: Space) -> bool:
        return True

    @classmethod
    def defaults(cls, task: Task) -> dict[str, Any]:
        """Where the defaults for this task differ from the config's own, by dotted key: what its recipe sets."""
        return {key: value for key, (value, _) in cls.Config.for_task(task).items()}

    @classmethod
    def pretraining(cls, config: Any, model: Model) -> "tuple[Algorithm, int] | None":
        """An algorithm that first fits the model to the demonstrations alone, and its number of updates."""
        return None

    @classmethod
    def explorer(cls, config: Any, model: Model, seed: int) -> TrainablePolicy:
        """The policy that collects. If it has `advance(steps)`, that is called and what it gives is logged."""
        return ModelPolicy(model, seed)

    # The data

    def fit(self, demos: Demos) -> None:
        """Take what the losses need from the demonstrations. It is called before the first update, and on resuming."""

    def prepare(self, episodes: Dataset) -> Dataset:
        """Recorded episodes with other or further columns. N-step sums are taken afterwards."""
        return episodes

    def postprocess(self, collected: Batch) -> Batch:
        """New steps with other or further columns. N-step sums are taken afterwards."""
        return collected

    def batch_transform(self) -> Transform | None:
        """A function that changes each window as it is drawn, from replay or demonstrations, before n-step sums."""
        return None

    # The update

    def parameter_groups(self) -> dict[str, ParameterGroup]:
        raise NotImplementedError

    def learning_rates(self, steps: int, total_steps: int) -> dict[str, float]:
        raise NotImplementedError

    def advance(self, steps: int) -> dict[str, float]:
        """Move scheduled coefficients to a step count, and give them for the log."""
        return {}

    def frozen_groups(self, steps: int, updates: int) -> set[str]:
        """The groups that sit out the next update."""
        return set()

    def losses(self, batch: Batch, wanted: Collection[str] = ("policy", "value")) -> Objective:
        """One loss per parameter group. Those not `wanted` may be left out."""
        raise NotImplementedError

    def after_update(self, updates: int, metrics: Mapping[str, Any]) -> None:
        """Called when update number `updates`, counted from 0, has moved the parameters."""


class OwnPolicy(Algorithm):
    """In a plan it stands for a user's policy class, which makes its own updates. It is never built."""

    Config = OwnPolicyConfig
    source = Source.OWN_POLICY


def batch_shape(algorithm: Algorithm) -> BatchShape:
    """How steps are cut into its batches. With an option `n_step`, rewards are summed over so many."""
    config, model = algorithm.config, algorithm.model
    return model.batch_shape(config.n_step, config.gamma) if hasattr(config, "n_step") else model.batch_shape()


def same_shapes(saved: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> bool:
    return {name: x.shape for name, x in saved.items()} == {name: x.shape for name, x in own.items()}


def excluding(parameters: Iterable[nn.Parameter], *others: Iterable[nn.Parameter]) -> list[nn.Parameter]:
    taken = {id(parameter) for group in others for parameter in group}
    return [parameter for parameter in parameters if id(parameter) not in taken]
