"""Does fitted Q evaluation rank five CartPole policies of different quality as the simulator does?"""

import argparse
import tempfile
import warnings
from pathlib import Path

import numpy as np

import offline_rl
from offline_rl.acting.collector import Collector
from offline_rl.acting.model_policy import ModelPolicy

ENV, GAMMA = "CartPole-v1", 0.99


def true_value(run):
    """Of the stochastic policy, which is what `ope` judges."""
    steps = Collector(ENV, ModelPolicy(run.load_model()), num_envs=1, seed=0).collect(20_000)
    lengths = np.bincount(steps["eps_id"])[:-1]
    return np.mean((1 - GAMMA**lengths) / (1 - GAMMA))


def main(seed):
    warnings.simplefilter("ignore", offline_rl.OfflineRLWarning)
    with tempfile.TemporaryDirectory() as name:
        folder, truths = Path(name), {}
        for noise in (1.0, 0.85, 0.7, 0.55, 0.1):  # a clone of a noisy teacher is as noisy
            offline_rl.record(ENV, "expert", noise=noise, episodes=50, out=folder / "demos.parquet", overwrite=True)
            run = offline_rl.train("bc", demos=folder / "demos.parquet", steps=500, out=folder / f"noise-{noise}")
            truths[str(run.path)] = true_value(run)
        offline_rl.record(ENV, "expert", noise=0.7, episodes=200, seed=seed + 1, out=folder / "logs.parquet")
        ranked = offline_rl.ope(list(truths), folder / "logs.parquet", gamma=GAMMA, seed=seed)["runs"]
    for run in ranked:
        found = ", ".join(f"{key} {estimate['value']:.1f}" for key, estimate in run["estimates"].items())
        print(f"{Path(run['run']).name}: truth {truths[run['run']]:.1f}; {found}")
    true_ranks = np.argsort(np.argsort([-truths[run["run"]] for run in ranked]))
    print(f"Spearman correlation: {np.corrcoef(true_ranks, np.arange(5))[0, 1]:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    main(parser.parse_args().seed)
