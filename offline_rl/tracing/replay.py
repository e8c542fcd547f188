"""Replaying a trace on the CPU, in memory that is laid out once.

A trace's shapes never change, so each result can be given a fixed place. Views and constants are then made only once,
nothing is allocated, and what is left is a flat list of kernel calls.
"""

import collections
import contextlib
import contextvars
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from offline_rl.tracing.graphs import Trace, aten, changed_in_place, is_in_place, owners_in
from offline_rl.tracing.kernels import INEXACT, numpy_kernel, torch_kernel

_READS_ONLY_SHAPES = (aten.ones_like, aten.zeros_like, aten.full_like, aten.empty_like, aten.new_zeros, aten.new_ones)
_NO_MODE = contextlib.nullcontext()


class Scratch:
    """Memory for intermediate results, by size. Replays that share it take turns."""

    def __init__(self) -> None:
        self.blocks: dict[int, list[torch.UntypedStorage]] = collections.defaultdict(list)
        self.lock = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Scratch, ()


class Replay:
    """Gives what the plain function does, up to rounding. Its first call lays out the memory."""

    def __init__(self, traced: Trace, scratch: Scratch) -> None:
        self.traced, self.scratch, self.trains = traced, scratch, torch.is_grad_enabled()
        self._addresses: list[int] | None = None
        self._calls_torch = False
        self._arrays: tuple[list[np.ndarray], list[np.ndarray]] | None = None
        # NumPy keeps as quiet about infinities as torch does. Entering a context costs less than an `errstate`.
        self._quietly = contextvars.Context().run
        self._quietly(np.seterr, all="ignore")

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        # Autograd is off either way, but an LSTM keeps what its backward pass needs only where gradients are enabled.
        with self.scratch.lock, torch._C._InferenceMode(True):
            torch._C._set_grad_enabled(self.trains)
            if self._is_laid_out():
                torch._foreach_copy_(self._inputs, list(inputs))
                self._quietly(self._run)
            else:
                self._quietly(self._lay_out, inputs)
            return [output.clone() for output in self._outputs]

    def on_arrays(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The same in NumPy, which spares a function of a few small operations half of its time."""
        if not self._is_laid_out():
            return [output.numpy() for output in self([*map(torch.tensor, inputs)])]
        with self.scratch.lock, torch._C._InferenceMode(True) if self._calls_torch else _NO_MODE:
            self._arrays = self._arrays or ([x.numpy() for x in self._inputs], [x.numpy() for x in self._outputs])
            for place, array in zip(self._arrays[0], inputs):
                place[...] = array
            self._quietly(self._run)
            return [output.copy() for output in self._arrays[1]]

    def _is_laid_out(self) -> bool:
        return [*map(Tensor.data_ptr, self.traced.state)] == self._addresses  # optimizers and users' code move weights

    def _run(self) -> None:
        for call in self._calls:
            call()

    def _add_call(self, *operation: Any) -> None:
        call = numpy_kernel(*operation)
        self._calls.append(call or torch_kernel(*operation))
        self._calls_torch |= call is None

    def _lay_out(self, inputs: Sequence[Tensor]) -> None:
        """Runs the graph, and notes the calls that will do so again."""
        *nodes, output = self.traced.graph.nodes
        self._inputs, self._calls = [x.detach().clone() for x in inputs], list[Callable[[], Any]]()
        values: dict[fx.Node, Any] = dict(zip(nodes, [*self._inputs, *(x.detach() for x in self.traced.state)]))
        owners, needed, places = owners_in(self.traced.graph), _needed([*nodes, output]), _Places(self.scratch)
        last_reader = {owners[read]: node for node in (*nodes, output) for read in node.all_input_nodes}
        changed, constants = changed_in_place(self.traced.graph), set[fx.Node]()
        for node in nodes[len(values) :]:
            op: Any = node.target
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            if changes_shape := torch.Tag.inplace_view in getattr(op, "tags", ()):
                args = (aten.alias(args[0]), *args[1:])  # earlier calls go on writing to the old shape
            values[node] = result = op(*args, **kwargs)
            read = [*dict.fromkeys(owners[each] for each in node.all_input_nodes)]
            finished = [owner for owner in read if last_reader[owner] is node]
            is_constant = _reads_only_shapes(node) or (constants.issuperset(read) and not _has_effects(node))
            if is_in_place(node) and owners[node] is not node and not changes_shape:
                self._add_call(op, args, kwargs, result)
            elif owners[node] is node and is_constant and node not in changed:
                constants.add(node)
            elif owners[node] is node:
                # Writing over the first input, once nothing else needs it, keeps the work in the cache. For a single
                # number, NumPy would make a copy first.
                is_pointwise = torch.Tag.pointwise in op.tags and isinstance(result, Tensor) and result.numel() > 1
                if is_pointwise and finished and (first := read[0]) is finished[0]:
                    views = [values[each] for each in node.all_input_nodes if owners[each] is first]
                    if all(_is_laid_out_as(x, result) for x in (*views, values[first])):
                        places.release(first)
                is_called = node in needed and op.overloadpacket is not aten.empty_like
                # These kernels may round otherwise than torch did, and the first call has to agree with later ones.
                is_redone = is_called and op.overloadpacket in INEXACT
                values[node] = places.hold(node, result, is_filled=not is_redone)
                if is_called:
                    self._add_call(op, args, kwargs, values[node])
                if is_redone:
                    self._calls[-1]()
            for owner in finished:
                places.release(owner)
        self._outputs: Any = fx.node.map_arg(output.args[0], values.__getitem__)
        self._addresses, self._arrays = [*map(Tensor.data_ptr, self.traced.state)], None


class _Places:
    """Lends blocks of the scratch memory. The one given back last is lent first, as it is likeliest to be cached."""

    def __init__(self, scratch: Scratch) -> None:
        self.all = scratch.blocks
        self.free = collections.defaultdict(list, {size: [*blocks] for size, blocks in self.all.items()})
        self.lent: dict[fx.Node, list[torch.UntypedStorage]] = collections.defaultdict(list)

    def hold(self, node: fx.Node, result: Any, is_filled: bool = True) -> Any:
        if not isinstance(result, Tensor):
            return result and [self.hold(node, part) for part in result]
        size = 1 << (result.untyped_storage().nbytes() - 1).bit_length()  # so that similar shapes share blocks
        if not self.free[size]:
            self.all[size].append(torch.UntypedStorage(size))
            self.free[size].append(self.all[size][-1])
        self.lent[node].append(block := self.free[size].pop())
        place = result.new_empty(0).set_(block, result.storage_offset(), result.shape, result.stride())
        return place.copy_(result) if is_filled else place

    def release(self, node: fx.Node) -> None:
        for block in self.lent.pop(node, ()):
            self.free[block.nbytes()].append(block)


def _needed(nodes: Sequence[fx.Node]) -> set[fx.Node]:
    """A loss that is not reported is not among them: its gradient starts from its shape alone."""
    needed = set[fx.Node]()
    for node in reversed(nodes):
        is_read = any(user in needed and not _reads_only_shapes(user) for user in node.users)
        if is_read or node.op == "output" or _has_effects(node):
            needed.add(node)
    return needed


def _has_effects(node: fx.Node) -> bool:
    return is_in_place(node) or torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _reads_only_shapes(node: fx.Node) -> bool:
    return getattr(node.target, "overloadpacket", None) in _READS_ONLY_SHAPES


def _is_laid_out_as(a: Tensor, b: Any) -> bool:
    layouts = [(x.shape, x.stride(), x.storage_offset(), x.dtype) for x in (a, b) if isinstance(x, Tensor)]
    return layouts == [layouts[0]] * 2
