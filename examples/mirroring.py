"""A batch transform: a pendulum swings left as it does right, so TD3 learns from half of its steps in a mirror."""

import argparse

import numpy as np

import offline_rl
from offline_rl.algorithms import TD3


def mirror(window):
    """All steps of a window, `[B, T]`, are mirrored alike, so that n-step sums still follow one swing."""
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
