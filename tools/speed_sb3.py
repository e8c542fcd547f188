"""Gymnasium's own vector environment for Stable-Baselines3, which has no adapter for one."""

import gymnasium
import numpy as np
from stable_baselines3.common.vec_env import VecEnv


class NativeVecEnv(VecEnv):
    """For timing only: it passes on the steps that only reset a copy, and SB3 counts them as steps."""

    def __init__(self, name, copies):
        self.env = gymnasium.make_vec(name, copies)
        super().__init__(copies, self.env.single_observation_space, self.env.single_action_space)

    def reset(self):
        return self.env.reset(seed=self._seeds[0])[0]

    def step_async(self, actions):
        self.actions = actions

    def step_wait(self):
        obs, rewards, terminated, truncated, _ = self.env.step(self.actions)
        infos = [{}] * self.num_envs
        for copy in np.flatnonzero(truncated & ~terminated):
            infos[copy] = {"terminal_observation": obs[copy], "TimeLimit.truncated": True}
        return obs, rewards, terminated | truncated, infos

    def close(self):
        self.env.close()

    def get_attr(self, name, indices=None):
        return [getattr(self.env, name)] * self.num_envs

    def env_is_wrapped(self, wrapper, indices=None):
        return [False] * self.num_envs

    set_attr = env_method = None  # abstract in VecEnv, and not used in training
