"""Training touches only what is provably a run's, and removes the old only once the new exists."""

import functools
import itertools
import shutil
import tomllib
import tracemalloc
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import tomli_w

import offline_rl
from offline_rl import OfflineRLError, Run, Trainer
from offline_rl.runs import tensor_files
from tests.helpers import cli, cli_json, process
from tests.learners import tiny
from tests.runs.test_resume import DEMOS, assert_same_run

CLONING = {"demos": DEMOS, "options": {"model.fcnet_hiddens": [4], "report_interval": 2}}


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("flag", ["overwrite", "resume"])
@pytest.mark.parametrize("config", ["another program's", "copied from a run"])
def test_a_folder_that_only_looks_like_a_run_is_left_alone(flag, config):
    Path("thesis/checkpoints").mkdir(parents=True)
    Path("thesis/metrics.jsonl").write_text('{"epoch": 1}\n')
    Path("thesis/config.toml").write_text("[run]\nformat_version = 1\n")
    if config == "copied from a run":
        shutil.copy(offline_rl.train("bc", steps=2, out="run", **CLONING).path / "config.toml", "thesis")
    before = contents("thesis")
    with pytest.raises(OfflineRLError, match="not a run"):
        offline_rl.train("bc", steps=2, out="thesis", **CLONING, **{flag: True})
    assert contents("thesis") == before


def test_what_a_user_put_into_a_run_outlives_it():
    offline_rl.train("bc", steps=6, out="run", **CLONING)
    theirs = [Path("run", name) for name in ("notes.md", "checkpoints/best-step-2.safetensors", "tensorboard/mine/a")]
    for path in theirs:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    assert offline_rl.train("bc", steps=2, out="run", overwrite=True, **CLONING).checkpoints() == [2]
    assert all(path.read_text() == "mine" for path in theirs)


def test_the_old_run_stays_whole_when_the_new_one_cannot_be_saved(monkeypatch):
    offline_rl.train("bc", steps=4, out="run", **CLONING)
    before, save = contents("run"), tensor_files.save
    monkeypatch.setattr(
        tensor_files, "save", lambda path, *rest: save(path if "step" in path.name else Path("/dev/null/x"), *rest)
    )
    with pytest.raises(OSError):
        offline_rl.train("bc", steps=2, out="run", seed=1, overwrite=True, **CLONING)
    assert contents("run") == before


@pytest.mark.parametrize("moves", range(4))
def test_a_replacement_that_is_cut_short_is_finished_by_resuming(moves, monkeypatch):
    offline_rl.train("bc", steps=6, out="run", **CLONING)
    calls, move = itertools.count(), shutil.move
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(shutil, "move", lambda *paths: 1 / (moves - next(calls)) and move(*paths))
        offline_rl.train("bc", steps=4, out="run", seed=1, overwrite=True, **CLONING)
    resumed = offline_rl.train("bc", steps=4, out="run", resume=True)
    assert_same_run(resumed, offline_rl.train("bc", steps=4, out="calm", seed=1, **CLONING))
    assert resumed.checkpoints() == [2, 4]


def test_checkpoints_without_their_state_are_not_started_over():
    offline_rl.train("bc", steps=2, out="run", **CLONING)
    Path("run/state.safetensors").unlink()
    Path("run/metrics.jsonl").unlink()
    with pytest.raises(OfflineRLError, match="--init"):
        offline_rl.train("bc", steps=4, out="run", resume=True)


@pytest.mark.parametrize("flags", [{}, {"resume": True}, {"overwrite": True}], ids=str)
def test_a_further_loop_over_a_trainer_goes_on(flags):
    trainer = Trainer("bc", steps=6, out="run", **CLONING, **flags)
    assert [next(iter(trainer))["steps"] for _ in range(3)] == [2, 4, 6] and not list(trainer)
    assert_same_run(trainer.run, offline_rl.train("bc", steps=6, out="calm", **CLONING))


def test_a_trainer_that_waited_goes_on_from_what_was_saved_meanwhile():
    offline_rl.train("bc", steps=2, out="run", **CLONING)
    waiting = Trainer("bc", steps=8, out="run", resume=True)
    offline_rl.train("bc", steps=6, out="run", resume=True)
    assert [row["steps"] for row in waiting] == [8]


def test_saving_does_not_copy_large_arrays_and_takes_shared_ones():
    large = np.ones(2**21)
    tracemalloc.start()
    tensor_files.save(Path("state"), {"a": large})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.1 * large.nbytes
    tensor_files.save(Path("state"), [large, large[:2], large[1:3], large[:: -(2**20)], np.float32(2).reshape(())])
    assert [x.sum() for x in tensor_files.load(Path("state"))] == [2**21, 2, 2, 2, 2]


def lone_done():
    """Pendulum's episodes, whose time limit only the environment tells from a termination."""
    steps = offline_rl.load(DEMOS).select([0, 1])
    np.savez("log.npz", done=steps["truncateds"], **steps.batch.select("obs", "actions", "rewards", "new_obs"))
    return "log.npz"


def test_paths_streams_and_the_command_read_demonstrations_alike():
    arguments = {"env": "Pendulum-v1", "steps": 1, "options": {"evaluation_interval": 0}}
    cli_json(
        "train",
        "iql",
        "--env",
        "Pendulum-v1",
        "--demos",
        lone_done(),
        "--steps",
        1,
        "--out",
        "0",
        "--set",
        "evaluation_interval=0",
    )
    for out, demos in enumerate(("log.npz", [Path("log.npz")], offline_rl.stream("log.npz")), 1):
        assert_same_run(offline_rl.train("iql", demos=demos, out=str(out), **arguments), Run("0"))


def test_resuming_reads_the_demonstrations_as_before_wherever_they_are():
    Path("a.csv").write_text("p,q,key\n" + "".join(f"{i},{i % 2},{i % 3}\n" for i in range(12)))
    reading = ["--map", "obs=q,p", "--map", "actions=key", "--horizon", 4]
    cli_json("train", "bc", "--demos", "a.csv", *reading, "--steps", 1, "--out", "run")
    cli_json("convert", "a.csv", "a.parquet", *reading)
    shutil.copy("a.csv", "b.csv")
    for steps, demos in enumerate(([], ["--demos", "b.csv"], ["--demos", "a.parquet"], []), 2):
        assert cli_json("train", "bc", *demos, "--steps", steps, "--out", "run", "--resume")["steps"] == steps


@pytest.mark.filterwarnings("ignore::offline_rl.OfflineRLWarning")
def test_an_older_run_that_read_its_demonstrations_without_the_environment_resumes():
    options = {"evaluation_interval": 0}
    offline_rl.train("iql", env="Pendulum-v1", demos=offline_rl.load(lone_done()), steps=1, out="run", options=options)
    config = tomllib.loads(Path("run/config.toml").read_text().replace("(in memory)", "log.npz"))
    del config["run"]["demos_reading"]
    Path("run/config.toml").write_text(tomli_w.dumps(config))
    for steps in (2, 3):
        assert offline_rl.train("iql", steps=steps, out="run", resume=True).checkpoints()[-1] == steps


class Maker:
    def __init__(self, g):
        self.g = g

    def make(self):
        return gymnasium.make("Pendulum-v1", g=self.g, max_episode_steps=3)


@pytest.mark.filterwarnings("error:The function that makes")
@pytest.mark.parametrize(
    "under",
    [
        lambda g: functools.partial(gymnasium.make, "Pendulum-v1", g=g, max_episode_steps=3),
        lambda g: lambda: Maker(g).make(),
        lambda g: Maker(g).make,
    ],
    ids=["partial", "lambda", "method"],
)
def test_resuming_notices_an_environment_with_other_arguments(under):
    offline_rl.train("td3", env=under(10), steps=8, out="run", options=tiny("td3"))
    offline_rl.train("td3", env=under(10), steps=16, out="run", resume=True)
    with pytest.raises(OfflineRLError, match="other arguments"):
        offline_rl.train("td3", env=under(3), steps=24, out="run", resume=True)


def test_another_process_asks_for_the_environment_that_had_no_name():
    offline_rl.train("td3", env=Maker(3).make, steps=8, out="run", options=tiny("td3"))
    assert "with --env" in process("evaluate", "run").stderr


def test_a_repeated_flag_is_pointed_out():
    done = cli(
        "train",
        "bc",
        "--demos",
        DEMOS,
        *["--steps", 9, "--steps", 1],
        "--set",
        "lr=1",
        "--set",
        "lr=0.1",
        "--out",
        "run",
    )
    assert done.exit_code == 0 and "--steps is given more than once" in done.stderr and "--set lr is" in done.stderr


@pytest.mark.parametrize(
    "command", ["evaluate {}", "evaluate run {}", "train ppo --env CartPole-v1 --steps 1 --out {}"]
)
def test_an_address_where_a_folder_belongs_keeps_its_secret(command):
    done = cli(*command.format("nowhere://key:hush/hush@bucket/run").split())
    assert done.exit_code and "hush" not in done.output and not list(Path().iterdir())
