"""Replaying a trace on the CPU, in memory that is laid out once.

A trace's shapes never change, so each result can be given a fixed place. Views and constants are then made only once,
nothing is allocated, and what is left is a flat list of kernel calls.
"""

import collections
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, fx

from offline_rl.tracing.graphs import Trace, aten
from offline_rl.tracing.kernels import kernel

_READS_ONLY_SHAPES = (aten.ones_like, aten.zeros_like, aten.full_like, aten.empty_like, aten.new_zeros, aten.new_ones)


class Scratch:
    """Memory for intermediate results, by size. Replays that share it take turns."""

    def __init__(self) -> None:
        self.blocks: dict[int, list[torch.UntypedStorage]] = collections.defaultdict(list)
        self.lock = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Scratch, ()


class Replay:
    """Gives the same bits as the plain function. Its first call lays out the memory."""

    def __init__(self, traced: Trace, scratch: Scratch) -> None:
        self.traced, self.scratch, self.trains = traced, scratch, torch.is_grad_enabled()
        self._addresses: list[int] | None = None

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        addresses = [tensor.data_ptr() for tensor in self.traced.state]  # optimizers and users' code may move weights
        # Autograd is off either way, but an LSTM keeps what its backward pass needs only where gradients are enabled.
        with self.scratch.lock, torch._C._InferenceMode(True):
            torch._C._set_grad_enabled(self.trains)
            if addresses == self._addresses:
                torch._foreach_copy_(self._inputs, list(inputs))
                with np.errstate(all="ignore"):  # as torch does
                    for call in self._calls:
                        call()
            else:
                self._lay_out(inputs)
                self._addresses = addresses
            return [output.clone() for output in self._outputs]

    def _lay_out(self, inputs: Sequence[Tensor]) -> None:
        """Runs the graph, and notes the calls that will do so again."""
        *nodes, output = self.traced.graph.nodes
        self._inputs, self._calls = [x.detach().clone() for x in inputs], list[Callable[[], Any]]()
        values: dict[fx.Node, Any] = dict(zip(nodes, [*self._inputs, *(x.detach() for x in self.traced.state)]))
        owners, needed, places = _owners(nodes), _needed([*nodes, output]), _Places(self.scratch)
        last_reader = {owners[read]: node for node in (*nodes, output) for read in node.all_input_nodes}
        changed = {owners[read] for node in nodes if _is_in_place(node) for read in _written(node)}
        constants = set[fx.Node]()
        for node in nodes[len(values) :]:
            op: Any = node.target
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            if changes_shape := torch.Tag.inplace_view in getattr(op, "tags", ()):
                args = (aten.alias(args[0]), *args[1:])  # earlier calls go on writing to the old shape
            values[node] = result = op(*args, **kwargs)
            read = [*dict.fromkeys(owners[each] for each in node.all_input_nodes)]
            finished = [owner for owner in read if last_reader[owner] is node]
            is_constant = _reads_only_shapes(node) or (constants.issuperset(read) and not _has_effects(node))
            if _is_in_place(node) and owners[node] is not node and not changes_shape:
                self._calls.append(kernel(op, args, kwargs, result))
            elif owners[node] is node and is_constant and node not in changed:
                constants.add(node)
            elif owners[node] is node:
                # Writing over the first input, once nothing else needs it, keeps the work in the cache.
                if torch.Tag.pointwise in op.tags and finished and (first := read[0]) is finished[0]:
                    views = [values[each] for each in node.all_input_nodes if owners[each] is first]
                    if all(_is_laid_out_as(x, result) for x in (*views, values[first])):
                        places.release(first)
                values[node] = places.hold(node, result)
                if node in needed and op.overloadpacket is not aten.empty_like:
                    self._calls.append(kernel(op, args, kwargs, values[node]))
            for owner in finished:
                places.release(owner)
        self._outputs: Any = fx.node.map_arg(output.args[0], values.__getitem__)


class _Places:
    """Lends blocks of the scratch memory. The one given back last is lent first, as it is likeliest to be cached."""

    def __init__(self, scratch: Scratch) -> None:
        self.all = scratch.blocks
        self.free = collections.defaultdict(list, {size: [*blocks] for size, blocks in self.all.items()})
        self.lent: dict[fx.Node, list[torch.UntypedStorage]] = collections.defaultdict(list)

    def hold(self, node: fx.Node, result: Any) -> Any:
        if not isinstance(result, Tensor):
            return result and [self.hold(node, part) for part in result]
        size = 1 << (result.untyped_storage().nbytes() - 1).bit_length()  # so that similar shapes share blocks
        if not self.free[size]:
            self.all[size].append(torch.UntypedStorage(size))
            self.free[size].append(self.all[size][-1])
        self.lent[node].append(block := self.free[size].pop())
        return result.new_empty(0).set_(block, result.storage_offset(), result.shape, result.stride()).copy_(result)

    def release(self, node: fx.Node) -> None:
        for block in self.lent.pop(node, ()):
            self.free[block.nbytes()].append(block)


def _owners(nodes: Sequence[fx.Node]) -> dict[fx.Node, fx.Node]:
    """For each node, the one that made the memory in which its result lies."""
    owners: dict[fx.Node, fx.Node] = {}
    for node in nodes:
        op: Any = node.target
        shares = op in (operator.getitem, aten._unsafe_view.default, aten.unsafe_split.Tensor)
        if shares or getattr(op, "is_view", False):
            owners[node] = owners[node.all_input_nodes[0]]
        elif _is_in_place(node) and any(result.alias_info for result in op._schema.returns):
            owners[node] = owners[_written(node)[0]]
        else:
            owners[node] = node
    return owners


def _is_in_place(node: fx.Node) -> bool:
    return hasattr(node.target, "_schema") and node.target._schema.is_mutable


def _written(node: fx.Node) -> list[fx.Node]:
    arguments = cast(Any, node.target)._schema.arguments
    given = dict(zip((argument.name for argument in arguments), node.args)) | dict(node.kwargs)
    written: list[fx.Node] = []
    fx.node.map_arg([given.get(x.name) for x in arguments if x.alias_info and x.alias_info.is_write], written.append)
    return written


def _needed(nodes: Sequence[fx.Node]) -> set[fx.Node]:
    """A loss that is not reported is not among them: its gradient starts from its shape alone."""
    needed = set[fx.Node]()
    for node in reversed(nodes):
        is_read = any(user in needed and not _reads_only_shapes(user) for user in node.users)
        if is_read or node.op == "output" or _has_effects(node):
            needed.add(node)
    return needed


def _has_effects(node: fx.Node) -> bool:
    return _is_in_place(node) or torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _reads_only_shapes(node: fx.Node) -> bool:
    return getattr(node.target, "overloadpacket", None) in _READS_ONLY_SHAPES


def _is_laid_out_as(a: Tensor, b: Any) -> bool:
    layouts = [(x.shape, x.stride(), x.storage_offset(), x.dtype) for x in (a, b) if isinstance(x, Tensor)]
    return layouts == [layouts[0]] * 2
