"""The cheapest call that writes an operation's result to a given place."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offline_rl.tracing.graphs import aten

Call = Callable[[], Any]


def _clamp(x: np.ndarray, low: Any = None, high: Any = None, *, out: np.ndarray) -> None:
    if low is not None:
        x = np.maximum(x, low, out=out)
    if high is not None:
        np.minimum(x, high, out=out)


# NumPy's calls cost a fraction of torch's, while torch's loops win on large tensors. The choice goes by size and never
# by timing, so that a seed gives the same run on a fast machine and on a slow one.
SMALL, TINY = 8192, 512
# IEEE 754 fixes these results.
_IN_NUMPY: dict[Any, Any] = {
    aten.add: np.add,
    aten.sub: np.subtract,
    aten.rsub: lambda a, b, out: np.subtract(b, a, out=out),
    aten.mul: np.multiply,
    aten.div: np.divide,
    aten.neg: np.negative,
    aten.abs: np.absolute,
    aten.minimum: np.minimum,
    aten.maximum: np.maximum,
    aten.clamp: _clamp,
    aten.eq: np.equal,
    aten.gt: np.greater,
    aten.ge: np.greater_equal,
    aten.lt: np.less,
    aten.le: np.less_equal,
    aten.logical_and_: np.logical_and,
    aten.where: lambda condition, a, b, out: np.copyto(out, np.where(condition, a, b)),
    aten.masked_fill_: lambda _, mask, value, out: np.copyto(out, value, where=mask),
}
_TINY_IN_NUMPY: dict[Any, Any] = {aten.exp: np.exp, aten.log: np.log, aten.tanh: np.tanh, aten.sqrt: np.sqrt}
INEXACT = frozenset([*_TINY_IN_NUMPY, aten.erf, aten.mm, aten.bmm, aten.baddbmm])
"""The operations whose kernels may round otherwise than torch's."""
# Torch's own bindings of these parse their arguments faster than `torch.ops` does.
_BOUND = {
    getattr(aten, name): getattr(torch, name)
    for name in ("add", "sub", "mul", "mm", "addmm", "bmm", "baddbmm", "tanh", "exp", "log", "erf", "cat", "gather")
}


def numpy_kernel(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], out: Any) -> Call | None:
    """None where torch is faster, or NumPy has no such operation."""
    if kwargs or not isinstance(out, Tensor) or out.numel() > (2 * SMALL if op is aten.take.default else SMALL):
        return None
    if op is aten.pow.Tensor_Scalar and args[1] == 2 and args[0].dtype is out.dtype:
        op, args = aten.mul.Tensor, (args[0], args[0])
    if op in (aten.relu.default, aten.relu_.default):
        op, args = aten.maximum.default, (args[0], torch.zeros_like(out))  # which NumPy takes faster than one zero
    if (function := _ufunc(op.overloadpacket, out.numel())) and not _is_scaled(op, args):
        return _elementwise(function, *arrays) if (arrays := _arrays(*args, out)) else None
    if op is aten.cat.default and all(x.ndim == out.ndim for x in args[0]) and (arrays := _arrays(*args[0], out)):
        return functools.partial(np.concatenate, arrays[:-1], args[1] if len(args) > 1 else 0, arrays[-1])
    if op is aten.mm.default and is_small_product(*args) and (arrays := _arrays(*args, out)):
        return functools.partial(arrays[0].dot, *arrays[1:])
    if op is aten.take.default and out.dtype is torch.float32:
        return functools.partial(args[0].numpy().take, args[1].numpy(), None, out.numpy())
    return None


def torch_kernel(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], out: Any) -> Call:
    """To be called in inference mode."""
    packet = op.overloadpacket
    if packet in (aten.bmm, aten.baddbmm) and not kwargs and _has_long_vectors(*args[-2:]):
        return _one_by_one(*args, out=out)
    if any(result.alias_info for result in op._schema.returns):  # it works in place
        return functools.partial(op._op, *args, **kwargs)
    if packet is aten.relu:
        return functools.partial(torch.clamp_min, args[0], 0, out=out)
    if isinstance(out, Tensor) and not _is_scaled(op, args) and (writing := _writing_overload(op)):
        named = {writing._schema.arguments[-1].name: out}
        return functools.partial(_BOUND.get(packet, writing._op), *args, **kwargs, **named)

    def copying() -> None:
        results = op._op(*args, **kwargs)
        for place, result in [(out, results)] if isinstance(out, Tensor) else zip(out or (), results or ()):
            if place is not None:
                place.copy_(result)

    return copying


def _ufunc(packet: Any, size: int) -> Any:
    if packet is aten.erf and size <= TINY:
        from scipy.special import erf  # slow to import

        return erf
    return _IN_NUMPY.get(packet) or (_TINY_IN_NUMPY.get(packet) if size <= TINY else None)


def _is_scaled(op: Any, args: Sequence[Any]) -> bool:
    """Whether the second term has a factor, which is an argument that only `op` expects there."""
    return op.overloadpacket in (aten.add, aten.sub, aten.rsub) and len(args) > 2


def _elementwise(function: Any, *arrays: Any) -> Call:
    """NumPy has quicker paths for arrays of one shape, for writing to an operand itself, and for positional results."""
    *operands, out = (x.reshape(arrays[-1].shape) if np.size(x) == arrays[-1].size > 1 else x for x in arrays)
    operands = [out if x is not None and x.__array_interface__ == out.__array_interface__ else x for x in operands]
    if function in (np.minimum, np.maximum) or not isinstance(function, np.ufunc):
        return functools.partial(function, *operands, out=out)
    return functools.partial(function, *operands, out)


def is_small_product(a: Tensor, b: Tensor) -> bool:
    """Whether NumPy multiplies these matrices. It is several times as fast as torch for a result with few columns.

    Beyond this size the two are on a par, and NumPy's OpenBLAS would start threads of its own.
    """
    return a.numel() * b.shape[1] <= 2**18


def _has_long_vectors(a: Tensor, b: Tensor) -> bool:
    sizes = (*a.shape[1:], b.shape[2])
    return 1 in sizes and math.prod(sizes) >= SMALL


def _one_by_one(*args: Tensor, out: Tensor) -> Call:
    """A batched product lacks the matrix-vector routines, which are ten times as fast for a critic's last layer."""
    *bias, a, b = args
    product: Any = torch.addmm if bias else torch.mm
    members = zip(*(x.expand_as(out) for x in bias), a, b, out)
    calls = [functools.partial(product, *operands, out=place) for *operands, place in members]
    return lambda: [call() for call in calls]


def _arrays(*values: Any) -> list[Any] | None:
    """Only for float32 and masks, where NumPy and torch agree on the type in which to compute."""
    tensors = [x for x in values if isinstance(x, Tensor)]
    dtypes = {x.dtype for x in tensors}
    if not dtypes <= {torch.float32, torch.bool}:
        return None
    if torch.float32 not in dtypes and len(tensors) < len(values):
        return None
    return [x.numpy() if isinstance(x, Tensor) else None if x is None else np.array(x, np.float32) for x in values]


@functools.cache
def _writing_overload(op: Any) -> Any:
    """The same operation with a further argument for its result, if torch has one."""
    wanted = [(argument.name, argument.type) for argument in op._schema.arguments]
    for other in (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads()):
        arguments = other._schema.arguments
        if arguments and arguments[-1].is_out and [(x.name, x.type) for x in arguments[:-1]] == wanted:
            return other
    return None
