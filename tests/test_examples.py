import functools
import runpy
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

import offline_rl
from examples.beta_policy import BetaPPO
from offline_rl.acting.collector import Collector
from tests.envs import Counter
from tests.helpers import ROOT

OWN_TESTS = ("demo", "step_log", "simulated_arm", "optuna_search", "mlflow_logging")
EXAMPLES = sorted(path for path in (ROOT / "examples").glob("*.py") if path.stem not in OWN_TESTS)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_example_runs(example, monkeypatch):
    monkeypatch.setattr(sys, "argv", [str(example), "--steps", "64", "--out", "run"])
    monkeypatch.setattr(offline_rl, "evaluate", functools.partial(offline_rl.evaluate, episodes=2))
    runpy.run_path(str(example), run_name="__main__")
    assert offline_rl.Run("run").metrics()[-1]["steps"] >= 64


def test_optuna_prunes_a_trial_and_its_run_is_whole(monkeypatch):
    optuna = pytest.importorskip("optuna")
    monkeypatch.setattr(optuna.Trial, "should_prune", lambda trial: trial.number == 1)
    monkeypatch.setattr(offline_rl, "evaluate", functools.partial(offline_rl.evaluate, episodes=2))
    study = runpy.run_path(str(ROOT / "examples/optuna_search.py"))["main"](steps=64, trials=2, out="search")
    assert [trial.state.name for trial in study.trials] == ["COMPLETE", "PRUNED"]
    pruned = offline_rl.Run("search/trial-1")
    assert pruned.metrics()[-1]["steps"] in study.trials[1].intermediate_values and pruned.load_policy()


def test_mlflow_gets_every_row(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", mlflow := mock.MagicMock())
    runpy.run_path(str(ROOT / "examples/mlflow_logging.py"))["main"](steps=64, out="run")
    logged = [call.kwargs["step"] for call in mlflow.log_metrics.call_args_list]
    assert logged == [row["steps"] for row in offline_rl.Run("run").metrics()]
    assert mlflow.log_params.call_args.args[0]["model.fcnet_hiddens"] == [64, 64]


def test_the_demo_ends_with_its_table():
    done = subprocess.run([sys.executable, ROOT / "examples/demo.py", "--steps", "400"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rows = dict(line.rsplit(maxsplit=1) for line in done.stdout.splitlines()[-3:])
    assert list(rows) == ["Teacher", "Clone", "PPO with demonstrations"]
    assert all(-200 <= float(value) < -80 for value in rows.values())


def beta_policy(**options):
    torch.manual_seed(0)
    return BetaPPO(Counter.observation_space, Box(-2, 2, (1,)), **options)


def test_the_beta_policy_uses_the_whole_range_and_its_traces_stop_at_time_limits():
    policy = beta_policy(reward_scale=1)
    torch.nn.init.zeros_(policy.critic[-1].weight)
    torch.nn.init.constant_(policy.critic[-1].bias, 10)
    batch = Collector(lambda: Counter(2), policy, num_envs=4, seed=0).collect(400)
    assert batch["actions"].min() < -1.5 < 1.5 < batch["actions"].max()
    assert batch["action_logp"].shape == (400, 1)
    advantages, targets = policy.advantages_and_targets(batch)
    np.testing.assert_allclose(advantages, [0.9 + 0.99 * 0.95 * 0.9, 0.9] * 200, rtol=1e-5)
    np.testing.assert_allclose(targets, advantages + 10)


@pytest.mark.parametrize("distribution", ["beta", "gaussian"])
def test_the_beta_policy_saves_all_its_state_and_copes_with_one_row(distribution):
    policy, restored = beta_policy(distribution=distribution), beta_policy(distribution=distribution)
    batch, weights = Collector(Counter, policy, num_envs=1, seed=0).collect(3), policy.get_weights()
    assert np.isfinite(list(policy.learn_on_batch(batch.rows(slice(1))).values())).all()
    policy.learn_on_batch(batch)
    assert not torch.equal(weights["0.weight"], policy.get_weights()["0.weight"])
    restored.set_state(policy.get_state())
    assert restored.entropy_coeff == pytest.approx(1e-3 * 0.99**2)
    assert restored.learn_on_batch(batch) == pytest.approx(policy.learn_on_batch(batch), abs=1e-5)
