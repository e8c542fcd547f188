"""Search for options with Optuna, and prune the trials that fall behind with an `on_row` callback.

It needs `pip install optuna`. For a plain grid of values, `train --sweep` is enough.
"""

import argparse

import optuna

import offline_rl


def main(steps, trials, out):
    def objective(trial):
        options = {
            "lr": trial.suggest_float("lr", 1e-5, 1e-2, log=True),
            "gamma": 1 - trial.suggest_float("one_minus_gamma", 1e-3, 0.1, log=True),
            "evaluation_interval": max(steps // 5, 1),  # so that all trials report at the same steps
        }

        def prune(row):
            if "evaluation/return_mean" in row:
                trial.report(row["evaluation/return_mean"], row["steps"])
                if trial.should_prune():
                    raise optuna.TrialPruned  # the row is saved already, so the run stays intact

        folder = f"{out}/trial-{trial.number}"
        run = offline_rl.train(
            "ppo", env="CartPole-v1", steps=steps, out=folder, options=options, on_row=prune, overwrite=True
        )
        return offline_rl.evaluate(run, episodes=20).return_mean  # not the episodes that chose the checkpoint

    sampler, pruner = optuna.samplers.TPESampler(seed=0), optuna.pruners.MedianPruner(n_startup_trials=3)
    study = optuna.create_study(direction="maximize", sampler=sampler, pruner=pruner)
    study.optimize(objective, trials, catch=offline_rl.OfflineRLError)  # a trial that diverges fails alone
    print(f"The best is {out}/trial-{study.best_trial.number}, with {study.best_params}")
    return study


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--trials", type=int, default=12)
    parser.add_argument("--out", default="runs/optuna")
    main(**vars(parser.parse_args()))
