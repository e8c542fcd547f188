import functools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

import offline_rl
from offline_rl import Dataset, OfflineRLError, Simplex
from offline_rl.reporting.sections import shown
from tests.envs import Spaces
from tests.helpers import ROOT, cli, cli_json, refused
from tests.learners import VECTOR, tiny

CHUNKS = {"model.chunks.length": 4, "model.chunks.executed": 2, "model.chunks.width": 8, "model.chunks.blocks": 1}
MEMORY = {"model.use_lstm": True, "model.lstm_use_prev_action": True, "model.lstm_use_prev_reward": True}
MEMORY |= {"model.lstm_cell_size": 4}


def ramps(seed=0, lengths=(5, 9, 3, 7, 6), **columns):
    """At each step, the two actions rise by 0.1 and by 10."""
    rng, t = np.random.default_rng(seed), np.concatenate([np.arange(length) for length in lengths])
    steps = {"obs": rng.normal(size=(len(t), 3)), "actions": t[:, None] * [0.1, 10], "rewards": rng.normal(size=len(t))}
    return Dataset.from_arrays(steps | {"eps_id": np.repeat(range(len(lengths)), lengths)} | columns)


def clone(demos, name="bc", steps=2, out="run", **options):
    return offline_rl.train(name, demos=demos, steps=steps, out=out, options={"train_batch_size": 8} | options)


def errors_by_hand(run, logs):
    policy, errors = run.load_policy(), []
    for episode in logs:
        policy.reset(task=episode["task"][0] if policy.tasks else None)
        before = None, None
        for obs, action, reward in zip(episode["obs"], episode["actions"], episode["rewards"]):
            errors.append(abs(policy(obs, *before) - action))
            before = reward, action
    return np.array(errors)


@pytest.mark.filterwarnings("ignore:The policy is far outside")
@pytest.mark.parametrize(
    ("name", "options"), [("bc", {}), ("bc", MEMORY), ("flow", CHUNKS)], ids=["bc", "lstm", "flow"]
)
def test_the_errors_are_those_of_the_policy_in_a_loop(name, options):
    run, logs = clone(ramps(), name, **options), ramps(1, (4, 12, 1, 6))  # whose actions go beyond the training's
    logs.save("logs.parquet")
    for demos in (logs, offline_rl.stream("logs.parquet", limits={"memory_bytes": 300})):
        result = offline_rl.evaluate(run, demos=demos)
        assert result.action_error == pytest.approx(errors_by_hand(run, logs).mean(0), rel=1e-4)
        assert result.baseline_error == pytest.approx([0.1, 10])
        assert (result.judged_on, result.episodes, result.steps, result.training_episodes) == ("unseen", 4, 23, [])


def test_on_its_own_data_a_run_is_judged_on_what_it_held_out():
    run = clone(logs := ramps(), validation_fraction=0.4)
    result, errors = offline_rl.evaluate(run, demos=logs), errors_by_hand(run, logs)
    trained = np.isin(logs["eps_id"], result.training_episodes)
    assert (result.judged_on, result.episodes, len(result.training_episodes)) == ("unseen", 2, 3)
    assert result.action_error == pytest.approx(errors[~trained].mean(0), rel=1e-4)
    assert result.training_error == pytest.approx(errors[trained].mean(0), rel=1e-4)

    logs.select(result.training_episodes[::-1]).save("part.jsonl")
    assert cli_json("evaluate", "run", "--demos", "part.jsonl")["training_episodes"] == [0, 1, 2]
    assert "3 episodes" in (said := cli("evaluate", "run", "--demos", "part.jsonl").stdout) and "trained on" in said
    later = offline_rl.train("bc", demos=ramps(5), init=run, steps=1, out="later")
    assert offline_rl.evaluate(later, demos=logs).training_episodes == result.training_episodes


def test_a_run_without_a_record_of_its_episodes_says_so():
    run = clone(ramps())
    Path("run/sample.safetensors").unlink()
    result = offline_rl.evaluate(run, demos=ramps())
    assert (result.judged_on, result.episodes, result.training_episodes) == ("all", 5, None)


def test_angles_differ_the_short_way_round():
    turning = (np.arange(400) * 0.2 + np.pi) % (2 * np.pi) - np.pi
    logs = Dataset.from_arrays({"obs": turning[:, None], "actions": turning[:, None], "eps_id": np.arange(400) // 100})
    result = offline_rl.evaluate(clone(logs), demos=logs)
    assert result.baseline_error == pytest.approx([0.2]) and result.action_error[0] < np.pi


def test_every_space_gets_a_figure_for_each_entry():
    members = {"a": Discrete(5, start=3), "b": MultiDiscrete([2, 9]), "c": MultiBinary(1), "d": Simplex(2)}
    env = functools.partial(Spaces, Dict(x=VECTOR, y=Discrete(2)), Dict(members | {"e": Box(0, 9, (), np.int64)}))
    for seed in (0, 1):
        offline_rl.record(env, episodes=6, seed=seed, out=f"{seed}.jsonl")
    run, logs = clone("0.jsonl"), offline_rl.load("1.jsonl")
    result, own = offline_rl.evaluate(run, demos=logs), run.load_policy().predict(logs["obs"])
    errors = dict(zip(result.names, result.action_error, strict=True))
    assert len(errors) == 7 and errors["actions.a"] == pytest.approx(np.mean(own["a"] != logs["actions"]["a"]))
    assert errors["actions.b[1]"] == pytest.approx(np.mean(own["b"][:, 1] != logs["actions"]["b"][:, 1]))
    assert errors["actions.e"] == pytest.approx(np.mean(abs(own["e"] - logs["actions"]["e"])))


def test_steps_that_needed_correcting_and_gaps_do_not_count():
    t = np.r_[0:4, 50:54]
    logs = Dataset.from_arrays({"obs": np.eye(8, 3), "actions": t[:, None] * [0.1, 10], "eps_id": 0 * t, "t": t})
    run = clone(ramps())
    assert offline_rl.evaluate(run, demos=logs).baseline_error == pytest.approx([0.1, 10])
    assert offline_rl.evaluate(run, demos=logs.with_columns(intervened=t > 50)).steps == 3


def test_each_task_gets_a_row_and_is_told():
    logs = ramps(1, task=["lift"] * 14 + ["push"] * 16)
    run = clone(ramps(task=logs["task"]))
    rows, errors = offline_rl.evaluate(run, demos=logs).as_dict()["tasks"], errors_by_hand(run, logs)
    assert [(row["task"], row["episodes"]) for row in rows] == [("lift", 2), ("push", 3)]
    assert rows[1]["action_error"] == pytest.approx(errors[14:].mean(0), rel=1e-4)
    for demos in (logs, ramps(1).select([2, 3, 4])):
        assert offline_rl.evaluate(run, demos=demos, task="push").action_error == pytest.approx(rows[1]["action_error"])
    with pytest.raises(OfflineRLError, match="'lift', 'push'"):
        offline_rl.evaluate(run, demos=ramps(1))


def test_a_table_is_read_by_flags_or_as_in_training():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"heat": rng.normal(size=40), "valve": rng.normal(size=40), "batch": np.arange(40) // 8})
    for name in ("old.csv", "new.csv"):
        table.to_csv(name, index=False)
    maps = ["--map", "obs=heat", "--map", "actions=valve", "--map", "eps_id=batch"]
    cli("train", "bc", "--demos", "old.csv", *maps, "--steps", 1, "--out", "run")
    result = cli_json("evaluate", "run", "--demos", "new.csv", *maps)
    assert result["names"] == ["valve"] and result == cli_json("evaluate", "run", "--demos", "old.csv")
    assert "are for --demos" in refused("evaluate", "run", *maps)
    assert "without an environment" in refused("evaluate", "run", "--demos", "old.csv", "--env", "Pendulum-v1")


def test_checkpoints_are_compared_for_a_run_and_for_its_seeds():
    options = {"report_interval": 2, "train_batch_size": 8}
    offline_rl.train("bc", demos=ramps(), steps=6, seeds=[0, 1], out="group", options=options)
    ramps(1).save("logs.parquet")
    one = cli_json("evaluate", "group/seed-0", "--demos", "logs.parquet", "--checkpoints")
    assert [row["checkpoint"] for row in one["checkpoints"]] == [2, 4, 6]
    assert one["relative_error"] == min(row["relative_error"] for row in one["checkpoints"])
    alone = offline_rl.evaluate("group/seed-0", demos="logs.parquet", checkpoint=4)
    assert one["checkpoints"][1]["action_error"] == alone.action_error != one["checkpoints"][0]["action_error"]
    both = offline_rl.evaluate("group", demos="logs.parquet", checkpoints=[4, "last"]).checkpoints
    assert list(both) == [4, "last"] and next(iter(both[4].runs.values())) == alone
    assert both[4].action_error == pytest.approx(np.mean([run.action_error for run in both[4].runs.values()], 0))
    assert "each seed" in cli("evaluate", "group", "--demos", "logs.parquet", "--checkpoints", "2,6").stdout
    assert "no checkpoint 3" in refused("evaluate", "group", "--demos", "logs.parquet", "--checkpoints", "2,3")


def test_checkpoints_are_compared_in_an_environment():
    demos = offline_rl.load(ROOT / "datasets/pendulum-noisy.parquet").select([0, 1])
    run = offline_rl.train("bc", demos=demos, steps=2, out="run", options=tiny("bc", evaluation_interval=0))
    result = offline_rl.evaluate(run, episodes=2, checkpoints=["last"])
    assert result.best == 2 and result.checkpoints[2] == offline_rl.evaluate(run, episodes=2, checkpoint=2)
    assert "did best" in cli("evaluate", "run", "--episodes", 1, "--checkpoints", "all").stdout
    assert "are for one" in refused("evaluate", "run", "--checkpoints", "all", "--checkpoint", "last")


def test_the_report_draws_plans_only_over_logs_that_it_is_given():
    ramps().save("logs.parquet")
    run = clone("logs.parquet", "flow", **CHUNKS)
    offline_rl.report(run, "alone.html")
    assert "The plans of" not in Path("alone.html").read_text()
    offline_rl.report([run, ROOT / "datasets/cartpole-expert.parquet", "logs.parquet"], "both.html")
    page, result = Path("both.html").read_text(), offline_rl.evaluate(run, demos="logs.parquet")
    (held_out,) = set(range(5)) - set(result.training_episodes)
    assert page.index(f"Episode {held_out}, which the run did not train on") < page.index("which the run trained on")
    assert shown(result.action_error[1]) in page


@pytest.mark.parametrize("name", ["v1/run-iql", "v2/run-flow"])
def test_runs_of_earlier_releases_are_judged(name):
    result = offline_rl.evaluate(ROOT / "tests/release" / name, demos=ROOT / "tests/release/v1/demos.parquet")
    assert result.judged_on == "all" and 0 < result.action_error[0] < 4
