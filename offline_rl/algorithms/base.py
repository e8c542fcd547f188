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
    """Parameters that one loss trains through one Adam optimizer. `Algorithm.parameter_groups` returns these by name.

    Args:
        parameters: The parameters to train.
        grad_clip: The largest norm of their gradient. 0 turns clipping off.
        eps: Adam's epsilon.
        decay: The weight decay, as in AdamW.
        spared: Further parameters of the same optimizer, which get no weight decay.

    Example:
        ```python
        import torch
        from offline_rl.algorithms import ParameterGroup

        network = torch.nn.Linear(4, 2)
        groups = {"policy": ParameterGroup(list(network.parameters()), grad_clip=0.5)}
        ```
    """

    parameters: list[nn.Parameter]
    grad_clip: float = 0.0
    eps: float = 1e-8
    decay: float = 0.0
    spared: Sequence[nn.Parameter] = ()


class Objective(NamedTuple):
    """What `Algorithm.losses` returns for one batch.

    Attributes:
        losses: One scalar loss for each parameter group, by the group's name.
        metrics: Numbers or scalar tensors to log. Each is averaged over the updates of a row of metrics.
        td_errors: The TD error of each row of the batch. Prioritised replay needs them.

    Example:
        ```python
        import torch
        from offline_rl.algorithms import Objective

        loss = torch.ones(8, requires_grad=True).mean()
        objective = Objective({"policy": loss}, {"policy_loss": loss})
        ```
    """

    losses: Losses
    metrics: dict[str, Any]
    td_errors: Tensor | None = None


class Algorithm(nn.Module):
    """The base class of every algorithm. It holds the networks, and maps a batch to named losses.

    A subclass writes `parameter_groups`, `learning_rates` and `losses`, and may override the other methods. The library
    supplies the training loop, the optimizers, checkpoints, workers and export, so an algorithm never steps an
    optimizer itself. Give the class to `train`. The manual's page on extending lists further methods that are called if
    a subclass has them.

    Args:
        config: The run's options, as an instance of `Config`. It is kept as `self.config`.
        model: The policy to train. It is kept as `self.model`.

    Example:
        ```python
        from offline_rl.algorithms import Algorithm, Objective, ParameterGroup


        class Clone(Algorithm):
            columns = ("obs", "actions")

            def parameter_groups(self):
                return {"policy": ParameterGroup(list(self.model.parameters()))}

            def learning_rates(self, steps, total_steps):
                return {"policy": 1e-3}

            def losses(self, batch, wanted=()):
                loss = batch.mean(self.model.distribution(batch).imitation_loss(batch["actions"]))
                return Objective({"policy": loss}, {"policy_loss": loss})


        offline_rl.train(Clone, demos="datasets/cartpole-expert.parquet", steps=1000, out="run")
        ```
    """

    Config: ClassVar[Any] = AlgorithmConfig
    """The class of the algorithm's options and recipes. The options of its `source` are added automatically."""
    source: ClassVar[Source] = Source.LOGS
    """Where the batches come from. This selects the training loop."""
    columns: ClassVar[tuple[str, ...]] = ("obs", "actions", "rewards", "new_obs", "terminateds", "truncateds")
    """The columns of a batch that `losses` reads."""
    traceable: ClassVar[bool] = False
    """Set this to True if `losses` keeps no Python state and never branches on values. It is then traced, and runs
    faster."""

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
        """Say whether the algorithm can act in an action space. By default it supports all.

        Args:
            action_space: The action space of the environment or the data.

        Returns:
            False to make `train` refuse the space.
        """
        return True

    @classmethod
    def defaults(cls, task: Task) -> dict[str, Any]:
        """Choose the default options for a task. The user's own options override them.

        Args:
            task: The spaces, the length and the demonstrations of the run.

        Returns:
            The options that differ from the defaults of `Config`, by dotted key. By default they are the recipe's.
        """
        return {key: value for key, (value, _) in cls.Config.for_task(task).items()}

    @classmethod
    def pretraining(cls, config: Any, model: Model) -> "tuple[Algorithm, int] | None":
        """Describe a phase in which an online algorithm learns from the demonstrations alone, before it collects.

        Args:
            config: The run's options.
            model: The model to pretrain.

        Returns:
            An algorithm that trains `model` and its number of updates, or None for no pretraining.
        """
        return None

    @classmethod
    def explorer(cls, config: Any, model: Model, seed: int) -> TrainablePolicy:
        """Make the policy that collects experience. By default it samples from the model's distribution.

        If the policy has a method `advance(steps)`, that is called before collecting, and the dict that it returns is
        logged.

        Args:
            config: The run's options.
            model: The model to act with.
            seed: The seed for the policy's random numbers.

        Returns:
            A `Policy` that also has `get_weights` and `set_weights`.
        """
        return ModelPolicy(model, seed)

    # The data

    def fit(self, demos: Demos) -> None:
        """Compute whatever the losses need from the demonstrations, such as a scale.

        It is called before the first update. On resuming, it is called before the saved state is loaded.

        Args:
            demos: The demonstrations or logs that the run trains on.
        """

    def prepare(self, episodes: Dataset) -> Dataset:
        """Change or add columns of recorded episodes, before batches are drawn and n-step sums are taken.

        Args:
            episodes: Whole episodes from the demonstrations. Large datasets arrive in several parts.

        Returns:
            The same episodes with the new columns.
        """
        return episodes

    def postprocess(self, collected: Batch) -> Batch:
        """Change or add columns of newly collected steps, before they are stored and n-step sums are taken.

        Args:
            collected: The steps just taken in the environment.

        Returns:
            The same steps with the new columns.
        """
        return collected

    def batch_transform(self) -> Transform | None:
        """Supply a function that changes steps each time that they are drawn from replay or from demonstrations.

        Returns:
            A function that takes a `Window` and returns its changed `steps`, or None. N-step sums are taken afterwards.
        """
        return None

    # The update

    def parameter_groups(self) -> dict[str, ParameterGroup]:
        """Divide the trainable parameters among optimizers. It is called when training starts.

        Returns:
            A `ParameterGroup` for each loss, by name. One of them must be named "policy".
        """
        raise NotImplementedError

    def learning_rates(self, steps: int, total_steps: int) -> dict[str, float]:
        """Compute the current learning rates.

        Args:
            steps: How many steps the run has made.
            total_steps: The length of the run.

        Returns:
            The learning rate of each parameter group, by name.
        """
        raise NotImplementedError

    def advance(self, steps: int) -> dict[str, float]:
        """Update scheduled coefficients. Keep them in buffers, so that traced losses see the new values.

        Args:
            steps: How many steps the run has made.

        Returns:
            Values to log, by name.
        """
        return {}

    def frozen_groups(self, steps: int, updates: int) -> set[str]:
        """Choose the parameter groups that the next update leaves unchanged, as TD3 does to delay its actor.

        Args:
            steps: How many steps the run has made.
            updates: How many updates the run has made.

        Returns:
            The names of those groups.
        """
        return set()

    def losses(self, batch: Batch, wanted: Collection[str] = ("policy", "value")) -> Objective:
        """Compute the losses of one update. Each loss trains only the parameter group of its name.

        Args:
            batch: Steps as tensors on the model's device, with the algorithm's `columns`.
            wanted: The names of the losses that this update uses. The others may be left out to save time.

        Returns:
            The losses, and metrics to log.
        """
        raise NotImplementedError

    def after_update(self, updates: int, metrics: Mapping[str, Any]) -> None:
        """Do whatever follows an optimizer step, such as moving target networks.

        Args:
            updates: The number of the update just made, counted from 0.
            metrics: That update's metrics. A traced update gives those named in the class attribute `steering_metrics`.
        """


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
