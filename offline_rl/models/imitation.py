"""Behaviour cloning as a custom loss."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from offline_rl.core.batch import Batch
from offline_rl.data.demos import Demos
from offline_rl.data.loading import Sources
from offline_rl.models.model import Losses, Model, ModelOutput
from offline_rl.models.recurrent import State


class ImitationModel(nn.Module):
    """Wraps a model so that its policy loss becomes `policy_loss + weight * imitation_loss`.

    `imitation_loss = mean(-log pi(a_demo | s_demo))` on a fresh batch of `input_files`, or the mean squared
    error for a deterministic policy. Only the policy's loss gets the term: on the critic's too, it would count twice.
    With `fixed_spread` the term leaves a Gaussian's deviation alone, so that a noisy teacher does not widen it.
    """

    weight: Tensor

    def __init__(
        self,
        model: Model,
        input_files: Sources | Demos,
        weight: float = 10.0,
        *,
        batch_size: int = 256,
        fixed_spread: bool = False,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        self.model, self.fixed_spread = model, fixed_spread
        self.reader = model.make_reader(input_files, batch_size, seed)
        self.register_buffer("weight", torch.tensor(weight, device=model.device))
        self.active = True  # a schedule turns this off once the weight is 0, to save the forward pass
        self.drawn: Batch | None = None  # a learner draws the next batch ahead, to keep its step free of reading
        self._metrics: dict[str, Tensor] = {}

    def forward(self, batch: Batch, state: State | None = None) -> ModelOutput:
        return self.model(batch, state)

    def set_weight(self, weight: float) -> None:
        self.weight.fill_(weight)
        self.active = weight > 0

    def imitation_loss(self) -> Tensor:
        demos, self.drawn = self.drawn or self.reader.next(), None
        distribution = self.model.distribution(demos)
        if self.fixed_spread:
            distribution = distribution.with_fixed_spread()
        return demos.mean(distribution.imitation_loss(demos["actions"]))

    def custom_loss(self, losses: Losses, batch: Batch) -> Losses:
        self._metrics = {}
        if self.active and "policy" in losses:
            imitation_loss = self.imitation_loss()
            self._metrics = {"policy_loss": losses["policy"].detach(), "imitation_loss": imitation_loss.detach()}
            losses = {**losses, "policy": losses["policy"] + self.weight * imitation_loss}
        return self.model.custom_loss(losses, batch)

    def metrics(self) -> Mapping[str, Tensor | float]:
        return {**self._metrics, **self.model.metrics()}
