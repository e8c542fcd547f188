"""Small processes whose true values are known."""

import numpy as np

from offline_rl import Dataset

LENGTH = 30


def roll(policy, episodes, seed=0, delay=0):
    """A level that should stay at 1. `policy` maps a column of levels to a column of valve moves."""
    rng = np.random.default_rng(seed)
    levels, moves = np.zeros((episodes, LENGTH + 1)), np.zeros((episodes, LENGTH))
    levels[:, 0] = rng.normal(0, 0.3, episodes)
    for t in range(LENGTH):
        moves[:, t] = np.clip(policy(levels[:, t], rng), -2, 2)
        acting = moves[:, t - delay] if t >= delay else 0
        levels[:, t + 1] = 0.7 * levels[:, t] + 0.5 * acting + rng.normal(0, 0.05, episodes)
    return levels, moves, -np.abs(levels[:, 1:] - 1)


def logs(noise=0.6, episodes=60, delay=0):
    """Of a controller that holds the level at 0."""
    levels, moves, rewards = roll(lambda x, rng: -0.2 * x + rng.normal(0, noise, len(x)), episodes, delay=delay)
    columns = {"obs": levels[:, :-1], "new_obs": levels[:, 1:], "actions": moves}
    columns = {name: np.float32(values).reshape(-1, 1) for name, values in columns.items()}
    steps = np.arange(episodes * LENGTH)
    return Dataset.from_arrays(columns | {"rewards": rewards.ravel(), "truncateds": steps % LENGTH == LENGTH - 1})


def value(policy, gamma):
    return float((roll(policy, 500, seed=1)[2] @ gamma ** np.arange(LENGTH)).mean())


def deployed(agent):
    """For a policy without history."""
    return lambda x, rng: agent.predict(np.float32(x)[:, None])[:, 0]


def offers(count=3000, lift=0.3, seed=0):
    """One step each. The second of two offers sells more often, by `lift`, to the second of two kinds of customer."""
    rng = np.random.default_rng(seed)
    kinds, chosen = rng.integers(2, size=count), (rng.random(count) < 0.3).astype(int)
    sold = rng.random(count) < 0.3 + lift * chosen * (2 * kinds - 1)
    columns = {"obs": kinds, "actions": chosen, "rewards": 1.0 * sold, "terminateds": np.ones(count, bool)}
    return Dataset.from_arrays(columns)
