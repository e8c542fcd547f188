"""Measure how smoothly the plans of `flow` join, with `model.chunks.smooth` and without.

    python tools/joins.py                 trains a clone of a simulated arm, and measures that
    python tools/joins.py RUN --env ID    measures a finished run

A command's acceleration is the length of its second difference. The two that involve commands of both plans are at the
join, and all others are inside a plan. The ratio is that of their means, over whole episodes in closed loop.
"""

import argparse
import tempfile
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.spaces import Box

import offline_rl
from offline_rl.acting.rollout import Episodes
from offline_rl.acting.vector_env import make_vector_env

_COPIES = 10


class Arm(gymnasium.Env):
    """Two joints that lag behind their commanded positions and are measured with noise. It also shows their goal."""

    observation_space, action_space = Box(-np.inf, np.inf, (4,)), Box(-2, 2, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.joints, self.goal = 0, np.zeros(2), self.np_random.uniform(-1, 1, 2)
        return self._obs(), {}

    def step(self, action):
        self.t, self.joints = self.t + 1, self.joints + 0.4 * (action - self.joints)
        return self._obs(), -np.linalg.norm(self.joints - self.goal), False, self.t == 64, {}

    def _obs(self):
        return np.float32(np.r_[self.joints + self.np_random.normal(0, 0.003, 2), self.goal])


class Reacher:
    """Commands a smooth move to the goal, in 40 to 60 steps."""

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def reset(self):
        self.t, self.duration = 0, self.rng.uniform(40, 60)

    def __call__(self, obs):
        self.t += 1
        share = min(self.t / self.duration, 1)
        return (3 * share**2 - 2 * share**3) * obs[2:]


def clone_of_reaches(folder, steps, options=None):
    offline_rl.record(Arm, policy=Reacher(), episodes=30, seed=1000, out=Path(folder, "reaches.parquet"))
    demos = Path(folder, "reaches.parquet")
    return offline_rl.train("flow", demos=demos, steps=steps, out=Path(folder, "clone"), options=options)


def measured(run, env, episodes, **chunks):
    """Mean accelerations `at_join` and `inside`, their `ratio`, and the mean of each episode's `highest_reward`."""
    run = offline_rl.Run(run)
    run.options["model"]["chunks"] |= chunks
    envs = make_vector_env(run.environment(env, None), _COPIES)
    policy, executed = run.load_policy("last").for_env(envs), run.load_model("last").head.executed
    accelerations, is_join, highest = [], [], []
    for first in range(0, episodes, _COPIES):
        played, commands, rewards = Episodes(envs, policy, range(first, min(first + _COPIES, episodes))), [], []
        while not played.are_over:
            actions, state = played.choose()
            commands.append(actions.reshape(len(actions), -1))
            rewards.append(played.advance(actions, state).rewards.copy())
        for copy, length in enumerate(played.lengths):
            accelerations.extend(np.linalg.norm(np.diff(np.array(commands)[:length, copy], 2, axis=0), axis=1))
            is_join.extend(np.arange(2, length) % executed < 2)
            highest.append(np.array(rewards)[:length, copy].max())
    at_join, inside = (np.mean(accelerations, where=np.array(is_join) == wanted) for wanted in (True, False))
    return {"at_join": at_join, "inside": inside, "ratio": at_join / inside, "highest_reward": np.mean(highest)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", nargs="?")
    parser.add_argument("--env")
    parser.add_argument("--episodes", type=int, default=100)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        run, env = (given.run, given.env) if given.run else (clone_of_reaches(folder, 1000), Arm)
        for smooth in (False, True):
            found = measured(run, env, given.episodes, smooth=smooth)
            print(f"smooth={smooth}:", ", ".join(f"{name} {value:.3g}" for name, value in found.items()))


if __name__ == "__main__":
    main()
