import tracemalloc

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete

import offline_rl
from offline_rl import Dataset, Model, ModelConfig
from offline_rl.core import spaces
from offline_rl.core.batch import Batch
from offline_rl.estimation.clipping import log_likelihood
from offline_rl.estimation.endings import endings_of
from offline_rl.estimation.judge import ESTIMATORS, Judge
from tests.envs import Counter
from tests.helpers import cli, cli_json, refused
from tests.learners import tiny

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
    return Judge(data, gamma, fqe_updates=100)(model, wanted, stochastic=not deterministic)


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
    found = estimates(tabular(TARGET), Dataset.concatenate([data] * 4), ["is", "wis"], gamma=0.5)
    first, second = np.array([0.6, 0.6 * 2.8]), 1.4
    assert found["estimates"]["is"]["value"] == pytest.approx((first @ [1, 0.5 * 2] + second * 4) / 2)
    assert found["estimates"]["wis"]["value"] == pytest.approx(
        (0.6 + 1.4 * 4) / 2 + 0.5 * 2 * first[1] / (first[1] + second)
    )
    assert found["effective_sample_size"] == pytest.approx(4 * (first[1] + second) ** 2 / (first[1] ** 2 + second**2))


def test_the_command_ranks_runs_and_withholds_what_the_logs_cannot_support():
    data = steady([20] * 30)
    data.with_columns(rewards=1.0 * data["actions"]).save("logs.parquet")
    for action, name in enumerate(("bad", "good")):
        offline_rl.train("bc", demos=data.with_columns(actions=np.full(600, action)), steps=30, out=name)
    command = ["ope", "bad", "good", "--demos", "logs.parquet", "--gamma", 1]
    found = cli_json(*command)["runs"]
    assert [(run["rank"], run["run"], round(run["gain"])) for run in found] == [(1, "good", 10), (2, "bad", -10)]
    assert list(found[0]["estimates"]) == list(ESTIMATORS)
    shown = cli(*command).stdout
    assert "No figure from is, wis, dr. The effective sample size is" in shown and "number 2 by fqe" in shown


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
    assert list(cli_json(*command, "random.jsonl")["runs"][0]["estimates"]) == ["fqe"]
    drawn = cli_json(*command, "random.jsonl", "--stochastic")["runs"][0]["estimates"]
    assert len(drawn) == (4 if name == "bc" else 1)


def steady(lengths, terminated=False, network=False, **columns):
    """One state, in which every action earns 1. A network has to take over where noise hides that it is one."""
    steps, rng = sum(lengths), np.random.default_rng(0)
    last, ended = np.isin(np.arange(steps) + 1, np.cumsum(lengths)), np.broadcast_to(terminated, len(lengths))
    obs = rng.normal(0, float(network), (steps + 1, 3)).astype(np.float32)
    usual = {"obs": obs[:-1], "new_obs": obs[1:], "actions": np.arange(steps) % 2, "rewards": np.ones(steps)}
    usual |= {"terminateds": last & np.repeat(ended, lengths), "truncateds": last & ~np.repeat(ended, lengths)}
    return Dataset.from_arrays(usual | {"action_logp": np.full(steps, np.log(0.5))} | columns, OPEN, Discrete(2))


OPEN = Box(-np.inf, np.inf, (3,))
STRETCHES = np.random.default_rng(0).integers(3, 12, 100).tolist()


def coin():
    return tabular(np.ones((3, 2)), OPEN)


def values(found):
    return {name: each["value"] for name, each in found["estimates"].items()}


@pytest.mark.parametrize(
    ("terminated", "cut", "limit"),
    [
        ([5, 9, 30], [2], None),
        ([5, 9, 30], [31], None),
        ([5, 9, 30], [8, 8, 8], None),
        ([], STRETCHES, None),
        ([], [40, 70, 90, 90], None),
        ([], [50], None),
        ([], [20, 20], 20),
        ([], [1, 1], 1),
        ([5, 9, 20], [20, 20, 20, 13, 4], 20),
    ],
)
def test_a_time_limit_is_where_cuts_pile_up_at_the_greatest_length(terminated, cut, limit):
    assert endings_of(steady(terminated + cut, [True] * len(terminated) + [False] * len(cut))).limit == limit


def test_one_episode_shows_the_time_limit_of_a_registered_environment():
    offline_rl.record("Pendulum-v1", episodes=1, out="logs.parquet")
    assert endings_of(offline_rl.load("logs.parquet")).limit == 200


@pytest.mark.parametrize("network", [False, True])
def test_a_process_goes_on_after_outages(network):
    found = estimates(coin(), steady(STRETCHES, network=network), gamma=0.99)
    assert [values(found)[name] for name in ("fqe", "dr")] == pytest.approx([100, 100], rel=0.03)
    assert values(found)["is"] is None and "cut short" in found["estimates"]["wis"]["reason"]
    assert found["estimates"]["fqe"]["gain"] == pytest.approx(0, abs=1) and not found["warnings"]


@pytest.mark.parametrize("network", [False, True])
def test_unfinished_episodes_go_on_to_the_time_limit(network):
    found = estimates(coin(), steady([8] * 40 + [3] * 15 + [5] * 10, network=network), gamma=1.0)
    assert [values(found)[name] for name in ("fqe", "dr")] == pytest.approx([8, 8], rel=0.05)
    assert "25 of 65 episodes are cut short" in found["estimates"]["is"]["reason"]


@pytest.mark.parametrize("network", [False, True])
def test_an_endless_return_is_counted_as_far_as_the_logs_go(network):
    found = estimates(coin(), steady(STRETCHES, network=network), ["fqe"], gamma=1.0)
    assert values(found)["fqe"] == pytest.approx(11, rel=0.05) and "count 11 steps" in found["warnings"][0]


def test_a_time_limit_beyond_the_discounts_reach_is_a_cut_like_any_other():
    found = estimates(coin(), steady([700] * 3, network=True), ["fqe"], gamma=0.99)
    assert values(found)["fqe"] == pytest.approx(100, rel=0.03)


def test_one_cut_episode_does_not_shorten_the_others():
    data = steady([2, 3, 4, 5] * 30 + [1], [True] * 120 + [False])
    found = estimates(coin(), data, ["fqe"], gamma=1.0)
    assert values(found)["fqe"] == pytest.approx(3.5, rel=0.02)


def test_wrong_probabilities_give_no_figure():
    found = estimates(coin(), steady([5] * 30, action_logp=np.full(150, np.log(0.9))), ["is"])["estimates"]["is"]
    assert found["value"] is None and "ratios average 0.556" in found["reason"]
    assert "action_prob" in estimates(coin(), steady([5] * 30, action_logp=np.full(150, 0.5)))["warnings"][0]


@pytest.mark.parametrize("network", [False, True])
def test_an_end_by_the_clock_is_counted_to_the_step(network):
    """Only the fifth and last step pays, which the observation does not show."""
    data = steady([5] * 200, True, network)
    found = estimates(coin(), data.with_columns(rewards=1.0 * data["terminateds"]), ["fqe"], gamma=0.5)
    assert values(found)["fqe"] == pytest.approx(0.5**4, abs=0.02 if network else 1e-6)


def test_few_updates_still_reach_distant_rewards():
    data = steady([60] * 30, network=True, actions=np.random.default_rng(1).integers(2, size=1800))
    found = Judge(data.with_columns(rewards=1.0 * data["actions"]), 0.99, fqe_updates=1)(lambda obs: 1, ["fqe"])
    assert values(found)["fqe"] == pytest.approx((1 - 0.99**60) / 0.01, rel=0.05)


def gaussian(space, kind="gaussian"):
    torch.manual_seed(0)
    return Model(OPEN, space, ModelConfig(fcnet_hiddens=[], action_distribution=kind))


def with_actions(space, actions, logp):
    columns = dict(steady([2] * (len(logp) // 2)).batch, actions=actions, action_logp=logp)
    return Dataset.from_arrays(columns, OPEN, space)


@pytest.mark.parametrize("kind", ["gaussian", "mixture"])
def test_likelihoods_are_those_of_clipped_and_rounded_draws(kind):
    space = Dict(force=Box(-1, 1, (1,)), gear=Box(0, 3, (1,), np.int64))
    with torch.no_grad():
        distribution = gaussian(space, kind).distribution(Batch(obs=torch.zeros(100_000, 3)))
        drawn = spaces.clip(space, {name: x.numpy() for name, x in distribution.sample().items()})
        for force, gear in [(-1, 0), (1, 1), (1, 3), (0.2, 2)]:
            action = {"force": torch.full((100_000, 1), float(force)), "gear": torch.full((100_000, 1), gear)}
            width = 0.2 * (abs(force) < 1)
            share = ((np.abs(drawn["force"] - force) <= width / 2) & (drawn["gear"] == gear)).mean() / (width or 1)
            assert log_likelihood(distribution, space, action)[0].exp() == pytest.approx(share, rel=0.06, abs=1e-3)


@pytest.mark.parametrize("kind", ["gaussian", "mixture"])
def test_importance_sampling_is_right_for_rounded_actions_and_withheld_for_clipped_ones(kind):
    rng, gears, force = np.random.default_rng(0), Box(0, 3, (1,), np.int64), Box(-1, 1, (1,))
    data = with_actions(gears, rng.integers(4, size=(1000, 1)), np.full(1000, np.log(0.25)))
    found = estimates(gaussian(gears, kind), data, ["is"], gamma=1.0)
    assert values(found)["is"] == pytest.approx(2, rel=0.05) and not found["warnings"]

    actions = rng.uniform(-1, 1, (600, 1)).astype(np.float32)
    for logged, said in ((actions, "actions are clipped"), ((2 * actions).clip(-1, 1), "lie on a bound")):
        data = with_actions(force, logged, np.full(600, np.log(0.5)))
        assert said in estimates(gaussian(force, kind), data, ["is"])["estimates"]["is"]["reason"]


def test_memory_follows_the_steps():
    data = steady([1] * 3000 + [3000], True)
    tracemalloc.start()
    found = estimates(coin(), data, gamma=1.0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 70e6  # one table of all episodes by the longest takes more
    assert list(values(found).values()) == pytest.approx([6000 / 3001] * 4, rel=0.4)


def test_the_callers_random_numbers_are_left_alone(monkeypatch):
    offline_rl.record(Counter, episodes=2, out="logs.jsonl")
    offline_rl.train("bc", demos="logs.jsonl", steps=1, out="run")
    before, seeded = torch.get_rng_state(), []
    monkeypatch.setattr(torch.cuda, "manual_seed_all", seeded.append)
    cli("ope", "run", "--demos", "logs.jsonl", "--fqe-updates", 2)
    assert torch.equal(torch.get_rng_state(), before) and not seeded
