"""Clone demonstrations that pass an obstacle on either side.

A Gaussian policy learns the average of the two routes, and drives into the obstacle. A mixture of Gaussians learns
both routes, and takes one.
"""

import argparse

import gymnasium
import numpy as np

import offline_rl


class Obstacle(gymnasium.Env):
    """Steer around a block in the middle of the road, on either side. Passing it gives a reward of 1."""

    observation_space = gymnasium.spaces.Box(-1, 1, (1,))
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.uniform(-0.2, 0.2, 1).astype(np.float32)
        return self.position, {}

    def step(self, action):
        position = np.clip(self.position + action, -1, 1)
        return position, float(0.5 < abs(position[0]) < 0.9), True, False, {}


def driver(obs, rng=np.random.default_rng(0)):  # noqa: B008 - one generator for all calls
    return rng.choice([-0.7, 0.7]) - obs + rng.normal(0, 0.03)


def main(steps, out):
    demos = f"{out}-demos.parquet"
    offline_rl.record(Obstacle, driver, episodes=400, out=demos, overwrite=True)
    passed = {}
    for distribution in ("gaussian", "mixture"):
        options = {"model.action_distribution": distribution}
        run = offline_rl.train("bc", demos=demos, steps=steps, out=out, options=options, overwrite=True)
        passed[distribution] = offline_rl.evaluate(run, Obstacle).return_mean
        print(f"A {distribution} passes {passed[distribution]:.0%} of the time.")
    return passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--out", default="runs/two_routes")
    main(**vars(parser.parse_args()))
