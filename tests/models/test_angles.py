"""Angles that wrap around are commanded the short way, and nothing else is taken for one."""

import numpy as np
import pytest
import torch

import offline_rl
from offline_rl import Batch, Dataset
from offline_rl.models.angles import convention_of

QUICK = {"train_batch_size": 64, "model.fcnet_hiddens": [32]}
FLOW = {"train_batch_size": 64, "model.chunks.length": 4, "model.chunks.width": 32, "model.chunks.blocks": 1}


def wrist(low, turn, spins=False, seed=0):
    """The command is the next angle. It stays near the seam, or goes all the way round."""
    rng = np.random.default_rng(seed)
    moves = rng.normal(0.02 * spins, 0.002, (20, 31))
    places = (rng.random((20, 1)) if spins else rng.normal(0, 0.005, (20, 1))) + moves.cumsum(1)
    angles = np.float32(low + turn * (places % 1))
    columns = {"obs": angles[:, :-1].reshape(-1, 1), "actions": angles[:, 1:].reshape(-1, 1)}
    return Dataset.from_arrays(columns | {"rewards": rng.normal(size=600), "eps_id": np.arange(600) // 30})


def commands(policy, data):
    found = []
    for episode in data.select(range(4)):
        policy.reset()
        found += [policy(obs) for obs in episode["obs"]]
    return np.array(found)


def worst_miss(policy, low, turn, spins):
    """In turns, the short way round, on episodes that training has not seen."""
    data = wrist(low, turn, spins, seed=1)
    chosen = commands(policy, data)
    assert low <= chosen.min() and chosen.max() <= low + turn + 1e-4
    return np.abs(((chosen - data["actions"][:120]) / turn + 0.5) % 1 - 0.5).max()


@pytest.mark.parametrize("spins", [False, True], ids=["at-the-seam", "spinning"])
@pytest.mark.parametrize(
    ("name", "low", "turn", "options"),
    [
        ("flow", -180, 360, FLOW),
        ("bc", 0, 2 * np.pi, QUICK),
        ("bc", -np.pi, 2 * np.pi, QUICK | {"model.use_lstm": True, "model.lstm_cell_size": 8}),
        ("td3bc", 0, 360, QUICK | {"critic_hiddens": [8], "alpha": 0.01}),
    ],
)
def test_no_command_goes_the_long_way_round(name, low, turn, options, spins):
    options = options | {"report_interval": 150, "model.weight_init": "orthogonal"} if name != "flow" else options
    run = offline_rl.train(name, demos=wrist(low, turn, spins), steps=150, out="run", options=options)
    assert worst_miss(run.load_policy("last"), low, turn, spins) < 0.05


@pytest.mark.parametrize(
    ("name", "options"), [("flow", FLOW), ("bc", QUICK), ("bc", {"model.use_lstm": True})], ids=["flow", "bc", "lstm"]
)
def test_an_export_wraps_as_the_policy_does(name, options):
    data = wrist(-np.pi, 2 * np.pi, spins=True)
    run = offline_rl.train(name, demos=data, steps=1, out="run", options=options)
    described = offline_rl.export(run, "policy.pt2")
    obs, policy = data["obs"][:50], run.load_policy()
    states = [torch.zeros(50, each["shape"][1]) for each in described["inputs"][1:]]
    exported = torch.export.load("policy.pt2").module()(torch.tensor(obs), *states)
    expected = [(policy.reset(), policy(x))[1] for x in obs]
    np.testing.assert_allclose(exported[0] if states else exported, expected, atol=1e-4)


def test_angles_pass_to_a_run_that_starts_from_this_one_and_can_be_turned_off():
    data = wrist(0, 360)
    first = offline_rl.train("bc", demos=data, steps=2, out="first", options=QUICK)
    second = offline_rl.train("bc", demos=data, init=first, steps=1, out="second")
    np.testing.assert_array_equal(commands(second.load_policy(0), data), commands(first.load_policy(), data))
    distribution = first.load_model().distribution(Batch(obs=torch.tensor([[359.0]])))
    assert distribution.log_prob(torch.tensor([[359.99]])).item() == pytest.approx(
        distribution.log_prob(torch.tensor([[0.01]])).item(), abs=1e-3
    )
    plain = offline_rl.train("bc", demos=data, steps=1, out="plain", options={"model.wrap_angles": False})
    assert not [name for name in plain.weights()["model"] if "angles" in name]


def test_a_run_resumes_with_the_angles_that_it_had_and_not_those_of_its_data():
    data = wrist(0, 360)
    first = offline_rl.train("iql", demos=data.with_columns(obs=data["obs"] / 7), steps=1, out="first", options=QUICK)
    offline_rl.train("iql", demos=data, init=first, steps=1, out="second")
    second = offline_rl.train("iql", demos=data, steps=2, out="second", resume=True)
    assert second.weights()["model"].keys() == first.weights()["model"].keys()


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("low", "turn"), [(-np.pi, 2 * np.pi), (0, 360)])
def test_other_signals_in_the_same_range_are_no_angles(low, turn, seed):
    rng, t = np.random.default_rng(seed), np.arange(2000)
    signals = [
        rng.random(2000),
        (1 + np.sin(t / 20)) / 2,
        (t // 50 % 2).astype(float),
        (0.5 + 3 * rng.normal(size=2000)).clip(0, 1),
        (t > 1500) + rng.normal(0, 0.01, 2000),
        t % 100 / 99,  # each episode goes from one end to the other
    ]
    assert [convention_of(low + turn * x, np.arange(0, 2001, 100)) for x in signals] == [(0, 0)] * len(signals)
