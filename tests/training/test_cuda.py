"""Whole runs on a GPU: a real one where there is one, and otherwise the pretend one. `make gpu` insists on the real."""

import contextlib
import functools
import json
import os

import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper

import offline_rl
from examples.autoencoder_loss import AutoencoderModel
from examples.gru import GRU
from examples.mirroring import MirroringTD3
from examples.torch_cartpole import TorchCartPole
from offline_rl import OfflineRLError
from offline_rl.acting.collector import Collector
from offline_rl.algorithms import ALGORITHMS
from offline_rl.core.batch import leaves, tree_map
from offline_rl.readers import tensors
from offline_rl.tracing import acceleration
from tests.envs import Spaces
from tests.goal_envs import Tolled
from tests.helpers import cli_json, process
from tests.learners import TORQUE, VECTOR, can_remember, continuous_if_possible, flat, tiny
from tests.learning.test_acceleration import learner_on
from tests.pretend_gpu import pretend_gpus
from tests.runs.test_resume import assert_same_run, stop_after
from tests.training.test_conformance import MEMORY, NESTED

IS_REAL = torch.cuda.is_available()
EVERY_ALGORITHM = pytest.mark.parametrize("name", ALGORITHMS)
needs_real = pytest.mark.skipif(not IS_REAL, reason="cannot be pretended")
needs_two = pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs")
pytestmark = pytest.mark.filterwarnings("error:.*contiguous chunk")


@pytest.fixture(autouse=True)
def _gpu():
    with contextlib.nullcontext() if IS_REAL else pretend_gpus():
        yield


@pytest.mark.parametrize(("algorithm", "env"), [(MirroringTD3, "Pendulum-v1"), ("td3", Tolled)])
def test_a_batch_transform_and_hindsight_run_on_the_gpu_and_resume(algorithm, env):
    options = {"n_step": 2, "train_batch_size": 8, "num_steps_sampled_before_learning_starts": 5}
    for steps in (8, 12):
        arguments = {"env": env, "device": "cuda", "options": options | {"evaluation_interval": 0}, "resume": True}
        run = offline_rl.train(algorithm, steps=steps, out="run", **arguments)
    assert run.metrics()[-1]["updates"] == 7


def plain_env():
    return Spaces(VECTOR, TORQUE)


def task(name, observation_space=VECTOR, **options):
    """The arguments of a run with two rows after its start."""
    env = functools.partial(Spaces, observation_space, continuous_if_possible(name))
    offline_rl.record(env, episodes=4, out="demos.parquet", overwrite=True)
    is_online = "imitation.weight" in ALGORITHMS[name].Config.dotted_keys()
    steps = 32 if is_online else 4
    options = tiny(name, report_interval=steps // 2, **{"imitation.clone_updates": 2} if is_online else {}) | options
    return {"env": env, "demos": "demos.parquet", "steps": steps, "workers": 0, "options": options}


def assert_actor_learned(run, device="cuda"):
    before, after = (dict(run.load_model(steps).actor.named_parameters()) for steps in run.checkpoints()[-2:])
    assert run.settings["device"] == device
    assert before and not [name for name in before if torch.equal(before[name], after[name])]


def test_what_cuda_refuses_is_refused():
    gpu, lstm = torch.ones(1, 2, device="cuda"), torch.nn.LSTM(2, 2).cuda().eval()
    assert (gpu * torch.tensor(2.0)).is_cuda and gpu.cpu().numpy().sum() == 2
    for call in (lambda: gpu + torch.ones(2), gpu.numpy, lambda: lstm(gpu)[0].sum().backward()):
        with pytest.raises((RuntimeError, TypeError)):
            call()


@EVERY_ALGORITHM
@pytest.mark.parametrize("options", [{}, MEMORY], ids=["plain", "memory"])
def test_trains_on_nested_observations_and_acts(name, options):
    options = (options if can_remember(name) else {}) | {"model.random_shift": 0.2}
    seen = NESTED
    if name == "world":  # which takes no pictures
        seen, options = NESTED["more"], {}
    run = offline_rl.train(name, out="run", device="cuda", **task(name, seen, **options))
    assert_actor_learned(run)
    assert continuous_if_possible(name).contains(run.load_policy()(seen.sample()))


@EVERY_ALGORITHM
@pytest.mark.filterwarnings("error:The update cannot be traced")
def test_a_traced_run_on_steps_that_stay_on_the_host_trains_the_same_policy(name, monkeypatch):
    plain = offline_rl.train(name, out="plain", device="cuda", **task(name))
    monkeypatch.setattr(tensors, "spare_bytes", lambda device: 0)
    monkeypatch.setattr(acceleration, "CALLS_BEFORE_TRACING", 3)
    other = offline_rl.train(name, out="other", device="cuda", **task(name))
    np.testing.assert_allclose(*(flat(run.load_model("last").parameters()) for run in (plain, other)), atol=1e-4)


@pytest.mark.parametrize("name", ["ppo", "a3c", "ddpg"])
def test_the_command_trains_a_custom_loss_with_demonstrations(name):
    options = task(name)["options"] | {"model.custom_model": f"{AutoencoderModel.__module__}:AutoencoderModel"}
    options["imitation.weight"] = 0.5
    assignments = [part for key, value in options.items() for part in ("--set", f"{key}={json.dumps(value)}")]
    where = ["--env", f"{__name__}:plain_env", "--demos", "demos.parquet", "--out", "run", "--device", "cuda"]
    last = cli_json("train", name, *where, "--steps", 32, "--workers", int(name == "a3c"), *assignments)["last"]
    assert last["loss/reconstruction"] > 0 and "model/imitation_loss" in last
    assert_actor_learned(offline_rl.Run("run"))


class FlatteningGRU(GRU):
    def forward_rnn(self, inputs, state, seq_lens):
        self.gru.flatten_parameters()
        return super().forward_rnn(inputs, state, seq_lens)


class FrozenGRU(GRU):
    def __init__(self, input_size):
        super().__init__(input_size, 4)
        self.requires_grad_(False)


@pytest.mark.parametrize("name", ["ppo", "a3c", "td3"])
@pytest.mark.parametrize("memory", [GRU, FlatteningGRU])
def test_a_users_recurrent_network_learns(name, memory):
    assert_actor_learned(
        offline_rl.train(name, out="run", device="cuda", **task(name, **{"model.custom_model": memory}))
    )


def test_gradients_pass_through_a_frozen_recurrent_network():
    run = offline_rl.train("bc", out="run", device="cuda", **task("bc", **{"model.custom_model": FrozenGRU}))
    assert (np.subtract(*(flat(run.load_model(steps).actor.encoder.parameters()) for steps in (2, 4))) != 0).any()


@needs_two
def test_a_run_on_the_second_gpu_resumes_there_with_its_random_numbers():
    arguments = task("bc", observation_noise=0.5)
    calm = offline_rl.train("bc", out="calm", device="cuda:1", **arguments)
    stop_after(1, "bc", out="run", device="cuda:1", **arguments)
    torch.manual_seed(99)
    resumed = offline_rl.train("bc", out="run", steps=4, resume=True)
    assert_actor_learned(resumed, "cuda:1")
    assert_same_run(resumed, calm)
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("device", ["cuda:99", "cuda:", "cuda:one", "cuda:-1", "gpu"])
def test_a_gpu_that_is_not_there_is_refused(device):
    with pytest.raises(OfflineRLError, match=device):
        offline_rl.Trainer("bc", out="run", device=device, **task("bc"))


def test_a_run_from_a_gpu_acts_and_resumes_without_one():
    offline_rl.train("td3", out="run", device="cuda", **task("td3") | {"env": plain_env})
    without = {"env": os.environ | {"CUDA_VISIBLE_DEVICES": ""}}
    done = process("train", "td3", "--out", "run", "--steps", 40, "--resume", "--json", **without)
    assert json.loads(done.stdout)["last"]["evaluation/return_mean"] > 0 and "this machine lacks" in done.stderr


@needs_real
@EVERY_ALGORITHM
def test_bfloat16_trains(name):
    assert_actor_learned(
        offline_rl.train(name, out="run", device="cuda", **task(name, bfloat16=True, **{"model.fcnet_hiddens": [32]}))
    )


@needs_real
@EVERY_ALGORITHM
def test_an_update_does_not_wait_for_the_device(name):
    learner, batch = learner_on("cuda", name, {}, VECTOR)
    learner.update(batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert all(value.is_cuda for value in learner.update(batch).metrics.values())
    finally:
        torch.cuda.set_sync_debug_mode("default")


@needs_real
@EVERY_ALGORITHM
@pytest.mark.filterwarnings("error::offline_rl.OfflineRLWarning")
def test_a_cuda_graph_on_the_last_gpu_passes_its_comparison_with_the_plain_step(name, monkeypatch):
    learner, batch = learner_on(f"cuda:{torch.cuda.device_count() - 1}", name, {}, VECTOR)
    learner.accelerator = learner.step.accelerator = acceleration.Accelerator(
        learner.algorithm, compile=True, patience=1
    )
    monkeypatch.setattr(acceleration, "CALLS_BEFORE_TRACING", 1)
    *_, replayed = (learner.gradients(batch).gradients for _ in range(3))
    assert learner.accelerator.compile and all(gradient.isfinite().all() for gradient in replayed.values())


class OnGPU(VectorWrapper):
    """A simulator that takes and gives tensors there."""

    def __init__(self, plain, mode):
        super().__init__(SyncVectorEnv([plain] * 3, autoreset_mode=mode))

    def reset(self, seed=None, options=None):
        obs, _ = self.env.reset(seed=seed, options=options and tensors.to_numpy(options))
        return tensors.to_tensors(obs, "cuda"), {}

    def step(self, actions):
        assert all(leaf.is_cuda for leaf in leaves(actions))
        *outcome, info = self.env.step(tensors.to_numpy(actions))
        if "final_obs" in info:
            finals = [x if x is None else tree_map(np.asarray, x) for x in info["final_obs"]]
            info = {"final_obs": [x if x is None else tensors.to_tensors(x, "cuda") for x in finals]}
        return *tensors.to_tensors(tuple(outcome), "cuda"), info


@pytest.fixture
def collected(monkeypatch):
    """The batches that collectors gave."""
    batches, collect = [], Collector.collect
    monkeypatch.setattr(Collector, "collect", lambda *x: batches.append(collect(*x)) or batches[-1])
    return batches


@pytest.mark.parametrize(
    ("name", "mode", "seen", "options"),
    [
        ("ppo", AutoresetMode.NEXT_STEP, NESTED, MEMORY | {"model.random_shift": 0.2}),
        ("a3c", AutoresetMode.DISABLED, VECTOR, {}),
        ("ddpg", AutoresetMode.SAME_STEP, VECTOR, {"exploration_config.type": "ornstein_uhlenbeck"}),
        ("td3", AutoresetMode.NEXT_STEP, VECTOR, MEMORY),
        ("sac", AutoresetMode.SAME_STEP, NESTED, {}),
        ("dqn", AutoresetMode.DISABLED, NESTED, MEMORY),
    ],
)
def test_a_vector_environments_tensors_stay_on_the_gpu(name, mode, seen, options, collected):
    arguments = task(name, seen, **options, num_envs=3)
    env = functools.partial(OnGPU, arguments.pop("env"), mode)
    assert_actor_learned(offline_rl.train(name, env=env, out="run", **arguments), "cuda:0")
    assert all(leaf.is_cuda for batch in collected for leaf in leaves(batch.select("obs", "actions", "new_obs")))


@pytest.mark.parametrize(("name", "device"), [("ppo", "cuda"), ("dqn", "cuda"), ("ppo", "cpu")])
def test_a_simulator_on_the_gpu_is_learned_from_scratch_resumed_evaluated_and_recorded(name, device, collected):
    where = {"env": TorchCartPole, "env_args": {"num_envs": 2, "device": "cuda"}}
    for steps in (16, 32):
        offline_rl.train(name, steps=steps, out="run", device=device, options=tiny(name), resume=True, **where)
    assert {torch.is_tensor(batch["obs"]) for batch in collected} == {device == "cuda"}
    assert len(offline_rl.evaluate("run", episodes=3).returns) == 3
    assert offline_rl.record(policy="run", episodes=3, out="played.parquet", **where)["episodes"] == 3


def test_hindsight_takes_a_simulators_tensors_to_the_host(collected):
    env, options = functools.partial(OnGPU, Tolled, AutoresetMode.NEXT_STEP), tiny("td3", num_envs=3)
    run = offline_rl.train("td3", env=env, steps=32, out="run", options=options)
    assert run.settings["recipe"] == "goals" and isinstance(collected[0]["actions"], np.ndarray)
