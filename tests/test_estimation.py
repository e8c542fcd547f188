import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import offline_rl
from offline_rl import Dataset, Model, ModelConfig
from offline_rl.estimation.ope import ESTIMATORS, estimate
from tests.envs import Counter
from tests.helpers import ROOT, cli, cli_json, refused
from tests.learning import tiny

# Three states and two actions. Each step ends the episode one time in five, and the fourth meets the time limit.
MOVES = np.array([[[0.7, 0.3, 0], [0.1, 0.6, 0.3]], [[0.5, 0.5, 0], [0, 0.2, 0.8]], [[0.9, 0, 0.1], [0.2, 0.2, 0.6]]])
REWARDS = np.array([[0.5, 0], [0, 1], [2, -1]])
LOGGING, TARGET = np.array([[0.5, 0.5], [0.6, 0.4], [0.4, 0.6]]), np.array([[0.3, 0.7], [0.3, 0.7], [0.7, 0.3]])
GAMMA, HORIZON = 0.9, 4


def truth(policy):
    values = np.zeros(3)
    for _ in range(HORIZON):
        values = (policy * (REWARDS + GAMMA * 0.8 * MOVES @ values)).sum(1)
    return values[0]


def logs(episodes, seed):
    rng, states, alive, steps = np.random.default_rng(seed), np.zeros(episodes, int), np.arange(episodes), []
    for t in range(HORIZON):
        actions = (rng.random(len(alive)) < LOGGING[states, 1]).astype(int)
        following = (rng.random((len(alive), 1)) > MOVES[states, actions].cumsum(1)[:, :-1]).sum(1)
        ended = rng.random(len(alive)) < 0.2
        step = {"obs": states, "actions": actions, "rewards": REWARDS[states, actions] + rng.normal(0, 0.5, len(alive))}
        step |= {"new_obs": following, "terminateds": ended, "truncateds": ~ended & (t == HORIZON - 1), "eps_id": alive}
        steps.append(step | {"t": np.full(len(alive), t), "action_logp": np.log(LOGGING[states, actions])})
        states, alive = following[~ended], alive[~ended]
    return Dataset.from_arrays(
        {name: np.concatenate([step[name] for step in steps]) for name in steps[0]}, Discrete(3), Discrete(2)
    )


def tabular(policy, observation_space=None):
    model = Model(observation_space or Discrete(3), Discrete(2), ModelConfig(fcnet_hiddens=[], vf_share_layers=True))
    model.head.parts[0].logits.weight.data[:, :3] = torch.tensor(policy).log().T
    return model


def estimates(model, data, wanted=None, gamma=GAMMA, deterministic=False):
    torch.manual_seed(0)
    return estimate(model, data, wanted, gamma, deterministic, fqe_updates=400, seed=0)


@pytest.mark.parametrize("deterministic", [False, True])
def test_every_estimator_converges_to_the_truth(deterministic):
    found = estimates(tabular(TARGET), logs(8000, seed=0), deterministic=deterministic)
    expected = truth(TARGET.round() if deterministic else TARGET)
    assert abs(expected - truth(LOGGING)) > 0.3 and not found["warnings"]
    for name in ESTIMATORS:
        assert found["estimates"][name]["value"] == pytest.approx(expected, abs=0.12 if deterministic else 0.04), name


def test_intervals_cover_the_truth():
    model, covered = tabular(TARGET), dict.fromkeys(ESTIMATORS, 0)
    for seed in range(100):
        for name, found in estimates(model, logs(100, seed))["estimates"].items():
            covered[name] += found["interval"][0] <= truth(TARGET) <= found["interval"][1]
    assert all(85 <= count < 100 for count in covered.values()), covered


def test_a_network_finds_the_value_where_states_cannot_be_counted():
    data, space = logs(1000, seed=0), Box(-np.inf, np.inf, (4,))
    noise = np.random.default_rng(0).normal(0, 1e-3, (data.steps, 1))
    vectors = {name: np.hstack([np.eye(3)[data[name]], noise]) for name in ("obs", "new_obs")}
    found = estimates(tabular(TARGET, space), data.with_columns(**vectors).with_spaces(space, Discrete(2)), ["fqe"])
    low, high = found["estimates"]["fqe"]["interval"]
    assert low < truth(TARGET) < high < low + 0.6


def test_weights_use_the_new_policys_probability_of_the_logged_action():
    steps = {
        "obs": [0, 1, 0],
        "actions": [0, 1, 1],
        "rewards": [1.0, 2, 4],
        "eps_id": [0, 0, 1],
        "terminateds": [0, 1, 1],
    }
    data = Dataset.from_arrays(steps | {"action_logp": np.log([0.5, 0.25, 0.5])}, Discrete(3), Discrete(2))
    found = estimates(tabular(TARGET), data, ["is", "wis"], gamma=0.5)
    first, second = np.array([0.6, 0.6 * 2.8]), 1.4
    assert found["estimates"]["is"]["value"] == pytest.approx((first @ [1, 0.5 * 2] + second * 4) / 2)
    assert found["estimates"]["wis"]["value"] == pytest.approx(
        (0.6 + 1.4 * 4) / 2 + 0.5 * 2 * first[1] / (first[1] + second)
    )
    assert found["effective_sample_size"] == pytest.approx((first[1] + second) ** 2 / (first[1] ** 2 + second**2))


def test_the_command_ranks_runs_and_warns_when_the_logs_cannot_support_an_estimate():
    offline_rl.record("CartPole-v1", episodes=30, out="logs.parquet")
    offline_rl.record("CartPole-v1", lambda obs: 0, episodes=5, out="left.parquet")
    for name, demos in (("bad", "left.parquet"), ("good", ROOT / "datasets/cartpole-expert.parquet")):
        offline_rl.train("bc", demos=demos, steps=200, out=name)
    command = ["ope", "bad", "good", "--demos", "logs.parquet", "--fqe-updates", 400]
    result = cli_json(*command)
    assert [run["run"] for run in result["runs"]] == ["good", "bad"]
    assert list(result["runs"][0]["estimates"]) == list(ESTIMATORS)
    shown = cli(*command[:-1], 1)
    assert "effective sample size is" in shown.stderr and "number 2 by fqe" in shown.stdout


@pytest.mark.parametrize("name", ["bc", "td3bc"])
@pytest.mark.parametrize("memory", [False, True])
def test_probabilities_are_never_invented(name, memory):
    offline_rl.record(Counter, lambda obs: [0.5], episodes=3, out="logs.jsonl")
    offline_rl.record(Counter, episodes=3, out="random.jsonl")
    offline_rl.train(
        name,
        demos="logs.jsonl",
        steps=2,
        out="run",
        options=tiny(name, evaluation_interval=0, **{"model.use_lstm": memory}),
    )
    command = ["ope", "run", "--fqe-updates", 2, "--demos"]
    (run,) = cli_json(*command, "logs.jsonl")["runs"]
    assert list(run["estimates"]) == ["fqe"] and "action_logp" in run["warnings"][0]
    assert "action_logp" in refused(*command, "logs.jsonl", "--estimator", "wis")
    assert len(cli_json(*command, "random.jsonl")["runs"][0]["estimates"]) == (4 if name == "bc" else 1)
