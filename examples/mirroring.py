"""Augment data with a batch transform.

A pendulum behaves the same to the left as to the right. So this TD3 mirrors a random half of the steps that it samples.
"""

import argparse

import numpy as np

import offline_rl
from offline_rl.algorithms import TD3


def mirror(window):
    """Mirror random rows of the window, `[B, T]`. All steps of a row are treated alike, so n-step sums stay valid."""
    steps = window.steps
    signs = steps["actions"].new_tensor(window.rng.choice(np.float32([-1, 1]), (steps.count, 1, 1)))
    steps["actions"] *= signs
    for name in ("obs", "new_obs"):
        steps[name][..., 1:] *= signs  # the angle's sine and its velocity, but not its cosine
    return steps


class MirroringTD3(TD3):
    def batch_transform(self):
        return mirror


def main(steps, out):
    run = offline_rl.train(MirroringTD3, env="Pendulum-v1", steps=steps, out=out, overwrite=True)
    print(f"Its mean return is {offline_rl.evaluate(run).return_mean:.0f}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=6000)
    parser.add_argument("--out", default="runs/mirroring")
    main(**vars(parser.parse_args()))
