"""What a run, a recording, a report and an export give away, and what opening a run may import."""

import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.envs.classic_control import PendulumEnv

import offline_rl
from offline_rl import OfflineRLError
from offline_rl.core import imports, private
from offline_rl.core.private import WITHHELD
from tests.helpers import ROOT, cli_json, refused
from tests.learners import tiny

DEMOS = ROOT / "datasets/pendulum-noisy.parquet"
MODULE = """
import pathlib, gymnasium, offline_rl
pathlib.Path("imported").touch()
class Net(offline_rl.Model): pass
def make(): return gymnasium.make("Pendulum-v1", max_episode_steps=3)
"""
SCRIPT = """
import sys, gymnasium, offline_rl
print("working", file=open("log", "a"))
LIMIT = {}
LIMIT["steps"] = 3
class Net(offline_rl.Model): pass
def make(): return gymnasium.make("Pendulum-v1", max_episode_steps=LIMIT["steps"])
offline_rl.record("experiment:make", episodes=2, out="a.parquet", workers=1, overwrite=True)
options = {"model.custom_model": Net}
offline_rl.train("bc", demos="a.parquet", env=make, steps=1, out="run", options=options, overwrite=True)
"""


def remote(password, server=None):
    assert password == "swordfish"
    return gymnasium.wrappers.TimeLimit(PendulumEnv(), 4)


def holders(*needles):
    return [str(path) for path in Path().rglob("*") if path.is_file() and any(x in path.read_bytes() for x in needles)]


@pytest.fixture(autouse=True)
def _forget_modules(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(imports, "named_here", {})
    yield
    for name in ("marker", "experiment"):
        sys.modules.pop(name, None)


def forget_marker():
    del sys.modules["marker"]
    Path("imported").unlink()


@pytest.fixture
def own_run():
    Path("marker.py").write_text(MODULE)
    options = tiny("bc", **{"model.custom_model": "marker:Net"})
    offline_rl.train("bc", demos=DEMOS, env="marker:make", steps=1, out="run", options=options)
    forget_marker()


@pytest.mark.parametrize(
    "command",
    [
        "evaluate run --episodes 1",
        "evaluate run --episodes 1 --env Pendulum-v1",
        "export run --out a.pt2",
        "record Pendulum-v1 --policy run --episodes 1 --out a.parquet",
        f"train bc --demos {DEMOS} --steps 1 --out next --init run",
        f"train bc --demos {DEMOS} --steps 1 --out next --config run/config.toml --env Pendulum-v1",
        f"train bc --demos {DEMOS} --steps 2 --out run --resume",
    ],
)
def test_someone_elses_run_imports_only_with_trust(command, own_run, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(Path("other").resolve()))
    assert "--trust" in refused(*command.split()) and not Path("imported").exists()
    assert cli_json(*command.split(), "--trust") and Path("imported").exists()


def test_ones_own_run_opens_wherever_it_lies_until_its_config_changes(own_run):
    shutil.move("run", "moved")
    assert offline_rl.evaluate("moved", episodes=1).lengths == [3]
    forget_marker()
    with Path("moved/config.toml").open("a") as config:
        config.write("\n")
    assert offline_rl.report("moved", "a.html") and not Path("imported").exists()
    with pytest.raises(OfflineRLError, match="trust=True"):
        offline_rl.load_policy("moved")
    assert offline_rl.evaluate("moved", "marker:make", episodes=1)  # named by the user, and so imported
    forget_marker()
    assert offline_rl.load_policy(offline_rl.Run("moved", trust=True))


@pytest.mark.parametrize("name", ["os:mkdir", "offline_rl.core.private:os.mkdir", "numpy:load"])
def test_an_imported_library_is_no_environment(name):
    config = Path(offline_rl.train("bc", demos=DEMOS, steps=1, out="run"), "config.toml")
    config.write_text(config.read_text().replace("[run]\n", f'[run]\nenv = "{name}"\nenv_args = {{path = "made"}}\n'))
    assert "--trust" in refused("evaluate", "run") and not Path("made").exists()


def test_without_a_data_directory_runs_work_and_ask_for_what_they_lack(monkeypatch):
    Path("home").touch()
    monkeypatch.setenv("XDG_DATA_HOME", str(Path("home").resolve()))
    offline_rl.train("bc", demos=DEMOS, steps=1, out="run")
    assert "--demos" in refused("train", "bc", "--steps", 2, "--out", "run", "--resume")
    assert cli_json("train", "bc", "--demos", DEMOS, "--steps", 2, "--out", "run", "--resume")["steps"] == 2


def test_the_top_level_of_a_script_runs_once():
    Path("experiment.py").write_text(SCRIPT)
    subprocess.run([sys.executable, "experiment.py"], check=True)
    before = Path("run/metrics.jsonl").read_text()
    assert offline_rl.evaluate("run", episodes=1).lengths == [3] and offline_rl.export("run", "a.pt2")
    offline_rl.record("experiment.py:make", "run", episodes=1, out="b.parquet", workers=1)
    assert offline_rl.evaluate("run", "experiment:make", episodes=1)  # as the config of an earlier release names it
    assert Path("log").read_text() == "working\n"
    Path("marker.py").write_text("from offline_rl import train as go\ngo('bc', steps=1, out='run', overwrite=True)")
    with pytest.raises(OfflineRLError, match="would train when imported"):
        offline_rl.evaluate("run", "marker:make")
    assert Path("run/metrics.jsonl").read_text() == before


def test_workers_know_an_id_that_only_this_program_has_registered(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Swing-v9", lambda: PendulumEnv(), max_episode_steps=3)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    assert offline_rl.record(spec.id, episodes=1, out="a.jsonl", workers=1)["steps"] == 3


@pytest.mark.parametrize(
    ("script", "value"),
    [
        ("X = abs(-2)\ndef f(): return X\nif __name__ == '__main__': 1 / 0", 2),
        ("try: import math\nexcept ImportError: math = None\nx = print(1 / 0)\ndef f(x=1): return math.floor(x)", 1),
        ("import dataclasses\n@dataclasses.dataclass\nclass C: n: 'int' = 3\ndef f(): return C().n", 3),
        ("X = abs(-2)\ndef f(): return X", None),
        ("X = []\nX.append(1)\ndef f(): return X\nif __name__ == '__main__': pass", None),
        ("X = 1\ndef f(): return X\nif __name__ == '__main__': X = 2", None),
    ],
)
def test_a_definition_that_depends_on_the_scripts_work_is_refused(script, value):
    Path("experiment.py").write_text(script)
    if value:
        assert imports.resolve("experiment.py:f")() == value
    else:
        with pytest.raises(OfflineRLError, match="Move f to a module"):
            imports.resolve("experiment.py:f")


@pytest.mark.parametrize(
    "args",
    [
        {"password": "swordfish"},
        {"PIN": 4711},
        {"plc": {"apiKey": "swordfish"}},
        {"headers": [["X-Auth-Token", "swordfish"]]},
        {"url": "opc.tcp://me:sword/fish@plc:4840/a"},
        {"url": "https://swordfish@host/a"},
        {"url": "https://host/a?mode=fast&access_token=swordfish"},
        {"dsn": "Server=a;Pwd=swordfish;"},
        {"argv": ["sim", "--password", "swordfish"]},
        {"aws_secret_access_key": "swordfish"},
        {"command": "sim --password swordfish --fast"},
        {"db_password_prod": "swordfish", "secret_value": "swordfish", "WANDB_KEY": "swordfish"},
        {"login": ("me", "swordfish")},
        {"url": "https://host/a?next=b%3Ftoken%3Dswordfish"},
        {"url": Path("https://me:swordfish@host/a")},
        {"header": "Basic c3dvcmRmaXNofish"},
        {"pem": "-----BEGIN RSA PRIVATE KEY-----\nswordfish"},
    ],
)
def test_secrets_are_withheld(args):
    assert not re.search("fish|4711", str(hidden := private.without_secrets(args))) and WITHHELD in str(hidden)


@pytest.mark.parametrize("word", ["cube", "door", "Goal", "observation", "achieved_goal"])
def test_a_plain_word_is_no_secret_under_the_bare_name_key(word):
    args = {"key": word, "pair": ["key", word], "inner": {"key": [word, "lid"]}}
    assert private.without_secrets(args) == args
    assert private.without_secrets({"api_key": word}) == {"api_key": WITHHELD}


@pytest.mark.parametrize("text", ["hunter2", "aKoRiWeZ", "xkqzvbta", "sk-abe", "topsecret", "correcthorsebattery"])
def test_a_long_or_random_key_is_withheld(text):
    assert private.without_secrets({"key": text, "pair": ["key", text]}) == {"key": WITHHELD, "pair": ["key", WITHHELD]}


def test_other_keywords_are_kept():
    args = {"goal_key": "cube", "max_tokens": 4096, "pin": 17, "use_auth": True, "url": "http://host:80/a?mode=fast"}
    args |= {"topic": "/joint_states/position", "port": "/dev/ttyUSB0", "bypass": "open", "desc": ["SF", "FG"]}
    args |= {"low_pass": 2000.0, "eos_token": 50256, "mission": "basic navigation", "sig": [0.1, 0.2]}
    assert private.without_paths(private.without_secrets(args)) == args


def test_a_secret_is_stored_nowhere_and_asked_for_again():
    env, args = f"{__name__}:remote", {"password": "swordfish", "server": {"url": "tcp://a:swordfish@b"}}
    offline_rl.record(env, episodes=2, out="a.jsonl", env_args=args)
    offline_rl.train("td3", env=env, env_args=args, demos="a.jsonl", steps=4, out="run", options=tiny("td3"))
    again = ["--env-arg", "password=swordfish", "--env-arg", "server=1"]
    for command in (["evaluate", "run", "--episodes", 1], ["train", "td3", "--steps", 8, "--out", "run", "--resume"]):
        assert "--env-arg password=... --env-arg server=..." in refused(*command)
        assert cli_json(*command, *again)
    offline_rl.report(["run", "a.jsonl"], "a.html")
    assert not holders(b"swordfish")
    with pytest.raises(OfflineRLError, match="environment variable"):
        offline_rl.train("bc", demos=DEMOS, steps=1, out="b", options={"model.custom_model_config.token": "a"})


def test_paths_stay_on_this_machine():
    here = Path.cwd()
    Path("log.csv").write_text(
        "episode,x,y,action\n" + "".join(f"{i // 9},{i % 7}.5,{i % 5}.1,{i % 4}.25\n" for i in range(45))
    )
    demos = offline_rl.stream(here / "log.csv", columns={"obs": ["x", "y"]}, assume="as-is")
    first = offline_rl.train("bc", demos=demos, steps=1, out=here / "first")
    offline_rl.train("bc", demos=demos, steps=1, out=here / "run", init=first)
    run = offline_rl.train("bc", steps=2, out="run", resume=True)
    offline_rl.report([first, run], "a.html")
    assert "The policy of run" in Path("a.html").read_text()
    offline_rl.report([run, demos], "b.html")
    for name in ("a.pt2", "a.onnx"):
        offline_rl.export(run, name)
    zipfile.ZipFile("a.pt2").extractall("unpacked")
    assert not holders(*(bytes(path) for path in (here, ROOT, Path(torch.__file__).parent)))


@pytest.mark.parametrize("name", ["bc", "iql", "td3", "ppo"])
def test_a_run_holds_no_logged_row(name):
    obs = np.float32(np.sort(np.random.default_rng(0).uniform(-1, 1, (200, 3)), axis=0))
    logs = offline_rl.load(DEMOS).select([0]).with_columns(obs=obs, new_obs=np.roll(obs, -1, 0))
    offline_rl.train(name, env="Pendulum-v1", demos=logs, steps=16, out="run", options=tiny(name))
    assert not holders(*(row.astype(kind).tobytes() for row in obs for kind in "fd"))


def test_a_spool_has_no_name_to_outlive_its_process(monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(Path.cwd()))
    demos = offline_rl.stream(DEMOS, limits={"memory_bytes": 20_000})
    for _ in offline_rl.Trainer("bc", demos=demos, steps=1, out="run"):
        assert [path.name for path in Path().glob("[!.]*")] == ["run"]
