"""Programs of `torch.export`, and branches in them."""

import operator
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.export.graph_signature import InputKind


def program_of(module: nn.Module, inputs: tuple[Tensor, ...]) -> torch.export.ExportedProgram:
    """Of a module whose `forward` takes `*inputs`, which share a batch axis of any size."""
    rows = torch.export.Dim("batch")
    program = torch.export.export(module, inputs, dynamic_shapes=(tuple({0: rows} for _ in inputs),), strict=False)
    for graph in (each.graph for each in program.graph_module.modules() if isinstance(each, torch.fx.GraphModule)):
        for node in graph.nodes:
            node.meta.pop("stack_trace", None)  # it has the paths of whoever exported
    return program


class _Bound(nn.Module):
    def __init__(self, model: nn.Module, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.model, self.function = model, function

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs)


class Branch:
    """`change`, a function of `model` that gives a new value for its last input, as one side of an `if` in a program.

    `torch.cond` would follow it with Dynamo, which takes less of users' code than `program_of` does. So it becomes a
    graph first, with every weight and constant as an input, which is what the operator behind `torch.cond` asks for.
    """

    def __init__(self, model: nn.Module, change: Callable[..., Tensor], example: tuple[Tensor, ...]) -> None:
        self.bound = _Bound(model, change)
        self.program = program_of(self.bound, example)
        self.is_empty = False
        """Whether the `if` is left without this side, for the caller to fill in."""

    def __call__(self, condition: Tensor, *inputs: Tensor) -> Tensor:
        """`change(*inputs)` if `condition` holds, and otherwise the last input."""
        if self.is_empty:
            return torch.ops.higher_order.cond(condition, _unchanged, _unchanged, inputs[-1:])[0]
        program = self.program
        lifted = [
            program.constants[spec.target]
            if spec.kind is InputKind.CONSTANT_TENSOR
            else operator.attrgetter(spec.target)(self.bound)
            for spec in program.graph_signature.input_specs
            if spec.target
        ]
        # The operator takes each tensor once, and cameras may share the weights of an encoder.
        weights = {id(tensor): tensor for tensor in lifted}

        def changed(*operands: Tensor) -> tuple[Tensor]:
            given = dict(zip(weights, operands))
            return program.graph_module(*(given[id(tensor)] for tensor in lifted), *operands[len(weights) :])

        return torch.ops.higher_order.cond(condition, changed, _unchanged, (*weights.values(), *inputs))[0]


def _unchanged(*operands: Tensor) -> tuple[Tensor]:
    return (operands[-1].clone(),)
