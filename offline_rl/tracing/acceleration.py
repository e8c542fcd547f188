"""Making a step fast by wrapping it. No algorithm has a second, faster copy.

A small network spends its time in Python and in autograd's bookkeeping. So once the step has run often enough with
the same shapes it is traced, and from then on the trace is replayed: kernel by kernel, which needs no
compiler, or with `--compile` as generated code, inside a CUDA graph on a GPU. Either may round otherwise than the
plain step.
"""

import collections
import contextlib
import functools
import time
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from offline_rl.core.batch import Tree, leaves, tree_map, with_leaves
from offline_rl.core.errors import OfflineRLError, summary, warn
from offline_rl.tracing.graphs import Trace, trace
from offline_rl.tracing.lowering import lowered
from offline_rl.tracing.replay import Replay, Scratch
from offline_rl.tracing.traceability import python_state

Step = Callable[[Tree], Tree]
Runner = Callable[[Sequence[Tensor]], Sequence[Tensor]]
MakeRunner = Callable[[Trace, list[Tensor]], Runner]

CALLS_BEFORE_TRACING = 50  # tracing costs a few tenths of a second, which a short run would not win back
_MOST_TRACES = 24
# A trace has the plain step's own operations, and differs only where a kernel is not deterministic, as on a GPU.
_TRACE_TOLERANCE = 1e-4
# A replay rounds otherwise. That can switch off a ReLU whose input is almost 0, and so drop part of a gradient.
_REPLAY_TOLERANCE = 0.05


class Accelerator:
    """Runs functions of `network`, from a tree of tensors to another.

    Where users' code is only `declared` traceable, that is checked at once. `patience` is the number of calls
    with one shape before they are traced.
    """

    def __init__(
        self, network: nn.Module, compile: bool = False, *, declared: bool = False, patience: int | None = None
    ) -> None:
        self.network, self.compile, self.declared = network, compile, declared
        self.patience = 2 if declared else CALLS_BEFORE_TRACING if patience is None else patience
        self.seconds = 0.0
        """Spent on tracing and compiling."""
        self.calls: collections.Counter[str] = collections.Counter()
        """Before tracing. A resumed run keeps them, to change over to the replay's rounding at the same update."""
        self._replays: dict[Hashable, tuple[Runner, Tree]] = {}
        self._examples: dict[Hashable, Tree] = {}
        self._can_trace, self._scratch = True, Scratch()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_replays": {}, "_examples": {}}

    def __call__(self, function: Step, inputs: Tree, variant: Hashable) -> Tree:
        """`variant` must differ wherever the function's Python would take another path."""
        flat = leaves(inputs)
        key = (variant, *[leaf.shape for leaf in flat])
        if (replay := self._replays.get(key)) is None:
            if not self._can_trace or len(self._replays) >= _MOST_TRACES:
                return function(inputs)
            self.calls[repr(key)] += 1
            if self.declared and self.calls[repr(key)] == self.patience:
                self._examples[key] = _copy(inputs)  # the trace gets these inputs, and the check the next
                return self._watched(function, inputs)  # a real call, since trial calls would disturb any state
            if self.calls[repr(key)] <= self.patience:
                return function(inputs)
            started, example = time.perf_counter(), self._examples.pop(key, None)
            replay = self._fastest_faithful(function, inputs if example is None else example, inputs)
            self.seconds += time.perf_counter() - started
            if replay is None:
                return function(inputs)
            if self.declared and example is None:  # resumed or copied: the next call brings other inputs to check on
                self._examples[key] = _copy(inputs)
            else:
                self._replays[key] = replay
        run, structure = replay
        return with_leaves(structure, iter(run([leaf for leaf in flat if isinstance(leaf, Tensor)])))

    def on_arrays(self, function: Callable[..., Tensor], *arrays: np.ndarray) -> np.ndarray:
        """`function(*arrays)` on the CPU, where it takes tensors and gives one. The arrays' types must not change."""
        run, _ = self._replays.get((None, *[array.shape for array in arrays]), (None, None))
        if isinstance(run, Replay):
            return run.on_arrays(arrays)[0]
        return self(lambda tensors: function(*tensors), tuple(map(torch.tensor, arrays)), None).detach().numpy()

    def _watched(self, function: Step, inputs: Tree) -> Tree:
        before, result = python_state(self.network), function(inputs)
        if changed := [name for name, value in python_state(self.network).items() if value != before.get(name)]:
            self._give_up(f"{changed[0]} changes from call to call.")
        return result

    def _fastest_faithful(self, function: Step, example: Tree, inputs: Tree) -> tuple[Runner, Tree] | None:
        """Tracing leans on torch's private parts, so a replay has to reproduce the plain step before it is used."""
        try:
            with self._trial(inputs):
                expected = _copy(function(inputs))  # not watched: in a resumed run this call may set attributes up
            watched = functools.partial(self._watched, function) if self.declared else function
            with self._trial(inputs):
                traced = trace(lambda *flat: leaves(watched(_refilled(example, flat))), _tensors(example))
            if not self._can_trace:
                return None
            self._checked(_stepwise, traced, inputs, expected, _TRACE_TOLERANCE)
            if self.compile:
                try:
                    return self._checked(_compiled, traced, inputs, expected, _REPLAY_TOLERANCE), expected
                except Exception as error:
                    self.compile = False
                    warn(f"--compile failed, so the run carries on without compiling. {_reason(error)}")
            interpreted = functools.partial(_interpreted, scratch=self._scratch)
            return self._checked(interpreted, traced, inputs, expected, _REPLAY_TOLERANCE), expected
        except Exception as error:
            self._give_up(_reason(error))
            return None

    def _checked(self, runner: MakeRunner, traced: Trace, inputs: Tree, expected: Tree, tolerance: float) -> Runner:
        with self._trial(inputs):
            run = runner(traced, _tensors(inputs))
        with self._trial(inputs):
            found = run(_tensors(inputs))
        if not all(_is_close(ours, theirs, tolerance) for ours, theirs in zip(found, leaves(expected), strict=True)):
            raise OfflineRLError("Its result differs from that of the plain step.")
        return run

    def _trial(self, inputs: Tree) -> contextlib.AbstractContextManager[None]:
        return _leaving_no_mark(self.network.buffers() if self.declared else (), _tensors(inputs)[0].device)

    def _give_up(self, reason: str) -> None:
        self._can_trace = False
        self.calls.clear()  # so that a resumed run checks from the start
        if self.declared:
            warn(f"`traceable = True` does not hold, so your code runs as written, more slowly. {reason}")
        else:
            warn(f"The update cannot be traced by this torch, and carries on more slowly. {reason}")


@contextlib.contextmanager
def _leaving_no_mark(buffers: Iterable[Tensor], device: torch.device) -> Iterator[None]:
    """Leaves the random numbers and the buffers, such as batch norm's statistics, as they were."""
    with contextlib.ExitStack() as restoring, torch.random.fork_rng([device] if device.type == "cuda" else []):
        for buffer in buffers:
            restoring.callback(buffer.detach().copy_, buffer.clone())
        yield


def _is_close(ours: Tensor, theirs: Tensor, tolerance: float) -> bool:
    """By the length of the difference, relative to that of `theirs`."""
    if ours.shape != theirs.shape or not torch.equal(ours.isfinite(), theirs.isfinite()):
        return False
    ours, theirs = (x.double().nan_to_num(0, 0, 0) for x in (ours, theirs))
    return bool((ours - theirs).norm() <= tolerance * (theirs.norm() + 0.01))


def _copy(tree: Tree) -> Tree:
    return tree_map(lambda x: x.clone() if isinstance(x, Tensor) else x, tree)


def _reason(error: Exception) -> str:
    return summary(error).splitlines()[0]


def _tensors(tree: Tree) -> list[Tensor]:
    return [leaf.contiguous() for leaf in leaves(tree) if isinstance(leaf, Tensor)]


def _refilled(example: Tree, tensors: Sequence[Tensor]) -> Tree:
    remaining = iter(tensors)
    return with_leaves(example, (next(remaining) if isinstance(x, Tensor) else _Objects() for x in leaves(example)))


class _Objects:
    """Stands for a column of Python objects while tracing, which would otherwise keep this batch's for ever."""

    def __getattr__(self, name: str) -> Any:
        raise OfflineRLError("It reads `infos`, or another column of Python objects.")


def _stepwise(traced: Trace, example: list[Tensor]) -> Runner:
    """The recorded operations themselves."""
    graph = fx.Interpreter(nn.Module(), graph=traced.graph)
    return lambda inputs: graph.run(*(x.detach() for x in (*map(Tensor.clone, inputs), *traced.state)))


def _interpreted(traced: Trace, example: list[Tensor], scratch: Scratch) -> Runner:
    if example[0].is_cpu:
        (replay := Replay(lowered(traced, example), scratch))(example)
        return replay
    forward = (module := traced.module()).forward
    # TorchScript is deprecated. Where it fails, stepping through the graph in Python serves, at about half the speed.
    with contextlib.suppress(RuntimeError, AttributeError), warnings.catch_warnings(action="ignore"):
        forward = torch.jit.trace(module, (*example, *map(Tensor.detach, traced.state)), check_trace=False).forward

    def run(inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        with torch.inference_mode(), torch.jit.optimized_execution(False):
            return forward(*map(Tensor.contiguous, inputs), *traced.state)

    return run


def _compiled(traced: Trace, example: list[Tensor]) -> Runner:
    """Inductor keeps what it compiles on disk, so a later run with the same networks starts sooner."""
    from torch import _inductor

    options = {"fallback_random": True, "size_asserts": False, "cpp_wrapper": example[0].device.type == "cpu"}
    with torch.no_grad():
        compiled: Any = _inductor.compile(traced.module(), [*example, *map(Tensor.detach, traced.state)], options)

    def run(inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        with torch.no_grad():
            return compiled(*map(Tensor.contiguous, inputs), *traced.state)

    run(example)
    return _following(traced.state, functools.partial(_cuda_graph, run)) if example[0].is_cuda else run


def _following(state: list[Tensor], capture: Callable[[Sequence[Tensor]], Runner]) -> Runner:
    """A graph holds the weights' addresses, so it is captured anew when an optimizer or users' code has moved them."""
    captured: dict[tuple[int, ...], Runner] = {}

    def run(inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if (addresses := tuple(tensor.data_ptr() for tensor in state)) not in captured:
            captured.clear()
            with _leaving_no_mark([x for x in state if not x.requires_grad], inputs[0].device):  # it runs the step
                captured[addresses] = capture(inputs)
        return captured[addresses](inputs)

    return run


def _cuda_graph(run: Runner, example: Sequence[Tensor]) -> Runner:
    """Launches all the kernels with one call. They always read and write the same memory."""
    with torch.cuda.device(example[0].device):
        static_inputs, graph, side_stream = [x.clone() for x in example], torch.cuda.CUDAGraph(), torch.cuda.Stream()
        side_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side_stream):
            for _ in range(3):
                run(static_inputs)
        torch.cuda.current_stream().wait_stream(side_stream)
        with torch.cuda.graph(graph, stream=side_stream):  # its own stream stays on the GPU that first captured
            static_outputs = run(static_inputs)

    def replay(inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        torch._foreach_copy_(static_inputs, list(inputs))
        graph.replay()
        return [output.clone() for output in static_outputs]

    return replay
