"""Action-value networks."""

from collections.abc import Sequence

import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor, nn
from torch.nn import functional

from offline_rl.core import spaces
from offline_rl.core.batch import Batch
from offline_rl.models.config import Activation
from offline_rl.models.layers import ACTIVATIONS, MLP
from offline_rl.models.model import Model
from offline_rl.models.preprocessing import ActionScale
from offline_rl.models.tower import Tower


class StackedLinear(nn.Module):
    """`count` Xavier-uniform layers in one matrix product: `[count, B, in]` to `[count, B, out]`."""

    def __init__(self, count: int, inputs: int, outputs: int) -> None:
        super().__init__()
        weights = [nn.init.xavier_uniform_(torch.empty(inputs, outputs)) for _ in range(count)]
        self.weight = nn.Parameter(torch.stack(weights))
        self.bias = nn.Parameter(torch.zeros(count, 1, outputs))

    def forward(self, x: Tensor) -> Tensor:
        if len(x) < len(self.weight):
            return torch.baddbmm(self.bias[: len(x)], x, self.weight[: len(x)])
        return torch.baddbmm(self.bias, x, self.weight)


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


class QFunction(nn.Module):
    """Critics on one tower. A Box action joins the tower's features at their input; Discrete ones get an output each.

    With `shared`, the tower is the actor's own encoder and memory, and training it falls to the critic.
    """

    def __init__(
        self, model: Model, count: int, widths: Sequence[int], activation: Activation, layer_norm: bool, shared: bool
    ) -> None:
        super().__init__()
        actor, space = model.actor, model.action_space
        if shared:
            no_layers = MLP(actor.post.input_size, [], model.config)
            self.tower = Tower(actor.encoder, actor.previous, actor.memory, no_layers)
        else:  # plain vectors go straight to the critics
            has_images = any(map(model.config.sees_picture, spaces.leaf_spaces(model.observation_space)))
            self.tower = model.build_tower(
                model.config.fcnet_hiddens[-1:] if model.is_recurrent or has_images else [], []
            )
        self.preprocess, inputs, outputs = model.preprocess, self.tower.output_size, 1
        self.start = int(space.start) if isinstance(space, Discrete) else None
        if isinstance(space, Box):
            self.scale, inputs = ActionScale(space, model.config.normalize_actions), inputs + space.shape[0]
        else:
            outputs = spaces.flat_size(space)
        self.critics = Critics(count, inputs, widths, activation, layer_norm, outputs)

    def features(self, batch: Batch) -> Tensor:
        return self.tower(batch, self.preprocess)[0]

    def forward(self, features: Tensor, actions: Tensor, first_only: bool = False) -> Tensor:
        """`[critics, ...]`."""
        if self.start is None:
            return self.critics(torch.cat([features, self.scale(actions)], -1), first_only).squeeze(-1)
        return self.pick(self.critics(features, first_only), actions)

    def of_batch(self, batch: Batch, actions: Tensor | None = None) -> Tensor:
        return self(self.features(batch), batch["actions"] if actions is None else actions)

    def pick(self, values: Tensor, actions: Tensor) -> Tensor:
        """From the values of all Discrete actions, `[critics, ..., n]`, those of the given ones."""
        index = (actions.long() - (self.start or 0)).expand(values.shape[:-1])
        return values.gather(-1, index.unsqueeze(-1)).squeeze(-1)
