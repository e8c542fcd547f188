"""Run DAgger (Ross et al. 2011): the policy acts, an expert labels each state, and the policy is trained again.

A policy that has seen only the expert's states does not know how to recover from its own mistakes. Here it is taught
in the states that it reaches by itself. The expert labels every step without taking control, which suits a program.
For a supervisor who takes control, as a person does, use `record --supervisor`.
"""

import argparse

import gymnasium

import offline_rl

ENV = "CartPole-v1"


def expert(obs):
    position, velocity, angle, spin = obs
    return int(0.1 * position + 0.3 * velocity + 3 * angle + spin > 0)


def add_labels(path, learner, seed, first):
    env = gymnasium.make(ENV)
    with offline_rl.Recorder(path, env, overwrite=first, append=not first) as recorder:
        (obs, _), done = env.reset(seed=seed), False
        while not done:
            taken = learner(obs)
            new_obs, _, terminated, truncated, _ = env.step(taken)
            # No reward is stored, since it was earned by the action taken and not by the label.
            recorder.add(obs, expert(obs), None, new_obs, terminated, truncated, taken=taken)
            obs, done = new_obs, terminated or truncated


def main(steps, rounds, out):
    path, learner = f"{out}-labels.parquet", lambda obs: 0
    for index in range(rounds):
        add_labels(path, learner, seed=1000 + index, first=index == 0)
        run = offline_rl.train(
            "bc", demos=path, steps=steps, out=out, options={"validation_fraction": 0}, overwrite=True
        )
        learner = run.load_policy()
        print(f"{offline_rl.load(path).steps} labels: return {offline_rl.evaluate(run, episodes=10).return_mean:.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500, help="updates in each round")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--out", default="runs/dagger")
    main(**vars(parser.parse_args()))
