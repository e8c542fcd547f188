"""CartPole as a vector environment in torch, whose tensors stay on a GPU from the step to the update.

This script trains PPO in 4,096 copies, on a GPU if there is one. The run follows the environment to its device.
"""

import argparse
import math

import gymnasium
import torch
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

import offline_rl

GRAVITY, FORCE, SECONDS = 9.8, 10.0, 0.02
TOTAL_MASS, POLE_MASS, HALF_LENGTH = 1.1, 0.1, 0.5
TRACK, MOST_ANGLE, TIME_LIMIT = 2.4, math.radians(12), 500


class TorchCartPole(gymnasium.vector.VectorEnv):
    """The dynamics of CartPole-v1. A copy is reset in the step that ends its episode."""

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012
    single_observation_space, single_action_space = Box(-math.inf, math.inf, (4,)), Discrete(2)

    def __init__(self, num_envs=4096, device="cpu"):
        self.num_envs, self.device, self.generator = num_envs, device, torch.Generator()
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.generator.manual_seed(seed)
        self.state, self.steps = self._starts(), torch.zeros(self.num_envs, device=self.device)
        return self.state, {}

    def step(self, actions):
        _, speed, angle, spin = self.state.unbind(1)
        sin, cos = angle.sin(), angle.cos()
        push = (FORCE * (2 * actions - 1) + POLE_MASS * HALF_LENGTH * spin**2 * sin) / TOTAL_MASS
        turning = (GRAVITY * sin - cos * push) / (HALF_LENGTH * (4 / 3 - POLE_MASS * cos**2 / TOTAL_MASS))
        acceleration = push - POLE_MASS * HALF_LENGTH * turning * cos / TOTAL_MASS
        reached = self.state + SECONDS * torch.stack([speed, acceleration, spin, turning], 1)

        terminated = (reached[:, 0].abs() > TRACK) | (reached[:, 2].abs() > MOST_ANGLE)
        truncated = self.steps + 1 >= TIME_LIMIT
        ended = terminated | truncated
        self.state, self.steps = torch.where(ended[:, None], self._starts(), reached), (self.steps + 1) * ~ended
        return self.state, torch.ones_like(angle), terminated, truncated, {"final_obs": reached}

    def _starts(self):
        return (torch.rand(self.num_envs, 4, generator=self.generator).to(self.device) - 0.5) / 10


def main(steps, out, seed):
    env_args = {"device": "cuda" if torch.cuda.is_available() else "cpu"}
    offline_rl.train("ppo", env=TorchCartPole, env_args=env_args, steps=steps, out=out, seed=seed, overwrite=True)
    print("Mean return in Gymnasium's CartPole:", offline_rl.evaluate(out, env="CartPole-v1").return_mean)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2_000_000)
    parser.add_argument("--out", default="runs/torch_cartpole")
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
