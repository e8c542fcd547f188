"""Add a self-supervised loss with its own optimizer to PPO.

A decoder reconstructs the observation from the policy's features. `custom_loss` returns that error under a new name,
and `custom_optimizers` supplies the optimizer of that name.
"""

import argparse

import torch

import offline_rl


class AutoencoderModel(offline_rl.Model):
    traceable = True  # the loss keeps no Python state and does not branch on values

    def __init__(self, observation_space, action_space, config, lr=1e-4):
        super().__init__(observation_space, action_space, config)
        self.decoder = torch.nn.Linear(self.actor.output_size, observation_space.shape[0])
        self.lr = lr

    def custom_loss(self, losses, batch):
        errors = self.decoder(self(batch).features) - self.preprocess(batch["obs"])
        return {**losses, "reconstruction": batch.mean(errors.square().mean(-1))}

    def custom_optimizers(self):
        return {"reconstruction": torch.optim.Adam([*self.actor.parameters(), *self.decoder.parameters()], self.lr)}


def main(steps, out):
    options = {"model.custom_model": AutoencoderModel}
    for row in offline_rl.Trainer("ppo", env="CartPole-v1", steps=steps, out=out, options=options, overwrite=True):
        print(row["steps"], row["loss/reconstruction"], row.get("evaluation/return_mean"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50_000)
    parser.add_argument("--out", default="runs/autoencoder_loss")
    main(**vars(parser.parse_args()))
