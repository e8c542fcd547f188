"""Rewriting a trace's small operations in terms of cheaper ones, for a replay on the CPU.

On a small tensor, the call costs more than the arithmetic. Torch takes tens of microseconds to set up a reduction, a
layer norm or anything that it hands to oneDNN, where NumPy takes two for a sum of arrays or a product. A rule gives
its operation's result up to rounding. What a backward rule has in common with the forward one is computed only once.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

from offline_rl.tracing.graphs import Trace, aten, changed_in_place, trace
from offline_rl.tracing.kernels import SMALL, TINY, is_small_product


def lowered(traced: Trace, inputs: Sequence[Tensor]) -> Trace:
    """The same function, with the rules applied. It is run once, and so draws its random numbers.

    Args:
        traced: A trace on the CPU.
        inputs: Tensors of the shapes that it takes.

    Returns:
        A trace that takes the same inputs.
    """
    graph, constants = trace(_Lowering(traced.graph).run, [x.detach() for x in (*inputs, *traced.state)])
    return Trace(graph, [*traced.state, *constants])


class _Lowering(fx.Interpreter):
    def __init__(self, graph: fx.Graph) -> None:
        super().__init__(torch.nn.Module(), graph=graph)
        self.extra_traceback, self._changed = False, changed_in_place(graph)

    def run_node(self, node: fx.Node) -> Any:
        result = super().run_node(node)  # a rule's result replaces this one, which the new trace then drops
        if node.target not in _RULES or not self._changed.isdisjoint([node, *node.all_input_nodes]):
            return result
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        tensors = [x for x in tree_leaves((args, result)) if isinstance(x, Tensor)]
        limit = math.inf if node.target in _OF_ANY_SIZE else TINY if node.target in _FOR_ACTING else SMALL
        if not all(x.dtype is torch.float32 and 0 < x.numel() <= limit for x in tensors):
            return result
        if (cheaper := _RULES[node.target](*args, **kwargs)) is None:
            return result
        pairs = zip(tree_leaves(cheaper), tree_leaves(result))
        return cheaper if all(x is None or _layout(x) == _layout(y) for x, y in pairs) else result


def _layout(x: Tensor) -> tuple[Sequence[int], list[int]]:
    """Later views depend on it."""
    return x.shape, [stride for stride, size in zip(x.stride(), x.shape) if size > 1]


def _sum(x: Tensor, axes: Sequence[int] | None = None, keepdim: bool = False, *, mean: bool = False, **_: Any) -> Any:
    """Over the first axes or the last, as a product with a constant vector."""
    axes = sorted(axis % max(x.ndim, 1) for axis in axes or range(x.ndim))
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape) if keepdim or axis not in axes]
    if (count := x.numel() // math.prod(shape)) == 1:
        return x.reshape(shape)
    weights = torch.full((count,), 1 / count if mean else 1.0, dtype=x.dtype, device=x.device)
    if math.prod(x.shape[: axes[-1] + 1]) == count:
        return weights[None].mm(x.reshape(count, -1)).view(shape)
    if math.prod(x.shape[axes[0] :]) == count:
        return x.reshape(-1, count).mm(weights[:, None]).view(shape)
    return None


def _mean(*args: Any, **_: Any) -> Any:
    return _sum(*args, mean=True)


def _addmm(bias: Tensor, x: Tensor, weight: Tensor, **factors: float) -> Tensor | None:
    return x.mm(weight) + bias if is_small_product(x, weight) and not factors else None


def _without_one(x: Tensor, number: Any) -> Tensor | None:
    return x if not isinstance(number, Tensor) and number == 1 else None


def _tanh(x: Tensor) -> Tensor | None:
    """Torch's sigmoid is several times as fast as its tanh."""
    return (x + x).sigmoid() * 2 - 1 if x.numel() > TINY else None


def _sigmoid(x: Tensor) -> Tensor:
    return torch.ones((), dtype=x.dtype) / ((-x).exp() + 1)


def _silu(x: Tensor) -> Tensor:
    return x / ((-x).exp() + 1)


def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor | None:
    if input_scale != 1:
        return None
    y = x.relu() + (x.clamp(max=0).exp() - 1) * alpha
    return y if scale == 1 else y * scale


def _leaky_relu(x: Tensor, slope: float = 0.01) -> Tensor | None:
    return x.maximum(x * slope) if 0 < slope < 1 else None


def _normal_cdf(x: Tensor) -> Tensor:
    return (x * math.sqrt(0.5)).erf() * 0.5 + 0.5


def _gelu(x: Tensor, approximate: str = "none") -> Tensor | None:
    if approximate == "none":
        return x * _normal_cdf(x)
    inner = (x * x * 0.044715 + 1) * x * math.sqrt(2 / math.pi)
    return (inner.tanh() * 0.5 + 0.5) * x if x.numel() <= TINY else None


def _gelu_backward(grad: Tensor, x: Tensor, approximate: str = "none") -> Tensor | None:
    density = (x * x * -0.5).exp() * (1 / math.sqrt(2 * math.pi))
    return (density * x + _normal_cdf(x)) * grad if approximate == "none" else None


def _exp_and_tanh_softplus(x: Tensor) -> tuple[Tensor, Tensor]:
    exp = x.clamp(max=20).exp()
    product = (exp + 2) * exp
    return exp, product / (product + 2)


def _mish(x: Tensor) -> Tensor:
    return x * _exp_and_tanh_softplus(x)[1]


def _mish_backward(grad: Tensor, x: Tensor) -> Tensor:
    exp, tanh = _exp_and_tanh_softplus(x)
    return ((1 - tanh * tanh) * (exp / (exp + 1)) * x + tanh) * grad


def _layer_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float) -> Any:
    axes = range(-len(shape), 0)
    centred = x - (mean := _mean(x, axes, True))
    scale = torch.ones((), dtype=x.dtype) / (_mean(centred * centred, axes, True) + eps).sqrt()
    y = centred * scale if weight is None else centred * scale * weight
    return y if bias is None else y + bias, mean, scale


def _layer_norm_backward(
    grad: Tensor, x: Tensor, shape: Sequence[int], mean: Tensor, scale: Tensor, weight: Any, _: Any, wanted: Any
) -> Any:
    axes, rows, normal = range(-len(shape), 0), range(x.ndim - len(shape)), (x - mean) * scale
    if not rows:
        return None
    inner = grad if weight is None else grad * weight
    of_x = (inner - _mean(inner, axes, True) - normal * _mean(inner * normal, axes, True)) * scale
    return _only(wanted, of_x, _sum(grad * normal, rows), _sum(grad, rows))


def _log_softmax_backward(grad: Tensor, log_probs: Tensor, axis: int, _: Any) -> Tensor | None:
    return None if (total := _sum(grad, [axis], True)) is None else grad - log_probs.exp() * total


def _as_matrix(x: Tensor, weight: Tensor, settings: Sequence[Any]) -> tuple[Tensor, Tensor, Sequence[int]] | None:
    """A convolution of a short input is a product with a small matrix, whose entries are weights and zeros.

    Gives the matrix, the number of each entry's weight from 1 up, and the shape of one row's result.
    """
    shape = aten.convolution(x[:1], weight, None, *settings).shape[1:]
    if (size := x[0].numel()) * math.prod(shape) > 2 * SMALL:
        return None
    numbers = torch.arange(1, weight.numel() + 1, dtype=x.dtype).view(weight.shape)
    impulses = torch.eye(size, dtype=x.dtype).view(size, *x.shape[1:])
    index = aten.convolution(impulses, numbers, None, *settings).reshape(size, -1).round().long()
    return torch.cat([torch.zeros(1, dtype=x.dtype), weight.flatten()]).take(index), index, shape


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor | None:
    if (found := _as_matrix(x, weight, settings)) is None:
        return None
    matrix, _, shape = found
    y = x.flatten(1).mm(matrix)
    channels = torch.arange(math.prod(shape)) // math.prod(shape[1:])
    return (y if bias is None else y + bias.take(channels)).view(-1, *shape)


def _convolution_backward(grad: Tensor, x: Tensor, weight: Tensor, _: Any, *others: Any) -> Any:
    *settings, wanted = others
    if (found := _as_matrix(x, weight, settings)) is None:
        return None
    (matrix, index, shape), grad = found, grad.flatten(1)
    of_matrix = x.flatten(1).t().mm(grad).flatten()
    of_weight = torch.zeros(weight.numel() + 1, dtype=x.dtype).scatter_add(0, index.flatten(), of_matrix)[1:]
    of_bias = _sum(_sum(grad, [0]).view(shape[0], -1), [1])
    return _only(wanted, grad.mm(matrix.t()).view(x.shape), of_weight.view(weight.shape), of_bias)


def _only(wanted: Sequence[bool], *gradients: Tensor) -> tuple[Tensor | None, ...]:
    return tuple(gradient if is_wanted else None for gradient, is_wanted in zip(gradients, wanted))


_OF_ANY_SIZE: dict[Any, Callable[..., Any]] = {
    aten.tanh.default: _tanh,
    aten.convolution.default: _convolution,
    aten.convolution_backward.default: _convolution_backward,
}
"""These rules judge the size themselves."""
_FOR_ACTING: dict[Any, Callable[..., Any]] = {
    aten.sigmoid.default: _sigmoid,
    aten.silu.default: _silu,
    aten.elu.default: _elu,
    aten.leaky_relu.default: _leaky_relu,
}
"""For a few rows. Between an environment's steps torch's code leaves the cache, and one call costs ten of NumPy's."""
_RULES: dict[Any, Callable[..., Any]] = {
    aten.sum.default: _sum,
    aten.sum.dim_IntList: _sum,
    aten.mean.default: _mean,
    aten.mean.dim: _mean,
    aten.addmm.default: _addmm,
    aten.mul.Tensor: _without_one,
    aten.pow.Tensor_Scalar: _without_one,
    aten.gelu.default: _gelu,
    aten.gelu_backward.default: _gelu_backward,
    aten.mish.default: _mish,
    aten.mish_backward.default: _mish_backward,
    aten.native_layer_norm.default: _layer_norm,
    aten.native_layer_norm_backward.default: _layer_norm_backward,
    aten._log_softmax_backward_data.default: _log_softmax_backward,
    **_OF_ANY_SIZE,
    **_FOR_ACTING,
}
"""A rule that gives None leaves the operation to torch."""
