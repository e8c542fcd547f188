"""Each loss against the same formula worked out in NumPy, on linear networks with simple weights."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

import offline_rl
from examples import two_routes
from offline_rl import Batch, DataError, Dataset, OfflineRLError
from offline_rl.algorithms.iql import Edges
from offline_rl.core.batch import tree_map
from offline_rl.learning.learner import Learner
from tests.helpers import columns, small_dataset
from tests.learners import make_algorithm

LINE = Box(-1, 1, (1,))
S, A, R, S2, DISCOUNT = np.array([[0.5, -0.5], [0.2, -0.4], [1.0, -2.0], [1.0, 0.3], [0.9, 0.0]])
BATCH = Batch(obs=S[:, None], actions=A[:, None], rewards=R, new_obs=S2[:, None], discounts=DISCOUNT)


def q(s, a):
    return np.array([s + 2 * a, 3 * s - a + 0.5])


def log_prob(s, a):
    """The policy is a Gaussian around 0.6 s with deviation 1."""
    return -0.5 * (a - 0.6 * s) ** 2 - 0.5 * np.log(2 * np.pi)


def linear(name, **options):
    """V(s) is 2 s, and the critics are `q`."""
    options |= {"model.fcnet_hiddens": [], "model.squash_actions": False} | (
        {} if name == "marwil" else {"critic_hiddens": []}
    )
    algorithm = make_algorithm(name, options, LINE, LINE)
    algorithm.model.head.parts[0].mean.weight.data.fill_(0.6)
    algorithm.model.value_head.weight.data.fill_(2)
    if name != "marwil":
        algorithm.set_weights(
            {
                "critic.critics.output.weight": torch.tensor([[[1.0], [2]], [[3], [-1]]]),
                "critic.critics.output.bias": torch.tensor([[[0.0]], [[0.5]]]),
            }
        )
    return algorithm


def losses(algorithm, batch=BATCH, **more):
    tensors = tree_map(lambda column: torch.tensor(column, dtype=torch.float32), Batch(batch, **more))
    return {name: loss.item() for name, loss in algorithm.losses(tensors).losses.items()}


def test_td3bc():
    td3bc = linear("td3bc", smooth_target_policy=False, alpha=2.5, critic_penalty=0.5)
    y = R + DISCOUNT * (q(S2, 0.6 * S2).min(0) - 0.5 * (0.6 * S2 - 0.1) ** 2)
    own = q(S, 0.6 * S)[0]
    expected = {
        "value": ((q(S, A) - y) ** 2).sum(0).mean(),
        "policy": -2.5 * own.mean() / abs(own).mean() + ((0.6 * S - A) ** 2).mean(),
    }
    assert losses(td3bc, next_actions=np.full((2, 1), 0.1), has_next_action=np.ones(2)) == pytest.approx(expected)
    prepared = td3bc.prepare(small_dataset(actions=np.arange(5.0)[:, None]))
    assert prepared["next_actions"][prepared["has_next_action"]].ravel().tolist() == [1, 2, 4]


def test_iql():
    u = q(S, A).min(0) - 2 * S
    weights = np.minimum(np.exp(3 * u / np.sqrt((u**2).mean())), 0.5)
    value = (np.where(u < 0, 0.2, 0.8) * u**2).mean() + ((q(S, A) - R - DISCOUNT * 2 * S2) ** 2).sum(0).mean()
    expected = {"policy": -(weights * log_prob(S, A)).mean(), "value": value}
    assert losses(linear("iql", expectile=0.8, beta=3, max_weight=0.5)) == pytest.approx(expected)


def test_continuous_cql(monkeypatch):
    """With every normal draw at 0.1 and every uniform one at 0.75 of the range."""
    monkeypatch.setattr(torch, "randn_like", lambda x: torch.full_like(x, 0.1))
    monkeypatch.setattr(torch, "rand_like", lambda x: torch.full_like(x, 0.75))
    cql, own = linear("cql", num_actions=1, min_q_weight=5, temperature=2, entropy_coeff=0.1, bc_iters=1), 0.6 * S + 0.1
    y = R + DISCOUNT * q(S2, 0.6 * S2 + 0.1).min(0)
    soft_maximum = 2 * np.log(np.exp(q(S, own) / 2 - log_prob(S, own)) + np.exp(q(S, 0.5) / 2) / 0.5)
    value = ((q(S, A) - y) ** 2 + 5 * (soft_maximum - q(S, A))).sum(0).mean()
    policy = -q(S, own).min(0).mean() - 0.1 * 0.5 * np.log(2 * np.pi * np.e)
    assert losses(cql) == pytest.approx({"policy": policy, "value": value})
    cql.advance(0)
    assert losses(cql)["policy"] == pytest.approx(-log_prob(S, A).mean())


def test_discrete_cql_leaves_illegal_actions_out_of_targets_penalty_and_policy():
    options = {"model.fcnet_hiddens": [], "critic_hiddens": [], "twin_q": False, "min_q_weight": 2}
    cql = make_algorithm("cql", options, Dict(action_mask=MultiBinary(3)), Discrete(3, start=1))
    weights = {
        "critic.critics.output.weight": torch.zeros(1, 3, 3),
        "critic.critics.output.bias": torch.tensor([[[1.0, 2, 9]]]),
    }
    cql.set_weights(weights | {"model.head.parts.0.logits.weight": torch.zeros(3, 3)})
    batch = Batch(
        obs={"action_mask": [[1, 1, 0]]},
        new_obs={"action_mask": [[1, 0, 0]]},
        actions=[1],
        rewards=[3],
        discounts=[0.5],
    )
    assert losses(cql, batch) == pytest.approx({"policy": np.log(2), "value": 2.5**2 + 2 * (np.logaddexp(1, 2) - 1)})


def test_marwil_caps_its_weights_and_its_norm_follows_the_advantages():
    marwil = linear("marwil", beta=2, max_weight=3, vf_coeff=0.5, moving_average_sqd_adv_norm_update_rate=0.25)
    marwil.value_scale.fill_(1)
    more = {"returns": np.array([4.0, -3]), "final_obs": S2[:, None], "final_discounts": DISCOUNT}
    advantages = more["returns"] + DISCOUNT * 2 * S2 - 2 * S
    norm = (advantages**2).mean()
    weights = np.minimum(np.exp(2 * advantages / np.sqrt(norm)), 3)
    assert weights[0] == 3
    assert losses(marwil, **more) == pytest.approx({"policy": -(weights * log_prob(S, A)).mean(), "value": 0.25 * norm})
    Learner(marwil, 10).update(tree_map(lambda column: torch.tensor(column).float(), Batch(BATCH, **more)))
    marwil.after_update(1, {"vf_loss": torch.tensor(0.0)})
    assert marwil.sqd_adv_norm.item() == pytest.approx(0.75 * norm)


def test_marwils_returns_stay_in_their_episode_and_bootstrap_at_time_limits():
    prepared = linear("marwil", gamma=0.5).prepare(small_dataset([3, 2]))
    assert prepared["returns"].tolist() == [1, 2, 2, 5, 4]
    assert prepared["final_discounts"].tolist() == [0, 0, 0, 0.25, 0.5]
    assert prepared["final_obs"].ravel().tolist() == [3, 3, 3, 105, 105]


def bandit():
    """Action 0 is taken three times as often as action 1, which alone pays."""
    actions = (np.arange(200) % 4 == 0).astype(int)
    steps = columns([1] * 200) | {"obs": np.zeros((200, 1)), "actions": actions, "rewards": 1.0 * actions}
    return Dataset.from_arrays(steps | {"terminateds": np.ones(200, bool), "trust": 1 + 9 * actions})


@pytest.mark.parametrize(
    ("name", "options", "action"),
    [
        ("bc", {}, 0),
        ("bc", {"weight_column": "trust"}, 1),
        ("bc", {"best_fraction": 0.25}, 1),
        ("marwil", {}, 1),
        ("iql", {"tau": 0.1}, 1),
        ("cql", {}, 1),
    ],
)
def test_what_is_learned_from_a_mostly_wrong_teacher(name, options, action):
    options = options | {
        "model.fcnet_hiddens": [],
        **dict.fromkeys(("lr",) if name in ("bc", "marwil") else ("actor_lr", "critic_lr"), 0.05),
    }
    run = offline_rl.train(
        name, demos=bandit(), steps=50, out="run", options=options | ({"min_q_weight": 0.1} if name == "cql" else {})
    )
    assert run.load_policy("last")(np.zeros(1)) == action
    assert run.best()[1] == ("validation_loss" if name == "bc" else "steps")


@pytest.mark.parametrize("name", ["marwil", "td3bc", "iql", "cql"])
def test_data_without_rewards_is_pointed_to_bc(name):
    steps = {key: column for key, column in columns().items() if key != "rewards"} | {
        "actions": np.linspace(0, 1, 5)[:, None]
    }
    with pytest.raises(OfflineRLError, match=r"needs rewards.*Use bc"):
        offline_rl.train(name, demos=Dataset.from_arrays(steps), steps=1, out="run")


@pytest.mark.parametrize(("column", "message"), [("trsut", "Did you mean 'trust'"), ("debt", "0 or more")])
def test_bad_weights_are_refused(column, message):
    with pytest.raises(DataError, match=message):
        offline_rl.train(
            "bc", demos=bandit().with_columns(debt=-np.ones(200)), steps=1, out="run", options={"weight_column": column}
        )


def test_a_gaussian_averages_two_routes_and_a_mixture_takes_one():
    passed = two_routes.main(300, "run")
    assert passed["gaussian"] < 0.1 and passed["mixture"] > 0.9


@pytest.mark.parametrize("name", ["td3bc", "iql"])
def test_targets_look_further_ahead_in_a_controllers_logs_than_in_random_ones(name):
    t = np.arange(2000)
    for actions, n_step in ((np.random.default_rng(0).uniform(-1, 1, 2000), 1), (np.sin(t / 3), 5), (t * 0.0, 1)):
        columns = {
            "obs": t[:, None] / 2000,
            "actions": np.c_[actions, t * 0 + 0.5],
            "rewards": t * 0.0,
            "eps_id": t // 100,
        }
        run = offline_rl.train(name, demos=offline_rl.Dataset.from_arrays(columns), steps=1, out="run", overwrite=True)
        assert run.options["n_step"] == n_step


@pytest.mark.parametrize(("name", "terminates", "n_step"), [("td3bc", False, 1), ("td3bc", True, 5), ("iql", False, 5)])
def test_td3bc_looks_one_step_ahead_where_rewards_are_dense_and_nothing_ends(name, terminates, n_step):
    t = np.arange(2000)
    columns = {"obs": t[:, None] / 2000, "actions": np.sin(t / 3)[:, None], "rewards": np.cos(t), "eps_id": t // 100}
    logs = offline_rl.Dataset.from_arrays(columns | {"terminateds": (t % 100 == 99) & terminates})
    assert offline_rl.train(name, demos=logs, steps=1, out="run").options["n_step"] == n_step


@pytest.mark.parametrize(("terminates", "gamma", "value"), [(False, 0.99, -200), (False, 0.9, -20), (True, 1, -20)])
def test_discrete_cql_starts_from_the_value_of_the_logs(terminates, gamma, value):
    t = np.arange(200)
    columns = {"obs": t[:, None] / 200, "actions": t % 2, "rewards": t * 0 - 2.0, "eps_id": t // 10}
    logs = Dataset.from_arrays(columns | {"terminateds": (t % 10 == 9) & terminates})
    run = offline_rl.train("cql", demos=logs, steps=1, out="run", options={"gamma": gamma, "reward_scale": 1})
    assert run.options["initial_value"] == value
    assert run.metrics()[-1]["mean_q"] == pytest.approx(value, abs=3)


@pytest.mark.parametrize("name", ["cql", "iql"])
def test_a_rare_action_is_not_taken_for_the_best_where_every_reward_is_a_cost(name):
    rng = np.random.default_rng(0)
    is_rare = rng.random(2000) < 0.05
    columns = {"obs": rng.normal(size=(2000, 2)), "actions": is_rare.astype(int), "rewards": -10.0 - is_rare}
    logs = Dataset.from_arrays(columns | {"eps_id": np.arange(2000) // 500})
    policy = offline_rl.load_policy(offline_rl.train(name, demos=logs, steps=300, out="run"))
    assert np.mean(policy.predict(columns["obs"])) < 0.05


@pytest.mark.parametrize(("unit", "offset"), [(1, 0), (1000, 0), (1, -1)])
def test_cql_prefers_the_rarer_action_that_pays_now_and_then(unit, offset):
    rng = np.random.default_rng(1)
    actions = (rng.random(3000) < 0.25).astype(int)
    rewards = unit * (offset + 1.0 * (rng.random(3000) < np.where(actions, 0.1, 0.01)))
    steps = {"obs": np.ones((3000, 1)), "actions": actions, "rewards": rewards, "terminateds": np.ones(3000, bool)}
    steps["truncateds"] = ~steps["terminateds"]
    options = {"model.fcnet_hiddens": [], "critic_hiddens": [], "actor_lr": 0.05, "critic_lr": 0.05}
    run = offline_rl.train("cql", demos=Dataset.from_arrays(steps), steps=100, out="run", options=options)
    assert run.load_policy("last")(np.ones(1)) == 1


def test_iql_pays_less_the_further_a_step_goes_into_a_tail_that_pays_well():
    rng = np.random.default_rng(0)
    heat, other, cosine = rng.normal(size=4000), rng.normal(size=4000), np.cos(rng.uniform(-3, 3, 4000))
    obs = np.c_[heat, other, cosine]
    steps = {"obs": obs, "new_obs": obs, "actions": other[:, None], "rewards": heat + cosine - other**2}
    logs = Dataset.from_arrays(steps | {"eps_id": np.arange(4000)})
    costs = Edges.of(logs).cost(np.array([[1, 0, 0], [-4, 4, 1], [2.5, 0, 0], [3.5, 0, 0]]))
    assert costs[:2].max() < 0.05 and costs[3] - costs[2] == pytest.approx(2, abs=0.3)
    for ends, weight in ((False, 2), (True, 0)):
        demos = logs.with_columns(terminateds=np.full(4000, ends))
        assert (
            offline_rl.train("iql", demos=demos, steps=1, out="run", overwrite=True).options["edge_penalty"] == weight
        )
