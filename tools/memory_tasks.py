"""Environments that cannot be solved without memory."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete
from gymnasium.wrappers import TransformObservation


def _showing_only(env_id, kept):
    env = gymnasium.make(env_id)
    space = Box(env.observation_space.low[kept], env.observation_space.high[kept])
    return TransformObservation(env, lambda obs: obs[kept], space)


def cartpole_without_velocities():
    return _showing_only("CartPole-v1", [0, 2])


def pendulum_without_velocity():
    return _showing_only("Pendulum-v1", [0, 1])


class Cue(gymnasium.Env):
    """The first observation shows a side. 10 to 15 steps later a flag asks for it, and the right answer pays 1."""

    observation_space = Box(-1, 1, (2,))
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side, self.wait = int(self.np_random.integers(2)), int(self.np_random.integers(10, 16))
        return np.array([2 * self.side - 1, 0], np.float32), {}

    def step(self, action):
        asked, self.wait = self.wait == 0, self.wait - 1
        return (np.array([0, self.wait == 0], np.float32), float(asked and action == self.side), asked, False, {})


class CueExpert:
    """Answers only when asked, so that nothing but memory connects the cue to the answer."""

    def __call__(self, obs):
        if obs[0]:
            self.side = int(obs[0] > 0)
        return self.side if obs[1] else 0
