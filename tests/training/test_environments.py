"""Keywords for environments, chosen entries of their observations, and their word on success."""

import functools
import json
from pathlib import Path

import pytest
from gymnasium.spaces import Box, Dict

import offline_rl
from offline_rl import OfflineRLError, Run
from tests.envs import Counter, Masked, Spaces
from tests.helpers import cli_json, refused
from tests.learners import TORQUE, VECTOR, tiny

SHORT = ["--env-arg", "max_episode_steps=3", "--env-arg", "g=2.5"]


def test_keywords_are_stored_with_recordings_and_runs():
    assert cli_json("record", "Pendulum-v1", *SHORT, "--episodes", 2, "--out", "a.parquet")["steps"] == 6
    assert cli_json("inspect", "a.parquet", "--env", "Pendulum-v1", *SHORT)["metadata"]["env_args"]["g"] == 2.5
    cli_json("train", "bc", "--demos", "a.parquet", "--steps", 1, "--out", "clone")
    cli_json(
        "train",
        "td3",
        "--env",
        "Pendulum-v1",
        *SHORT,
        "--workers",
        1,
        "--steps",
        4,
        "--out",
        "run",
        "--set",
        "report_interval=99",
    )
    assert cli_json("train", "td3", "--steps", 8, "--out", "run", "--resume")["last"]["episode_len_mean"] == 3
    for run in ("clone", "run"):
        assert cli_json("evaluate", run, "--episodes", 1)["lengths"] == [3]
    assert cli_json("evaluate", "run", "--episodes", 1, "--env-arg", "max_episode_steps=5")["lengths"] == [5]
    assert "--env-arg was" in refused("train", "td3", "--steps", 9, "--out", "run", "--resume", "--env-arg", "g=1")
    assert "--env-arg" in refused("record", "Pendulum-v1", "--env-arg", "mass=1", "--out", "b.parquet")
    assert "with --env" in refused("inspect", "a.parquet", *SHORT)


def test_keywords_from_a_dataset_name_no_file_or_module():
    offline_rl.record("Pendulum-v1", episodes=2, out="a.parquet")
    demos = offline_rl.load("a.parquet")
    demos.metadata["env_args"] = {"wrapper": "os:system"}
    with pytest.raises(OfflineRLError, match="--env-arg wrapper"):
        offline_rl.evaluate(offline_rl.train("bc", demos=demos, steps=1, out="run"))


@pytest.mark.parametrize("name", ["ppo", "td3", "flow"])
def test_only_the_chosen_entries_are_needed_anywhere(name):
    seen = functools.partial(Spaces, Dict(arm=VECTOR, sound=Box(0, 1, (2,))), TORQUE)
    simulated = functools.partial(Spaces, Dict(arm=VECTOR, secret=Box(0, 1, (5,))), TORQUE)
    offline_rl.record(seen, episodes=2, out="demos.parquet")
    options = tiny(name, **{"model.obs_keys": ["arm"]})
    run = offline_rl.train(name, env=simulated, demos="demos.parquet", steps=16, out="run", options=options)
    assert TORQUE.contains(run.load_policy()({"arm": VECTOR.sample()}))
    assert offline_rl.evaluate(run, seen, episodes=1).lengths == [5]
    offline_rl.record(simulated, run, episodes=1, out="own.parquet")
    assert set(offline_rl.load("own.parquet")["obs"]) == {"arm", "secret"}
    assert offline_rl.export(run, "a.pt2")["inputs"][0]["name"] == "obs.arm"
    with pytest.raises(OfflineRLError, match="no 'leg'"):
        offline_rl.Trainer(
            name, env=seen, demos="demos.parquet", steps=1, out="b", options={"model.obs_keys": ["arm", "leg"]}
        )


def test_an_action_mask_is_kept_with_any_entries():
    offline_rl.train("ppo", env=Masked, steps=32, out="run", options=tiny("ppo", **{"model.obs_keys": ["x"]}))
    assert set(Run("run").spaces[0]) == {"x", "action_mask"}


@pytest.mark.parametrize(
    ("version", "expected"), [(2, (3, "evaluation/success_rate")), (1, (1, "evaluation/return_mean"))]
)
def test_the_best_checkpoint_is_the_most_successful_and_the_return_breaks_ties(version, expected):
    offline_rl.train("td3", env=Counter, steps=4, out="run", options=tiny("td3"))
    scores = [(0.1, 90), (0.5, 10), (0.5, 20), (0.5, 20)]
    rows = [
        {"steps": i, "evaluation/success_rate": a, "evaluation/return_mean": b} for i, (a, b) in enumerate(scores, 1)
    ]
    Path("run/metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = Path("run/config.toml")
    config.write_text(config.read_text().replace("format_version = 3", f"format_version = {version}"))
    row, measure = Run("run").best()
    assert (row["steps"], measure) == expected
