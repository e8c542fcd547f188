"""Making the update step fast by wrapping it. No algorithm has a second, faster copy.

A small network spends its time in Python and in autograd's bookkeeping. So once the step has run often enough with
the same shapes it is traced, and from then on the trace is replayed: by TorchScript's interpreter, which needs no
compiler and gives the same bits, or with `--compile` as generated code, inside a CUDA graph on a GPU.
"""

import collections
import contextlib
import time
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from offline_rl.core.batch import Tree, leaves, with_leaves
from offline_rl.core.errors import OfflineRLError, summary, warn
from offline_rl.learning.tracing import Trace, scripted, trace

Step = Callable[[Tree], Tree]
Runner = Callable[[Sequence[Tensor]], Sequence[Tensor]]

CALLS_BEFORE_TRACING = 50  # tracing costs about a second, which a short run would not win back
_MOST_TRACES = 24


class Accelerator:
    """Runs functions from a tree of tensors to another. They may read tensors besides, but may change none."""

    def __init__(self, compile: bool = False) -> None:
        self.compile = compile
        self.seconds = 0.0
        """Spent on tracing and compiling."""
        self.calls: collections.Counter[str] = collections.Counter()
        """Before tracing. A resumed run keeps them, to change over to compiled arithmetic at the same update."""
        self._replays: dict[Hashable, Step] = {}
        self._can_trace = True

    def __call__(self, function: Step, inputs: Tree, variant: Hashable) -> Tree:
        """`variant` must differ wherever the function's Python would take another path."""
        key = (variant, *[tensor.shape for tensor in leaves(inputs)])
        if key not in self._replays:
            self.calls[repr(key)] += 1
            if self.calls[repr(key)] <= CALLS_BEFORE_TRACING or len(self._replays) >= _MOST_TRACES:
                return function(inputs)
            started = time.perf_counter()
            self._replays[key] = self._fastest_faithful(function, inputs)
            self.seconds += time.perf_counter() - started
        return self._replays[key](inputs)

    def _fastest_faithful(self, function: Step, inputs: Tree) -> Step:
        """Tracing leans on torch's private parts, so a replay has to reproduce the plain step before it is used."""
        if self.compile:
            try:
                return _checked_replay(function, inputs, _compiled)
            except Exception as error:
                self.compile = False
                warn(f"--compile needs a working C++ compiler, and carries on without compiling. {_reason(error)}")
        if self._can_trace:
            try:
                return _checked_replay(function, inputs, _interpreted)
            except Exception as error:
                self._can_trace = False
                warn(f"The update cannot be traced by this torch, and carries on more slowly. {_reason(error)}")
        return function


def _reason(error: Exception) -> str:
    return summary(error).splitlines()[0]


def _checked_replay(function: Step, inputs: Tree, make_runner: Callable[[Trace, list[Tensor]], Runner]) -> Step:
    tensors = [tensor.contiguous() for tensor in leaves(inputs)]
    gpus = [tensors[0].device] if tensors[0].is_cuda else []
    with torch.random.fork_rng(gpus):  # trial runs draw numbers
        expected = function(inputs)
    with torch.random.fork_rng(gpus):
        run = make_runner(trace(lambda *flat: leaves(function(with_leaves(inputs, iter(flat)))), tensors), tensors)
    with torch.random.fork_rng(gpus):
        found = run(tensors)
    for ours, theirs in zip(found, leaves(expected), strict=True):
        # Generated code rounds differently, by an amount that follows the tensor's largest entry.
        tolerance = 1e-5 + 0.02 * float(theirs.nan_to_num().abs().max())
        if ours.shape != theirs.shape or not torch.allclose(ours, theirs, rtol=0, atol=tolerance, equal_nan=True):
            raise OfflineRLError("Its result differs from that of the plain step.")
    return lambda inputs: with_leaves(expected, iter(run(leaves(inputs))))


def _interpreted(traced: Trace, example: list[Tensor]) -> Runner:
    forward = traced.graph.forward
    # TorchScript is deprecated. Where it fails, stepping through the graph in Python serves, at about half the speed.
    with contextlib.suppress(RuntimeError, AttributeError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if example[0].is_cpu:
            forward = scripted(traced.graph).forward
        else:  # which device an operation names is settled by running it
            forward = torch.jit.trace(traced.graph, (*example, *traced.state), check_trace=False).forward

    def run(inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        with torch.inference_mode(), torch.jit.optimized_execution(False):
            return forward(*[tensor.contiguous() for tensor in inputs], *traced.state)

    return run


def _compiled(traced: Trace, example: list[Tensor]) -> Runner:
    """Inductor keeps what it compiles on disk, so a later run with the same networks starts sooner."""
    from torch import _inductor

    options = {"fallback_random": True, "size_asserts": False, "cpp_wrapper": example[0].device.type == "cpu"}
    with torch.no_grad():
        compiled: Any = _inductor.compile(traced.graph, [*example, *traced.state], options)

    def run(inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return compiled(*[tensor.contiguous() for tensor in inputs], *traced.state)

    run(example)
    return _cuda_graph(run, example) if example[0].is_cuda else run


def _cuda_graph(run: Runner, example: list[Tensor]) -> Runner:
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
