"""Target networks."""

import copy

import torch
from torch import Tensor, nn

from offline_rl.models.preprocessing import ActionScale, Preprocessor


class Targets(nn.ModuleDict):
    """Slow copies of networks. They share the originals' normalisers, which are not learned."""

    def __init__(self, **networks: nn.Module) -> None:
        online = nn.ModuleDict(networks)
        shared = {id(part): part for part in online.modules() if isinstance(part, Preprocessor | ActionScale)}
        super().__init__(dict(copy.deepcopy(online, shared).items()))
        self.requires_grad_(False)
        self._online = [online]  # in a list, so that it does not become a submodule
        self._pairs: tuple[list[Tensor], list[Tensor], list[tuple[Tensor, Tensor]]] | None = None

    def train(self, mode: bool = True) -> "Targets":
        return super().train(False)

    @torch.no_grad()
    def follow(self, tau: float) -> None:
        """`target = tau * online + (1 - tau) * target`. Buffers, such as batch norm's counters, are copied."""
        if self._pairs is None:  # found on first use, when the networks have reached their device
            buffers = [(a, b) for a, b in zip(self.buffers(), self._online[0].buffers()) if a is not b]
            self._pairs = list(self.parameters()), list(self._online[0].parameters()), buffers
        targets, sources, buffers = self._pairs
        torch._foreach_lerp_(targets, sources, tau)
        for target, source in buffers if tau else ():
            target.copy_(source)
