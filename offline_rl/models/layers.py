"""Fully connected layers."""

import math
from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional

from offline_rl.models.config import ModelConfig

ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU, "silu": nn.SiLU}


def linear(inputs: int, outputs: int, init: str, gain: float = math.sqrt(2)) -> nn.Linear:
    """`gain` scales orthogonal weights; Xavier's scale follows from the sizes."""
    layer = nn.Linear(inputs, outputs)
    if init == "xavier":
        nn.init.xavier_uniform_(layer.weight)
    else:
        nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class MLP(nn.Module):
    """Layers that each end in the activation. With no widths it passes its input on."""

    def __init__(self, inputs: int, widths: Sequence[int], config: ModelConfig) -> None:
        super().__init__()
        sizes = [inputs, *widths]
        self.layers = nn.ModuleList(linear(a, b, config.weight_init) for a, b in zip(sizes, widths))
        self.activation = ACTIVATIONS[config.fcnet_activation]()
        self.layer_norm = config.layer_norm
        self.input_size, self.output_size = inputs, sizes[-1]

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x)
            x = self.activation(functional.layer_norm(x, x.shape[-1:]) if self.layer_norm else x)
        return x
