"""Users' models for the benchmark. The hooks and `Encoder` compute what the built-in model does."""

from torch import nn

import offline_rl


class Stateful(offline_rl.Model):
    calls = 0

    def custom_loss(self, losses, batch):
        self.calls += 1
        return {**losses, "policy": losses["policy"] * (1.0 if self.calls else 0.0)}


class Traceable(offline_rl.Model):
    traceable = True

    def custom_loss(self, losses, batch):
        return {**losses, "policy": losses["policy"] * 1.0}


class Encoder(nn.Sequential):
    traceable = True

    def __init__(self, observation_space):
        super().__init__(nn.Linear(observation_space.shape[0], 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh())


class GeluEncoder(nn.Sequential):
    traceable = True

    def __init__(self, observation_space):
        super().__init__(nn.Linear(observation_space.shape[0], 64), nn.GELU(), nn.Linear(64, 64), nn.GELU())


class NormalizedEncoder(nn.Sequential):
    traceable = True

    def __init__(self, observation_space):
        first = nn.Linear(observation_space.shape[0], 64), nn.LayerNorm(64), nn.SiLU()
        super().__init__(*first, nn.Linear(64, 64), nn.SiLU())


class ConvolutionalEncoder(nn.Sequential):
    traceable = True

    def __init__(self, observation_space):
        size = observation_space.shape[0]
        first = nn.Unflatten(1, (1, size)), nn.Conv1d(1, 16, 3, padding=1), nn.ReLU(), nn.Flatten()
        super().__init__(*first, nn.Linear(16 * size, 64), nn.ReLU())
