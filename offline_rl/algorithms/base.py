"""What an algorithm is: a source of batches, defaults, groups of parameters, and one loss per group."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from gymnasium.spaces import Space
from torch import Tensor, nn

from offline_rl.acting.evaluation import Evaluation
from offline_rl.acting.model_policy import ModelPolicy
from offline_rl.acting.policy import TrainablePolicy
from offline_rl.algorithms.config import AlgorithmConfig, RunConfig, Task
from offline_rl.algorithms.sources import Source
from offline_rl.core import spaces
from offline_rl.core.batch import Batch
from offline_rl.core.options import dotted
from offline_rl.data.dataset import Dataset
from offline_rl.data.demos.gathering import Demos
from offline_rl.models.config import ModelConfig, replaced_part
from offline_rl.models.imitation import ImitationTerm
from offline_rl.models.model import Losses, Model
from offline_rl.models.targets import Targets
from offline_rl.readers.demonstrations import sample
from offline_rl.readers.steps import BatchShape

Weights = Mapping[str, Mapping[str, Tensor]]
"""A checkpoint: the state of each part, by its name."""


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


class Trainable:
    """What a run has to know before it builds anything."""

    Config: ClassVar[type[RunConfig]]
    source: ClassVar[Source] = Source.LOGS
    columns: ClassVar[tuple[str, ...]] = ("obs", "actions", "rewards", "new_obs", "terminateds", "truncateds")
    """What its losses read of a batch."""
    learns_chunks: ClassVar[bool] = False
    """Whether it can train a policy that plans several actions at once."""

    @classmethod
    def supports(cls, action_space: Space) -> bool:
        return True

    @classmethod
    def defaults(cls, task: Task) -> dict[str, Any]:
        """Where the defaults for this task differ from the config's own, by dotted key. Recipes live here."""
        return {}

    @classmethod
    def inherited_options(cls, earlier: Mapping[str, Any]) -> dict[str, Any]:
        """Those options of a run to start from that give this one the same networks."""
        options = dotted({"model": ModelConfig.build(earlier["model"]).as_dict()})
        if not options["model.chunks.length"]:
            options = {key: value for key, value in options.items() if not key.startswith("model.chunks.")}
        del options["model.vf_share_layers"], options["model.weight_init"]
        options["model.squash_actions"] |= options["model.action_distribution"] == "squashed"
        if options["model.action_distribution"] in ("gaussian", "squashed", "deterministic"):  # they share weights
            del options["model.action_distribution"]
        return options


class Algorithm(nn.Module, Trainable):
    """Holds every network that training needs. It never steps an optimizer and never reads from the device."""

    Config: ClassVar[type[AlgorithmConfig]]
    traceable: ClassVar[bool] = False
    """A subclass's promise that `losses` keeps no Python state and does not branch on values, so it may be traced."""
    steering_metrics: ClassVar[Collection[str]] = ()
    """The metrics that `after_update` or `ends_round` needs from every update."""

    def __init__(self, config: Any, model: Model) -> None:
        super().__init__()
        self.config, self.model = config, model

    @classmethod
    def defaults(cls, task: Task) -> dict[str, Any]:
        """Those for pictures. A user who has shaped the encoder keeps that shape."""
        given = task.given
        has_own_encoder = given.get("model.conv_filters") or replaced_part(given.get("model.custom_model")) == "encoder"
        if not spaces.has_pictures(task.observation_space) or has_own_encoder:
            return {}
        pictures = {"model.image_encoder": "spatial_softmax", "model.random_shift": 0.045}
        pictures["model.image_channels"] = 32 if task.has_gpu else 16
        sizes = {"imitation.batch_size", "sgd_minibatch_size"} | (
            {"train_batch_size"} if cls.source is not Source.ROLLOUTS else set()
        )
        return pictures | dict.fromkeys(sizes & set(cls.Config.dotted_keys()), 256 if task.has_gpu else 32)

    @property
    def acting_model(self) -> Model:
        """The one that is evaluated and saved."""
        return self.model

    # The update

    def augmented(self, batch: Batch) -> Batch:
        """The batch as the losses see it."""
        return self.model.augmented(batch)

    def parameter_groups(self) -> dict[str, ParameterGroup]:
        raise NotImplementedError

    def learning_rates(self, steps: int, total_steps: int) -> dict[str, float]:
        raise NotImplementedError

    def losses(self, batch: Batch, wanted: Collection[str] = ("policy", "value")) -> Objective:
        """One loss per parameter group. Those not `wanted` may be left out."""
        raise NotImplementedError

    def loss_scale(self, batch: Batch) -> Tensor | float | None:
        """The factor by which the losses exceed means over steps, if they do."""
        return None

    def after_update(self, updates: int, metrics: Mapping[str, Any]) -> None:
        """Called when update number `updates`, counted from 0, has moved the parameters."""

    # Phases

    @classmethod
    def fit_model(cls, config: Any, model: Model, demos: Demos, is_new: bool) -> None:
        """Scale a model to the data. That stays fixed: moving it would shift the inputs under a clone."""
        if is_new:
            model.fit_scales(sample(demos))

    @classmethod
    def pretraining(cls, config: Any, model: Model) -> "tuple[Algorithm, int] | None":
        """An algorithm that first fits the model to the demonstrations alone, and its number of updates."""
        return None

    def imitation(self) -> ImitationTerm | None:
        """The term that demonstrations add to the policy's loss."""
        return None

    def advance(self, steps: int) -> dict[str, float]:
        """Move scheduled coefficients to a step count, and give them for the log."""
        return {}

    def frozen_groups(self, steps: int, updates: int) -> set[str]:
        """The groups that sit out the next update."""
        return set()

    # Recorded steps

    @classmethod
    def episodes_to_learn(cls, config: Any, demos: Demos, seed: int) -> tuple[Demos, Demos | None]:
        """Those to train on, and any to validate on."""
        return demos, None

    def fit(self, demos: Demos) -> None:
        """Take the statistics that the losses need from the data."""

    def batch_shape(self) -> BatchShape:
        """How steps are cut into its batches."""
        return self.model.batch_shape()

    @property
    def prepares(self) -> bool:
        """Whether `prepare` has work to do."""
        return type(self).prepare is not Algorithm.prepare

    def prepare(self, episodes: Dataset) -> Dataset:
        """Recorded episodes with other or further columns. N-step sums are taken afterwards."""
        return episodes

    def validate(self, batches: Iterable[Batch]) -> dict[str, float]:
        """Metrics on the episodes that were held out."""
        return {}

    # Collected steps

    @classmethod
    def explorer(cls, config: Any, model: Model, seed: int) -> TrainablePolicy:
        """The policy that collects. If it has `advance(steps)`, that is called and what it gives is logged."""
        return ModelPolicy(model, seed)

    def observe(self, collected: Batch) -> None:
        """Take new steps into running statistics."""

    def postprocess(self, collected: Batch) -> Batch:
        """New steps with other or further columns. N-step sums are taken afterwards."""
        return collected

    def td_errors(self, batch: Batch) -> Tensor | None:
        """For the first priorities of new rows."""
        return self.losses(batch, ("value",)).td_errors

    def ends_round(self, metrics: Mapping[str, Any]) -> bool:
        """Whether the update that gave these metrics was the last on the present rollouts."""
        return False

    def after_round(self, steps: int, updates: Sequence[Mapping[str, Any]]) -> dict[str, float]:
        """Given the metrics of each update on the present rollouts. Gives values for the log."""
        return {}

    # Checkpoints

    def settle(self, evaluate: Callable[[], Evaluation] | None) -> None:
        """At the end of a run, make the choices that need no training, with an environment if there is one."""

    def checkpoint_parts(self) -> dict[str, nn.Module]:
        return {name: part for name, part in self.named_children() if not isinstance(part, Targets)} | {
            "model": self.acting_model
        }

    def take_critic(self, weights: Weights, earlier: Mapping[str, Any]) -> bool | None:
        """Load the critic of a run with the options `earlier`, if it is of this kind and size. None without one."""
        return None


def same_shapes(saved: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> bool:
    return {name: x.shape for name, x in saved.items()} == {name: x.shape for name, x in own.items()}


def excluding(parameters: Iterable[nn.Parameter], *others: Iterable[nn.Parameter]) -> list[nn.Parameter]:
    taken = {id(parameter) for group in others for parameter in group}
    return [parameter for parameter in parameters if id(parameter) not in taken]
