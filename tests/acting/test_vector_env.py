"""What collecting and evaluating ask of a vector environment, shown with Gymnasium's own in each autoreset mode."""

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import offline_rl
from offline_rl import OfflineRLError
from offline_rl.acting import rollout
from offline_rl.acting.collector import Collector
from offline_rl.acting.evaluation import score
from offline_rl.acting.policy import Agent
from offline_rl.acting.vector_env import Copies, Step, make_vector_env
from tests.envs import Counter

LENGTHS = (2, 3, 5)


class Native:
    has_time_limit = True

    def __init__(self, mode):
        self.env = SyncVectorEnv([lambda n=n: Counter(n) for n in LENGTHS], autoreset_mode=mode)
        self.num_envs, self.mode = len(LENGTHS), mode
        self.observation_space, self.action_space = self.env.single_observation_space, self.env.single_action_space

    def reset(self, seeds):
        return self.env.reset(seed=[*seeds, *[0] * (self.num_envs - len(seeds))])[0]

    def step(self, actions, active):
        self.obs, rewards, terminateds, truncateds, _ = self.env.step(actions)
        step = Step(self.obs, rewards * active, terminateds & active, truncateds & active, [{}] * self.num_envs)
        if self.mode == AutoresetMode.DISABLED and (ended := terminateds | truncateds).any():
            self.obs = self.env.reset(options={"reset_mask": ended})[0]
        return step

    def restart(self, ended):
        return self.obs if self.mode == AutoresetMode.DISABLED else None


class Counting:
    """Acts with the number of steps that it remembers."""

    def initial_state(self):
        return [np.zeros(1, np.float32)]

    def compute_actions(self, batch, state, explore):
        return state[0] / 4, [state[0] + 1], {}


MODES = pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.DISABLED])


@MODES
def test_a_step_that_only_resets_reaches_neither_batches_nor_memory(mode, monkeypatch):
    monkeypatch.setattr("offline_rl.acting.collector.make_vector_env", lambda env, count: Native(mode))
    collector, episodes = Collector(Counter, Counting(), 3, seed=0), {}
    for batch in (collector.collect(steps) for steps in (1, 1, 1, 20, 7)):
        t = batch["t"]
        assert (batch["obs"][:, 0] == t).all() and (batch["new_obs"][:, 0] == t + 1).all()
        assert (batch["state_in"][0][:, 0] == t).all() and (batch["is_first"] == (t == 0)).all()
        assert (batch["prev_actions"][:, 0] == np.maximum(t - 1, 0) / 4).all() and (batch["rewards"] == 1).all()
        for eps_id, step in zip(batch["eps_id"], t):
            episodes.setdefault(eps_id, []).append(step)
    assert sum(map(len, episodes.values())) >= 30 and all(x == list(range(len(x))) for x in episodes.values())
    assert set(collector.take_finished()) == {(n, n) for n in LENGTHS}


@pytest.mark.parametrize("mode", [None, AutoresetMode.NEXT_STEP, AutoresetMode.DISABLED])
def test_each_seed_counts_once_though_copies_end_at_different_steps(mode):
    envs, real = Native(mode) if mode else Copies(list(map(Counter, LENGTHS))), []
    agent = Agent(Counting(), envs.observation_space, envs.action_space)
    evaluation = score(envs, agent, range(5), on_step=lambda step, rows: real.append(rows.sum()))
    assert evaluation.returns == evaluation.lengths == [2, 3, 5, 2, 3] and sum(real) == 15


def test_a_plain_copy_is_left_alone_once_its_episode_is_over():
    envs = Copies(list(map(Counter, LENGTHS)))
    score(envs, Agent(Counting(), envs.observation_space, envs.action_space), range(3))
    assert tuple(env.obs[0] for env in envs.envs) == LENGTHS


def test_an_endless_episode_is_recorded_as_truncated(monkeypatch):
    monkeypatch.setattr(rollout, "STEP_LIMIT", 3)
    with pytest.warns(UserWarning, match="cut off"):
        offline_rl.record(lambda: Counter(50), episodes=1, out="a.jsonl")
    assert offline_rl.load("a.jsonl")["truncateds"].tolist() == [False, False, True]


def test_copies_are_closed_when_a_later_one_cannot_be_made():
    closed = []

    class Licensed(Counter):
        made = iter([True, True])

        def __init__(self):
            next(self.made)

        def close(self):
            closed.append(self)

    with pytest.raises(OfflineRLError, match="Cannot make"):
        make_vector_env(Licensed, 3)
    assert len(closed) == 2


def test_a_native_vector_environment_is_refused():
    with pytest.raises(OfflineRLError, match=r"CartPoleVectorEnv, not a gymnasium\.Env"):
        offline_rl.record(lambda: gymnasium.make_vec("CartPole-v1", 2), episodes=1, out="a.jsonl")
