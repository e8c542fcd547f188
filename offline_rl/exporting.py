"""A run's policy as one file for another runtime. `docs/deployment.md` describes its inputs and outputs."""

import functools
import io
import json
import logging
import math
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Space
from torch import Tensor, nn

from offline_rl.acting.chunk_actor import ChunkActor
from offline_rl.acting.inputs import whole_bounds
from offline_rl.core import files, imports, spaces
from offline_rl.core.batch import Batch, Tree, leaves, named_leaves, with_leaves
from offline_rl.core.errors import OfflineRLError, suggests_keywords, summary
from offline_rl.models.model import Model
from offline_rl.models.recurrent import State, select_state
from offline_rl.readers.tensors import to_tensors
from offline_rl.runs.run import Checkpoint, Run

NO_ACTION = torch.iinfo(torch.int64).min
"""What whole-number actions have in place of NaN. Unlike -1, it is in no space and indexes no list."""


@suggests_keywords
def export(
    run: str | Path | Run,
    out: str | Path,
    *,
    checkpoint: Checkpoint = "best",
    overwrite: bool = False,
    trust: bool = False,
) -> dict[str, Any]:
    """Write a run's policy as `.onnx`, or as `.pt2` for `torch.export.load`. Gives its inputs and outputs.

    `trust` lets someone else's run import the Python that it names.
    """
    files.refuse_uri(run)
    files.refuse_uri(out)
    path = Path(out).expanduser()
    if path.suffix not in _WRITERS:
        raise OfflineRLError(f"Cannot export to {out}. End its name in .onnx, or in .pt2 for torch.export.")
    if not overwrite:
        files.refuse_existing(path)
    if (run := Run(run, trust)).has_custom_policy:
        raise OfflineRLError(f"{run.path} holds a user-written policy. Export its network with torch.export yourself.")
    model = run.load_model(checkpoint).requires_grad_(False)
    kind = _ChunkedPolicy if model.config.chunks.length else _RecurrentPolicy if model.is_recurrent else _Policy
    policy = kind(model)
    inputs = policy.example_inputs()
    outputs = dict(zip(policy.output_names(), leaves(policy(*inputs.values()))))
    logging.disable(logging.WARNING)  # the exporter warns at length of its own internals
    try:
        with warnings.catch_warnings(action="ignore"):
            content = _WRITERS[path.suffix](policy.eval(), inputs)
    except OfflineRLError:
        raise
    except Exception as error:
        raise OfflineRLError(
            f"Torch cannot export this model: {summary(error).splitlines()[0]} "
            "Your own model must not branch on values or leave torch in its forward pass."
        ) from error
    finally:
        logging.disable(logging.NOTSET)
    files.write_whole(path, content)
    result = {"path": str(out), "inputs": _described(inputs), "outputs": _described(outputs)}
    return result | ({"names": run.names.to_json()} if run.names else {})


class _Policy(nn.Module):
    """From the leaves of raw observations, as floats, to those of the actions that `load_policy` would take."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model, self.observations = model, spaces.space_tree(model.observation_space)
        self.accepted = nn.ModuleList(map(_Accepted, spaces.leaf_spaces(model.action_space)))
        self.is_valid = nn.ModuleList(map(_IsValid, spaces.leaf_spaces(model.observation_space)))
        self.shapes: list[torch.Size] = []  # of the parts of its state, which is one vector

    def example_inputs(self) -> dict[str, Tensor]:
        """Two rows, because a size of one would be taken as fixed."""
        shapes = {name: leaf.shape for name, leaf in named_leaves(self.observations, "obs")}
        if self.shapes:
            shapes["state"] = (sum(shape.numel() for shape in self.shapes),)
        if self.model.is_recurrent and self.model.config.lstm_use_prev_reward:
            shapes["prev_reward"] = ()
        return {name: torch.zeros(2, *shape) for name, shape in shapes.items()}

    def output_names(self) -> list[str]:
        actions = [name for name, _ in named_leaves(spaces.space_tree(self.model.action_space), "actions")]
        return [*actions, "next_state"] if self.shapes else actions

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        """A graph cannot raise. So a row that `load_policy` would refuse gets no action, and keeps its state."""
        obs, others = inputs[: len(self.is_valid)], inputs[len(self.is_valid) :]
        checks = [is_valid(x) for is_valid, x in zip(self.is_valid, obs)] + [_every(x.isfinite()) for x in others]
        valid = functools.reduce(torch.logical_and, checks)
        safe = [_where(valid, x, is_valid.stand_in) for is_valid, x in zip(self.is_valid, obs)]
        obs = with_leaves(self.observations, iter(safe))
        actions, state = self.act(obs, *(_where(valid, x, 0.0) for x in others))
        outputs = [_where(valid, x, math.nan if x.is_floating_point() else NO_ACTION) for x in actions]
        if state:
            packed = torch.cat([part.reshape(part.shape[0], -1).float() for part in state], dim=1)
            outputs.append(_where(valid, packed, others[0]))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def act(self, obs: Tree, *others: Tensor) -> tuple[State, State]:
        """The leaves of the actions, and the parts of the next state."""
        return self.accept(self.model.distribution(Batch(obs=obs)).mode()), ()

    def unpacked(self, state: Tensor) -> list[Tensor]:
        pieces = state.split([shape.numel() for shape in self.shapes], dim=1)
        return [piece.reshape(state.shape[0], *shape) for piece, shape in zip(pieces, self.shapes)]

    def accept(self, actions: Any) -> tuple[Tensor, ...]:
        return tuple(accepted(leaf) for accepted, leaf in zip(self.accepted, leaves(actions)))


class _RecurrentPolicy(_Policy):
    """Its state is one vector: whether the episode has begun, the memory, and the previous action.

    So zeros start an episode, whatever the model's own initial state is.
    """

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.runs_whole_model = model.overrides("forward")
        self.like_actions = to_tensors(spaces.zeros(model.action_space, 1))
        memory = (model if self.runs_whole_model else model.actor).initial_state()
        self.memory_parts = len(memory)
        self.shapes = [torch.Size(), *(x.shape for x in memory), *(x.shape[1:] for x in leaves(self.like_actions))]

    def act(self, obs: Tree, *others: Tensor) -> tuple[State, State]:
        model, rows, (begun, *parts) = self.model, others[0].shape[0], self.unpacked(others[0])
        initial = tuple(x.expand(rows, *x.shape) for x in model.initial_state()[: self.memory_parts])
        memory = select_state(begun > 0, tuple(parts[: self.memory_parts]), initial)
        previous = (x.to(like.dtype) for x, like in zip(parts[self.memory_parts :], leaves(self.like_actions)))
        batch = Batch(obs=obs, prev_actions=with_leaves(self.like_actions, previous), is_first=begun == 0)
        batch["prev_rewards"] = others[1] if len(others) > 1 else torch.zeros_like(begun)
        if self.runs_whole_model:
            distribution, _, memory, _ = model(batch, memory)
        else:
            features, memory = model.actor(batch, model.preprocess, memory)
            distribution = model._choices(features, batch)
        actions = self.accept(distribution.mode())
        return actions, (begun * 0 + 1, *memory, *actions)


class _ChunkedPolicy(_Policy):
    """Its state is one vector: the step count and stride, which pick the noise, the queued actions, and the history."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.step = ChunkActor(model)
        self.shapes = [part.shape for part in self.step.initial_state()]

    def act(self, obs: Tree, *others: Tensor) -> tuple[State, State]:
        actions, state, _ = self.step(obs, tuple(self.unpacked(others[0])))
        return self.accept(actions), state


def _every(flags: Tensor) -> Tensor:
    """For each row."""
    return flags.flatten(1).all(1) if flags.dim() > 1 else flags


def _where(rows: Tensor, x: Tensor, otherwise: Any) -> Tensor:
    return torch.where(rows.reshape(-1, *[1] * (x.dim() - 1)), x, otherwise)


def _floats(values: Any) -> Tensor:
    return nn.Buffer(torch.tensor(np.asarray(values).tolist(), dtype=torch.float32))


class _IsValid(nn.Module):
    """Which rows of a leaf are finite, are among its choices, and as pictures have its range of brightness."""

    def __init__(self, space: Any) -> None:
        super().__init__()
        self.top = float(space.high.max()) if spaces.is_picture(space) else None
        self.is_whole = space.dtype.kind != "f" and self.top is None
        largest = float(np.finfo(np.float32).max)
        low, high = (-largest, largest) if space.dtype.kind == "f" else whole_bounds(space)
        if self.top is not None:  # resizing overshoots a little
            low, high = low - 0.5, 2 if self.top == 1 else high + 0.5
        self.low, self.high, self.stand_in = map(_floats, (low, high, np.clip(0, low, high)))

    def forward(self, x: Tensor) -> Tensor:
        inside = (x >= self.low) & (x <= self.high)
        if self.top == 255:  # fractions that never exceed 1 would be seen as black
            return _every(inside) & (_every(x == x.round()) | ~_every(x <= 1))
        return _every(inside & (x == x.round()) if self.is_whole else inside)


class _Accepted(nn.Module):
    """Actions as the environment takes them: inside the bounds, and whole where it asks for that."""

    def __init__(self, space: Space) -> None:
        super().__init__()
        self.is_box, self.is_whole = isinstance(space, Box), space.dtype is not None and space.dtype.kind != "f"
        self.low, self.high = map(_floats, spaces.bounds(space))

    def forward(self, actions: Tensor) -> Tensor:
        if not self.is_box:
            return actions.long()
        clipped = actions.maximum(self.low).minimum(self.high)
        return clipped.round().long() if self.is_whole else clipped


def _traced(policy: _Policy, inputs: dict[str, Tensor]) -> torch.export.ExportedProgram:
    rows = torch.export.Dim("batch")
    program = torch.export.export(
        policy, tuple(inputs.values()), dynamic_shapes=(tuple({0: rows} for _ in inputs),), strict=False
    )
    for graph in (each.graph for each in program.graph_module.modules() if isinstance(each, torch.fx.GraphModule)):
        for node in graph.nodes:
            node.meta.pop("stack_trace", None)  # it has the paths of whoever exported
    return program


def _descriptions(model: Model) -> dict[str, str]:
    both = {name: spaces.to_json(getattr(model, name)) for name in ("observation_space", "action_space")}
    names = {"names.json": json.dumps(model.data_names.to_json())} if model.data_names else {}
    return {"spaces.json": json.dumps(both), **names}


def _as_pt2(policy: _Policy, inputs: dict[str, Tensor]) -> bytes:
    buffer = io.BytesIO()
    torch.export.save(_traced(policy, inputs), buffer, extra_files=_descriptions(policy.model))
    return buffer.getvalue()


def _as_onnx(policy: _Policy, inputs: dict[str, Tensor]) -> bytes:
    imports.optional("onnxscript", "onnx")
    traced, outputs = _traced(policy, inputs), policy.output_names()
    program = torch.onnx.export(traced, input_names=list(inputs), output_names=outputs, dynamo=True, verbose=False)
    assert program
    proto = program.model_proto
    for node in proto.graph.node:
        del node.metadata_props[:]  # the exporter's own stack traces
    for value in (*proto.graph.input, *proto.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    for name, text in _descriptions(policy.model).items():
        proto.metadata_props.add(key=name, value=text)
    return proto.SerializeToString()


_WRITERS = {".onnx": _as_onnx, ".pt2": _as_pt2}


def _described(tensors: dict[str, Tensor]) -> list[dict[str, Any]]:
    return [
        {"name": name, "dtype": str(x.dtype).removeprefix("torch."), "shape": ["batch", *x.shape[1:]]}
        for name, x in tensors.items()
    ]
