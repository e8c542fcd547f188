"""Use your own recurrent network: a GRU that balances CartPole without observing the velocities."""

import argparse

import gymnasium
import torch

import offline_rl


class GRU(offline_rl.RecurrentNetwork):
    def __init__(self, input_size, cell_size=64):
        super().__init__()
        self.gru = torch.nn.GRU(input_size, cell_size, batch_first=True)

    def initial_state(self):
        return [torch.zeros(self.gru.hidden_size)]

    def forward_rnn(self, inputs, state, seq_lens):
        outputs, hidden = self.gru(inputs, state[0].unsqueeze(0).contiguous())
        return outputs, [hidden[0]]


def cartpole_without_velocities():
    positions = gymnasium.spaces.Box(-5, 5, (2,))
    return gymnasium.wrappers.TransformObservation(gymnasium.make("CartPole-v1"), lambda obs: obs[::2], positions)


def main(steps, out):
    options = {"model.custom_model": GRU, "model.custom_model_config.cell_size": 32}
    env = cartpole_without_velocities
    for row in offline_rl.Trainer("ppo", env=env, steps=steps, out=out, options=options, overwrite=True):
        print(row["steps"], row.get("evaluation/return_mean"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=150_000)
    parser.add_argument("--out", default="runs/gru")
    main(**vars(parser.parse_args()))
