"""Recordings of a made-up arm, whose pauses and faults are known."""

import dataclasses

import numpy as np

from offline_rl import Dataset
from offline_rl.core.names import Names

JOINTS = ("pan", "lift", "elbow", "grip")


def move(rng, steps):
    """`[steps + 1, 4]`: three joints swing on their way to a goal, and a gripper closes halfway."""
    share = np.linspace(0, 1, steps + 1)[:, None]
    swing = 0.3 * np.sin(np.pi * share) ** 2 * np.sin(rng.uniform(4, 9, 3) * share + rng.uniform(0, 6, 3))
    goal = rng.choice([-1, 1], 3) * rng.uniform(0.5, 1, 3)
    return np.c_[rng.normal(0, 0.1, 3) + (1 - np.cos(np.pi * share)) / 2 * goal + swing, share > 0.5]


def episode(rng, head=0, tail=0, steps=60, control="position", noise=0.0, units=1.0, tick=0.0):
    """Its states, the final one included, and its actions. The arm moves from step `head` for `steps` steps."""
    path = np.pad(move(rng, steps), ((head, tail), (0, 0)), "edge")
    actions = path[1:].copy() if control == "position" else np.c_[np.diff(path[:, :3], axis=0), path[1:, 3]]
    path[:, :3] += rng.normal(0, noise, (len(path), 3))
    if tick:
        path[:, :3] = np.round(path[:, :3] / tick) * tick
    return path * units, actions * units


def recording(episodes, cameras=None, **columns):
    """At 30 steps a second. Each episode terminates. `cameras` has each episode's frames, one for each state."""
    lengths = [len(actions) for _, actions in episodes]
    t = np.concatenate([np.arange(length) for length in lengths])

    def observed(rows):
        state = np.concatenate([states[rows] for states, _ in episodes], dtype=np.float32)
        return {"state": state, "top": np.concatenate([x[rows] for x in cameras])} if cameras else state

    own = {
        "obs": observed(slice(-1)),
        "new_obs": observed(slice(1, None)),
        "actions": np.concatenate([actions for _, actions in episodes], dtype=np.float32),
        "terminateds": t == np.repeat(lengths, lengths) - 1,
        "truncateds": t < 0,
        "eps_id": np.repeat(np.arange(len(lengths)), lengths),
        "t": t,
    }
    data = Dataset.from_arrays(own | columns)
    fits = episodes[0][0].shape[1] == episodes[0][1].shape[1] == len(JOINTS)
    names = Names(actions=JOINTS, vectors={"obs.state": JOINTS}) if cameras else Names(JOINTS, JOINTS)
    return Dataset(
        data.batch, data.offsets, dataclasses.replace(data.header, names=names if fits else Names(), rate=30)
    )


def filmed(states, side=48):
    """A bright spot that follows the first two joints."""
    grid = np.linspace(-1.6, 1.6, side)
    distance = (grid[:, None] - states[:, 0, None, None]) ** 2 + (grid - states[:, 1, None, None]) ** 2
    return np.repeat(np.uint8(30 + 200 * np.exp(-8 * distance))[..., None], 3, axis=3)
