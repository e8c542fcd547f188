"""Small seeded problems whose values are known exactly. Each gives logs, a policy, its value, and the logs' own."""

from collections import Counter
from functools import partial

import numpy as np
from gymnasium.spaces import Box, Discrete

from offline_rl import Dataset
from offline_rl.estimation.judge import Judge

GAMMA = 0.9


def played(step, states, horizon, rng, spaces, cut=0.0):
    """`step` maps states to columns. With the chance `cut`, an outage ends the episode after any step."""
    alive, steps = np.arange(len(states)), []
    for t in range(horizon):
        found = {"obs": states, "terminateds": np.zeros(len(alive), bool)} | step(states)
        found["truncateds"] = ~found["terminateds"] & ((t == horizon - 1) | (rng.random(len(alive)) < cut))
        steps.append(found | {"eps_id": alive, "t": np.full(len(alive), t)})
        goes_on = ~found["terminateds"] & ~found["truncateds"]
        states, alive = found["new_obs"][goes_on], alive[goes_on]
    return Dataset.from_arrays({name: np.concatenate([each[name] for each in steps]) for name in steps[0]}, *spaces)


def draw(chances, rng):
    return (rng.random((len(chances), 1)) > chances.cumsum(1)[:, :-1]).sum(1)


def tabular(seed, states=5, actions=2, episodes=300, horizon=4, cut=0.0, blurred=False):
    """Random moves and rewards. The logs favour the judged actions. `blurred` states are vectors that never recur."""
    rng = np.random.default_rng(seed)
    moves, rewards = rng.dirichlet(np.full(states, 0.5), (states, actions)), rng.random((states, actions))
    choice = rng.integers(actions, size=states)
    target = np.eye(actions)[choice]
    logging = 0.3 * target + 0.7 * rng.dirichlet(np.full(actions, 5), states)

    def step(obs):
        taken = draw(logging[obs], rng)
        found = {"actions": taken, "new_obs": draw(moves[obs, taken], rng), "action_logp": np.log(logging[obs, taken])}
        paid = 1.0 * (rng.random(len(obs)) < rewards[obs, taken])
        return found | {"rewards": paid, "terminateds": rng.random(len(obs)) < 0.2}

    def value(policy):
        values = np.zeros(states)
        for _ in range(horizon):
            values = (policy * (rewards + GAMMA * 0.8 * moves @ values)).sum(1)
        return values.mean()

    starts = rng.integers(states, size=episodes)
    logs = played(step, starts, horizon, rng, (Discrete(states), Discrete(actions)), cut)
    if not blurred:
        return logs, lambda obs: choice[obs], value(target), value(logging)
    noise = rng.normal(0, 0.05, (logs.steps + 1, states))
    vectors = {"obs": np.eye(states)[logs["obs"]] + noise[:-1], "new_obs": np.eye(states)[logs["new_obs"]] + noise[1:]}
    logs = logs.with_columns(**vectors).with_spaces(Box(-9, 9, (states,)), logs.action_space)
    return logs, lambda obs: choice[obs.argmax()], value(target), value(logging)


def offers(seed, episodes=1500):
    """One step: which of three offers to make. A few percent sell, by a curve over one feature."""
    rng = np.random.default_rng(seed)
    phases, logging = rng.uniform(0, 6, 3), rng.dirichlet(np.full(3, 8))

    def chance(x, offer):
        return 0.05 + 0.04 * np.sin(3 * x + phases[offer])

    def step(obs):
        taken = rng.choice(3, len(obs), p=logging)
        found = {"actions": taken, "new_obs": obs, "terminateds": taken >= 0, "action_logp": np.log(logging[taken])}
        return found | {"rewards": 1.0 * (rng.random(len(obs)) < chance(obs[:, 0], taken))}

    logs = played(step, rng.uniform(-1, 1, (episodes, 1)), 1, rng, (Box(-1, 1, (1,)), Discrete(3)))
    grid = np.linspace(-1, 1, 2000)
    usual = sum(logging[offer] * chance(grid, offer).mean() for offer in range(3))
    return logs, lambda obs: int(obs[0] > 0), chance(grid, (grid > 0).astype(int)).mean(), usual


def regulator(seed, episodes=100, horizon=10, cut=0.0):
    """A level that the action moves, at a quadratic cost. The judged controller is firmer than the noisy logged one."""
    rng = np.random.default_rng(seed)
    logged_gain, gain = rng.uniform(0.2, 0.4), rng.uniform(0.4, 0.7)

    def step(obs):
        taken = -logged_gain * obs + rng.normal(0, 0.4, obs.shape)
        after = obs + taken + rng.normal(0, 0.3, obs.shape)
        return {"actions": taken, "new_obs": after, "rewards": -np.square(after[:, 0])}

    def value(gain, noise):
        variance, total = 1.0, 0.0
        for t in range(horizon):
            variance = (1 - gain) ** 2 * variance + noise**2 + 0.3**2
            total -= GAMMA**t * variance
        return total

    logs = played(step, rng.normal(size=(episodes, 1)), horizon, rng, [Box(-np.inf, np.inf, (1,))] * 2, cut)
    return logs, lambda obs: -gain * obs, value(gain, 0), value(logged_gain, 0.4)


PROBLEMS = {
    "table": tabular,
    "sparse table": partial(tabular, states=40, actions=4, episodes=200, horizon=12),
    "table with outages": partial(tabular, cut=0.1),
    "blurred table": partial(tabular, blurred=True),
    "offers": offers,
    "regulator": regulator,
    "regulator with outages": partial(regulator, episodes=60, horizon=60, cut=0.05),
}


def coverage(problem, seeds, updates):
    """Counts by estimator and kind: figures `given`, and intervals that hold the `value` or the `gain`; and widths."""
    counts = Counter()
    for seed in seeds:
        logs, policy, truth, logged = PROBLEMS[problem](seed)
        for name, found in Judge(logs, GAMMA, updates)(policy)["estimates"].items():
            if found["value"] is not None:
                (low, high), (least, most) = found["interval"], found["gain_interval"]
                assert low <= found["value"] <= high and least <= found["gain"] <= most
                held = {"given": 1, "value": low <= truth <= high, "gain": least <= truth - logged <= most}
                sizes = {"half-width": (high - low) / 2, "squared error": (found["value"] - truth) ** 2}
                counts.update({(name, kind): float(count) for kind, count in (held | sizes).items()})
    return counts
