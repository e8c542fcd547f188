"""The bytes and seconds per step from which docs/scaling.md sizes a cluster. It starts none; `--ray` joins yours."""

import argparse
import pickle
import statistics
import tempfile
import time

import gymnasium
import numpy as np
import torch

import offline_rl
from offline_rl.training.loops import make_loop
from offline_rl.workers.pool import WorkerPool

STEPS = 512


class Frames(gymnasium.Env):
    """Atari's shapes, at no cost."""

    observation_space = gymnasium.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    action_space = gymnasium.spaces.Discrete(6)

    def reset(self, *, seed=None, options=None):
        return np.zeros((4, 84, 84), np.uint8), {}

    def step(self, action):
        return self.reset()[0], 0.0, False, False, {}


class Idle:
    def __init__(self, number):
        pass

    def close(self):
        pass


def seconds(work, repeats=3):
    def once():
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    work()
    return statistics.median(once() for _ in range(repeats))


def costs(env):
    """Of PPO with its default options."""
    with tempfile.TemporaryDirectory() as folder:
        options = {"train_batch_size": STEPS, "kl_stop": 0}
        loop = make_loop(offline_rl.Trainer("ppo", env=env, steps=10**9, out=folder, options=options)._plan)
    collecting, whole = seconds(lambda: loop.gather(STEPS)), seconds(loop.iterate, repeats=5)
    step_bytes = len(pickle.dumps(loop.gather(STEPS)[0], 5)) / STEPS
    weight_bytes = len(pickle.dumps(loop.explorer.get_weights(), 5))
    return step_bytes, weight_bytes, 1e6 * collecting / STEPS, 1e6 * (whole - collecting) / STEPS


def main(envs, ray):
    torch.set_num_threads(1)
    print("| Environment | Bytes per step | Bytes of weights | Collecting, µs per step | Learning, µs per step |")
    print("|---" * 5 + "|")
    for env in envs or ["CartPole-v1", "Hopper-v5", Frames]:
        print(f"| {getattr(env, '__name__', env)} | " + " | ".join(f"{value:,.0f}" for value in costs(env)) + " |")
    with WorkerPool(Idle, 1, ray=ray) as pool:
        print(f"One call of a worker: {1e6 * seconds(lambda: pool.call_all('close'), repeats=500):,.0f} µs")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", nargs="*")
    parser.add_argument("--ray", metavar="ADDRESS")
    main(**vars(parser.parse_args()))
