"""What `bc` and `flow` share: which episodes they learn from, how much each step counts, and validation."""

import logging
from collections.abc import Collection, Iterable

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor

from offline_rl.algorithms.base import Algorithm, Objective
from offline_rl.algorithms.config import idle_if
from offline_rl.algorithms.recipes import CLONING, If
from offline_rl.algorithms.sources import LogsConfig, RelabellingConfig
from offline_rl.algorithms.task import Task
from offline_rl.core.batch import Batch
from offline_rl.core.errors import DataError, suggestion, warn
from offline_rl.core.seeding import derive_seed
from offline_rl.data.dataset import Dataset
from offline_rl.data.demos.corrections import INTERVENED, WEIGHT_COLUMNS, correction_weights, who_acted, with_weights
from offline_rl.data.demos.gathering import Demos, pools
from offline_rl.data.demos.tasks import episodes_by_task, split_keeping_tasks
from offline_rl.data.tools.reshaping import best_episodes
from offline_rl.models.imitation import step_losses
from offline_rl.models.model import Model
from offline_rl.readers.demonstrations import sample

log = logging.getLogger(__name__)


def _is_supervised(task: Task) -> bool:
    return task.demos is not None and INTERVENED in task.demos


def _balancing_weight(task: Task) -> float:
    assert task.demos is not None
    corrections, own = who_acted(sample(task.demos))
    return round(float(np.clip((~corrections & ~own).sum() / max(corrections.sum(), 1), 2, 20)), 1)


_CORRECTIONS = {
    "correction_weight": (
        _balancing_weight,
        "This gives the corrections half of the total weight, within the limits 2 and 20.",
    ),
    "own_step_weight": (0.0, "The policy's own actions needed correcting, so they are not imitated."),
}


class CloningConfig(LogsConfig, RelabellingConfig):
    fitted = (*LogsConfig.fitted, If(_is_supervised, _CORRECTIONS))
    recipes = CLONING

    validation_fraction: float = Field(default=0.1, ge=0, lt=1)
    """The fraction of the episodes that is held out of training to measure `validation_loss`. 0 trains on all
    episodes."""
    best_fraction: float = Field(default=1.0, gt=0, le=1)
    """Train only on this fraction of the episodes, those with the highest returns. Each task's episodes are ranked
    separately."""
    weight_column: str = ""
    """The name of a column whose non-negative values weight each step's loss. An empty string weights all steps
    equally."""
    correction_weight: PositiveFloat = 1.0
    """The loss weight of a step on which a supervisor took over, where an ordinary demonstrated step has weight 1. For
    data with an `intervened` column, the default is chosen between 2 and 20."""
    own_step_weight: NonNegativeFloat = 1.0
    """The loss weight of the policy's own steps in an episode in which a supervisor took over. For data with an
    `intervened` column, the default is 0."""
    logged_goal_weight: NonNegativeFloat = 1.0
    """The loss weight of a step that keeps its recorded goal, where a step whose goal is relabelled in hindsight has
    weight 1. For data with random actions, the default is 0."""

    @property
    def weights_corrections(self) -> bool:
        return (self.correction_weight, self.own_step_weight) != (1, 1)

    def idle_options(self, task: Task) -> dict[str, str]:
        reason = f"the demonstrations have no column '{INTERVENED}'"
        idle = super().idle_options(task) | idle_if(not _is_supervised(task), reason, *_CORRECTIONS)
        return idle | idle_if(self.hindsight.share in (0, 1), "hindsight.share is 0 or 1", "logged_goal_weight")


class Cloning(Algorithm):
    """Minimises a weighted mean of `step_losses`, and measures the same on held-out episodes."""

    Config = CloningConfig
    config: CloningConfig
    columns = ("obs", "actions", *WEIGHT_COLUMNS)

    def __init__(self, config: CloningConfig, model: Model) -> None:
        super().__init__(config, model)
        self._weights_corrections = config.weights_corrections

    @classmethod
    def episodes_to_learn(cls, config: CloningConfig, demos: Demos, seed: int) -> tuple[Demos, Demos | None]:
        """Divide the demonstrations into episodes for training and for validation.

        Args:
            config: The run's options.
            demos: All of the run's demonstrations.
            seed: The run's seed.

        Returns:
            The episodes to train on, and the episodes to `validate` on or None.
        """
        if config.best_fraction < 1:
            of_each_task = [best_episodes(demos.returns, config.best_fraction, own) for own in episodes_by_task(demos)]
            demos = demos.select(np.any(of_each_task, axis=0))
            log.info("Cloning the best %d episodes, whose mean return is %.4g.", demos.episodes, demos.return_mean)
        if not config.validation_fraction:
            return demos, None
        fraction, seed = config.validation_fraction, derive_seed(seed, "validation")
        kinds = _tasks_and_corrections if config.weights_corrections else episodes_by_task
        kept, held_out = split_keeping_tasks(demos, fraction, seed, kinds) if demos.episodes > 1 else (demos, None)
        if held_out is None:
            few = "One episode" + " of each kind" * (demos.episodes > 1)
            warn(f"{few} leaves none to validate on, so there is no validation loss.")
            return demos, None
        log.info("Training on %d episodes, and validating on %d.", kept.episodes, held_out.episodes)
        return kept, held_out

    def fit(self, demos: Demos) -> None:
        self._weights_corrections &= INTERVENED in demos

    @property
    def is_weighted(self) -> bool:
        return bool(self.config.weight_column) or self._weights_corrections or self.config.logged_goal_weight != 1

    @property
    def prepares(self) -> bool:
        """Whether `prepare` changes anything. If not, large datasets need not be read in whole episodes."""
        return self.is_weighted or type(self).prepare is not Cloning.prepare

    def prepare(self, episodes: Dataset) -> Dataset:
        if not self.is_weighted:
            return episodes
        weights = (
            _weights_in(episodes, self.config.weight_column) if self.config.weight_column else np.ones(episodes.steps)
        )
        if self._weights_corrections:
            weights = weights * correction_weights(episodes, self.config.correction_weight, self.config.own_step_weight)
        return with_weights(episodes, np.asarray(weights))

    def step_losses(self, model: Model, batch: Batch) -> Tensor:
        """How badly a model imitates.

        Args:
            model: The one in training, or in validation the one that is saved.
            batch: Demonstrated steps.

        Returns:
            One loss for each step.
        """
        return step_losses(model, batch)

    def weighted_losses(self, model: Model, batch: Batch) -> tuple[Tensor, Tensor]:
        """The sum of the steps' losses, and that of their weights."""
        losses = self.step_losses(model, batch)
        if self.is_weighted and "step_weights" in batch:
            return batch.sum(batch["step_weights"] * losses), batch.sum(batch["step_weights"])
        return batch.sum(losses), batch.sum(torch.ones_like(losses))

    def losses(self, batch: Batch, wanted: Collection[str] = ()) -> Objective:
        total, weight = self.weighted_losses(self.model, batch)
        loss = total / weight.clamp(min=1e-12)
        return Objective({"policy": loss}, {"policy_loss": loss})

    def validate(self, batches: Iterable[Batch]) -> dict[str, float]:
        """Compute the loss of the saved policy on the held-out episodes.

        Args:
            batches: Batches that hold every held-out step once.

        Returns:
            A dict with `validation_loss`, or an empty dict if every step has weight 0.
        """
        model = getattr(self, "acting_model", self.model)
        sums = (self.weighted_losses(model, batch) for batch in batches)
        total, weight = (sum(map(float, each)) for each in zip(*sums))
        return {"validation_loss": total / weight} if weight else {}


def _tasks_and_corrections(demos: Demos) -> np.ndarray:
    """`[kinds, episodes]`: whether the episode has each task, and whether it has a correction."""
    corrected = [np.logical_or.reduceat(who_acted(x)[0], x.first_rows) for x in pools(demos, whole_episodes=True)]
    return np.vstack([episodes_by_task(demos), np.concatenate(corrected)])


def _weights_in(episodes: Dataset, name: str) -> np.ndarray:
    if name not in episodes:
        raise DataError(f"weight_column: the demonstrations have no '{name}'.{suggestion(name, episodes.columns)}")
    weights = episodes[name]
    is_numbers = isinstance(weights, np.ndarray) and weights.dtype != object and weights.size == episodes.steps
    if not is_numbers or not (np.isfinite(weights) & (weights >= 0)).all():
        raise DataError(f"weight_column: '{name}' must hold one finite number of 0 or more for every step.")
    return weights.reshape(-1)
