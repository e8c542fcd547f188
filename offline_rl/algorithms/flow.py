"""Cloning in chunks of actions (Chi et al. 2023), by flow matching (Lipman et al. 2023, eq. 23).

x_0 ~ N(0, I);  x_1 = the next actions;  t ~ U(0, 1)
loss = mean(|v((1 - t) x_0 + t x_1, t | history) - (x_1 - x_0)|^2)

The policy that is evaluated and saved has a running average of the weights.
"""

import logging
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, Self, cast

import numpy as np
import torch
from gymnasium.spaces import Box, Space
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from offline_rl.acting.evaluation import Evaluation
from offline_rl.algorithms.base import Algorithm, Objective, ParameterGroup, excluding
from offline_rl.algorithms.config import AlgorithmConfig, Task
from offline_rl.core.batch import Batch
from offline_rl.core.spaces import Simplex
from offline_rl.data.dataset import Dataset
from offline_rl.data.demos.gathering import Demos, unbroken
from offline_rl.models.config import ChunksConfig, ModelConfig
from offline_rl.models.model import Model
from offline_rl.models.targets import Targets
from offline_rl.readers.demonstrations import sample
from offline_rl.readers.steps import episodic_steps
from offline_rl.readers.tensors import to_tensors

log = logging.getLogger(__name__)

_WARM_UP = 0.05  # of the run
_WINDOWS_TO_FIT = 20_000


class FlowConfig(AlgorithmConfig):
    train_batch_size: PositiveInt = 256
    """Steps per update."""
    lr: PositiveFloat = 2e-3
    """The highest learning rate, reached after a twentieth of the run. It then falls to 0 along a cosine."""
    weight_decay: NonNegativeFloat = 0.3
    """AdamW's, not for parameters that a subclass adds. It keeps a long run from learning its few episodes by heart."""
    grad_clip: NonNegativeFloat = 0.0
    """Greatest gradient norm, per optimizer; 0 turns clipping off."""
    average_decay: float = Field(default=0.999, ge=0, lt=1)
    """How much of the averaged weights each update keeps, at most. Early updates keep less."""
    model: ModelConfig = ModelConfig(chunks=ChunksConfig(length=16))

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.model.chunks.length:
            raise ValueError("flow needs a model.chunks.length of 1 or more")
        if self.model.chunks.steered:
            raise ValueError("flow cannot train a steered policy. Start from the flow run that it came from")
        return self

    def idle_options(self, task: Task) -> dict[str, str]:
        return super().idle_options(task) | self.model.idle_without_value()


class Flow(Algorithm):
    Config = FlowConfig
    config: FlowConfig
    columns = ("obs", "actions")
    learns_chunks = True

    def __init__(self, config: FlowConfig, model: Model) -> None:
        super().__init__(config, model)
        self.targets = Targets(model=model)

    @classmethod
    def supports(cls, action_space: Space) -> bool:
        return isinstance(action_space, Box) and not isinstance(action_space, Simplex)

    @classmethod
    def defaults(cls, task: Task) -> dict[str, Any]:
        own = {"model.chunks.length": 16, "model.fcnet_hiddens": [], "model.vf_share_layers": True}
        return super().defaults(task) | own

    @classmethod
    def fit_model(cls, config: FlowConfig, model: Model, demos: Demos, is_new: bool) -> None:
        super().fit_model(config, model, demos, is_new)
        if not model.head.chosen_length:
            episodes = unbroken(sample(demos))
            vectors = torch.cat(
                [torch.zeros(episodes.steps, 0), *model.preprocess.vectors(to_tensors(episodes["obs"]))], 1
            )
            model.head.fit(*_windows(model, vectors, episodes), periods_of(vectors, episodes.offsets))
            if angles := model.action_angles[0]:
                episodes = episodes.with_columns(actions=angles(to_tensors(episodes["actions"])).numpy())
            model.head.chosen_length.fill_(steady_steps(episodes, max(config.model.chunks.length // 2, 1)))

    @property
    def acting_model(self) -> Model:
        return cast(Model, self.targets["model"])

    def parameter_groups(self) -> dict[str, ParameterGroup]:
        added = excluding(self.model.parameters(), *(part.parameters() for part in self.model.networks))
        own = excluding(self.model.parameters(), added)
        return {"policy": ParameterGroup(own, self.config.grad_clip, decay=self.config.weight_decay, spared=added)}

    def learning_rates(self, steps: int, total_steps: int) -> dict[str, float]:
        rising, falling = (steps + 1) / (_WARM_UP * total_steps), (1 + math.cos(math.pi * steps / total_steps)) / 2
        return {"policy": self.config.lr * min(rising, falling)}

    def losses(self, batch: Batch, wanted: Collection[str] = ()) -> Objective:
        loss = batch.mean(self.model.distribution(batch).imitation_loss(batch["actions"]))
        return Objective({"policy": loss}, {"policy_loss": loss})

    def after_update(self, updates: int, metrics: Mapping[str, Any]) -> None:
        self.targets.follow(max(1 - self.config.average_decay, (1 + updates) ** -0.75))

    def settle(self, evaluate: Callable[[], Evaluation] | None) -> None:
        """Choose how many actions to execute. The data's answer stands unless another is clearly better."""
        head, reason = self.model.head, "as long as the demonstrated actions stay alike"
        if self.config.model.chunks.executed:
            return
        best = head.executed
        if evaluate:
            results = {}
            for length in dict.fromkeys([best, *(2**k for k in range(4) if 2**k <= head.config.length)]):
                self.acting_model.head.chosen_length.fill_(length)
                results[length] = evaluate()
            clearly_better = [length for length, result in results.items() if result.beats(results[best])]
            best = max(clearly_better, key=lambda length: results[length].merit, default=best)
            reason = "after evaluating " + ", ".join(f"{length}: {x.brief()}" for length, x in sorted(results.items()))
        for model in (self.model, self.acting_model):
            model.head.chosen_length.fill_(best)
        log.info(
            "The policy executes %d of each %d actions, %s. model.chunks.executed sets it.",
            best,
            head.config.length,
            reason,
        )


def steady_steps(episodes: Dataset, most: int) -> int:
    """For how many steps actions keep half their correlation. Positions do for long, and may be executed blind."""
    actions = episodes["actions"].reshape(episodes.steps, -1).astype(np.float64)
    actions, episode = actions[:, actions.var(0) > 0], np.repeat(np.arange(episodes.episodes), episodes.lengths)
    for lag in range(1, most):
        changes = (actions[lag:] - actions[:-lag])[episode[lag:] == episode[:-lag]]
        if not changes.size or np.median(1 - np.square(changes).mean(0) / (2 * actions.var(0))) < 0.5:
            return lag
    return most


def periods_of(vectors: torch.Tensor, offsets: np.ndarray) -> torch.Tensor:
    """The range of each input that covers it smoothly, and now and then jumps across all of it. 0 for the others."""
    low, span = vectors.amin(0), vectors.amax(0) - vectors.amin(0)
    places = ((vectors - low) / span.clamp(min=1e-6)).numpy()
    moves = np.abs(np.delete(np.diff(places, axis=0), offsets[1:-1] - 1, axis=0))
    wraps, leaps = (moves > 0.9).sum(0), ((moves > 0.25) & (moves <= 0.9)).sum(0)
    is_covered = np.all([((places > k / 8) & (places <= (k + 1) / 8)).any(0) for k in range(8)], axis=0)
    return span * torch.from_numpy((wraps >= 3) & (wraps > 4 * leaps) & is_covered)


def _windows(model: Model, vectors: torch.Tensor, episodes: Dataset) -> tuple[torch.Tensor, torch.Tensor]:
    """A sample of the vectors that the head sees, and of the chunks that go with them."""
    steps = episodic_steps(Batch(obs=vectors, actions=episodes["actions"]), episodes.offsets[:-1], torch.device("cpu"))
    rows = np.arange(0, episodes.steps, -(-episodes.steps // _WINDOWS_TO_FIT))
    batch = steps.batch(rows, model.batch_shape())
    frames, chunks = (
        torch.cat([batch[now][:, None], batch[other]], 1)
        for now, other in (("obs", "past_obs"), ("actions", "future_actions"))
    )
    if angles := model.action_angles[0]:
        bearings = model.bearings(Batch(obs=to_tensors(episodes["obs"])))
        chunks = angles.continuous(angles(chunks, None if bearings is None else bearings[rows, None]))
    return frames, chunks
