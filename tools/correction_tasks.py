"""Two tasks for `corrections.py`, each with a scripted expert, and a supervisor that cannot read the policy's mind."""

import enum
import types

import gymnasium
import numpy as np
from gymnasium.envs.box2d.lunar_lander import heuristic


class Lander(gymnasium.Wrapper):
    """Gymnasium's continuous lunar lander. It succeeds by coming to rest within 400 steps."""

    engines = np.zeros(2)
    """What the flames show of the last action."""

    def __init__(self):
        super().__init__(gymnasium.make("LunarLander-v3", continuous=True, max_episode_steps=400))

    def step(self, action):
        Lander.engines = np.array(action)
        obs, reward, terminated, truncated, _ = self.env.step(action)
        return obs, reward, terminated, truncated, {"is_success": terminated and reward == 100}


def pilot(obs):
    return np.float32(heuristic(types.SimpleNamespace(unwrapped=types.SimpleNamespace(continuous=True)), obs))


class LandingSupervisor:
    """Takes over for a few steps after the engines have twice in a row done something far from what it would have."""

    PATIENCE, TAKEOVER, FAR = 2, 5, 0.7

    def reset(self):
        self.wanted, self.mistakes, self.steps_left = None, 0, 0

    def __call__(self, obs):
        is_far = self.wanted is not None and np.abs(Lander.engines - self.wanted).max() > self.FAR
        self.wanted, self.mistakes = pilot(obs), (self.mistakes + 1) * is_far
        self.steps_left = self.TAKEOVER if self.mistakes >= self.PATIENCE else max(self.steps_left - 1, 0)
        return self.wanted if self.steps_left else None


def pick_and_place():
    import mujoco
    from gymnasium_robotics.utils import mujoco_utils

    # Gymnasium-Robotics looks for integers among MuJoCo's joint types, which MuJoCo 4.2 does not count as equal.
    kinds = enum.IntEnum("mjtJoint", {name: int(x) for name, x in mujoco.mjtJoint.__members__.items()})
    mujoco_utils.mujoco = types.SimpleNamespace(**vars(mujoco) | {"mjtJoint": kinds})
    return gymnasium.make("FetchPickAndPlace-v4")


def _situation(obs):
    """From the gripper to the block, from the block to the goal, and whether the block is held."""
    to_block, to_goal = obs["observation"][6:9], obs["desired_goal"] - obs["achieved_goal"]
    return to_block, to_goal, np.linalg.norm(to_block) < 0.025 and obs["observation"][9:11].sum() < 0.055


def picker(obs):
    to_block, to_goal, holds = _situation(obs)
    hovering = [0, 0, min(2 * np.linalg.norm(to_block[:2]), 0.06)]
    closes = holds or np.linalg.norm(to_block) < 0.015
    return np.float32([*np.clip(8 * (to_goal if holds else to_block + hovering), -1, 1), -1 if closes else 1])


class PickingSupervisor:
    """Takes over for a few steps when the work has not advanced for a few."""

    PATIENCE, TAKEOVER, PROGRESS = 3, 5, 0.01

    def reset(self):
        self.distances, self.steps_left = [], 0

    def __call__(self, obs):
        to_block, to_goal, holds = _situation(obs)
        if not self.steps_left:
            self.distances.append(np.linalg.norm(to_goal) + (0 if holds else np.linalg.norm(to_block) + 0.02))
            earlier = self.distances[-1 - self.PATIENCE] if len(self.distances) > self.PATIENCE else np.inf
            if np.linalg.norm(to_goal) < 0.04 or earlier - self.distances[-1] > self.PROGRESS:
                return None
            self.distances, self.steps_left = [], self.TAKEOVER
        self.steps_left -= 1
        return picker(obs)


class FinishingSupervisor(PickingSupervisor):
    """Takes over at the same moments, and lets go only once the block is at its goal."""

    def __call__(self, obs):
        if self.steps_left:
            self.steps_left = 0 if np.linalg.norm(_situation(obs)[1]) < 0.04 else self.TAKEOVER
        return super().__call__(obs)
