"""Action-value networks."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from offline_rl.models.config import Activation
from offline_rl.models.layers import ACTIVATIONS


class StackedLinear(nn.Module):
    """`count` Xavier-uniform layers in one matrix product: `[count, B, in]` to `[count, B, out]`."""

    def __init__(self, count: int, inputs: int, outputs: int) -> None:
        super().__init__()
        weights = [nn.init.xavier_uniform_(torch.empty(inputs, outputs)) for _ in range(count)]
        self.weight = nn.Parameter(torch.stack(weights))
        self.bias = nn.Parameter(torch.zeros(count, 1, outputs))

    def forward(self, x: Tensor) -> Tensor:
        count = x.shape[0]
        if count == self.weight.shape[0]:
            return torch.baddbmm(self.bias, x, self.weight)
        return torch.baddbmm(self.bias[:count], x, self.weight[:count])


class Critics(nn.Module):
    """`count` independent networks from an input `[..., F]` to `[count, ..., outputs]`."""

    def __init__(
        self, count: int, inputs: int, widths: Sequence[int], activation: Activation, layer_norm: bool, outputs: int = 1
    ) -> None:
        super().__init__()
        sizes = [inputs, *widths]
        self.count, self.layer_norm = count, layer_norm
        self.hidden = nn.ModuleList(StackedLinear(count, a, b) for a, b in zip(sizes, widths))
        self.output = StackedLinear(count, sizes[-1], outputs)
        self.activation = ACTIVATIONS[activation]()

    def forward(self, inputs: Tensor, first_only: bool = False) -> Tensor:
        count = 1 if first_only else self.count
        x = inputs.reshape(1, -1, inputs.shape[-1]).expand(count, -1, -1)
        for layer in self.hidden:
            x = layer(x)
            x = self.activation(functional.layer_norm(x, x.shape[-1:]) if self.layer_norm else x)
        return self.output(x).view(count, *inputs.shape[:-1], -1)
