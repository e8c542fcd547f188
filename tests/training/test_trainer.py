import json
import logging
import tomllib
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch

import offline_rl
from offline_rl import Dataset, OfflineRLError, OfflineRLWarning, Run
from offline_rl.algorithms import ALGORITHMS
from offline_rl.algorithms.base import ParameterGroup
from offline_rl.learning.optimizers import FlatAdam
from offline_rl.training.loops import make_loop
from tests.envs import Counter, Spaces
from tests.helpers import ROOT, cli_json
from tests.learners import VECTOR, sample_task, tiny

PENDULUM = {"env": "Pendulum-v1", "demos": ROOT / "datasets/pendulum-noisy.parquet"}


def without_times(run):
    return [{name: value for name, value in row.items() if "seconds" not in name} for row in run.metrics()]


@pytest.mark.parametrize("name", ALGORITHMS)
def test_the_same_seed_gives_the_same_run(name):
    runs = [
        offline_rl.train(name, **sample_task(name), steps=24, out=f"run{i}", seed=seed, workers=0, options=tiny(name))
        for i, seed in enumerate((1, 1, 2))
    ]
    assert without_times(runs[0]) == without_times(runs[1]) != without_times(runs[2])


def test_flat_adam_is_adam():
    torch.manual_seed(0)
    ours, theirs = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
    theirs.load_state_dict(ours.state_dict())
    flat, adam = FlatAdam(ParameterGroup(list(ours.parameters()), 0.5)), torch.optim.Adam(theirs.parameters(), 0.1)
    flat.lr = 0.1
    for x in torch.randn(5, 3):
        flat.step(flat.gradient(ours(x).square().sum()))
        adam.zero_grad()
        theirs(x).square().sum().backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
        adam.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_ppo_learns_and_the_folder_holds_rows_checkpoints_and_the_config():
    options = {"train_batch_size": 400, "sgd_minibatch_size": 100, "evaluation_duration": 2, "lr": 3e-3}
    run = offline_rl.train("ppo", env="CartPole-v1", steps=8000, out="run", options=options)
    rows = run.metrics()
    assert [row["steps"] for row in rows] == list(range(400, 8001, 400))
    assert len(list(Path("run/checkpoints").iterdir())) == 20
    assert all(isinstance(value, int | float) for row in rows for value in row.values())
    assert run.best()[0]["evaluation/return_mean"] == max(row.get("evaluation/return_mean", 0) for row in rows)
    assert tomllib.loads(Path("run/config.toml").read_text())["lr"] == 3e-3
    assert offline_rl.evaluate(run, episodes=5).return_mean > 150


def test_bc_validates_on_whole_episodes_and_keeps_the_checkpoint_that_is_best_on_them(caplog):
    """Each episode has its own observation and a random action, so learning them cannot help with the others."""
    rng, episode = np.random.default_rng(0), np.repeat(np.arange(20), 5)
    demos = Dataset.from_arrays(
        {"obs": rng.normal(size=(20, 8))[episode], "actions": rng.integers(2, size=20)[episode], "eps_id": episode}
    )
    with caplog.at_level(logging.INFO):
        run = offline_rl.train("bc", demos=demos, steps=100, out="run", options={"validation_fraction": 0.4})
    (best, measure), last = run.best(), run.metrics()[-1]
    assert "12 episodes, and validating on 8" in caplog.text
    assert last["policy_loss"] < 0.05 and last["validation_loss"] > 0.7
    assert measure == "validation_loss" and best["steps"] < 100
    assert best[measure] == min(row[measure] for row in run.metrics())
    torch.testing.assert_close(run.weights(), run.weights(best["steps"]))


def test_actions_far_from_the_unit_range_are_scaled_exactly_once():
    def env():
        return Spaces(VECTOR, gymnasium.spaces.Box(100, 300, (1,)))

    offline_rl.record(env, lambda obs: [200 + 80 * obs[0]], episodes=40, out="demos.jsonl")
    offline_rl.convert("demos.jsonl", "demos.parquet")
    policy = offline_rl.train("bc", demos="demos.parquet", steps=300, out="run").load_policy()
    assert policy(np.array([0.5, 0, 0]))[0] == pytest.approx(240, abs=5)


@pytest.mark.parametrize("target", [name for name in ALGORITHMS if name not in ("flow", "dqn")])
@pytest.mark.parametrize("source", ["bc", "ppo", "td3", "td3bc", "iql"])
def test_a_run_started_from_another_begins_with_its_policy(source, target, caplog):
    first = offline_rl.train(source, **PENDULUM, steps=24, out="first", options=tiny(source))
    options = {key: value for key, value in tiny(target).items() if not key.startswith(("model.", "clone_updates"))}
    with caplog.at_level(logging.INFO):
        second = offline_rl.train(target, **PENDULUM, steps=16, out="second", init=first, workers=0, options=options)
    assert second.metrics()[0]["steps"] == 0
    assert second.metrics()[0]["evaluation/return_mean"] == pytest.approx(
        first.best()[0]["evaluation/return_mean"], rel=1e-4
    )
    has_same_critic = (source, target) in (("ppo", "ppo"), ("ppo", "a3c")) or (
        source in ("td3", "td3bc", "iql") and target in ("td3", "sac", "td3bc", "iql", "cql")
    )
    assert ("the policy and the critic" in caplog.text) == has_same_critic


def test_what_cannot_be_carried_over_is_said():
    first = offline_rl.train("bc", **PENDULUM, steps=2, out="first", options=tiny("bc"))
    with pytest.warns(OfflineRLWarning, match=r"start anew: actor\.encoder"):
        offline_rl.train(
            "bc", **PENDULUM, steps=1, out="wider", init=first, options=tiny("bc", **{"model.fcnet_hiddens": [9]})
        )
    with pytest.raises(OfflineRLError, match="do not fit"):
        offline_rl.Trainer("ppo", env="CartPole-v1", steps=1, out="other", init=first)


def test_the_imitation_weight_follows_its_schedule_and_the_phases_are_announced(caplog):
    options = tiny("ppo", report_interval=16, critic_warmup_steps=16, **{"imitation.weight": [[0, 1], [32, 0]]})
    with caplog.at_level(logging.INFO):
        run = offline_rl.train("ppo", **PENDULUM, steps=64, out="run", options=options)
    assert [row["imitation_weight"] for row in run.metrics()] == [1, 1, 0.5, 0, 0]
    assert [record.getMessage().split(",")[0] for record in caplog.records] == [
        "Recipe: imitate. `train --explain` lists the options that the run sets",
        "Cloning the demonstrations for 16 updates.",
        "Warming up the critic",
        "Learning from rewards and demonstrations",
        "Learning from rewards",
    ]
    clone, warmed, moved = (run.load_policy(steps)(np.ones(3) / 2) for steps in (0, 16, 64))
    assert clone == warmed != moved


def counter_demos(rewards=True):
    steps = {
        "obs": np.full((6, 1), 50.0),
        "actions": np.ones((6, 1)),
        "new_obs": np.full((6, 1), 50.0),
        "eps_id": [0] * 6,
    }
    return Dataset.from_arrays(steps | ({"rewards": np.zeros(6)} if rewards else {}))


def test_demonstrations_fill_their_share_of_every_batch_after_the_buffer_has_wrapped():
    options = tiny("td3", demo_fraction=0.25, **{"replay_buffer_config.capacity": 8})
    loop = make_loop(
        offline_rl.Trainer("td3", env=Counter, demos=counter_demos(), steps=32, out="run", options=options)._plan
    )
    while loop.remaining:
        loop.iterate()
        assert (loop.sample(3)[2][0]["obs"].ravel() == 50).tolist() == [False] * 12 + [True] * 4
    assert len(loop.replay) == 8


@pytest.mark.parametrize("memory", [False, True])
def test_demonstrations_carry_their_share_of_the_weight_under_prioritised_replay(memory):
    options = tiny("ddpg", demo_fraction=0.25, **{"model.use_lstm": memory, "model.max_seq_len": 4})
    loop = make_loop(
        offline_rl.Trainer("ddpg", env=Counter, demos=counter_demos(), steps=32, out="run", options=options)._plan
    )
    while loop.remaining:
        loop.iterate()
    loop.replay.update_priorities(np.array([0]), torch.zeros(1))  # beside this row, all others weigh next to nothing
    batch = loop.sample()[0][0]
    assert batch.mean(batch["weights"] * (batch["obs"][..., 0] == 50)) == pytest.approx(0.25)
    assert batch.mean(batch["weights"] * torch.ones_like(batch["rewards"])) == pytest.approx(1)


def test_the_steps_of_evaluations_are_counted():
    options = ("--steps", 4, "--out", "run", "--set", "evaluation_interval=2")
    result = cli_json("train", "td3", "--env", "tests.envs:Counter", *options)
    assert (result["last"]["evaluation/steps"], result["evaluation_steps"]) == (20 * 4, 2 * 20 * 4)


def test_demonstrations_without_rewards_still_serve_the_imitation_loss():
    options = tiny("td3", **{"imitation.weight": 1})
    run = offline_rl.train("td3", env=Counter, demos=counter_demos(rewards=False), steps=32, out="run", options=options)
    assert run.options["demo_fraction"] == 0 and run.metrics()[-1]["model/imitation_loss"] > 0


@pytest.mark.parametrize("by_td_error", [False, True])
def test_new_rows_can_take_their_td_error_as_priority(by_td_error):
    options = tiny("ddpg", **{"replay_buffer_config.worker_side_prioritization": by_td_error})
    options["num_steps_sampled_before_learning_starts"] = 100
    loop = make_loop(offline_rl.Trainer("ddpg", env=Counter, steps=8, out="run", options=options)._plan)
    loop.iterate()
    assert (loop.replay.priorities[np.arange(8)] != 1).all() == by_td_error


@pytest.mark.parametrize(("rate", "updates"), [(0.5, 12), (2, 48)])
def test_updates_per_step(rate, updates):
    options = tiny("td3", updates_per_step=rate, num_steps_sampled_before_learning_starts=8)
    assert (
        offline_rl.train("td3", env=Counter, steps=32, out="run", options=options).metrics()[-1]["updates"] == updates
    )


def test_kl_stop_ends_a_round_of_updates():
    counts = [
        offline_rl.train(
            "ppo", env=Counter, steps=16, out=f"run{stop}", options=tiny("ppo", num_sgd_iter=5, kl_stop=stop)
        ).metrics()[-1]["updates"]
        for stop in (0, 1e-9)
    ]
    assert counts == [10, 2]


def test_an_option_without_effect_is_pointed_out():
    with pytest.warns(OfflineRLWarning, match="'imitation.weight' has no effect, because there are no demonstrations"):
        offline_rl.Trainer("ppo", env=Counter, steps=1, out="run", options={"imitation.weight": 10})


def test_overwrite_replaces_only_runs_and_only_once_the_new_one_works():
    arguments = {"env": Counter, "steps": 16, "options": tiny("ppo"), "overwrite": True}
    before = offline_rl.train("ppo", out="run", **arguments).metrics()
    with pytest.raises(OfflineRLError, match="motor burned out"):
        offline_rl.train("ppo", out="run", **arguments | {"env": "tests.envs:Broken"})
    assert Run("run").metrics() == before
    Path("thesis").mkdir()
    Path("thesis/draft.txt").write_text("precious")
    with pytest.raises(OfflineRLError, match="not a run"):
        offline_rl.train("ppo", out="thesis", **arguments)


def test_an_id_from_a_dataset_never_imports_anything():
    Path("planted.py").write_text("raise SystemExit('imported')")
    demos = Dataset.from_arrays(counter_demos().to_arrays(), env_id="planted:Thing-v0")
    run = offline_rl.train("bc", demos=demos, steps=1, out="run", options={"validation_fraction": 0})
    with pytest.raises(OfflineRLError, match="--env"):
        offline_rl.evaluate(run)


def test_a_damaged_or_newer_run_is_refused_with_a_message():
    offline_rl.train("ppo", env=Counter, steps=16, out="run", options=tiny("ppo"))
    next(Path("run/checkpoints").iterdir()).write_bytes(json.dumps("not weights").encode())
    with pytest.raises(OfflineRLError, match="missing or damaged"):
        offline_rl.load_policy("run")
    config = Path("run/config.toml")
    config.write_text(config.read_text().replace("format_version = ", "format_version = 9"))
    with pytest.raises(OfflineRLError, match="Upgrade"):
        offline_rl.load_policy("run")
