"""Optimizers that take their gradient as one vector, which is cheap to clip, send and apply."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from offline_rl.algorithms.base import ParameterGroup


class _Optimizer:
    """`step` applies a gradient, and gives its norm before any clipping."""

    parameters: list[nn.Parameter]

    def gradient(self, loss: Tensor) -> Tensor:
        """The gradient for these parameters alone. No other parameter is touched, whatever the loss depends on."""
        parts = torch.autograd.grad(loss, self.parameters, retain_graph=True, materialize_grads=True)
        return torch.cat([part.reshape(-1) for part in parts])


class FlatAdam(_Optimizer):
    """Adam in one kernel call, on one buffer of which the parameters become views.

    For small networks `torch.optim.Adam` spends several times longer in Python than the kernel takes. A parameter
    that has left the buffer, as cuDNN and users' code make them do, is copied in and out around each step.
    """

    def __init__(self, group: ParameterGroup) -> None:
        self.parameters = [parameter for parameter in (*group.parameters, *group.spared) if parameter.requires_grad]
        self.grad_clip, self.eps = group.grad_clip, group.eps
        decaying = sum(parameter.numel() for parameter in group.parameters if parameter.requires_grad)
        spans: Any = [(slice(decaying), group.decay), (slice(decaying, None), 0.0)]
        spans = spans if group.spared else [(None, group.decay)]
        self.flat = torch.cat([parameter.detach().reshape(-1) for parameter in self.parameters])
        pieces = self.flat.split([parameter.numel() for parameter in self.parameters])
        self._views = [piece.view_as(parameter) for piece, parameter in zip(pieces, self.parameters)]
        self._addresses = [view.data_ptr() for view in self._views]
        for parameter, view in zip(self.parameters, self._views):
            parameter.data = view
        self.mean, self.variance = torch.zeros_like(self.flat), torch.zeros_like(self.flat)
        vectors = self.flat, self.mean, self.variance
        self._parts: list[Any] = [(span, decay, *(x[span] if span else x for x in vectors)) for span, decay in spans]
        self.count, self._one, self.lr = self.flat.new_zeros(()), self.flat.new_ones(()), 0.0

    def step(self, gradient: Tensor) -> Tensor | float:
        gradient, norm = _clipped(gradient, self.grad_clip)
        self.count.add_(self._one)
        departed = []
        if [*map(Tensor.data_ptr, self.parameters)] != self._addresses:
            departed = [
                (x.data, view) for x, view in zip(self.parameters, self._views) if x.data_ptr() != view.data_ptr()
            ]
        for parameter, view in departed:
            view.copy_(parameter)
        for span, decay, flat, mean, variance in self._parts:
            torch._fused_adamw_(
                [flat], [gradient[span] if span else gradient], [mean], [variance], [], [self.count],
                lr=self.lr, beta1=0.9, beta2=0.999, weight_decay=decay, eps=self.eps, amsgrad=False, maximize=False,
            )  # fmt: skip
        for parameter, view in departed:
            parameter.copy_(view)
        return norm

    def state_dict(self) -> dict[str, Any]:
        return {"mean": self.mean, "variance": self.variance, "count": self.count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.count.copy_(state["count"])
        for name, moments in (("mean", self.mean), ("variance", self.variance)):
            moments[: len(state[name])] = state[name]  # an older run may have left the last parameters untrained


def _clipped(gradient: Tensor, limit: float) -> tuple[Tensor, Tensor | float]:
    """With its norm before. A GPU is never waited for, and on the CPU NumPy takes a third of torch's time."""
    if not gradient.is_cpu:
        norm = torch.linalg.vector_norm(gradient)
        return gradient * (limit / norm.clamp(min=limit)) if limit else gradient, norm
    array = gradient.numpy()
    length = math.sqrt(np.vdot(array, array))
    return torch.from_numpy(array * (limit / length)) if 0 < limit < length < math.inf else gradient, length


class CustomOptimizer(_Optimizer):
    """Any `torch.optim` optimizer that a model supplies for a loss of its own."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer
        self.state_dict, self.load_state_dict = optimizer.state_dict, optimizer.load_state_dict
        self.parameters = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]

    def step(self, gradient: Tensor) -> Tensor:
        for parameter, part in zip(self.parameters, gradient.split([p.numel() for p in self.parameters])):
            parameter.grad = part.view_as(parameter)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return torch.linalg.vector_norm(gradient)


Optimizer = FlatAdam | CustomOptimizer
