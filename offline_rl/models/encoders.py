"""From preprocessed observations to one vector of features."""

from collections.abc import Sequence

import torch
from gymnasium.spaces import Space
from torch import Tensor, nn

from offline_rl.core import spaces
from offline_rl.core.batch import Tree, leaves
from offline_rl.core.errors import OfflineRLError
from offline_rl.models.config import ModelConfig
from offline_rl.models.layers import MLP


class ConvNet(nn.Module):
    """Reads `[H, W]`, `[C, H, W]` or `[H, W, C]`: the channels are on whichever outer axis is shorter."""

    def __init__(self, shape: tuple[int, ...], filters: Sequence[Sequence[int]]) -> None:
        super().__init__()
        self.channels_last = len(shape) == 3 and shape[2] <= shape[0]
        self.shape = (shape[2], *shape[:2]) if self.channels_last else (1, *shape)[-3:]
        channels, height, width = self.shape
        self.layers = nn.Sequential()
        for outputs, kernel, stride in filters or self._default_filters(min(height, width)):
            self.layers.extend([nn.Conv2d(channels, outputs, kernel, stride), nn.ReLU()])
            channels, height, width = outputs, (height - kernel) // stride + 1, (width - kernel) // stride + 1
            if min(height, width) < 1:
                raise OfflineRLError(f"model.conv_filters shrink {shape} images to nothing. Use fewer or smaller.")
        self.output_size = channels * height * width

    @staticmethod
    def _default_filters(side: int) -> list[list[int]]:
        if side >= 64:
            return [[32, 8, 4], [64, 4, 2], [64, 3, 1]]  # Mnih et al. 2015
        if side >= 20:
            return [[16, 4, 2], [32, 4, 2]]
        return [[16, 3, 1], [32, 3, 2]] if side >= 5 else [[16, 1, 1]]

    def forward(self, images: Tensor) -> Tensor:
        images = images.permute(0, 3, 1, 2) if self.channels_last else images.reshape(-1, *self.shape)
        return self.layers(images).flatten(1)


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
        parts: list[ConvNet | Flatten] = [
            ConvNet(leaf.shape, config.conv_filters) if spaces.is_image(leaf) else Flatten(leaf)
            for leaf in spaces.leaf_spaces(space)
        ]
        self.parts = nn.ModuleList(parts)
        self.mlp = MLP(sum(part.output_size for part in parts), widths, config)

    def forward(self, obs: Tree) -> Tensor:
        features = [part(x) for part, x in zip(self.parts, leaves(obs))]
        return self.mlp(features[0] if len(features) == 1 else torch.cat(features, dim=1))
