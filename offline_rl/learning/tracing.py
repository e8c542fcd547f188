"""Recording one call of a function, backward pass included, as a flat graph of tensor operations."""

import copy
import operator
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, fx

aten = torch.ops.aten


class Trace(NamedTuple):
    graph: fx.GraphModule
    """Takes the function's inputs, and then `state`."""
    state: list[Tensor]
    """The parameters and buffers that the function read. They share memory with the originals."""


def trace(function: Callable[..., list[Tensor]], inputs: list[Tensor]) -> Trace:
    """Only operations on tensors are recorded: any choice that Python made stays as it was made here."""
    from torch.fx.experimental.proxy_tensor import make_fx  # slow to import

    # Fresh copies, since a tensor that is passed twice would be taken for one input.
    module = make_fx(function)(*[tensor.clone() for tensor in inputs])
    state = _lift_state(module)
    _merge_repeats(module.graph)
    module.graph.eliminate_dead_code()
    for node in module.graph.nodes:
        node.meta.clear()  # example values, which the compiler makes anew
    return Trace(fx.GraphModule(torch.nn.Module(), module.graph), state)


def _lift_state(module: fx.GraphModule) -> list[Tensor]:
    """Make inputs of the tensors that were captured, or a compiler might take them for constants."""
    state: list[Tensor] = []
    graph, lifted = module.graph, {}
    last_input = graph.find_nodes(op="placeholder")[-1]
    for node in graph.find_nodes(op="get_attr"):
        tensor = operator.attrgetter(str(node.target))(module)
        if id(tensor) not in lifted:
            with graph.inserting_after(last_input):
                lifted[id(tensor)] = last_input = graph.placeholder(f"state_{len(state)}")
            state.append(tensor.detach())
        node.replace_all_uses_with(lifted[id(tensor)])
        graph.erase_node(node)
    return state


def _merge_repeats(graph: fx.Graph) -> None:
    """Drop what only autograd needed, and compute once what the actor and the critic both compute."""
    operations = [node for node in graph.nodes if hasattr(node.target, "_schema")]
    changed = {node.args[0] for node in operations if node.target._schema.is_mutable}
    for node in reversed(operations):  # changing a view changes what it views
        if node in changed and node.target.is_view:
            changed.add(node.args[0])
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


def scripted(module: fx.GraphModule) -> torch.jit.ScriptModule:
    graph = copy.deepcopy(module.graph)
    for node in graph.nodes:
        node.target = getattr(node.target, "overloadpacket", node.target)  # TorchScript chooses overloads itself
    return torch.jit.script(fx.GraphModule(torch.nn.Module(), graph))
