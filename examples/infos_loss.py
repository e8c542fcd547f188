"""Write a loss that reads each step's `info`.

The environment gives a hint in `info`, and the loss teaches the policy to follow it. The hint is no part of the
observation, so the trained policy does not need it.
"""

import argparse

import gymnasium

import offline_rl


class Hinting(gymnasium.Wrapper):
    """Adds to each step's `info` which way the pole was falling before that step."""

    def step(self, action):
        _, _, angle, spin = self.unwrapped.state
        *result, info = self.env.step(action)
        return *result, {**info, "hint": int(4 * angle + spin > 0)}


def hinting_cartpole():
    return Hinting(gymnasium.make("CartPole-v1"))


class HintedModel(offline_rl.Model):
    def custom_loss(self, losses, batch):
        # `info` is shaped like the batch, [B] or [B, T], and `mean` leaves out padding.
        self.hint_loss = -batch.mean(self(batch).distribution.log_prob(batch.info("hint")))
        return {**losses, "policy": losses["policy"] + self.hint_loss}

    def metrics(self):
        return {"hint_loss": self.hint_loss}


def main(steps, out):
    options = {"model.custom_model": HintedModel}
    for row in offline_rl.Trainer("ppo", env=hinting_cartpole, steps=steps, out=out, options=options, overwrite=True):
        print(row["steps"], row["model/hint_loss"], row.get("evaluation/return_mean"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--out", default="runs/infos_loss")
    main(**vars(parser.parse_args()))
