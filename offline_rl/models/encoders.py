"""From preprocessed observations to one vector of features."""

from collections.abc import Sequence

import torch
from gymnasium.spaces import Box, Space
from torch import Tensor, nn

from offline_rl.core import imports, spaces
from offline_rl.core.batch import Tree, leaves
from offline_rl.core.errors import OfflineRLError, located
from offline_rl.core.pictures import Shrinker
from offline_rl.models.config import ModelConfig
from offline_rl.models.layers import MLP
from offline_rl.models.pictures import ConvNet, KeypointNet, PretrainedNet


class Flatten(nn.Module):
    def __init__(self, space: Space) -> None:
        super().__init__()
        self.output_size = spaces.flat_size(space)

    def forward(self, x: Tensor) -> Tensor:
        return x if x.ndim == 2 else x.reshape(x.shape[0], self.output_size)


class Encoder(nn.Module):
    """Convolves images, flattens the other leaves, joins them all, and applies fully connected layers."""

    def __init__(self, space: Space, widths: Sequence[int], config: ModelConfig) -> None:
        super().__init__()
        space = Shrinker(config.image_size, space).space(space)
        pretrained = _pretrained(config) if config.pretrained_encoder and spaces.has_pictures(space) else None
        parts = [_part(leaf, config, pretrained) for leaf in spaces.leaf_spaces(space)]
        self.parts = nn.ModuleList(parts)
        self.mlp = MLP(sum(part.output_size for part in parts), widths, config)

    def forward(self, obs: Tree) -> Tensor:
        features = [part(x) for part, x in zip(self.parts, leaves(obs))]
        return self.mlp(features[0] if len(features) == 1 else torch.cat(features, dim=1))


def _part(
    leaf: Box, config: ModelConfig, pretrained: nn.Module | None
) -> Flatten | KeypointNet | ConvNet | PretrainedNet:
    if not config.sees_picture(leaf):
        return Flatten(leaf)
    if pretrained is not None:
        return PretrainedNet(leaf.shape, pretrained, config.image_channels)
    if config.image_encoder == "spatial_softmax":
        return KeypointNet(leaf.shape, config.conv_filters, config.image_channels)
    return ConvNet(leaf.shape, config.conv_filters)


def _pretrained(config: ModelConfig) -> nn.Module:
    make = imports.resolve(config.pretrained_encoder)
    try:
        network = make()
    except Exception as error:
        raise OfflineRLError(
            f"model.pretrained_encoder is called without arguments, and failed with {located(error)}"
        ) from error
    if not isinstance(network, nn.Module):
        raise OfflineRLError(f"model.pretrained_encoder must give an nn.Module, not a {type(network).__name__}.")
    return network
