import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import offline_rl
from offline_rl import Dataset, Model, OfflineRLError, OfflineRLWarning
from tests.envs import Counter
from tests.helpers import COMMAND, ROOT, assert_same, wait_until
from tests.learners import tiny


class Marking(Counter):
    """Leaves a file for each process that steps it."""

    def step(self, action):
        Path(f"pid-{os.getpid()}").touch()
        return super().step(action)


def marked_pids():
    return [int(path.name.removeprefix("pid-")) for path in Path().glob("pid-*")]


def claims(name):
    try:
        Path(name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


class OneIsStuck(Counter):
    """The first process to step it waits until another has made 200 steps."""

    is_stuck, steps = None, 0

    def step(self, action):
        if OneIsStuck.is_stuck is None:
            OneIsStuck.is_stuck = claims("stuck")
        OneIsStuck.steps += 1
        if OneIsStuck.is_stuck:
            wait_until(Path("released").exists)
        elif OneIsStuck.steps == 200:
            Path("released").touch()
        return super().step(action)


class OneIsSlow(Counter):
    is_slow = None

    def step(self, action):
        if OneIsSlow.is_slow is None:
            OneIsSlow.is_slow = claims("slow")
        time.sleep(0.01 * OneIsSlow.is_slow)
        return super().step(action)


def test_a3c_gives_the_same_run_whichever_worker_is_slow():
    options = tiny("a3c", evaluation_interval=0)
    slow, even = (offline_rl.train("a3c", env=OneIsSlow, steps=96, out=out, options=options) for out in "ab")
    torch.testing.assert_close(slow.weights("last"), even.weights("last"), rtol=0, atol=0)


def test_a3c_can_apply_gradients_as_they_arrive():
    options = tiny("a3c", evaluation_interval=0, report_interval=8, apply_on_arrival=True)
    rows = offline_rl.train("a3c", env=OneIsStuck, steps=240, out="run", options=options).metrics()
    assert rows[-1]["steps"] == 240 and rows[-1]["updates"] == 30
    assert max(row["gradient_staleness"] for row in rows) >= 24
    expected = "cur_lr entropy_coeff policy_loss policy_entropy vf_loss var_gnorm grad_gnorm vf_explained_var"
    assert set(expected.split()) <= rows[-1].keys()


class DiesOnce(Counter):
    def step(self, action):
        if claims("died"):
            os.kill(os.getpid(), signal.SIGKILL)
        return super().step(action)


@pytest.mark.parametrize("name", ["a3c", "ppo", "td3"])
def test_a_worker_that_dies_is_replaced(name):
    with pytest.warns(OfflineRLWarning, match="being replaced"):
        run = offline_rl.train(name, env=DiesOnce, steps=32, out="run", workers=1, options=tiny(name))
    assert run.metrics()[-1]["steps"] == 32


@pytest.mark.filterwarnings("ignore::offline_rl.OfflineRLWarning")
@pytest.mark.parametrize("workers", [0, 1])
def test_an_environment_that_always_raises_ends_the_run_with_its_message(workers):
    with pytest.raises(OfflineRLError, match=r"RuntimeError: the motor burned out \(.*envs.py, line"):
        offline_rl.train("a3c", env="tests.envs:Broken", steps=32, out="run", workers=workers)


def is_running(pid):
    status = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return bool(status.strip()) and "Z" not in status


class Hanging(Marking):
    def step(self, action):
        super().step(action)
        time.sleep(600)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_no_worker_outlives_the_parent(ending):
    arguments = ["train", "a3c", "--env", f"{__name__}:Hanging", "--steps", "100000", "--out", "run"]
    with subprocess.Popen(
        [*COMMAND, *arguments], stderr=subprocess.PIPE, text=True, preexec_fn=default_interrupt
    ) as parent:
        asked = False
        try:
            wait_until(lambda: len(marked_pids()) == 2)
        finally:
            while parent.poll() is None:  # the first Ctrl-C waits for a step to finish, and a later one does not
                parent.send_signal(ending)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    parent.wait(5 if asked else 0.6)
                asked = True
        wait_until(lambda: not any(map(is_running, marked_pids())))
        assert "Traceback" not in parent.stderr.read()


def default_interrupt():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs ignore it


class NotesItsDraws(Model):
    def custom_loss(self, losses, batch):
        if not hasattr(self, "reader"):
            self.reader = self.make_reader(ROOT / "datasets/pendulum-noisy.parquet", 8)
            Path(f"draws-{os.getpid()}").write_text(f"{self.reader.next()['t'].tolist()}\n{batch['obs'][0].tolist()}")
        return losses


def test_each_worker_has_its_own_reader_and_seed():
    options = tiny("a3c", **{"model.custom_model": NotesItsDraws})
    offline_rl.train("a3c", env="Pendulum-v1", steps=16, out="run", options=options)
    first, second = (path.read_text().splitlines() for path in Path().glob("draws-*"))
    assert first[0] != second[0] and first[1] != second[1]


class Chatty:
    """Its extras spell out the observation and the weights with which it acted."""

    def __init__(self, observation_space, action_space, demos=None):
        self.version, self.demo_steps = 0, demos.steps if demos else 0

    def compute_actions(self, batch, state, explore):
        counts = [int(obs[0]) for obs in batch["obs"]]
        extras = {"some_value": [f"step {n}, v{self.version}" for n in counts], "other_value": counts}
        return np.zeros((batch.count, 1)), state, extras | {"action_logp": -batch["obs"]}

    def learn_on_batch(self, batch):
        minibatch = batch.rows(np.random.permutation(batch.count)[:5])
        counts = minibatch["obs"].ravel().astype(int).tolist()
        assert minibatch["some_value"].tolist() == [f"step {n}, v{self.version}" for n in counts]
        assert minibatch["other_value"].tolist() == counts
        assert_same(minibatch["action_logp"], -minibatch["obs"])
        for name in (f"v{self.version}.jsonl", f"v{self.version}.parquet"):
            Dataset.from_arrays(batch).save(name)
            assert_same(offline_rl.load(name)["some_value"], batch["some_value"])
        self.version += 1
        return {"version": self.version, "demo_steps": self.demo_steps}

    def get_weights(self):
        return {"version": self.version}

    def set_weights(self, weights):
        self.version = weights["version"]


@pytest.mark.parametrize("workers", [0, 2])
def test_every_extra_reaches_learn_on_batch_and_survives_files(workers):
    offline_rl.record(Counter, episodes=2, out="demos.jsonl")
    options = {"train_batch_size": 16, "num_envs": 2}
    run = offline_rl.train(
        Chatty, env=Counter, demos="demos.jsonl", steps=48, out="run", workers=workers, options=options
    )
    assert [(row["version"], row["demo_steps"]) for row in run.metrics()] == [(1, 8), (2, 8), (3, 8)]
    assert run.load_policy("last").policy.version == 3


def test_a_policy_that_lacks_a_method_is_told_which():
    with pytest.raises(OfflineRLError, match="needs a method compute_actions"):
        offline_rl.train(Counter, env=Counter, steps=1, out="run")
