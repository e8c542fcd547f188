"""Losses that a trace has already differentiated, handed to a hook as if autograd had recorded them.

The hook then runs as written, and the chain rule joins its own gradient to the traced one. Whatever else it asks of a
loss, such as a second derivative or the gradient for another optimizer's parameters, is computed anew the plain way.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn


def deferred(
    value: Tensor,
    gradient: Tensor | None,
    own: Sequence[nn.Parameter],
    others: Sequence[nn.Parameter],
    recompute: Callable[[], Tensor],
) -> Tensor:
    """`value`, whose gradient for `own` is the flat `gradient`."""
    loss = _Deferred.apply(value, gradient, recompute, *own)
    # Autograd visits this second node only when it is asked about one of the others.
    return loss + _Deferred.apply(torch.zeros_like(value), None, recompute, *others) if others else loss


def rewinding_randomness(device: torch.device) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """For a context that draws the random numbers which are about to be drawn now."""
    gpus = [device] if device.type == "cuda" else []
    on_cpu, on_gpus = torch.get_rng_state(), [torch.cuda.get_rng_state(gpu) for gpu in gpus]

    @contextlib.contextmanager
    def rewound() -> Iterator[None]:
        with torch.random.fork_rng(gpus):
            torch.set_rng_state(on_cpu)
            for gpu, state in zip(gpus, on_gpus):
                torch.cuda.set_rng_state(state, gpu)
            yield

    return rewound


class _Deferred(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, gradient: Tensor | None, recompute: Any, *parameters: Tensor) -> Tensor:
        ctx.gradient, ctx.recompute, ctx.parameters = gradient, recompute, parameters
        return value.clone()

    @staticmethod
    def backward(ctx: Any, weight: Tensor) -> tuple[Tensor | None, ...]:
        parameters, again = ctx.parameters, torch.is_grad_enabled()
        if ctx.gradient is not None and not again:
            return None, None, None, *torch._utils._unflatten_dense_tensors(weight * ctx.gradient, parameters)
        with torch.enable_grad():
            parts = torch.autograd.grad(ctx.recompute(), parameters, weight, create_graph=again, allow_unused=True)
        return None, None, None, *parts
