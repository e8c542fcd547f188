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
from offline_rl.core.tasks import input_name, tasks_of, without_task
from offline_rl.models.model import Model
from offline_rl.models.recurrent import State, select_state
from offline_rl.readers.tensors import to_tensors
from offline_rl.runs.run import Checkpoint, Run
from offline_rl.tracing.programs import Branch, program_of

NO_ACTION = torch.iinfo(torch.int64).min
"""What whole-number actions have in place of NaN. Unlike -1, it is in no space and indexes no list."""
_LARGEST = float(np.finfo(np.float32).max)


@suggests_keywords
def export(
    run: str | Path | Run,
    out: str | Path,
    *,
    checkpoint: Checkpoint = "best",
    overwrite: bool = False,
    trust: bool = False,
) -> dict[str, Any]:
    """Write a run's policy as one file that runs without this library.

    The exported policy takes a batch of raw observations, and returns the actions of `load_policy` in the environment's
    units. A policy with memory or action chunks also takes a `state` and returns `next_state`. A state of zeros starts
    an episode.

    Args:
        run: The run folder.
        out: The file to write: `.onnx` for ONNX, which needs the extra `onnx`, or `.pt2` for `torch.export.load`.
        checkpoint: "best", "last" or a step count.
        overwrite: Replace `out` if it exists.
        trust: Allow a run that someone else made to import the Python modules that its `config.toml` names.

    Returns:
        The `path`, and the `inputs` and `outputs`, each with its `name`, `dtype` and `shape`. If the policy has them,
        also its `tasks` and the `names` of its observations and actions.

    Example:
        ```python
        import torch

        offline_rl.export("run", "policy.pt2")
        actions = torch.export.load("policy.pt2").module()(torch.zeros(3, 4))
        ```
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
    logging.disable(logging.WARNING)  # the exporter warns at length of its own internals
    try:
        with warnings.catch_warnings(action="ignore"):
            policy = kind(model)
            inputs = policy.example_inputs()
            outputs = dict(zip(policy.output_names(), leaves(policy(*inputs.values()))))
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
    result |= {"tasks": tasks} if (tasks := tasks_of(model.observation_space)) else {}
    return result | ({"names": run.names.to_json()} if run.names else {})


class _Policy(nn.Module):
    """From the leaves of raw observations, as floats, to those of the actions that `load_policy` would take."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model, self.observations = model, spaces.space_tree(model.observation_space)
        self.accepted = nn.ModuleList(map(_Accepted, spaces.leaf_spaces(model.action_space)))
        self.is_valid: Any = nn.ModuleList(
            (_IsPicture if spaces.is_picture(leaf) else _IsValid)(leaf) for leaf in leaves(self.observations)
        )
        self.shapes: list[torch.Size] = []  # of the parts of its state, which is one vector
        self.branches: list[Branch] = []

    def example_inputs(self) -> dict[str, Tensor]:
        """Two rows, because a size of one would be taken as fixed."""
        shapes = {input_name(name): leaf.shape for name, leaf in named_leaves(self.observations, "obs")}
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
        actions, state = self.act(self.safe_obs(obs), *(_where(valid, x, 0.0) for x in others))
        outputs = [_where(valid, x, math.nan if x.is_floating_point() else NO_ACTION) for x in actions]
        if state:
            outputs.append(_where(valid, _packed(state), others[0]))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def safe_obs(self, inputs: tuple[Tensor, ...]) -> Tree:
        return with_leaves(self.observations, (is_valid.made_safe(x) for is_valid, x in zip(self.is_valid, inputs)))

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
    """Its state is one vector: the step and the stride, which pick the noise, the planned actions, and the history."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.actor = ChunkActor(model)
        self.shapes = [part.shape for part in self.actor.initial_state()]
        example = tuple(self.example_inputs().values())
        self.branches = [Branch(self, functools.partial(self._observed, plans), example) for plans in (True, False)]

    def _observed(self, plans: bool, *inputs: Tensor) -> Tensor:
        """The state, from the export's own inputs."""
        parts, _ = self.actor.observe(self.safe_obs(inputs), tuple(self.unpacked(inputs[-1])), plans)
        return _packed(parts)

    def act(self, obs: Tree, *others: Tensor) -> tuple[State, State]:
        state, step = others[0], others[0][:, 0]
        plans, looks = self.actor.is_due(step).any(), self.actor.looks(step).any()
        for branch, condition in zip(self.branches, (plans, looks & ~plans)):
            state = branch(condition, *leaves(obs), state)
        actions, parts = self.actor.execute(tuple(self.unpacked(state)))
        return self.accept(actions), parts


def _packed(state: State) -> Tensor:
    return torch.cat([part.reshape(part.shape[0], -1).float() for part in state], dim=1)


def _every(flags: Tensor) -> Tensor:
    """For each row."""
    return flags.flatten(1).all(1) if flags.dim() > 1 else flags


def _where(rows: Tensor, x: Tensor, otherwise: Any) -> Tensor:
    return torch.where(rows.reshape(-1, *[1] * (x.dim() - 1)), x, otherwise)


def _floats(values: Any) -> Tensor:
    return nn.Buffer(torch.tensor(np.asarray(values).tolist(), dtype=torch.float32))


class _IsValid(nn.Module):
    """Which rows of a leaf are finite, and are among its choices."""

    def __init__(self, space: Any) -> None:
        super().__init__()
        self.is_whole = space.dtype.kind != "f"
        low, high = whole_bounds(space) if self.is_whole else (-_LARGEST, _LARGEST)
        self.low, self.high, self.stand_in = map(_floats, (low, high, np.clip(0, low, high)))

    def forward(self, x: Tensor) -> Tensor:
        inside = (x >= self.low) & (x <= self.high)
        return _every(inside & (x == x.round()) if self.is_whole else inside)

    def made_safe(self, x: Tensor) -> Tensor:
        """The model may use a choice as an index."""
        return _where(self(x), x, self.stand_in)


class _IsPicture(nn.Module):
    """Which rows are finite and have the space's range of brightness. A picture may be large, so it is only read."""

    def __init__(self, space: Any) -> None:
        super().__init__()
        self.top = float(space.high.max())
        low, high = (-_LARGEST, _LARGEST) if space.dtype.kind == "f" else map(float, whole_bounds(space))
        self.low, self.high = low - 0.5, 2.0 if self.top == 1 else high + 0.5  # resizing overshoots a little

    def forward(self, x: Tensor) -> Tensor:
        x = x.flatten(1)
        peak, total = x.amax(1), x.sum(1)  # only the sum is sure to show a NaN in every runtime
        inside = (x.amin(1) >= self.low) & (peak <= self.high) & ~total.isnan()
        if self.top != 255:
            return inside
        # Fractions that never exceed 1 would be seen as black. Only 0 and 1 are their own squares.
        return inside & ((peak > 1) | (total == (x[:, None] @ x[..., None])[:, 0, 0]))

    def made_safe(self, x: Tensor) -> Tensor:
        return x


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


def _descriptions(model: Model) -> dict[str, str]:
    both = {name: spaces.to_json(without_task(getattr(model, name))) for name in ("observation_space", "action_space")}
    tasks = {"tasks.json": json.dumps(known)} if (known := tasks_of(model.observation_space)) else {}
    names = {"names.json": json.dumps(model.data_names.to_json())} if model.data_names else {}
    return {"spaces.json": json.dumps(both), **names, **tasks}


def _as_pt2(policy: _Policy, inputs: dict[str, Tensor]) -> bytes:
    buffer = io.BytesIO()
    torch.export.save(program_of(policy, tuple(inputs.values())), buffer, extra_files=_descriptions(policy.model))
    return buffer.getvalue()


def _converted(program: torch.export.ExportedProgram, inputs: list[str], outputs: list[str]) -> Any:
    converted = torch.onnx.export(program, input_names=inputs, output_names=outputs, dynamo=True, verbose=False)
    assert converted
    proto = converted.model_proto
    for node in proto.graph.node:
        del node.metadata_props[:]  # the exporter's own stack traces
    return proto


def _as_onnx(policy: _Policy, inputs: dict[str, Tensor]) -> bytes:
    imports.optional("onnxscript", "onnx")
    onnx = imports.optional("onnx", "onnx")
    # Torch converts a branch in its place four times as slowly as a program of its own. So each is put in afterwards.
    for branch in policy.branches:
        branch.is_empty = True
    proto = _converted(program_of(policy, tuple(inputs.values())), list(inputs), policy.output_names())
    for branch, node in zip(policy.branches, (node for node in proto.graph.node if node.op_type == "If")):
        body = onnx.compose.add_prefix_graph(_converted(branch.program, list(inputs), ["new"]).graph, f"{node.name}/")
        for name in reversed(inputs):  # a branch has no inputs, and reads those of the graph around it
            body.node.insert(0, onnx.helper.make_node("Identity", [name], [body.input.pop().name]))
        next(each for each in node.attribute if each.name == "then_branch").g.CopyFrom(body)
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
