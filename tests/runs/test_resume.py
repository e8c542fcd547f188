import itertools
import json
import random
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

import offline_rl
from examples.beta_policy import BetaPPO
from examples.custom_loss import ImitatingModel
from offline_rl import Model, OfflineRLError, Run
from offline_rl.algorithms import ALGORITHMS
from offline_rl.runs import tensor_files
from offline_rl.training.loops import make_loop
from tests.envs import Counter
from tests.helpers import COMMAND, ROOT, assert_same, cli_json, refused, wait_until
from tests.learners import sample_task, tiny
from tests.processes import kill_soon
from tests.training.test_trainer import without_times
from tests.workers.test_workers import default_interrupt

pytestmark = pytest.mark.filterwarnings("ignore:The option .evaluation_duration. has no effect")
DEMOS = ROOT / "datasets/pendulum-noisy.parquet"
ONLINE, OFFLINE = ["ppo", "a3c", "ddpg", "td3", "sac"], ["bc", "flow", "marwil", "td3bc", "iql", "cql"]


def stop_after(rows, algorithm, **arguments):
    trainer = iter(offline_rl.Trainer(algorithm, **arguments))
    list(itertools.islice(trainer, rows))
    trainer.close()


def assert_same_run(ours, theirs):
    assert without_times(ours) == without_times(theirs)
    torch.testing.assert_close(ours.weights("last"), theirs.weights("last"), rtol=0, atol=0)


def interrupting(at, number=signal.SIGINT):
    """A `progress` that sends a signal to this process after some steps."""
    calls = itertools.count(1)
    return lambda steps: signal.raise_signal(number) if next(calls) == at else None


MEMORY = {"model.use_lstm": True, "model.lstm_cell_size": 4, "model.max_seq_len": 3}
OWN_READER = {"model.custom_model": ImitatingModel, "model.custom_model_config.input_files": str(DEMOS)}


@pytest.mark.parametrize(
    ("name", "options", "reading"),
    [
        *((name, {}, {}) for name in OFFLINE),
        ("marwil", MEMORY, {}),
        ("bc", OWN_READER, {}),
        ("iql", {}, {"limits": {"memory_bytes": 20_000}}),
    ],
    ids=[*OFFLINE, "memory", "own-reader", "streamed"],
)
def test_a_resumed_offline_run_equals_the_uninterrupted_one_bit_for_bit(name, options, reading):
    options = tiny(name, report_interval=20, evaluation_interval=0, **options)
    arguments = {"demos": offline_rl.stream(DEMOS, **reading), "steps": 80, "seed": 3, "options": options}
    calm = offline_rl.train(name, out="calm", **arguments)
    stop_after(1, name, out="run", **arguments)
    with pytest.raises(KeyboardInterrupt):  # between two rows
        offline_rl.train(name, out="run", resume=True, progress=interrupting(8), **arguments)
    assert Run("run").checkpoints() == [20, 27]
    assert_same_run(offline_rl.train(name, out="run", resume=True, **arguments), calm)
    assert Run("run").checkpoints() == [20, 40, 60, 80]


@pytest.mark.parametrize("name", ONLINE)
def test_an_online_run_gets_all_its_state_back_and_does_not_clone_again(name, caplog):
    options = tiny(name, report_interval=16, **{"imitation.weight": [[0, 1], [64, 0]]})
    arguments = {"env": "Pendulum-v1", "demos": DEMOS, "steps": 64, "workers": 0, "options": options}
    calm = offline_rl.train(name, out="calm", **arguments)
    stop_after(3, name, out="run", **arguments)
    saved = tensor_files.load(Path("run/state.safetensors"))["loop"]
    loop = make_loop(offline_rl.Trainer(name, out="run", resume=True, **arguments)._plan)
    loop.load_state_dict(saved)
    tensor_files.save(Path("again"), loop.state_dict())
    tensor_files.save(Path("before"), saved)
    assert Path("again").read_bytes() == Path("before").read_bytes()

    caplog.clear()
    with caplog.at_level("INFO"):
        run = offline_rl.train(name, out="run", resume=True, **arguments)
    assert "Resuming from step 32" in caplog.text and "Cloning" not in caplog.text
    for key in ("steps", "cur_lr", "imitation_weight", "replay_size", "exploration_scale"):
        assert [row.get(key) for row in run.metrics()] == [row.get(key) for row in calm.metrics()], key


def test_the_random_warm_up_is_not_repeated_and_the_replay_is_kept():
    options = tiny("td3", num_steps_sampled_before_learning_starts=16, **{"exploration_config.random_timesteps": 16})
    options |= {"exploration_config.stddev": 0, "actor_lr": 1e-12}
    offline_rl.train("td3", env=Counter, steps=24, out="run", options=options)
    before = tensor_files.load(Path("run/state.safetensors"))["loop"]["replay"]
    run = offline_rl.train("td3", steps=48, out="run", resume=True)
    assert [(row["steps"], row["updates"], row["replay_size"]) for row in run.metrics()] == [(24, 8, 24), (48, 32, 48)]
    after = tensor_files.load(Path("run/state.safetensors"))["loop"]["replay"]
    old, new = (np.asarray(replay["columns"]["actions"]).ravel() for replay in (before, after))
    assert_same(new[:24], old[:24])
    assert len(set(new[:16])) == 16
    assert new[24:48] == pytest.approx(np.tile(new[20:24], 6), abs=1e-6)  # one action for each observation


def test_what_was_learned_stays():
    options = {"train_batch_size": 400, "sgd_minibatch_size": 100, "evaluation_interval": 0, "lr": 3e-3}
    offline_rl.train("ppo", env="CartPole-v1", steps=6000, out="run", options=options)
    result = cli_json("train", "ppo", "--steps", 6400, "--out", "run", "--resume")
    assert result["steps"] == 6400 and offline_rl.evaluate("run", episodes=5).return_mean > 100


def test_a_users_policy_resumes_with_its_own_state():
    arguments = {"env": "Pendulum-v1", "steps": 48, "options": {"train_batch_size": 16, "evaluation_interval": 0}}
    stop_after(2, BetaPPO, out="run", **arguments)
    offline_rl.train(BetaPPO, out="run", resume=True, **arguments)
    state = tensor_files.load(Path("run/state.safetensors"))["loop"]["policy_state"]
    assert state["entropy_coeff"] == pytest.approx(1e-3 * 0.99**3)


def train_on_and_on(name, steps):
    options = tiny(name, report_interval=16, evaluation_interval=0)
    if name in ONLINE:
        options["imitation.clone_updates"] = 2
    arguments = {"env": "Pendulum-v1", "demos": DEMOS, "workers": 0, "options": options}
    with Path("progress").open("ab", 0) as file:
        return offline_rl.train(
            name, **arguments, steps=steps, out="run", resume=True, progress=lambda _: file.write(b".")
        )


@pytest.mark.parametrize("name", ["ppo", "a3c", "td3", "iql"])
def test_a_run_that_is_killed_at_random_moments_resumes_and_finishes(name):
    """Saving takes most of such a small run's time, so that is where most kills land."""
    rng, progress = random.Random(0), Path("progress")
    for _ in range(8):
        progress.write_bytes(b"")
        kill_soon(train_on_and_on, (name, 10**6), lambda: progress.stat().st_size, rng, within=0.15)
    done = len(Path("run/metrics.jsonl").read_bytes().splitlines()) if Path("run/metrics.jsonl").exists() else 0
    run = train_on_and_on(name, steps := 16 * (done + 3))
    rows = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    assert [row["steps"] for row in rows if row["steps"]] == list(range(16, steps + 1, 16))
    assert sorted(Path("run/checkpoints").iterdir()) == [
        Path(f"run/checkpoints/step-{row['steps']:09d}.safetensors") for row in rows
    ]
    assert np.isfinite(run.load_policy()(np.zeros(3))).all()


@pytest.mark.parametrize("cut", [1, 30, None], ids=["newline", "torn", "lost"])
def test_a_last_row_that_did_not_reach_the_file_is_written_again(cut):
    arguments = {"demos": DEMOS, "steps": 6, "options": tiny("bc", report_interval=2, evaluation_interval=0)}
    stop_after(2, "bc", out="run", **arguments)
    first, second = Path("run/metrics.jsonl").read_text().splitlines(keepends=True)
    Path("run/metrics.jsonl").write_text(first + (second[:-cut] if cut else ""))
    resumed = offline_rl.train("bc", out="run", resume=True, **arguments)
    assert_same_run(resumed, offline_rl.train("bc", out="calm", **arguments))


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_saves_and_exits_cleanly(number, code):
    arguments = ["train", "ppo", "--env", "CartPole-v1", "--out", "run", "--set", "train_batch_size=64"]
    arguments += ["--set", "report_interval=640", "--set", "evaluation_interval=0", "--set", "num_sgd_iter=1"]
    with subprocess.Popen(
        [*COMMAND, *arguments, "--steps", "10000000"], stderr=subprocess.PIPE, text=True, preexec_fn=default_interrupt
    ) as child:
        try:
            wait_until(lambda: len(list(Path().glob("run/checkpoints/step*"))) > 1)
        finally:
            child.send_signal(number)
        said = child.stderr.read()
    saved_at = Run("run").checkpoints()[-1]
    assert child.returncode == code and "Traceback" not in said
    assert cli_json(*arguments, "--steps", saved_at + 64, "--resume")["steps"] == saved_at + 64


def test_changes_are_named_and_cost_nothing():
    shutil.copy(DEMOS, "demos.parquet")
    arguments = ["train", "bc", "--demos", "demos.parquet", "--out", "run"]
    cli_json(*arguments, "--steps", 2, "--set", "lr=0.01")
    before, again = Path("run/state.safetensors").read_bytes(), [*arguments, "--steps", 4, "--resume"]
    assert "lr was 0.01 and is now 0.02" in refused(*again, "--set", "lr=0.02")
    assert "--seed was 0 and is now 1" in refused(*again, "--seed", 1)
    assert "the algorithm was 'bc' and is now 'iql'" in refused("train", "iql", *again[2:])
    assert "--resume" in refused(*arguments, "--steps", 4)
    demos = offline_rl.load(DEMOS)
    demos.with_columns(actions=demos["actions"] / 2).save("demos.parquet", overwrite=True)
    assert "the demonstrations have changed" in refused(*again)
    Path("demos.parquet").unlink()
    assert "Give them with --demos" in refused("train", "bc", *again[4:])
    assert Path("run/state.safetensors").read_bytes() == before

    demos.save("same-in-another-format.jsonl")
    shutil.move("run", "moved")
    moved = ["train", "bc", "--demos", "same-in-another-format.jsonl", "--out", "moved", "--steps", 4, "--resume"]
    assert cli_json(*moved)["steps"] == cli_json(*moved)["steps"] == 4


class Diverges(Model):
    updates = 0

    def custom_loss(self, losses, batch):
        self.updates += 1
        return losses | {"policy": losses["policy"] * (torch.nan if self.updates > 5 else 1)}


def test_a_loss_that_is_not_finite_stops_the_run_and_the_last_good_checkpoint_stays():
    options = tiny("bc", report_interval=2, evaluation_interval=0, **{"model.custom_model": Diverges})
    with pytest.raises(OfflineRLError, match=r"loss/policy.* is no longer finite"):
        offline_rl.train("bc", demos=DEMOS, steps=20, out="run", options=options)
    assert Run("run").checkpoints() == [2, 4]
    assert np.isfinite(offline_rl.load_policy("run", "last")(np.zeros(3))).all()


@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_run_holds_no_pickle(name):
    offline_rl.train(name, **sample_task(name), steps=8, out="run", workers=0, options=tiny(name))
    assert {path.suffix for path in Path("run").rglob("*.*")} == {".toml", ".json", ".jsonl", ".safetensors"}


def test_tensorboard_gets_each_row_once():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    arguments = {
        "demos": DEMOS,
        "steps": 6,
        "out": "run",
        "options": tiny("bc", report_interval=2, evaluation_interval=0),
    }
    stop_after(2, "bc", tensorboard=True, **arguments)
    rows = offline_rl.train("bc", resume=True, **arguments).metrics()
    logged = [
        (event.step, event.value) for event in EventAccumulator("run/tensorboard").Reload().Scalars("policy_loss")
    ]
    assert logged == [(row["steps"], pytest.approx(row["policy_loss"])) for row in rows]


def test_resuming_removes_what_a_kill_inside_safetensors_left():
    train_on_and_on("ppo", 16)
    leftovers = [Path("run/.tmpmkTOVk"), Path("run/checkpoints/.tmpA1b2C3")]
    for path in leftovers:
        path.touch()
    assert train_on_and_on("ppo", 32).checkpoints()[-1] == 32 and not any(map(Path.exists, leftovers))
