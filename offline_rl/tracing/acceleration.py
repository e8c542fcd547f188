"""Making a step fast by wrapping it. No algorithm has a second, faster copy.

A small network spends its time in Python and in autograd's bookkeeping. So once the step has run often enough with
the same shapes it is traced, and from then on the trace is replayed: kernel by kernel, which needs no
compiler and gives the same bits, or with `--compile` as generated code, inside a CUDA graph on a GPU.
"""

import collections
import contextlib
import functools
import time
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from offline_rl.core.batch import Tree, leaves, tree_map, with_leaves
from offline_rl.core.errors import OfflineRLError, summary, warn
from offline_rl.tracing.graphs import Trace, trace
from offline_rl.tracing.replay import Replay, Scratch
from offline_rl.tracing.traceability import python_state

Step = Callable[[Tree], Tree]
Runner = Callable[[Sequence[Tensor]], Sequence[Tensor]]
MakeRunner = Callable[[Trace, list[Tensor]], Runner]

CALLS_BEFORE_TRACING = 50  # tracing costs a few tenths of a second, which a short run would not win back
_MOST_TRACES = 24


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
        """Before tracing. A resumed run keeps them, to change over to compiled arithmetic at the same update."""
        self._replays: dict[Hashable, Step] = {}
        self._examples: dict[Hashable, Tree] = {}
        self._can_trace, self._scratch = True, Scratch()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_replays": {}, "_examples": {}, "calls": collections.Counter()}

    def __call__(self, function: Step, inputs: Tree, variant: Hashable) -> Tree:
        """`variant` must differ wherever the function's Python would take another path."""
        key = (variant, *[tensor.shape for tensor in leaves(inputs)])
        if key not in self._replays:
            if not self._can_trace or len(self._replays) >= _MOST_TRACES:
                return function(inputs)
            self.calls[repr(key)] += 1
            if self.calls[repr(key)] <= self.patience:
                is_last = self.declared and self.calls[repr(key)] == self.patience
                return self._watched(function, inputs, key) if is_last else function(inputs)
            started = time.perf_counter()
            replay = self._fastest_faithful(function, self._examples.pop(key, inputs), inputs)
            self.seconds += time.perf_counter() - started
            if replay is None:
                return function(inputs)
            self._replays[key] = replay
        return self._replays[key](inputs)

    def _watched(self, function: Step, inputs: Tree, key: Hashable) -> Tree:
        """A real call, since trial calls would disturb any state. The trace gets its inputs, and the check the next."""
        self._examples[key] = tree_map(lambda x: x.clone() if isinstance(x, Tensor) else x, inputs)
        before, result = python_state(self.network), function(inputs)
        if changed := [name for name, value in python_state(self.network).items() if value != before.get(name)]:
            self._give_up(f"{changed[0]} changes from call to call.")
        return result

    def _fastest_faithful(self, function: Step, example: Tree, inputs: Tree) -> Step | None:
        """Tracing leans on torch's private parts, so a replay has to reproduce the plain step before it is used."""
        try:
            with self._trial(inputs):
                expected = tree_map(torch.clone, function(inputs))
            with self._trial(inputs):
                traced = trace(lambda *flat: leaves(function(_refilled(example, flat))), _tensors(example))
            if self.compile:
                try:
                    # Generated code rounds differently, by an amount that follows the tensor's largest entry.
                    return self._checked(_compiled, traced, inputs, expected, tolerance=0.02)
                except Exception as error:
                    self.compile = False
                    warn(f"--compile failed, so the run carries on without compiling. {_reason(error)}")
            interpreted = functools.partial(_interpreted, scratch=self._scratch)
            return self._checked(interpreted, traced, inputs, expected, tolerance=1e-4 if self.declared else 0.02)
        except Exception as error:
            self._give_up(_reason(error))
            return None

    def _checked(self, runner: MakeRunner, traced: Trace, inputs: Tree, expected: Tree, tolerance: float) -> Step:
        with self._trial(inputs):
            run = runner(traced, _tensors(inputs))
        with self._trial(inputs):
            found = run(_tensors(inputs))
        for ours, theirs in zip(found, leaves(expected), strict=True):
            margin = 1e-6 + tolerance * float(theirs.double().nan_to_num().abs().max()) if theirs.numel() else 0
            if ours.shape != theirs.shape or not torch.allclose(ours, theirs, rtol=0, atol=margin, equal_nan=True):
                raise OfflineRLError("Its result differs from that of the plain step.")
        return lambda inputs: with_leaves(expected, iter(run(_tensors(inputs))))

    def _trial(self, inputs: Tree) -> contextlib.AbstractContextManager[None]:
        return _leaving_no_mark(self.network.buffers() if self.declared else (), _tensors(inputs)[0].device)

    def _give_up(self, reason: str) -> None:
        self._can_trace = False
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


def _interpreted(traced: Trace, example: list[Tensor], scratch: Scratch) -> Runner:
    if example[0].is_cpu:
        (replay := Replay(traced, scratch))(example)
        return replay
    forward = (module := traced.module()).forward
    # TorchScript is deprecated. Where it fails, stepping through the graph in Python serves, at about half the speed.
    with contextlib.suppress(RuntimeError, AttributeError), warnings.catch_warnings(action="ignore"):
        forward = torch.jit.trace(module, (*example, *map(Tensor.detach, traced.state)), check_trace=False).forward

    def run(inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        with torch.inference_mode(), torch.jit.optimized_execution(False):
            return forward(*inputs, *traced.state)

    return run


def _compiled(traced: Trace, example: list[Tensor]) -> Runner:
    """Inductor keeps what it compiles on disk, so a later run with the same networks starts sooner."""
    from torch import _inductor

    options = {"fallback_random": True, "size_asserts": False, "cpp_wrapper": example[0].device.type == "cpu"}
    with torch.no_grad():
        compiled: Any = _inductor.compile(traced.module(), [*example, *map(Tensor.detach, traced.state)], options)

    def run(inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        with torch.no_grad():
            return compiled(*inputs, *traced.state)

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
