import dataclasses

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import offline_rl
from offline_rl import Dataset, OfflineRLError
from offline_rl.core.names import Names
from offline_rl.core.seeding import borrowed_globals
from offline_rl.models.recurrent import History
from offline_rl.world import table
from offline_rl.world.dynamics import Window, choose_window
from offline_rl.world.outcomes import LearnedReward, reward_of
from offline_rl.world.process import Process
from offline_rl.world.transitions import Transitions
from tests import plants
from tests.learners import make_algorithm

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _seeded():
    with borrowed_globals(0):
        yield


def test_the_window_is_as_long_as_the_process_remembers():
    assert choose_window(Transitions(plants.logs(), 0.9, CPU)) == Window(1, False)
    delayed = choose_window(Transitions(plants.logs(delay=2), 0.9, CPU))
    assert delayed.with_actions and delayed.length in (4, 8)


def test_history_gives_the_same_features_in_one_call_and_step_by_step():
    memory, inputs = History(1, 3), torch.tensor([[[5.0], [6.0], [8.0], [11.0]]])
    state = tuple(part[None] for part in memory.initial_state())
    whole, _ = memory.forward_rnn(inputs, state, None)
    assert whole[0].tolist() == [[5, 0, 0], [6, 0, 1], [8, 1, 2], [11, 2, 3]]
    for t in range(4):
        step, state = memory.forward_rnn(inputs[:, t : t + 1], state, None)
        assert step[0, 0].tolist() == whole[0, t].tolist()


def test_a_formula_is_used_only_where_it_gives_the_logged_rewards():
    logs, names = plants.logs(episodes=5), Names(("level",), ("valve",))
    logs = logs.with_columns(rewards=-np.abs(logs["obs"][:, 0] - 1) - 2 * (logs["actions"][:, 0] > 0))
    data = Transitions(logs, 0.9, CPU)
    reward = reward_of(data, "-abs(level - 1) - 2 * (valve > 0)", names)
    assert reward(*torch.tensor([[[40.0]], [[1.0]], [[0.0]]])).item() == pytest.approx(-41)
    for other in ("-abs(level - 2)", "-price"):
        assert isinstance(reward_of(data, other, names), LearnedReward)


def test_steps_beyond_the_logs_have_an_excess_and_the_logged_ones_have_none():
    process = Process(plants.logs(), 0.9, Window(1, False), updates=100)
    starts = process.starts(32)
    logged = process.rollout(lambda _, states: process.actions.sample(states), starts, 20)
    pushed = process.rollout(lambda obs, _: torch.full_like(obs, 2.0), starts, 20)
    assert logged.excess.mean() < 0.05 and pushed.excess[10:].mean() > 2
    assert pushed.obs[-1].mean() > process.data.obs.max() + 0.5  # it is not held at the edge of the logs


def test_terminations_and_their_rewards_are_learned():
    rng = np.random.default_rng(0)
    obs, actions = np.float32(rng.normal(size=(3000, 1))), np.float32(rng.uniform(-1, 1, (3000, 1)))
    ends = actions[:, 0] > 0.6
    logs = Dataset.from_arrays(
        {"obs": obs, "actions": actions, "rewards": np.where(ends, -5.0, 1), "terminateds": ends}
    )
    process = Process(logs, 0.9, Window(1, False), updates=400)
    careful, reckless = (
        process.rollout(lambda obs, _, x=x: torch.full_like(obs, x), process.starts(16), 3) for x in (0.0, 0.9)
    )
    assert careful.alive[-1].mean() > 0.95 and careful.rewards.mean() == pytest.approx(1, abs=0.1)
    assert reckless.alive[1].mean() < 0.1 and reckless.rewards[0].mean() == pytest.approx(-5, abs=0.6)


def test_the_table_keeps_the_logged_probability_of_a_rare_action():
    actions = np.repeat([0, 1, 2], [60, 36, 4])
    columns = {"obs": np.zeros(100, int), "actions": actions, "rewards": 1.0 * actions, "terminateds": actions >= 0}
    logs = Dataset.from_arrays(columns, Discrete(2), Discrete(3))
    assert table.improved(logs, 1.0, 10).probabilities[0] == pytest.approx([0, 0.96, 0.04])
    assert table.improved(logs, 1.0, 4).probabilities[0] == pytest.approx([0, 0, 1])
    run = offline_rl.train("world", demos=logs, steps=1, out="run")
    assert offline_rl.load_policy(run).probabilities(0) == pytest.approx([0, 0.96, 0.04], abs=1e-3)


def test_the_table_looks_ahead():
    """Action 1 costs 1 now, and leads to a state that pays 5."""
    first = np.arange(200) % 2
    columns = {"obs": np.c_[0 * first, 1 + first].ravel(), "actions": np.c_[first, 0 * first].ravel()}
    columns |= {"rewards": np.c_[-first, 5.0 * first].ravel(), "terminateds": np.arange(400) % 2 == 1}
    logs = Dataset.from_arrays(columns)
    assert [table.improved(logs, gamma, 10).probabilities[0].argmax() for gamma in (0.1, 0.9)] == [0, 1]


def test_a_policy_from_the_model_beats_its_logs_and_ope_says_by_how_much():
    options = {"gamma": 0.9, "horizon": 15, "lr": 0.01}
    run = offline_rl.train("world", demos=plants.logs(), steps=30, out="run", options=options)
    truth = plants.value(plants.deployed(offline_rl.load_policy(run)), 0.9)
    assert truth > -4  # the logs earn -10

    def steady(obs):
        return np.float32([0.3])

    def wild(obs):
        return np.float32([-2.0])

    found = offline_rl.ope([wild, steady, run], plants.logs(), estimators=["world"], gamma=0.9)
    assert [each["rank"] for each in found["runs"]] == [1, 2, None] and "far beyond" in found["runs"][2]["reason"]
    for each, value in zip(found["runs"], (truth, plants.value(lambda x, _: 0.3 + 0 * x, 0.9))):
        low, high = each["estimates"]["world"]["interval"]
        assert low <= value <= high and each["gain_interval"][0] > 0
    assert found["model"]["steps"][0] == 1 and found["model"]["error"]["obs[0]"][0] == pytest.approx(0.04, abs=0.025)


def test_what_world_cannot_take_is_refused():
    logs = plants.logs(episodes=3)
    pictures = logs.with_columns(**dict.fromkeys(("obs", "new_obs"), np.zeros((logs.steps, 16, 16, 3), np.uint8)))
    header = dataclasses.replace(logs.header, observation_space=Box(0, 255, (16, 16, 3), np.uint8))
    with pytest.raises(OfflineRLError, match="cannot predict pictures"):
        offline_rl.train("world", demos=Dataset(pictures.batch, logs.offsets, header), steps=1, out="run")
    with pytest.raises(OfflineRLError, match=r"model\.history"):
        offline_rl.train("world", demos=logs, steps=1, out="run", options={"model.use_lstm": True})


def test_a_policy_does_not_end_its_episodes_to_escape_the_penalties():
    """Every step pays 1, and a large action ends the episode. The penalties here dwarf that reward."""
    rng = np.random.default_rng(0)
    obs, actions = np.float32(rng.normal(size=(2000, 1))), np.float32(rng.uniform(-1, 1, (2000, 1)))
    logs = Dataset.from_arrays(
        {"obs": obs, "actions": actions, "rewards": np.ones(2000), "terminateds": actions[:, 0] > 0.6}
    )
    algorithm = make_algorithm(
        "world", {"distance": 1e-3, "process_updates": 200}, logs.observation_space, logs.action_space
    )
    algorithm.fit(logs)
    rollout, seen = algorithm.process.rollout, []

    def watched(*arguments):
        found = rollout(*arguments)
        seen.append(alive := found.alive.detach().requires_grad_())
        return found._replace(alive=alive, excess=found.excess + 1)

    algorithm.process.rollout = watched
    algorithm.losses(None).losses["policy"].backward()
    assert (seen[0].grad < 0).all()
