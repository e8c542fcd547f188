"""Does fitted Q evaluation rank policies of different quality as the simulator does?

They are five for CartPole, or with `--plant FOLDER` twelve for the plant that `plant.py` describes.
"""

import argparse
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
    """The mean return over 30 episodes, and the mean discounted return, which is what `fqe` estimates."""
    envs = make_vector_env("Tank-v0")
    rewards = np.array([[step.rewards[0] for step in Episodes(envs, policy, [seed])] for seed in range(30)]).mean(0)
    return rewards.sum(), rewards @ GAMMA ** np.arange(len(rewards))


def rank_on_plant(plant, seed):
    def judge(name, policy, acting):
        found = by_logs(policy, ["fqe"])["estimates"]["fqe"]
        figures = (*simulated(acting), found["value"])
        print(
            "{}: return {:.0f}; discounted {:.0f}; fqe {}".format(name, *figures), found["interval"] or found["reason"]
        )
        return figures

    with tempfile.TemporaryDirectory() as name:
        logs, rows = offline_rl.load(converted(plant, Path(name))), []
        by_logs = Judge(logs, GAMMA, seed=seed)
        for gain, offset in [(gain, (0, 0)) for gain in (-0.5, 0, 0.5, 1, 2, 4)] + [(1, (0, -8)), (1, (10, 0))]:
            controller = retuned(plant, logs["actions"].mean(0), gain, offset)
            rows.append(judge(f"gain {gain}, offset {offset}", controller, controller))
        for learner, steps in (("bc", 300), ("iql", 500), ("td3bc", 100), ("td3bc", 1000)):
            run = offline_rl.train(learner, demos=logs, steps=steps, seed=seed, out=Path(name, f"{learner}-{steps}"))
            rows.append(judge(run.path.name, run.load_model(), run.load_policy()))
    correlations = spearmanr([row for row in rows if row[2] is not None]).statistic[2]
    print(f"Spearman correlation: {correlations[0]:.2f} with the return, {correlations[1]:.2f} with the discounted one")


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
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", offline_rl.OfflineRLWarning)
    if arguments.plant:
        rank_on_plant(plant_in(arguments.plant), arguments.seed)
    else:
        rank_on_cartpole(arguments.seed)
