"""Stop a run when its evaluations no longer improve, with an `on_row` callback."""

import argparse
import math

import offline_rl


class Patience:
    """A callback that returns False once this many `evaluations` in a row have not beaten the best return."""

    def __init__(self, evaluations):
        self.evaluations, self.best, self.since_best = evaluations, -math.inf, 0

    def __call__(self, row):
        if (score := row.get("evaluation/return_mean")) is not None:
            self.since_best = 0 if score > self.best else self.since_best + 1
            self.best = max(self.best, score)
        return self.since_best < self.evaluations


def main(steps, out):
    run = offline_rl.train("ppo", env="CartPole-v1", steps=steps, out=out, on_row=Patience(3), overwrite=True)
    print(f"Ended at step {run.metrics()[-1]['steps']:,}. The best policy is that of step {run.best()[0]['steps']:,}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200_000)
    parser.add_argument("--out", default="runs/early_stopping")
    main(**vars(parser.parse_args()))
