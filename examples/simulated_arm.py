"""A simulated arm with a camera, and a LeRobot dataset of it, for the robot tutorial. It needs the `video` extra.

No person is involved: `Operator` is a script. `python examples/simulated_arm.py arm` writes the dataset to `arm`.
"""

import argparse
import json
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict
from PIL import Image, ImageDraw

import offline_rl

TASK, JOINTS, FPS = "touch the ball", ["shoulder", "elbow"], 30
LINK, BALL = 0.5, 0.04  # in metres: the length of each link, and the ball's radius


def points(joints):
    """The positions of the shoulder, the elbow and the tip."""
    angles = np.cumsum(joints)
    return np.cumsum([[0, 0], *LINK * np.c_[np.cos(angles), np.sin(angles)]], axis=0)


def distance(obs):
    """From the tip to the ball's centre."""
    return np.linalg.norm(points(obs["state"])[-1] - obs["environment_state"])


class Arm(gymnasium.Env):
    """Two joints that lag behind their commanded angles. An episode ends when the tip touches the ball, or in 3 s."""

    metadata = {"render_fps": FPS}  # noqa: RUF012 - Gymnasium's convention
    observation_space = Dict(
        state=Box(-np.inf, np.inf, (2,)),
        environment_state=Box(-np.inf, np.inf, (2,)),
        images=Dict(top=Box(0, 255, (96, 128, 3), np.uint8)),
    )
    action_space = Box(-np.pi, np.pi, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        radius, angle = self.np_random.uniform([0.5, 1.0], [0.9, 2.6])
        self.t, self.joints, self.ball = 0, np.array([-0.3, 1.0]), radius * np.r_[np.cos(angle), np.sin(angle)]
        return self._observe(), {}

    def step(self, action):
        self.t, self.joints = self.t + 1, self.joints + 0.4 * (action - self.joints)
        touches = bool(np.linalg.norm(points(self.joints)[-1] - self.ball) < BALL)
        return self._observe(), float(touches), touches, self.t == 3 * FPS, {"is_success": touches}

    def _observe(self):
        def pixels(point):
            return 64 + 58 * point[0], 74 - 58 * point[1]

        draw = ImageDraw.Draw(picture := Image.new("RGB", (128, 96), "whitesmoke"))
        draw.line([pixels(point) for point in points(self.joints)], "steelblue", width=4, joint="curve")
        draw.ellipse([pixels(self.ball + corner) for corner in ((-BALL, BALL), (BALL, -BALL))], "crimson")
        state = np.float32(self.joints + self.np_random.normal(0, 0.001, 2))
        return {"state": state, "environment_state": np.float32(self.ball), "images": {"top": np.array(picture)}}


class Operator:
    """Waits for some steps, and then moves the joints smoothly towards the ball."""

    def __init__(self, wait=0, speed=0.05):
        self.wait, self.speed, self.command, self.velocity = wait, speed, None, 0

    def __call__(self, obs):
        x, y = obs["environment_state"]
        elbow = 2 * np.arccos(np.hypot(x, y) / (2 * LINK))
        self.command = obs["state"] if self.command is None else self.command
        if (wait := self.wait) > 0:
            self.wait = wait - 1
        else:
            way = np.r_[np.arctan2(y, x) - elbow / 2, elbow] - self.command
            self.velocity += 0.3 * (way * min(0.12, self.speed / np.linalg.norm(way)) - self.velocity)
        self.command = np.float32(self.command + self.velocity)
        return self.command


class Supervisor:
    """Takes over for the rest of an episode once the tip has come no closer to the ball for a third of a second."""

    def reset(self):
        self.closest, self.stalled, self.operator = np.inf, 0, None

    def __call__(self, obs):
        self.stalled = 0 if distance(obs) < self.closest - 0.005 else self.stalled + 1
        self.closest = self.closest if self.stalled else distance(obs)
        if self.stalled == FPS // 3:
            self.operator = self.operator or Operator()
        return self.operator(obs) if self.operator else None


def write_demonstrations(out, episodes=12):
    """Write a LeRobot dataset. The shoulder's encoder sticks in episode 1, and the elbow's has a spike in episode 8."""
    arm, rng, rows = Arm(), np.random.default_rng(0), []
    for episode in range(episodes):
        operator, ended = Operator(rng.integers(8, 20), rng.uniform(0.04, 0.06)), False
        obs, _ = arm.reset(seed=episode)
        while not ended:
            rows.append((episode, obs["state"], obs["environment_state"], obs["images"]["top"], operator(obs)))
            obs, _, terminated, truncated, _ = arm.step(operator.command)
            ended = terminated or truncated
    ids, state, ball, top, actions = map(np.array, zip(*rows))
    stuck, spike = np.searchsorted(ids, [1, 8]) + 30
    state[stuck : stuck + 15, 0], state[spike, 1] = state[stuck, 0], 6.0
    obs = {"state": state, "environment_state": ball, "images": {"top": top}}
    data = offline_rl.Dataset.from_arrays({"obs": obs, "actions": actions, "eps_id": ids})
    offline_rl.convert(data, out, file_format="lerobot", fps=FPS, task=TASK)

    info = json.loads((path := Path(out, "meta/info.json")).read_text())
    for feature, names in (("observation.state", JOINTS), ("action", JOINTS), ("observation.environment_state", "xy")):
        info["features"][feature]["names"] = list(names)
    path.write_text(json.dumps(info, indent=4))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out")
    write_demonstrations(**vars(parser.parse_args()))
