"""Two processes under torchrun, with gloo on loopback. This file is also the script that they run."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import offline_rl
from offline_rl.core.batch import tree_map
from offline_rl.learning.learner import Learner
from offline_rl.learning.replicas import ALONE, Replicas
from offline_rl.runs import tensor_files
from offline_rl.training.loops import make_loop
from tests.helpers import ROOT
from tests.learners import batch_for, demos_for, make_algorithm, tiny

DEMOS = ROOT / "datasets/pendulum-noisy.parquet"
MEMORY = {"model.use_lstm": True, "model.lstm_cell_size": 4, "model.max_seq_len": 3}
# Without the noise in the losses, which each process draws for itself.
CASES = {
    "ppo": ("ppo", {"imitation.weight": 1}),
    "ppo-memory": ("ppo", MEMORY),
    "ddpg": ("ddpg", {"imitation.weight": 1}),
    "td3": ("td3", {"target_noise": 0}),
    "bc": ("bc", {}),
    "marwil": ("marwil", MEMORY),
    "td3bc": ("td3bc", {"target_noise": 0}),
    "iql": ("iql", {}),
    "cql": ("cql", {}),
}


def updates(case, replicas):
    """Three updates on one batch, whose rows do not divide evenly."""
    algorithm = make_algorithm(*CASES[case])
    batch, demos = batch_for(algorithm), demos_for(algorithm.model)
    batch = batch.rows(slice(batch.count - 1 + batch.count % 2))
    learner = Learner(algorithm, 100, demos if "imitation.weight" in CASES[case][1] else None, replicas=replicas)
    results = [learner.update(batch)._asdict() for _ in range(3)]
    results = tree_map(lambda x: torch.zeros(()) if x is None else torch.as_tensor(x), tuple(results))
    return {"updates": results, "weights": dict(algorithm.state_dict())}


def as_a_member():
    replicas = Replicas.from_environment()
    replicas.assemble(torch.device("cpu"))
    found = {case: updates(case, replicas) for case in CASES}
    loop = make_loop(offline_rl.Trainer("ddpg", env="Pendulum-v1", steps=64, out="none", options=tiny("ddpg"))._plan)
    while loop.remaining:
        loop.iterate()
    found["replay"] = loop.replay.state_dict() | {"weights": loop.weights()}
    tensor_files.save(Path(f"member-{replicas.rank}"), found)
    for name in ("ppo", "td3", "iql"):
        arguments = {"env": "Pendulum-v1", "demos": DEMOS, "out": name, "options": tiny(name)}
        offline_rl.train(name, steps=32, **arguments)
        offline_rl.train(name, steps=64, resume=True, **arguments)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("replicas")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    subprocess.run(
        [*torchrun, f"--master-port={port}", "-m", __name__], cwd=folder, env=environment, check=True, timeout=300
    )
    return folder


@pytest.mark.parametrize("case", CASES)
def test_the_update_equals_one_processs_on_the_joined_batch(folder, case):
    first, second = (tensor_files.load(folder / f"member-{rank}")[case] for rank in (0, 1))
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)
    torch.testing.assert_close(first, updates(case, ALONE), rtol=1e-4, atol=2e-5)


def test_members_collect_their_own_steps_and_every_td_error_reaches_every_replay(folder):
    first, second = (tensor_files.load(folder / f"member-{rank}")["replay"] for rank in (0, 1))
    for key in ("columns", "priorities", "weights"):
        torch.testing.assert_close(first[key], second[key], rtol=0, atol=0)
    assert len({tuple(obs) for obs in first["columns"]["obs"].tolist()}) == 64
    assert len(set(first["priorities"].tolist())) > 32


@pytest.mark.parametrize("name", ["ppo", "td3", "iql"])
def test_one_member_writes_the_run_which_resumes(folder, name):
    assert [row["steps"] for row in offline_rl.Run(folder / name).metrics()][-2:] == [32, 64]


def test_members_outwait_a_long_evaluation(monkeypatch):
    given = {}
    monkeypatch.setattr(torch.distributed, "init_process_group", lambda _, timeout: given.update(days=timeout.days))
    monkeypatch.setattr(Replicas, "gather", lambda *_: None)
    Replicas(size=2).assemble(torch.device("cpu"))
    assert given["days"] >= 1


if __name__ == "__main__":
    as_a_member()
