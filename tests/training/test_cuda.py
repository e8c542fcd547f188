"""On a real GPU. `make gpu` runs these, and then the GPU benchmark."""

import functools
import json
import os

import pytest
import torch

import offline_rl
from offline_rl.algorithms import ALGORITHMS
from offline_rl.readers import tensors
from offline_rl.training import acceleration
from tests.envs import Spaces
from tests.helpers import process
from tests.learning import TORQUE, VECTOR, tiny
from tests.training.test_acceleration import PENDULUM, learner_on
from tests.training.test_conformance import MEMORY, NESTED

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.parametrize("name", ALGORITHMS),
]


@pytest.mark.parametrize("options", [{}, MEMORY, {"bfloat16": True}], ids=["plain", "memory", "bfloat16"])
def test_trains_on_nested_observations_and_acts(name, options):
    env = functools.partial(Spaces, NESTED, TORQUE)
    offline_rl.record(env, episodes=4, out="demos.parquet")
    arguments = {"env": env, "demos": "demos.parquet", "workers": 0, "options": tiny(name, **options)}
    run = offline_rl.train(name, steps=600, out="run", device="cuda", **arguments)
    assert TORQUE.contains(run.load_policy()(NESTED.sample()))


def test_an_update_does_not_wait_for_the_device(name):
    learner, batch = learner_on("cuda", name, {}, VECTOR)
    learner.update(batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert all(value.is_cuda for value in learner.update(batch).metrics.values())
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.filterwarnings("error::offline_rl.OfflineRLWarning")
def test_a_cuda_graph_gives_the_gradients_of_the_plain_step(name, monkeypatch):
    learner, batch = learner_on("cuda", name, {}, VECTOR)
    learner.imitation, learner.accelerator = None, acceleration.Accelerator(compile=True)
    monkeypatch.setattr(acceleration, "CALLS_BEFORE_TRACING", 1)
    plain, _, replayed = (learner.gradients(batch).gradients for _ in range(3))
    group = "policy" if name in ("td3", "td3bc") else None  # their critics' targets are random
    for key in [group] if group else plain if name != "cql" else ():
        torch.testing.assert_close(replayed[key], plain[key], atol=1e-3, rtol=1e-2)
    assert learner.accelerator.compile and all(gradient.isfinite().all() for gradient in replayed.values())


def test_steps_that_stay_on_the_host_train_the_same_policy(name, monkeypatch):
    def action(out):
        run = offline_rl.train(name, **PENDULUM, steps=32, out=out, device="cuda", workers=0, options=tiny(name))
        return run.load_policy("last")([1.0, 0.0, 0.0])

    held = action("held")
    monkeypatch.setattr(tensors, "spare_bytes", lambda device: 0)
    assert action("streamed") == pytest.approx(held, abs=1e-4)


def test_a_run_from_a_gpu_loads_without_one(name):
    offline_rl.train(name, **PENDULUM, steps=32, out="run", device="cuda", options=tiny(name))
    done = process("evaluate", "run", "--episodes", 1, "--json", env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert json.loads(done.stdout)["return_mean"] < 0
