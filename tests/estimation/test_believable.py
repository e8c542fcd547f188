"""Intervals hold the truth, and what the logs cannot support gets no figure and no rank."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from scipy.stats import binom

import offline_rl
from offline_rl import Dataset, OfflineRLError
from offline_rl.estimation.judge import ESTIMATORS
from offline_rl.estimation.logged import choices
from tests.estimation.problems import coverage
from tests.estimation.test_deciding import controller, drifting
from tests.helpers import ROOT, cli
from tests.learners import tiny

pytestmark = pytest.mark.filterwarnings("ignore::offline_rl.OfflineRLWarning")


def episodes(length, obs, actions, rewards, spaces, **more):
    rows = np.arange(len(actions))
    ends = {"eps_id": rows // length, "terminateds": rows % length == length - 1, "truncateds": rows < 0}
    return Dataset.from_arrays({"obs": obs, "actions": actions, "rewards": rewards, **ends, **more}, *spaces)


def judged(policy, logs, **options):
    return offline_rl.ope([policy], logs, **options)["runs"][0]


@pytest.mark.parametrize(
    ("problem", "seeds", "names"),
    [
        ("table", 40, list(ESTIMATORS)),
        ("sparse table", 40, ["fqe"]),
        ("table with outages", 40, ["fqe", "dr"]),
        ("blurred table", 10, list(ESTIMATORS)),
        ("offers", 10, list(ESTIMATORS)),
        ("regulator", 10, ["fqe"]),
    ],
)
def test_intervals_hold_the_value_and_the_gain_and_are_not_idly_wide(problem, seeds, names):
    counts = coverage(problem, range(seeds), updates=20)
    for name in names:
        assert counts[name, "given"] == seeds
        assert min(counts[name, "value"], counts[name, "gain"]) >= binom.ppf(0.02, seeds, 0.95), name
        assert counts[name, "half-width"] / seeds < 6 * np.sqrt(counts[name, "squared error"] / seeds), name


def test_a_gap_in_the_table_counts_as_what_the_logs_did_and_widens_the_interval():
    """Three contexts, of which the last never saw the second offer."""
    obs, actions = np.repeat([0, 1, 2], [450, 450, 100]), np.arange(1000) % 2 * (np.arange(1000) < 900)
    found = judged(lambda obs: 1, episodes(1, obs, actions, np.where(obs == 0, 0, 1.0), (Discrete(3), Discrete(2))))
    fqe = found["estimates"]["fqe"]
    assert fqe["value"] == pytest.approx(0.55) and fqe["interval"][0] < 0.55 - 0.1 * 0.55


def test_an_action_that_the_logs_avoid_gets_no_figure_and_no_rank():
    data = episodes(2, np.arange(400) % 2, np.arange(400) // 2 % 2, -np.ones(400), (Discrete(2), Discrete(3)))
    known, unknown = offline_rl.ope([lambda obs: 2, lambda obs: 0], data, gamma=1.0)["runs"]
    assert (known["rank"], known["gain"], known["estimates"]["fqe"]["value"]) == pytest.approx((1, 0, -2))
    assert unknown["rank"] is unknown["gain"] is unknown["estimates"]["fqe"]["value"] is None
    assert "never logged" in unknown["reason"]


def test_logs_without_a_failure_give_no_figure_to_a_policy_that_would_fail():
    logs = ROOT / "datasets/cartpole-expert.parquet"
    (found,) = offline_rl.ope(lambda obs: 0, logs, estimators=["fqe"], fqe_updates=5)["runs"]
    assert found["estimates"]["fqe"]["value"] is None and "same reward" in found["reason"]


def test_a_far_controller_comes_last_and_the_command_says_why():
    drifting().save("logs.parquet")
    shown = cli(
        "ope", "numpy:negative", f"{__name__}:controller", "numpy:sign", "--demos", "logs.parquet", "--fqe-updates", 5
    )
    assert "numpy:sign, not ranked\nNo figure from fqe" in shown.stdout and "lie far" in shown.stdout
    assert shown.stdout.index(controller.__name__) < shown.stdout.index("numpy:sign")


def test_no_sale_in_the_matching_rows_does_not_prove_that_there_is_none():
    actions = np.arange(200) % 2
    rewards, logp = 1.0 * (np.arange(200) == 2), np.full(200, np.log(0.5))
    data = episodes(1, np.zeros(200, int), actions, rewards, [Discrete(2)] * 2, action_logp=logp)
    for found in judged(lambda obs: 1, data)["estimates"].values():
        assert found["value"] == 0 and found["interval"] == pytest.approx([0, 0.037], abs=0.002)


def test_fqe_is_withheld_where_the_observation_hides_what_matters():
    """The first action sets the second step's reward, and leaves no trace in the observation."""
    actions = np.random.default_rng(0).integers(2, size=4000)
    rewards, logp = np.roll(actions, 1) * (np.arange(4000) % 2.0), np.full(4000, np.log(0.5))
    data = episodes(2, np.arange(4000) % 2, actions, rewards, [Discrete(2)] * 2, action_logp=logp)
    result = offline_rl.ope(lambda obs: 1, data, gamma=1.0)
    found = result["runs"][0]["estimates"]
    assert "contradicts" in found["fqe"]["reason"] and found[result["ranked_by"]]["value"] == pytest.approx(1, abs=0.1)


def test_a_run_is_judged_by_its_deployed_actions_unless_told_otherwise():
    actions = (np.arange(600) % 3 == 0).astype(int)
    data = episodes(1, np.zeros(600, int), actions, 1.0 * actions, [Discrete(2)] * 2)
    run = offline_rl.train("bc", demos=data, steps=100, out="run")
    chances = run.load_policy().probabilities(0)
    assert chances == pytest.approx([2 / 3, 1 / 3], abs=0.1) and judged(run, data)["gain"] == pytest.approx(-1 / 3)
    for option in ({"stochastic": True}, {"deterministic": False}):
        assert judged(run, data, **option)["estimates"]["fqe"]["value"] == pytest.approx(chances[1], abs=1e-5)


def test_luck_in_the_training_logs_is_not_taken_for_a_gain():
    def noise(seed):
        rng = np.random.default_rng(seed)
        columns = rng.integers(50, size=2000), rng.integers(4, size=2000), rng.random(2000)
        return episodes(1, *columns, (Discrete(50), Discrete(4)), action_logp=np.full(2000, np.log(0.25)))

    run = offline_rl.train("marwil", demos=noise(0), steps=5, out="run")
    assert all("split" in found["reason"] for found in judged(run, noise(0))["estimates"].values())
    low, high = judged(run, noise(1))["gain_interval"]
    assert low < 0 < high


@pytest.mark.parametrize(("name", "options"), [("flow", {}), ("bc", {"model.use_lstm": True})])
def test_memory_and_chunks_are_judged_as_they_are_deployed(name, options):
    data = drifting(steps=270)
    run = offline_rl.train(name, demos=data, steps=2, out="run", options=tiny(name, evaluation_interval=0, **options))
    policy, deployed = run.load_policy(), []
    for episode in data:
        policy.reset()
        deployed += [policy(obs) for obs in episode["obs"]]
    chosen = choices(run.load_model(), data)
    assert chosen.samples[: data.steps, 0] == pytest.approx(np.array(deployed), abs=1e-4) and chosen.memory is not None
    with pytest.raises(OfflineRLError, match="Only Discrete"):
        policy.probabilities(data["obs"][0])


def test_probabilities_follow_the_memory_and_leave_it_alone():
    data = episodes(5, np.arange(50) % 3, np.arange(50) % 2, np.ones(50), (Discrete(3), Discrete(2)))
    options = tiny("bc", evaluation_interval=0, **{"model.use_lstm": True})
    policy = offline_rl.train("bc", demos=data, steps=5, out="run", options=options).load_policy()
    first = policy.probabilities(1)
    assert (policy.probabilities(1) == first).all() and policy(1) == first.argmax()
    assert (policy.probabilities(1) != first).any() and first.sum() == pytest.approx(1)


def test_a_run_is_asked_about_all_episodes_at_once():
    rng, calls = np.random.default_rng(0), []
    columns = rng.uniform(-1, 1, (5000, 1)), rng.integers(2, size=5000), rng.random(5000)
    data = episodes(1, *columns, (Box(-1, 1, (1,)), Discrete(2)))
    model = offline_rl.Model(data.observation_space, data.action_space)
    model.head.register_forward_hook(lambda *_: calls.append(1))
    assert choices(model, data).probabilities.shape == (10_000, 2) and len(calls) < 10
