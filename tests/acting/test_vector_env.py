"""Collecting and evaluating in copies of a plain environment, and in vector environments of every kind."""

import functools

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import vector

import offline_rl
from offline_rl import OfflineRLError
from offline_rl.acting import rollout
from offline_rl.acting.collector import Collector
from offline_rl.acting.evaluation import score
from offline_rl.acting.policy import Agent
from offline_rl.acting.vector_env import Copies, make_vector_env
from offline_rl.core.batch import tree_map
from tests.envs import Counter, Masked

LENGTHS = (2, 3, 5)
NEXT, SAME, DISABLED = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP, AutoresetMode.DISABLED


def counters(mode=NEXT, kind=Counter):
    """It keeps changing the array that it gave. Gymnasium's `final_obs` needs copies that do not."""
    plain = [lambda n=n: gymnasium.wrappers.TransformObservation(kind(n), np.copy, None) for n in LENGTHS]
    return SyncVectorEnv(plain, copy=False, autoreset_mode=mode)


class Unstated(VectorWrapper):
    def __init__(self, env, hidden=()):
        super().__init__(env)
        self.metadata, self.hidden = {}, hidden

    def step(self, actions):
        *outcome, info = self.env.step(actions)
        return *outcome, {key: x for key, x in info.items() if key not in self.hidden}


class InTorch(VectorWrapper):
    """As simulators on a GPU do, it gives the final observations of all copies as one tensor."""

    def reset(self, seed=None, options=None):
        return torch.from_numpy(self.env.reset(seed=seed, options=tree_map(torch.Tensor.numpy, options or {}))[0]), {}

    def step(self, actions):
        obs, *outcome, info = self.env.step(actions.numpy())
        if "final_obs" in info:
            info["final_obs"] = np.array([own if x is None else x for x, own in zip(info["final_obs"], obs)])
        return tree_map(torch.from_numpy, (obs, *outcome, info))


KINDS = {mode.value: functools.partial(counters, mode) for mode in AutoresetMode}
KINDS |= {f"torch-{mode.value}": lambda mode=mode, **x: InTorch(counters(mode, **x)) for mode in AutoresetMode}
KINDS |= {f"unstated-{mode.value}": lambda mode=mode, **x: Unstated(counters(mode, **x)) for mode in (NEXT, SAME)}
EVERY_KIND = pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)


class Counting:
    """Acts with the number of steps that it remembers."""

    def initial_state(self):
        return [np.zeros(1, np.float32)]

    def compute_actions(self, batch, state, explore):
        return state[0] / 4, [state[0] + 1], {}


@EVERY_KIND
def test_a_step_that_only_resets_reaches_neither_batches_nor_memory(make):
    collector, episodes = Collector(make, Counting(), 3, seed=0), {}
    for batch in (collector.collect(steps) for steps in (1, 1, 1, 20, 7)):
        t = batch["t"]
        assert (batch["obs"][:, 0] == t).all() and (batch["new_obs"][:, 0] == t + 1).all()
        assert (batch["state_in"][0][:, 0] == t).all() and (batch["is_first"] == (t == 0)).all()
        assert (batch["prev_actions"][:, 0] == np.maximum(t - 1, 0) / 4).all() and (batch["rewards"] == 1).all()
        assert batch["infos"].tolist() == [{"t": x} for x in t + 1]
        for eps_id, step in zip(batch["eps_id"], t):
            episodes.setdefault(eps_id, []).append(step)
    assert sum(map(len, episodes.values())) >= 30 and all(x == list(range(len(x))) for x in episodes.values())
    assert set(collector.take_finished()) == {(n, n) for n in LENGTHS}


@pytest.mark.parametrize("make", [None, *KINDS.values()], ids=["plain", *KINDS])
def test_each_seed_counts_once_though_copies_end_at_different_steps(make):
    envs, real = make_vector_env(make) if make else Copies(list(map(Counter, LENGTHS))), []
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


class SucceedsAtThree(Counter):
    def step(self, action):
        *outcome, info = super().step(action)
        return *outcome, {"is_success": info["t"] == 3} if info["t"] > 1 else {}


@EVERY_KIND
def test_success_is_that_of_each_copys_own_episode(make):
    envs = make_vector_env(lambda: make(kind=SucceedsAtThree))
    evaluation = score(envs, lambda obs: np.zeros(1), range(3))
    assert evaluation.successes == [False, True, False] and evaluation.successes_once == [False, True, True]


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("episodes", [1, 4])
def test_copies_that_do_not_count_take_legal_actions(mode, episodes):
    class Uneven(Masked):
        def reset(self, **keywords):
            first = super().reset(**keywords)
            self.t = int(self.np_random.integers(4))
            return first

    envs = make_vector_env(lambda: SyncVectorEnv([Uneven] * 3, autoreset_mode=mode))
    assert len(score(envs, lambda obs: obs["action_mask"].argmax() + 1, range(episodes)).returns) == episodes


def hiding(mode, *keys):
    env = Unstated(counters(SAME), keys)
    env.metadata = {"autoreset_mode": mode}
    return env


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: hiding(SAME, "final_obs"), "has no 'final_obs'"),
        (lambda: hiding(None, "final_obs"), "states no autoreset mode"),
        (lambda: hiding("sometimes"), "autoreset mode 'sometimes'"),
        (lambda: vector.NormalizeObservation(counters()), "running statistics"),
        (lambda: vector.NormalizeReward(counters()), "running statistics"),
        (lambda: SyncVectorEnv([lambda: gymnasium.wrappers.NormalizeReward(Counter())]), "running statistics"),
        (lambda: vector.DictInfoToList(counters()), "Take DictInfoToList off"),
        (counters(), "not an instance"),
    ],
)
def test_a_vector_environment_whose_steps_would_be_misread_is_refused(make, message):
    with pytest.raises(OfflineRLError, match=message):
        Collector(make, Counting(), 3, seed=0).collect(20)
