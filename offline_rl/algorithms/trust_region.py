"""The trust region that keeps a skilled actor skilled.

A critic knows little of actions that it has not seen, and an actor that follows it there collapses. So a skilled
actor is kept near a frozen copy of itself, the anchor, within a radius that grows over the run:

policy loss = -Q(s, a) / rms(|dQ/du|) + |u - u_anchor|^2 / (2 * radius),  u = a / spread of the demonstrated actions

At its minimum the actor is `radius` from the anchor in root mean square, whatever the units of rewards and actions.
"""

from typing import cast

import torch
from torch import Tensor

from offline_rl.algorithms.losses import proximal_loss
from offline_rl.core.batch import Batch
from offline_rl.models.model import Model
from offline_rl.models.targets import Targets


class Anchor(Targets):
    """`unit` is the distance in each action dimension that counts as 1."""

    unit: Tensor
    radius: Tensor

    def __init__(self, model: Model, unit: Tensor) -> None:
        super().__init__(model=model)
        self.register_buffer("unit", unit, persistent=False)
        self.register_buffer("radius", torch.ones(()), persistent=False)

    def loss(self, batch: Batch, q: Tensor, actions: Tensor, modes: Tensor) -> tuple[Tensor, Tensor]:
        """The policy loss for the values `q` of `actions`, and the distance of the actor's `modes` from the anchor."""
        (slopes,) = torch.autograd.grad(batch.masked(q).sum(), actions, retain_graph=True)
        steepness = batch.mean((slopes * self.unit).square().sum(-1)).sqrt().clamp(min=1e-12)
        with torch.no_grad():
            anchor = cast(Model, self["model"])
            start = anchor.action_angles[0].nearest(anchor.distribution(batch).mode(), modes)
        moves = (modes - start) / self.unit
        losses = proximal_loss((slopes * actions).sum(-1) / steepness, moves, self.radius)
        return batch.mean(losses), batch.mean(moves.detach().square().sum(-1)).sqrt()
