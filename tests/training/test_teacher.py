"""Demonstrations are judged by evidence: sound ones are kept, and useless or contradicting ones are not."""

import functools

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import offline_rl
from offline_rl import Dataset
from tests.learners import tiny


class Aim(gymnasium.Env):
    """Shows a new target at every step, in thousands, and charges for the square of the miss."""

    observation_space = Box(-np.inf, np.inf, (3,))

    def __init__(self, is_discrete=False):
        self.action_space = Discrete(3) if is_discrete else Box(-1, 1, (3,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._next(), {}

    def _next(self):
        self.target = self.np_random.uniform(-1, 1, 3)
        return np.float32(5000 + 1000 * self.target)

    def step(self, action):
        miss = self.target.max() - self.target[action] if np.ndim(action) == 0 else self.target - action
        self.steps += 1
        return self._next(), -float(np.square(miss).mean()), False, self.steps == 8, {}


def demonstrated(teacher, rewards=lambda x: x, is_discrete=False, seed=0):
    env, rng, rows = Aim(is_discrete), np.random.default_rng(seed), []
    for episode in range(100):
        obs, _ = env.reset(seed=1000 * (seed + 1) + episode)
        for _ in range(8):
            aim = np.clip(teacher(env.target, rng), -1, 1)
            action = aim.argmax() if is_discrete else np.float32(aim)
            new_obs, reward, _, truncated, _ = env.step(action)
            rows.append((obs, action, reward, new_obs, False, truncated, episode))
            obs = new_obs
    names = ("obs", "actions", "rewards", "new_obs", "terminateds", "truncateds", "eps_id")
    columns = dict(zip(names, map(np.array, zip(*rows))))
    logged = columns.pop("rewards")
    return Dataset.from_arrays(columns | ({"rewards": rewards(logged)} if rewards else {}))


def plan(name, demos, options=None):
    env = functools.partial(Aim, name == "dqn")
    return offline_rl.Trainer(name, env=env, demos=demos, steps=1600, out="run", options=options)._plan


def perfect(target, rng):
    return target


def noisy(target, rng):
    return target + 0.4 * rng.normal(size=3)


def aimless(target, rng):
    return rng.uniform(-1, 1, 3)


def contrary(target, rng):
    return -target


@pytest.mark.parametrize("name", ["td3", "dqn"])
@pytest.mark.parametrize("teacher", [perfect, noisy, aimless])
@pytest.mark.parametrize("seed", range(3))
def test_sound_demonstrations_are_kept(name, teacher, seed):
    config = plan(name, demonstrated(teacher, is_discrete=name == "dqn", seed=seed)).config
    assert config.imitation.use_teacher and config.imitation.use_rewards and config.demo_fraction
    assert name == "dqn" or bool(config.trust_radius) == (teacher is not aimless)


@pytest.mark.parametrize("name", ["ppo", "sac", "dqn"])
@pytest.mark.parametrize("rewards", [None, np.positive, np.negative])
def test_a_teacher_worse_than_chance_is_dropped_whatever_its_rewards_claim(name, rewards):
    config = plan(name, demonstrated(contrary, rewards, name == "dqn")).config
    assert not (config.imitation.use_teacher or config.imitation.weight or config.imitation.clone_updates)


@pytest.mark.parametrize("name", ["sac", "dqn"])
@pytest.mark.parametrize("rewards", [np.negative, lambda x: 100 * x, lambda x: x / 100, lambda x: x + 1, np.ones_like])
def test_rewards_that_are_not_the_environments_are_dropped_and_the_teacher_is_kept(name, rewards):
    made = plan(name, demonstrated(noisy, rewards, name == "dqn"))
    assert "rewards" not in made.task.demos and not made.config.demo_fraction and made.config.imitation.clone_updates


def test_what_the_user_asks_for_stands():
    demos = demonstrated(contrary, np.negative)
    assert plan("td3", demos, {"imitation.weight": 1}).config.imitation.use_teacher
    assert plan("td3", demos, {"imitation.use_teacher": True, "imitation.use_rewards": True}).config.demo_fraction
    assert plan("td3", demos, {"demo_fraction": 0.3}).config.imitation.use_rewards


@pytest.mark.parametrize("key", ["use_teacher", "use_rewards"])
def test_a_resumed_run_keeps_the_verdict(key):
    demonstrated(perfect).save("demos.parquet")
    options = tiny("td3", **{f"imitation.{key}": False})
    offline_rl.train("td3", env=Aim, demos="demos.parquet", steps=8, out="run", options=options)
    run = offline_rl.train("td3", env=Aim, steps=16, out="run", resume=True)
    assert not run.options["imitation"][key] and run.metrics()[-1]["steps"] == 16


@pytest.mark.parametrize("steps", [400, 4000])
def test_a_teacher_is_kept_where_random_play_is_cut_short_or_never_arrives(steps):
    offline_rl.record("MountainCar-v0", lambda obs: 2 * int(obs[1] > 0), episodes=6, out="demos.jsonl")
    found = offline_rl.train("ppo", env="MountainCar-v0", demos="demos.jsonl", steps=steps, explain=True)
    assert found["recipe"] == "imitate"
