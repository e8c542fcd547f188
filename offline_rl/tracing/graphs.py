"""Recording one call of a function, backward pass included, as a flat graph of tensor operations."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import TorchDispatchMode

from offline_rl.core.errors import OfflineRLError

aten = torch.ops.aten


class Trace(NamedTuple):
    graph: fx.Graph
    """Takes the function's inputs, and then `state`."""
    state: list[Tensor]
    """The parameters and buffers that the function read."""

    def module(self) -> fx.GraphModule:
        return fx.GraphModule(torch.nn.Module(), self.graph)


def trace(function: Callable[..., list[Tensor]], inputs: list[Tensor]) -> Trace:
    """Only operations on tensors are recorded: any choice that Python made stays as it was made here."""
    inputs = [tensor.clone() for tensor in inputs]  # a tensor that is passed twice would be taken for one input
    with _Recorder(inputs) as recorder:
        outputs = function(*inputs)
    graph = recorder.graph
    graph.output([recorder.node_of(output) for output in outputs])
    _merge_repeats(graph)
    graph.eliminate_dead_code()
    return Trace(graph, recorder.state)


class _Recorder(TorchDispatchMode):
    """What `make_fx` does, without the two seconds that it takes to import the compiler."""

    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self.graph, self.state = fx.Graph(), list[Tensor]()
        self._nodes: dict[int, tuple[fx.Node, Tensor]] = {}  # holding a tensor keeps its id from being used again
        for number, tensor in enumerate(inputs):
            self._last_input = self.graph.placeholder(f"input_{number}")
            self._bind(tensor, self._last_input)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it would import it

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _depends_on_values(func, args):
            raise OfflineRLError(f"It looks at a tensor's values in Python ({func}), as `.item()` and `if` do.")
        arguments: Any = fx.node.map_aggregate((tuple(args), kwargs or {}), self.node_of)
        result = func(*args, **kwargs or {})
        if func is aten.lift_fresh.default:  # a constant, which the function may go on to change
            func, result = aten.clone.default, result.clone()
        self._bind(result, self.graph.call_function(func, *arguments))
        return result

    def node_of(self, value: Any) -> Any:
        """A tensor from elsewhere becomes a further input, or a compiler might take it for a constant."""
        if not isinstance(value, Tensor):
            return value
        if id(value) not in self._nodes:
            with self.graph.inserting_after(self._last_input):
                self._last_input = self.graph.placeholder(f"state_{len(self.state)}")
            self.state.append(value)
            self._bind(value, self._last_input)
        return self._nodes[id(value)][0]

    def _bind(self, result: Any, node: fx.Node) -> None:
        if isinstance(result, Tensor):
            self._nodes[id(result)] = node, result
        elif isinstance(result, tuple | list):
            for number, part in enumerate(result):
                self._bind(part, self.graph.call_function(operator.getitem, (node, number)))


def _depends_on_values(func: Any, args: Any) -> bool:
    if func is aten.index.Tensor:
        return any(index is not None and index.dtype is torch.bool for index in args[1])
    return not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(func.tags)


def owners_in(graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """For each node, the one that made the memory in which its result lies."""
    owners: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        op: Any = node.target
        shares = op in (operator.getitem, aten._unsafe_view.default, aten.unsafe_split.Tensor)
        if shares or getattr(op, "is_view", False):
            owners[node] = owners[node.all_input_nodes[0]]
        elif is_in_place(node) and any(result.alias_info for result in op._schema.returns):
            owners[node] = owners[_written(node)[0]]
        else:
            owners[node] = node
    return owners


def changed_in_place(graph: fx.Graph) -> set[fx.Node]:
    """The nodes whose memory some operation writes to, through any view."""
    owners = owners_in(graph)
    changed = {owners[target] for node in graph.nodes if is_in_place(node) for target in _written(node)}
    return {node for node, owner in owners.items() if owner in changed}


def is_in_place(node: fx.Node) -> bool:
    return hasattr(node.target, "_schema") and node.target._schema.is_mutable


def _written(node: fx.Node) -> list[fx.Node]:
    arguments = cast(Any, node.target)._schema.arguments
    given = dict(zip((argument.name for argument in arguments), node.args)) | dict(node.kwargs)
    written: list[fx.Node] = []
    fx.node.map_arg([given.get(x.name) for x in arguments if x.alias_info and x.alias_info.is_write], written.append)
    return written


def _merge_repeats(graph: fx.Graph) -> None:
    """Drop what only autograd needed, and compute once what the actor and the critic both compute."""
    operations = [node for node in graph.nodes if hasattr(node.target, "_schema")]
    changed = changed_in_place(graph)
    seen: dict[str, fx.Node] = {}
    for node in operations:
        if node.target in (aten.detach.default, aten.alias.default):
            node.replace_all_uses_with(node.args[0])
        elif (
            changed.isdisjoint([node, *node.all_input_nodes])
            and torch.Tag.nondeterministic_seeded not in node.target.tags
        ):
            first = seen.setdefault(repr((node.target, node.args, node.kwargs)), node)
            if first is not node:
                node.replace_all_uses_with(first)
