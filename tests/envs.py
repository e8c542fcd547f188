"""Tiny environments with known answers."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Spaces(gymnasium.Env):
    """Random observations of any space. Episodes alternate between a termination and a time limit."""

    def __init__(self, observation_space, action_space, length=5):
        self.observation_space, self.action_space, self.length = observation_space, action_space, length
        self.episodes = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.t, self.episodes = 0, self.episodes + 1
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.t += 1
        ended, terminal = self.t == self.length, self.episodes % 2 == 1
        reward = float(self.np_random.random())
        return (self.observation_space.sample(), reward, ended and terminal, ended and not terminal, {"t": self.t})


class Counter(gymnasium.Env):
    """Observes its step count, in one array that it keeps changing, and pays 1 a step until its time limit."""

    observation_space = spaces.Box(0, 100, (1,), np.float32)
    action_space = spaces.Box(-2, 2, (1,), np.float32)

    def __init__(self, length=4, terminates=False):
        self.length, self.terminates, self.obs = length, terminates, np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs[:] = 0
        return self.obs, {}

    def step(self, action):
        self.obs += 1
        ended = bool(self.obs[0] == self.length)
        return (self.obs, 1.0, ended and self.terminates, ended and not self.terminates, {"t": float(self.obs[0])})


class Masked(gymnasium.Env):
    """Pays for high actions, but only some are legal, and it raises on the others."""

    observation_space = spaces.Dict(action_mask=spaces.MultiBinary(4), x=spaces.Box(-1, 1, (2,)))
    action_space = spaces.Discrete(4, start=1)

    def _observe(self):
        self.mask = self.np_random.permutation(np.array([1, 1, 0, 0], np.int8))
        return {"action_mask": self.mask, "x": np.zeros(2, np.float32)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._observe(), {}

    def step(self, action):
        assert self.mask[action - 1], "illegal action"
        self.t += 1
        return self._observe(), float(action), self.t == 5, False, {}


class Broken(Counter):
    def step(self, action):
        raise RuntimeError("the motor burned out")


class Drawn(Counter):
    """Its picture gets brighter with every step, and has odd sides. It always succeeds."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, render_mode=None):
        super().__init__()
        self.render_mode = render_mode

    def step(self, action):
        return *super().step(action)[:4], {"is_success": True}

    def render(self):
        return np.full((31, 45, 3), 50 * self.obs[0], np.uint8) if self.render_mode else None
