"""Small goal environments."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

LIMIT, CLIFF = 8, -3


def path(episode):
    """Where an episode of `Drift` is at each step."""
    return np.cumsum([0, *np.random.default_rng(episode).choice([-1, 1], LIMIT)])


class Drift(gymnasium.Env):
    """Its path follows from the episode's number, which is observed with the time. The goal and a cliff both end it."""

    observation_space = Dict(
        observation=Box(0, 1e6, (2,)), achieved_goal=Box(-9, 9, (1,)), desired_goal=Box(-9, 9, (1,))
    )
    action_space = Box(-1, 1, (1,))
    ends_at_goal = True

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.t = int(self.np_random.integers(10**6)), 0
        self.goal = np.float32([self.np_random.choice([1.25, 2.25, 8.25])])  # unlike any achieved one
        return self.obs(), {}

    def obs(self):
        place = np.float32([path(self.episode)[self.t]])
        return {"observation": np.float32([self.episode, self.t]), "achieved_goal": place, "desired_goal": self.goal}

    def step(self, action):
        self.t += 1
        obs, info = self.obs(), {"toll": self.t / 8}
        place = obs["achieved_goal"]
        terminated = (self.ends_at_goal and abs(place - self.goal)[0] < 0.5) or place[0] == CLIFF
        return obs, float(self.compute_reward(place, self.goal, info)), bool(terminated), self.t == LIMIT, info

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (np.abs(achieved_goal - desired_goal)[..., 0] < 0.5) - 1.0


class StatedEnd(Drift):
    def compute_terminated(self, achieved_goal, desired_goal, info):
        return bool(np.linalg.norm(achieved_goal - desired_goal) < 0.5)  # of single steps only


class Continuing(Drift):
    ends_at_goal = False

    def compute_terminated(self, achieved_goal, desired_goal, info):
        raise NotImplementedError


class Dense(Drift):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.linalg.norm(achieved_goal - desired_goal)  # of single steps only


class Tolled(StatedEnd):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return super().compute_reward(achieved_goal, desired_goal, info) - info.get("toll", 0)


def doubled():
    return gymnasium.wrappers.TransformReward(StatedEnd(), lambda reward: 2 * reward + 3)


class Bits(gymnasium.Env):
    """Flip one bit a step until all match the goal (Andrychowicz et al. 2017)."""

    def __init__(self, size=10):
        self.observation_space = Dict(achieved_goal=MultiBinary(size), desired_goal=MultiBinary(size))
        self.action_space, self.size = Discrete(size), size

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.bits, self.goal), self.t = self.np_random.integers(2, size=(2, self.size), dtype=np.int8), 0
        return {"achieved_goal": self.bits.copy(), "desired_goal": self.goal}, {}

    def step(self, action):
        self.bits[action] ^= 1
        self.t += 1
        reward = float(self.compute_reward(self.bits, self.goal, {}))
        obs = {"achieved_goal": self.bits.copy(), "desired_goal": self.goal}
        return obs, reward, reward == 0, self.t == self.size, {"is_success": reward == 0}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1) - 1.0


class Point(gymnasium.Env):
    """A point that has to be near its goal after 20 steps."""

    observation_space = Dict(achieved_goal=Box(-1, 1, (2,)), desired_goal=Box(-1, 1, (2,)))
    action_space = Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.place, self.goal), self.t = self.np_random.uniform(-0.5, 0.5, (2, 2)).astype(np.float32), 0
        return {"achieved_goal": self.place, "desired_goal": self.goal}, {}

    def step(self, action):
        self.place, self.t = np.clip(self.place + 0.2 * action, -1, 1).astype(np.float32), self.t + 1
        reward = float(self.compute_reward(self.place, self.goal, {}))
        obs = {"achieved_goal": self.place, "desired_goal": self.goal}
        return obs, reward, False, self.t == 20, {"is_success": reward == 0}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (np.linalg.norm(achieved_goal - desired_goal, axis=-1) < 0.1) - 1.0
