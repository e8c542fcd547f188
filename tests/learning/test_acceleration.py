"""The fast paths against the plain one, and what can be proved of the GPU path without a GPU."""

import os
import shutil
from pathlib import Path

import pytest
import torch

import offline_rl
from offline_rl import OfflineRLWarning
from offline_rl.algorithms import ALGORITHMS
from offline_rl.core.batch import leaves, with_leaves
from offline_rl.learning.learner import Learner
from offline_rl.readers.tensors import to_tensors
from offline_rl.tracing import acceleration
from offline_rl.tracing.graphs import trace
from tests.helpers import ROOT, process
from tests.learners import (
    TORQUE,
    VECTOR,
    batch_for,
    can_remember,
    continuous_if_possible,
    demos_for,
    flat,
    make_algorithm,
    tiny,
)
from tests.training.test_conformance import MEMORY, NESTED, SPACES

TRACED = {name: kind for name, kind in ALGORITHMS.items() if getattr(kind, "is_traced", True)}
EVERY_ALGORITHM = pytest.mark.parametrize("name", TRACED)
PENDULUM = {"env": "Pendulum-v1", "demos": ROOT / "datasets/pendulum-noisy.parquet"}


def imitating(name):
    return (
        {"imitation.weight": [[0, 1], [10, 0.5]]} if "imitation.weight" in ALGORITHMS[name].Config.dotted_keys() else {}
    )


def weights_after_updates(name, pair, monkeypatch, calls_before_tracing, compile=False, **options):
    monkeypatch.setattr(acceleration, "CALLS_BEFORE_TRACING", calls_before_tracing)
    algorithm = make_algorithm(name, imitating(name) | options, *pair)
    batch, learner = batch_for(algorithm), Learner(algorithm, 10, demos_for(algorithm.model), compile=compile)
    for step in range(6):
        learner.advance(step)
        learner.update(batch.rows(torch.randperm(batch.count)))
    assert (learner.accelerator.seconds > 0) == (calls_before_tracing < 6)
    return flat(algorithm.parameters())


@pytest.mark.parametrize(
    ("name", "label"),
    [
        (name, label)
        for name, kind in TRACED.items()
        for label in ("vector-discrete", "image-box", "nested-simplex", "scalar-nested")
        if kind.supports(SPACES[label][1])
    ],
)
@pytest.mark.filterwarnings("error:The update cannot be traced")
def test_a_replayed_trace_agrees_with_the_plain_step(name, label, monkeypatch):
    plain, replayed = (weights_after_updates(name, SPACES[label], monkeypatch, calls) for calls in (99, 1))
    assert replayed == pytest.approx(plain, abs=1e-5)


@pytest.mark.parametrize("name", ["ppo", "td3", "dqn"])
@pytest.mark.filterwarnings("error:The update cannot be traced")
def test_with_memory_too(name, monkeypatch):
    pair = VECTOR, continuous_if_possible(name)
    plain, replayed = (weights_after_updates(name, pair, monkeypatch, calls, **MEMORY) for calls in (99, 1))
    assert replayed == pytest.approx(plain, abs=1e-5)


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
@pytest.mark.filterwarnings("error::offline_rl.OfflineRLWarning")
def test_the_compiled_step_agrees_with_the_plain_one(monkeypatch):
    plain = weights_after_updates("ppo", (VECTOR, TORQUE), monkeypatch, 99)
    assert weights_after_updates("ppo", (VECTOR, TORQUE), monkeypatch, 1, compile=True) == pytest.approx(
        plain, abs=1e-5
    )


def test_without_a_compiler_it_says_so_and_carries_on():
    arguments = ["train", "bc", "--demos", PENDULUM["demos"], "--steps", 80, "--out", "run", "--compile"]
    done = process(
        *arguments, env=os.environ | {"CXX": "/nonexistent", "TORCHINDUCTOR_CACHE_DIR": str(Path("cache").resolve())}
    )
    assert done.returncode == 0 and "carries on without compiling" in done.stderr and "C++ compiler" in done.stderr


def test_another_failure_to_compile_is_not_blamed_on_the_compiler(monkeypatch):
    def failing(*_):
        raise MemoryError("out of memory")

    monkeypatch.setattr(acceleration, "_compiled", failing)
    with pytest.warns(OfflineRLWarning, match="out of memory") as said:
        weights_after_updates("ppo", (VECTOR, TORQUE), monkeypatch, 1, compile=True)
    assert "compiler" not in str(said[0].message)


def test_a_captured_graph_follows_weights_that_move():
    weight, calls, captures = torch.nn.Parameter(torch.ones(2)), torch.zeros(()), []

    def capture(_):
        """As a CUDA graph does, it runs the step and then keeps to the memory that it saw."""
        calls.add_(torch.rand(()))
        captures.append(memory := weight.detach())
        return lambda inputs: [inputs[0] * memory]

    run, before = acceleration._following([weight, calls], capture), torch.get_rng_state()
    assert run([torch.ones(2)])[0].tolist() == [1, 1]
    weight.data.mul_(2)
    assert run([torch.ones(2)])[0].tolist() == [2, 2] and len(captures) == 1
    weight.data = torch.full((2,), 3.0)
    assert run([torch.ones(2)])[0].tolist() == [3, 3] and calls == 0 and torch.equal(before, torch.get_rng_state())


def test_models_that_cannot_be_compiled_say_so():
    with pytest.warns(OfflineRLWarning, match="--compile has no effect"):
        Learner(make_algorithm("ppo", MEMORY), 1, compile=True)


@pytest.mark.parametrize("name", ["ppo", "td3"])
def test_bfloat16_stays_near_float32(name, monkeypatch):
    wide = {key: [32] for key in tiny(name) if key.endswith("hiddens")}
    full, half = (
        weights_after_updates(name, (VECTOR, TORQUE), monkeypatch, 1, bfloat16=on, **wide) for on in (False, True)
    )
    assert 0 < abs(full - half).mean() < 1e-3


def learner_on(device, name, options, observation_space):
    algorithm = make_algorithm(
        name, imitating(name) | (options if can_remember(name) else {}), observation_space, continuous_if_possible(name)
    )
    batch, demos = batch_for(algorithm), demos_for(algorithm.model)
    return Learner(algorithm.to(device), 10, demos), to_tensors(batch, device)


@EVERY_ALGORITHM
@pytest.mark.parametrize("memory", [{}, MEMORY], ids=["plain", "memory"])
def test_an_update_never_reads_from_the_device_or_leaves_it(name, memory):
    """The meta device raises on `.item()`, and on mixing with a tensor that stayed on the CPU."""
    learner, batch = learner_on("meta", name, memory, NESTED)
    for _ in range(2):
        assert all(value.is_meta for value in learner.update(batch).metrics.values())


def fails(*_):
    raise AttributeError("a private part has moved")


def negated(traced, example, scratch):
    return lambda inputs: [-x for x in traced.module()(*inputs, *traced.state)]


@pytest.mark.parametrize(("part", "broken"), [("trace", fails), ("_interpreted", negated)])
def test_a_trace_that_fails_or_differs_is_not_used(part, broken, monkeypatch):
    plain = weights_after_updates("td3", (VECTOR, TORQUE), monkeypatch, 99)
    monkeypatch.setattr(acceleration, part, broken)
    with pytest.warns(OfflineRLWarning, match="cannot be traced") as said:
        assert (weights_after_updates("td3", (VECTOR, TORQUE), monkeypatch, 1) == plain).all()
    assert len(said) == 1


def test_a_users_algorithm_runs_as_written(monkeypatch):
    calls = []

    class Counting(ALGORITHMS["bc"]):
        def losses(self, batch, wanted=()):
            calls.append(batch.count)
            return super().losses(batch, wanted)

    monkeypatch.setitem(ALGORITHMS, "counting", Counting)
    monkeypatch.setattr(acceleration, "CALLS_BEFORE_TRACING", 2)
    offline_rl.train("counting", demos=PENDULUM["demos"], steps=30, out="run", options={"report_interval": 30})
    assert len(calls) == 30


@EVERY_ALGORITHM
@pytest.mark.parametrize("memory", [{}, MEMORY], ids=["plain", "memory"])
def test_the_step_is_one_graph_without_breaks(name, memory):
    """Tracing raises wherever Python would look at a tensor's value."""
    learner, batch = learner_on("cpu", name, memory, VECTOR)
    inputs = (batch, learner.reader.next() if learner.imitation else offline_rl.Batch())

    def step(*tensors):
        return leaves(learner.step.compute(with_leaves(inputs, iter(tensors)), (), measured=True))

    operations = {str(node.target) for node in trace(step, leaves(inputs)).graph.nodes}
    assert "aten.cat.default" in operations and not any("local_scalar" in op or "nonzero" in op for op in operations)


def test_a_trace_that_is_wrong_by_a_thousandth_is_not_used():
    def function(x):
        return x * (1 + x.numpy().max().item() / 1000)  # a trace would keep this number

    accelerator = acceleration.Accelerator(torch.nn.Identity(), declared=True)
    with pytest.warns(OfflineRLWarning, match="differs from that of the plain step"):
        results = [accelerator(function, torch.full((4,), float(size)), None) for size in range(1, 6)]
    assert results[-1].tolist() == pytest.approx([5.025] * 4)
