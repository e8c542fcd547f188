import os
import socket
import sys
import time
from pathlib import Path

import pytest

import offline_rl
from offline_rl import OfflineRLWarning
from offline_rl.runs import trust
from offline_rl.training import side_by_side
from offline_rl.workers import on_ray as ray_workers
from offline_rl.workers.pool import WorkerPool
from tests.cluster import run_on_cluster
from tests.envs import Counter
from tests.helpers import assert_same_dataset, refused, wait_until
from tests.learners import tiny
from tests.runs.test_resume import assert_same_run
from tests.training.test_trainer import without_times
from tests.workers.test_workers import DiesOnce


class NamesItsNode(Counter):
    def step(self, action):
        Path(f"node-{os.environ.get('NODE')}").touch()
        return super().step(action)


def nodes_used():
    paths = sorted(Path().glob("node-*"))
    for path in paths:
        path.unlink()
    return [path.name for path in paths]


def work_on(cluster):
    import ray

    on_ray = {"workers": 2, "ray": cluster.address}
    offline_rl.record(NamesItsNode, episodes=6, out="there.parquet", **on_ray)
    assert nodes_used() == ["node-0", "node-1"]
    offline_rl.record(Counter, episodes=6, out="here.parquet")
    assert_same_dataset(offline_rl.load("there.parquet"), offline_rl.load("here.parquet"))

    arguments = {"env": Counter, "steps": 32, "options": tiny("ppo")}
    here = offline_rl.train("ppo", out="here", workers=2, **arguments)
    assert without_times(offline_rl.train("ppo", out="there", **on_ray, **arguments)) == without_times(here)

    with pytest.warns(OfflineRLWarning, match="being replaced"):
        run = offline_rl.train(
            "ddpg", env=DiesOnce, steps=32, out="ddpg", options=tiny("ddpg"), **on_ray | {"workers": 1}
        )
    assert run.metrics()[-1]["steps"] == 32

    options = tiny("a3c", report_interval=80, evaluation_interval=0)
    options |= {"imitation.use_teacher": True, "imitation.use_rewards": True}  # their trial would step on no node
    trainer = offline_rl.Trainer(
        "a3c", env=NamesItsNode, demos="here.parquet", steps=800, out="a3c", options=options, **on_ray
    )
    with pytest.warns(OfflineRLWarning, match="being replaced"):
        for row in trainer:
            if row["steps"] == 160:
                assert nodes_used() == ["node-0", "node-1"]
                ray_workers._PLACEMENT_SECONDS = 1  # this process is the test's own
                cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)
                # Otherwise the other worker may finish the run before Ray has noticed the loss.
                wait_until(lambda: time.sleep(0.1) or not all(node["Alive"] for node in ray.nodes()))
    assert row["steps"] == 800 and row["worker_restarts"] == 1, row


class Whereabouts:
    def __init__(self, number):
        self.number = number

    def report(self):
        import colorsys  # noqa: F401 - nothing has imported it yet

        return self.number, os.environ["NODE"]

    def close(self):
        pass


def grow(cluster):
    import ray

    for module in ("colorsys", "difflib", "gymnasium"):
        Path(f"{module}.py").write_text("open('ran', 'w').close()")
    sys.path[:] = [path for path in sys.path if path not in ("", str(Path.cwd()))] + [str(Path.cwd())]
    others = WorkerPool(Whereabouts, 2, ray=cluster.address)  # which take both CPUs
    ray_workers._PLACEMENT_SECONDS = 1  # this process is the test's own
    with pytest.warns(OfflineRLWarning, match="shares one"):
        pool = WorkerPool(Whereabouts, 1, ray=cluster.address)
    with others, pool:
        assert pool.call_all("report")[0][0] == 1
        assert not Path("ran").exists()

        def demand():
            from ray.core.generated.autoscaler_pb2 import GetClusterResourceStateReply

            reply = ray._raylet.GcsClient(address=cluster.address).get_cluster_resource_state()
            state = GetClusterResourceStateReply.FromString(reply).cluster_resource_state
            return [(dict(each.request.resources_bundle), each.count) for each in state.pending_resource_requests]

        wait_until(lambda: time.sleep(0.1) or demand() == [({"CPU": 1}, 1)], 30)  # what an autoscaler reads
        cluster.add_node(node_ip_address="127.0.0.1", num_cpus=1, object_store_memory=10**8, env_vars={"NODE": "2"})
        wait_until(lambda: pool.call_all("report") == [(2, "2")], 60)
        assert pool.restarts == 0


class WithoutOurDisk(offline_rl.Model):
    """On a node, it makes every file of the test's folder unreadable and unwritable."""

    def __init__(self, *arguments, folder):
        super().__init__(*arguments)

        def refuse(event, details):
            if event == "open" and isinstance(details[0], str | Path):
                # shutil.rmtree opens a folder by its bare name, relative to the descriptor of its parent.
                if sys._getframe(1).f_code.co_name.startswith("_rmtree"):
                    return
                assert not os.path.abspath(details[0]).startswith(folder), details  # noqa: PTH100

        if "NODE" in os.environ:
            sys.addaudithook(refuse)


def sweep_on(cluster):
    offline_rl.record(Counter, episodes=5, out="demos.parquet")
    options = {"model.fcnet_hiddens": [4], "report_interval": 2, "model.custom_model": WithoutOurDisk}
    options["model.custom_model_config"] = {"folder": str(Path.cwd())}
    task = {"demos": "demos.parquet", "env": Counter, "sweep": {"lr": [0.1, 0.2]}}
    task["options"] = options | {"evaluation_interval": 2, "evaluation_duration": 2}
    task["init"] = offline_rl.train("bc", demos="demos.parquet", steps=1, out="start", options=options)
    on_ray = []

    def look(row):
        on_ray.append(sys.modules["ray"].is_initialized())
        assert offline_rl.Run(row["run"]).metrics()[-1]["steps"] == row["steps"]

    offline_rl.train("bc", steps=2, out="there", ray=cluster.address, on_row=look, **task)
    there = offline_rl.train("bc", steps=4, out="there", resume=True, on_row=look, sweep={"lr": [0.3]})
    assert on_ray == [True] * 9, on_ray  # each of three runs has rows at the steps 0, 2 and 4
    side_by_side.usable_cores = lambda: 1  # this process is the test's own
    offline_rl.train("bc", steps=2, out="here", **task)
    here = offline_rl.train("bc", steps=4, out="here", resume=True, sweep={"lr": [0.3]})
    assert len(there.runs) == 3
    for ours, theirs in zip(here.runs, there.runs):
        assert_same_run(ours, theirs)


def test_a_sweeps_runs_need_no_shared_disk_and_resume_on_the_same_cluster():
    run_on_cluster(sweep_on)


def test_workers_import_as_their_parent_does_ask_for_a_cpu_that_they_lack_and_move_to_it():
    run_on_cluster(grow)


def test_workers_run_on_two_nodes_and_a_lost_actor_or_node_is_replaced():
    run_on_cluster(work_on)


def test_a_run_remembers_its_cluster_but_no_token_and_only_for_its_maker(monkeypatch, tmp_path):
    joined = []
    monkeypatch.setattr(ray_workers, "check_address", joined.append)
    task = {"env": "CartPole-v1", "steps": 8, "options": tiny("ppo")}

    def resumed(**further):
        return offline_rl.Trainer("ppo", steps=16, out="run", resume=True, **further).plan.ray

    def pretend_it_ran_on(address):
        config = offline_rl.Trainer("ppo", out="other", ray=address, **task)._config_text
        trust.remember(config)
        Path("run/config.toml").write_text(config)
        return config

    offline_rl.train("ppo", out="run", **task)
    assert "hunter2" not in pretend_it_ran_on("ray://me:hunter2@127.0.0.1:1")
    with pytest.warns(OfflineRLWarning, match="not stored"):
        assert resumed() is None
    pretend_it_ran_on("127.0.0.1:1")
    assert (resumed(), resumed(ray="none"), resumed(workers=0)) == ("127.0.0.1:1", None, None)

    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "someone else"))
    joined.clear()
    with pytest.warns(OfflineRLWarning, match="you did not make it"):
        assert resumed() is None and not joined
    assert resumed(trust=True) == "127.0.0.1:1"


def test_an_address_without_a_cluster_is_refused_and_none_is_started():
    arguments = ["train", "ppo", "--env", "CartPole-v1", "--steps", 10, "--out", "run", "--ray"]
    for address in ("local", ""):
        assert "is not the address of a cluster" in refused(*arguments, address)
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        assert "Nothing answers" in refused(*arguments, f"127.0.0.1:{ours.getsockname()[1]}")
    assert not Path("run").exists()
