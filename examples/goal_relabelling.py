"""A batch transform: TD3 learns as if a place that it reached later in the episode had been its goal."""

import argparse

import gymnasium
import numpy as np
import torch

import offline_rl
from offline_rl.algorithms import TD3

NEAR = 0.05


class Reach(gymnasium.Env):
    """An observation is a position and a goal. Each step costs 1, and reaching the goal ends the episode."""

    observation_space = gymnasium.spaces.Box(-1, 1, (4,))
    action_space = gymnasium.spaces.Box(-0.1, 0.1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs, self.steps = self.np_random.uniform(-1, 1, 4).astype(np.float32), 0
        return self.obs.copy(), {}

    def step(self, action):
        self.obs[:2], self.steps = np.clip(self.obs[:2] + action, -1, 1), self.steps + 1
        reached = bool(np.linalg.norm(self.obs[:2] - self.obs[2:]) < NEAR)
        return self.obs.copy(), reached - 1.0, reached, self.steps == 40, {"is_success": reached}


def relabel(window):
    """Give every step of a window, `[B, T]`, the same new goal. N-step sums then stop where that is reached."""
    steps = window.steps
    later = window.ahead(window.rng.integers(window.steps_left() + 1))
    goals = later["new_obs"][:, None, :2]
    keeps = torch.tensor(window.rng.random(steps.count) < 0.2, device=goals.device)
    steps["obs"][~keeps, :, 2:] = steps["new_obs"][~keeps, :, 2:] = goals[~keeps]
    reached = (steps["new_obs"][..., :2] - steps["new_obs"][..., 2:]).norm(dim=-1) < NEAR
    return offline_rl.Batch(steps, rewards=reached.float() - 1, terminateds=reached)


class RelabellingTD3(TD3):
    def batch_transform(self):
        return relabel


def main(steps, out):
    options = {"n_step": 2, "gamma": 0.95, "actor_hiddens": [64, 64], "critic_hiddens": [64, 64]}
    run = offline_rl.train(RelabellingTD3, env=Reach, steps=steps, out=out, options=options, overwrite=True)
    print(f"It reaches {offline_rl.evaluate(run).success_rate:.0%} of its goals.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=6000)
    parser.add_argument("--out", default="runs/goal_relabelling")
    main(**vars(parser.parse_args()))
