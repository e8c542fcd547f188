"""Recordings and an environment with cameras that count as large, though they are quick to make."""

import io

import gymnasium
import h5py
import numpy as np
from gymnasium.spaces import Box, Dict
from PIL import Image

SHAPE = (144, 192, 3)


class Watched(gymnasium.Env):
    """Two cameras of different sizes, and a state."""

    observation_space = Dict(
        top=Box(0, 255, SHAPE, np.uint8), wrist=Box(0, 255, (3, 50, 70), np.uint8), state=Box(-1, 1, (2,))
    )
    action_space = Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._observe(), {}

    def step(self, action):
        self.t += 1
        return self._observe(), float(self.np_random.random()), False, self.t == 6, {}

    def _observe(self):
        seen = {
            key: self.np_random.integers(256, size=x.shape, dtype=np.uint8) for key, x in self.observation_space.items()
        }
        return seen | {"state": self.np_random.uniform(-1, 1, 2).astype(np.float32)}


def noise(count, shape=SHAPE, seed=0):
    return np.random.default_rng(seed).integers(256, size=(count, *shape), dtype=np.uint8)


def as_png(frame):
    Image.fromarray(frame).save(file := io.BytesIO(), "PNG", compress_level=0)
    return np.frombuffer(file.getvalue(), np.uint8)


def write_robomimic(path, episodes, encoded=False):
    """Each episode is its frames, the final one included."""
    with h5py.File(path, "w") as file:
        for number, frames in enumerate(episodes):
            demo, steps, rng = file.create_group(f"data/demo_{number}"), len(frames) - 1, np.random.default_rng(number)
            demo["actions"], demo["rewards"] = rng.uniform(-1, 1, (steps, 2)), rng.random(steps)
            demo["dones"] = np.arange(steps) == steps - 1
            stored = np.stack(list(map(as_png, frames))) if encoded else frames
            for key, rows in (("top", stored), ("state", rng.normal(size=(steps + 1, 2)))):
                demo[f"obs/{key}"], demo[f"next_obs/{key}"] = rows[:-1], rows[1:]
