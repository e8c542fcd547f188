"""Send a run's metrics, options and folder to MLflow, with an `on_row` callback.

It needs `pip install mlflow`. It logs to the store that MLFLOW_TRACKING_URI names, such as `sqlite:///mlflow.db`, or
otherwise to MLflow's default local store.
"""

import argparse
import re

import mlflow

import offline_rl


def log_row(row):
    # MLflow refuses some characters, which the name of a task may have.
    metrics = {re.sub(r"[^\w./ -]", "_", name): value for name, value in row.items() if value is not None}
    mlflow.log_metrics(metrics, step=row["steps"])


def flattened(options, prefix=""):
    """Give nested options dotted keys, such as `model.fcnet_hiddens`, so that MLflow can compare runs by each."""
    flat = {}
    for key, value in options.items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def main(steps, out):
    with mlflow.start_run():
        run = offline_rl.train("ppo", env="CartPole-v1", steps=steps, out=out, on_row=log_row, overwrite=True)
        mlflow.log_params(flattened(run.settings | run.options))
        mlflow.log_artifacts(run.path, "run")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--out", default="runs/mlflow")
    main(**vars(parser.parse_args()))
