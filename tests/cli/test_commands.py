import json
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import click
import gymnasium
import pytest

import offline_rl
from offline_rl.cli import main
from offline_rl.core.options import parse_assignment
from tests.helpers import COMMAND, ROOT, cli, cli_json, columns, refused

MOUNTAIN_CAR = ROOT / "datasets/mountaincar-noisy.jsonl"


def test_the_main_job_end_to_end():
    recorded = cli_json(
        "record", "CartPole-v1", "--policy", "expert", "--noise", 0.3, "--episodes", 4, "--out", "a.jsonl"
    )
    assert "Wrote 4 episodes" in cli("convert", "a.jsonl", "a.parquet").stdout
    summary = cli_json("inspect", "a.parquet")
    assert all(summary[key] == recorded[key] for key in ("steps", "episodes", "return_mean"))
    assert "action_logp" in summary["columns"] and "Discrete(2)" in cli("inspect", "a.parquet").stdout

    Path("mine.toml").write_text("lr = 1e-5\nevaluation_duration = 1\n[imitation]\nweight = 3\nclone_updates = 300\n")
    command = ["train", "ppo", "--env", "CartPole-v1", "--demos", "a.parquet", "--steps", 64, "--config", "mine.toml"]
    trained = cli_json(*command, "--set", "imitation.weight=10", "--out", "run")
    assert (trained["last"]["imitation_weight"], trained["last"]["cur_lr"]) == (10, 1e-5)

    result = cli_json("evaluate", "run", "--episodes", 2, "--seed", 7)
    assert result["return_mean"] == sum(result["returns"]) / 2 > 200
    env, policy, total, done = gymnasium.make("CartPole-v1"), offline_rl.load_policy("run"), 0, False
    obs, _ = env.reset(seed=8)
    while not done:
        obs, reward, *ends, _ = env.step(policy(obs))
        total, done = total + reward, any(ends)
    assert total == result["returns"][1]

    again = cli_json(*command[:-1], "run/config.toml", "--out", "again")
    assert again["last"]["policy_loss"] == trained["last"]["policy_loss"]


def test_a_clone_needs_no_environment_and_is_evaluated_in_the_one_that_its_data_names():
    result = cli("train", "bc", "--demos", MOUNTAIN_CAR, "--steps", 100, "--out", "run")
    assert "chosen for the lowest validation loss" in result.stdout and "validation loss" in result.stderr
    assert "Mean return" in cli("evaluate", "run", "--episodes", 1).stdout


TRAIN = ["train", "ppo", "--steps", 10, "--out", "run"]
CARTPOLE = [*TRAIN, "--env", "CartPole-v1"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([*CARTPOLE, "--demos", "nan.json"], "nan.json does not exist. Did you mean 'nan.jsonl'?"),
        ([*TRAIN, "--env", "CartPol-v1"], "Unknown environment 'CartPol-v1'"),
        ([*TRAIN, "--env", "nowhere:Thing-v0"], "Cannot import 'nowhere'"),
        ([*CARTPOLE, "--demos", MOUNTAIN_CAR], "obs has shape (2,)"),
        ([*TRAIN, "--env", "tests.envs:Counter", "--demos", "nan.jsonl"], "line 1: rewards is not finite"),
        ([*TRAIN, "--env", "MountainCar-v0", "--demos", "illegal.jsonl"], "outside Discrete(3)"),
        ([*CARTPOLE, "--set", "num_sgd_iters=3"], "Did you mean 'num_sgd_iter'?"),
        ([*CARTPOLE, "--set", "fcnet_hiddens=[3]"], "Did you mean 'model.fcnet_hiddens'?"),
        ([*CARTPOLE, "--set", "lr=fast"], "Option 'lr' cannot be 'fast'"),
        ([*CARTPOLE, "--set", "gamma=2"], "less than or equal to 1"),
        ([*CARTPOLE, "--set", "lr_schedule=[[5,1],[0,1]]"], "rising steps"),
        ([*CARTPOLE, "--set", "lr"], "KEY=VALUE"),
        ([*CARTPOLE, "--set", "model.obs_keys=[front camera]"], """--set 'KEY=["a","b"]'"""),
        ([*CARTPOLE, "--config", "nan.jsonl"], "not valid TOML"),
        ([*CARTPOLE, "--init", "."], "no config.toml"),
        ([*CARTPOLE, "--device", "tpu"], "Choose auto, cpu, cuda"),
        (TRAIN, "--env"),
        (["train", "bc", *TRAIN[2:]], "--demos"),
        (["train", "pop", *TRAIN[2:]], "Unknown algorithm"),
        (["evaluate", "run"], "run does not exist"),
        (["record", "Acrobot-v1", "--out", "a.txt"], "does not name a format"),
        (["record", "FrozenLake-v1", "--policy", "expert", "--out", "a.jsonl"], "no built-in expert"),
        (["record", "CartPole-v1", "--policy", "math:cosine", "--out", "a.jsonl"], "has no 'cosine'"),
        (["record", "CartPole-v1", "--policy", "numpy:abs", "--out", "a.jsonl"], "does not fit the environment"),
        (["convert", MOUNTAIN_CAR, "nan.jsonl"], "--overwrite"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_gets_a_message_and_changes_nothing(arguments, message):
    steps = {name: column.tolist() for name, column in columns().items()}
    Path("nan.jsonl").write_text(json.dumps(steps | {"rewards": [0, float("nan"), 0, 0, 0]}))
    Path("illegal.jsonl").write_text(
        json.dumps(steps | {"obs": [[0, 0]] * 5, "new_obs": [[0, 0]] * 5, "actions": [7] * 5})
    )
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in refused(*arguments)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize("name", main.commands)
def test_help_describes_every_flag_and_has_examples_that_bash_accepts(name):
    assert all(flag.help for flag in main.commands[name].params if isinstance(flag, click.Option))
    examples = re.findall(r"^ +offline-rl (.*)", cli(name, "--help").stdout.partition("Example")[2], re.MULTILINE)
    assert examples[0].startswith(name)
    for command, *arguments in map(words_in_bash, examples):
        given = main.commands[command].make_context(command, arguments).params
        assert all(map(parse_assignment, given.get("assignments", ())))


def words_in_bash(line):
    return subprocess.check_output(["bash", "-c", f"printf '%s\\n' {line}"], text=True).splitlines()


@pytest.mark.parametrize("typed", ["keys=['front','arm.joints']", """'keys=["front","arm.joints"]'"""])
def test_a_list_of_names_is_understood_whether_or_not_the_shell_strips_its_quotes(typed):
    assert parse_assignment(*words_in_bash(typed)) == ("keys", ["front", "arm.joints"])


def imported_by(*commands):
    calls = "".join(f"main({list(map(str, command))}, standalone_mode=False);" for command in commands)
    script = f"import sys; from offline_rl.cli import main; {calls} print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()[-1].split())


def test_help_imports_nothing_heavy_and_data_commands_never_import_torch():
    assert not imported_by(["--help"], ["train", "--help"]) & {"numpy", "gymnasium", "pyarrow", "rich", "torch"}
    assert "torch" not in imported_by(
        ["record", "CartPole-v1", "--policy", "expert", "--episodes", 2, "--out", "a.parquet"],
        ["convert", "a.parquet", "a.jsonl"],
        ["inspect", "a.jsonl"],
        ["validate", "a.jsonl"],
        ["merge", "a.jsonl", "a.parquet", "--out", "b.parquet"],
        ["split", "b.parquet", "--out", "c.jsonl", "--held-out", "d.jsonl"],
        ["filter", "b.parquet", "--out", "e.jsonl", "--best-fraction", 0.5],
    )


def test_a_terminal_gets_a_progress_bar_and_stdout_only_the_json():
    screen, terminal = pty.openpty()
    command = [*COMMAND, "record", "CartPole-v1", "--episodes", "3", "--out", "a.jsonl", "--json"]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=terminal, env=os.environ | {"TERM": "xterm"})
    assert json.loads(done.stdout)["episodes"] == 3
    assert b"of 3 episodes" in os.read(screen, 10_000)
