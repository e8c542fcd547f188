"""Does `ope` rank policies of different quality as the simulator does?

They are five for CartPole, or with `--plant FOLDER` twelve controllers for the tank that `plant.py` describes, or
for the Industrial Benchmark.
"""

import argparse
import functools
import importlib
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
from plant import converted, plant_in
from scipy.stats import spearmanr

import offline_rl
from offline_rl.acting.collector import Collector
from offline_rl.acting.model_policy import ModelPolicy
from offline_rl.acting.rollout import Episodes
from offline_rl.acting.vector_env import make_vector_env
from offline_rl.estimation.judge import Judge

ENV, GAMMA = "CartPole-v1", 0.99


def true_value(run):
    """Of the stochastic policy, which `ope --stochastic` judges."""
    steps = Collector(ENV, ModelPolicy(run.load_model()), num_envs=1, seed=0).collect(20_000)
    lengths = np.bincount(steps["eps_id"])[:-1]
    return np.mean((1 - GAMMA**lengths) / (1 - GAMMA))


def retuned(plant, usual, gain, offset):
    """The plant's controller, with its moves away from the `usual` action scaled, and then shifted."""

    def controller(obs):
        return np.clip(usual + gain * (plant.controller(obs) - usual) + offset, 0, 100)

    return controller


def simulated(policy):
    """The mean discounted return over 30 episodes."""
    envs = make_vector_env("Tank-v0")
    rewards = np.array([[step.rewards[0] for step in Episodes(envs, policy, [seed])] for seed in range(30)]).mean(0)
    return rewards @ GAMMA ** np.arange(len(rewards))


def compare(logs, gamma, policies, seed, fqe_updates):
    """`policies` are names, callables and their true values."""
    judge, rows = Judge(logs, gamma, fqe_updates, seed), []
    for name, policy, truth in policies:
        found = judge(policy, ["fqe", "world"])["estimates"]
        rows.append((truth, found["fqe"]["value"], found["world"]["value"]))
        print("{}: true {:.1f}, fqe {}, world {}".format(name, *rows[-1]), flush=True)
    for column, name in enumerate(("fqe", "world"), 1):
        pairs = [(row[0], row[column]) for row in rows if row[column] is not None]
        correlation = f"{spearmanr(pairs).statistic:.2f}" if len(pairs) > 2 else "unknown"
        print(f"{name}: {len(pairs)} of {len(rows)} have a figure, and the Spearman correlation is {correlation}")


def rank_on_tank(plant, seed, fqe_updates):
    with tempfile.TemporaryDirectory() as name:
        logs = offline_rl.load(converted(plant, Path(name)))
    settings = [(gain, (0, 0)) for gain in (-0.5, 0, 0.5, 1, 1.5, 2, 3, 4)]
    settings += [(1, offset) for offset in ((0, -4), (0, 4), (-4, 0), (4, 0))]
    controllers = {setting: retuned(plant, logs["actions"].mean(0), *setting) for setting in settings}
    compare(logs, GAMMA, ((name, each, simulated(each)) for name, each in controllers.items()), seed, fqe_updates)


def rank_on_industrial(plant, seed, fqe_updates):
    """Controllers that steer to twelve set points, judged by 30 runs of the one that steers to 25."""

    def steering_to(point):
        return lambda obs: np.float32(np.clip(np.array(point) - obs[1:4], -1, 1))

    def truth(controller):
        agent = functools.partial(controller)
        agent.reset = lambda: None
        return plant.score(agent, 10)

    columns = {"obs": plant.SENSORS, "actions": plant.CONTROLS}
    logs = offline_rl.Dataset.from_pandas(plant.logs("mediocre", 0.4, runs=30), columns=columns)
    points = [(x, x, x) for x in (20, 25, 30, 35, 40, 50)]
    points += [(35, 25, 25), (25, 35, 25), (25, 25, 35), (25, 15, 25), (25, 25, 15), (30, 40, 30)]
    compare(logs, 0.97, ((x, steering_to(x), truth(steering_to(x))) for x in points), seed, fqe_updates)


def rank_on_cartpole(seed):
    with tempfile.TemporaryDirectory() as name:
        folder, truths = Path(name), {}
        for noise in (1.0, 0.85, 0.7, 0.55, 0.1):  # a clone of a noisy teacher is as noisy
            offline_rl.record(ENV, "expert", noise=noise, episodes=50, out=folder / "demos.parquet", overwrite=True)
            run = offline_rl.train("bc", demos=folder / "demos.parquet", steps=500, out=folder / f"noise-{noise}")
            truths[str(run.path)] = true_value(run)
        offline_rl.record(ENV, "expert", noise=0.7, episodes=200, seed=seed + 1, out=folder / "logs.parquet")
        ranked = offline_rl.ope(list(truths), folder / "logs.parquet", gamma=GAMMA, stochastic=True, seed=seed)["runs"]
    for run in ranked:
        found = ", ".join(f"{key} {each['value']:.1f}" for key, each in run["estimates"].items() if each["interval"])
        print(f"{Path(run['run']).name}: truth {truths[run['run']]:.1f}; {found}")
    pairs = [(-run["rank"], truths[run["run"]]) for run in ranked if run["rank"]]
    print(f"Spearman correlation: {spearmanr(pairs).statistic:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plant", metavar="FOLDER", type=Path)
    parser.add_argument("--industrial", action="store_true", help="take FOLDER's industrial.py instead of its tank.py")
    parser.add_argument("--fqe-updates", type=int, default=4000)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", offline_rl.OfflineRLWarning)
    if not arguments.plant:
        rank_on_cartpole(arguments.seed)
    elif arguments.industrial:
        sys.path.insert(0, str(arguments.plant))
        rank_on_industrial(importlib.import_module("industrial"), arguments.seed, arguments.fqe_updates)
    else:
        rank_on_tank(plant_in(arguments.plant), arguments.seed, arguments.fqe_updates)
