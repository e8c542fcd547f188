"""Learning from a reward made of demonstrations."""

import functools
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch

import offline_rl
from offline_rl import Dataset, OfflineRLError
from offline_rl.readers.nearest import NearestReward
from tests.envs import Counter
from tests.helpers import ROOT
from tests.learners import tiny

NEAREST = {"imitation.reward": "nearest"}
PENDULUM = ROOT / "datasets/pendulum-noisy.parquet"


def test_the_reward_falls_with_the_standardised_distance_to_the_nearest_state():
    states = np.float32([[0, 0], [2, 200]])
    examples = Dataset.from_arrays({"obs": states, "new_obs": states, "actions": [0, 1], "eps_id": [0, 0]})
    points, expected = np.float32([[2, 200], [-1, -100], [2, 240]]), np.exp(-2 * np.array([0, 1, 0.4 / 2**0.5]))
    assert NearestReward(examples, "bad")(points) == pytest.approx(expected, abs=1e-5)
    assert NearestReward(examples, "good")(points) == pytest.approx(expected - 2, abs=1e-5)


def paying(name, factor):
    return gymnasium.wrappers.TransformReward(gymnasium.make(name, max_episode_steps=10), lambda x: factor * x)


@pytest.mark.parametrize("name", ["ppo", "a3c", "ddpg", "td3", "sac", "dqn"])
def test_the_environments_reward_is_reported_and_chooses_nothing(name):
    task, runs = "CartPole-v1" if name == "dqn" else "Pendulum-v1", []
    for factor in (1, -100):
        env = functools.partial(paying, task, factor)
        offline_rl.record(env, episodes=3, out=f"{factor}.jsonl")
        options = tiny(name, report_interval=16, evaluation_interval=16) | NEAREST
        runs.append(
            offline_rl.train(
                name, env=env, demos=f"{factor}.jsonl", steps=32, out=f"run{factor}", workers=0, options=options
            )
        )
    torch.testing.assert_close(*(run.weights("last") for run in runs), rtol=0, atol=0)
    (ours, measure), (theirs, _) = (run.best() for run in runs)
    assert measure == "evaluation/imitation_return" and ours["steps"] == theirs["steps"]
    assert theirs["evaluation/return_mean"] == pytest.approx(-100 * ours["evaluation/return_mean"])


@pytest.mark.parametrize(("name", "workers"), [("ppo", 0), ("a3c", 1), ("td3", 0)])
def test_a_file_of_states_alone_will_do_and_resumes(name, workers):
    rows = "".join(f"{t},{episode}\n" for episode in range(2) for t in (0.0, 1.5, 2.5, 3.5))
    Path("states.csv").write_text("obs,episode\n" + rows)
    task = {"env": Counter, "out": "run", "workers": workers}
    offline_rl.train(name, demos="states.csv", steps=16, options=tiny(name) | NEAREST, **task)
    last = offline_rl.train(name, steps=32, resume=True, **task).metrics()[-1]
    assert 0 < last["evaluation/imitation_return"] < 4 and "imitation_weight" not in last
    with pytest.raises(OfflineRLError, match="no column holds actions"):
        offline_rl.Trainer(name, env=Counter, demos="states.csv", steps=1, out="other")


@pytest.mark.parametrize(("env", "noise", "ending"), [("MountainCar-v0", 0.0, "good"), ("CartPole-v1", 0.7, "bad")])
def test_arriving_is_told_from_falling(env, noise, ending):
    offline_rl.record(env, "expert", noise=noise, episodes=5, out="demos.jsonl")
    task = {"env": env, "demos": "demos.jsonl", "steps": 1, "out": "run"}
    assert offline_rl.Trainer("ppo", options=NEAREST, **task)._plan.config.imitation.ending == ending
    assert offline_rl.Trainer("ppo", options=NEAREST | {"imitation.ending": "good"}, **task)._plan.reward.shift == -2


class Tightrope(gymnasium.Env):
    """Twelve steps ahead arrive. Two steps to one side fall off."""

    observation_space, action_space = gymnasium.spaces.Box(-2, 12, (2,)), gymnasium.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.place = np.zeros(2, np.float32)
        return self.place, {}

    def step(self, action):
        self.place = self.place + np.float32([[1, 0], [0, 1], [0, -1]][action])
        return self.place, 0.0, bool(self.place[0] == 12 or abs(self.place[1]) == 2), False, {}


def test_where_all_demonstrations_arrive_and_random_play_falls_arriving_beats_waiting_and_falling():
    offline_rl.record(Tightrope, lambda obs: 0, episodes=2, out="demos.jsonl")
    plan = offline_rl.Trainer("dqn", env=Tightrope, demos="demos.jsonl", steps=1, out="run", options=NEAREST)._plan
    step, arrival, fall = plan.reward(np.float32([[1, 0], [12, 0], [1, 2]]), np.array([False, True, True]))
    assert plan.config.imitation.ending == "demonstrated"
    assert step == pytest.approx(-1) and arrival == pytest.approx(-1) and fall < 11 * step + arrival


@pytest.mark.parametrize("name", ["marwil", "td3bc", "iql", "cql"])
def test_offline_learners_label_logs_that_have_no_rewards(name):
    steps = offline_rl.load(PENDULUM).select([0, 1])
    steps.select([0]).save("good.parquet")
    logs, options = (
        Dataset.from_arrays(steps.batch.without("rewards")),
        NEAREST | {"imitation.examples": "good.parquet"},
    )
    trainer = offline_rl.Trainer(name, demos=logs, steps=1, out="run", options=options)
    rewards = trainer._plan.task.demos["rewards"]
    assert rewards[:200].min() > 0.99 and rewards[200:].min() < 0.7 and len(list(trainer)) == 1
    with pytest.raises(OfflineRLError, match=r"imitation\.examples"):
        offline_rl.Trainer(name, demos=logs, steps=1, out="other", options=NEAREST)
