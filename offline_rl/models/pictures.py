"""Networks that read pictures, and the shifts that keep them from overfitting."""

import functools
import math
from collections.abc import Sequence

import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from offline_rl.core.errors import OfflineRLError, located
from offline_rl.core.pictures import Pass, area_filter, height_axis, sides


class Layout:
    """Where a picture has its axes: `[H, W]`, `[C, H, W]` or `[H, W, C]`, the last two also as a stack `[S, ...]`.

    The channels are on whichever outer axis of a frame is shorter.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape, self.channels_last = shape, height_axis(shape) == len(shape) - 3
        self.height, self.width = sides(shape)
        self.channels = math.prod(shape) // (self.height * self.width)
        self.side = min(self.height, self.width)

    def planes(self, pictures: Tensor) -> Tensor:
        """`[B, channels, H, W]`, with a stack's frames side by side."""
        pictures = pictures.movedim(-1, -3) if self.channels_last else pictures
        return pictures if pictures.ndim == 4 else pictures.reshape(-1, self.channels, self.height, self.width)

    def shifted(self, pictures: Tensor, offsets: Tensor) -> Tensor:
        """Moved by `offsets`, `[B, 2]`, with the edge repeated. All frames of a row move alike."""
        first = pictures.ndim - 2 - self.channels_last
        for axis, offset in zip((first, first + 1), offsets.unbind(1)):
            size = pictures.shape[axis]
            sources = (torch.arange(size, device=offset.device) + offset[:, None]).clamp(0, size - 1)
            spread = [-1, *(size if each == axis else 1 for each in range(1, pictures.ndim))]
            pictures = pictures.gather(axis, sources.view(spread).expand_as(pictures))
        return pictures


class Shrink(nn.Module):
    """`core.pictures.shrink`, operation for operation. Pictures of any other shape pass as they are."""

    def __init__(self, camera: Box, small: tuple[int, ...]) -> None:
        super().__init__()
        self.shape, self.small, self.is_whole = camera.shape, small, camera.dtype.kind != "f"
        passes, self.factor = area_filter(self.shape, small)
        self.passes = nn.Sequential(*map(_Pass, passes))

    def forward(self, pictures: Tensor) -> Tensor:
        if pictures.shape[-len(self.shape) :] != self.shape:
            return pictures
        x = self.passes(pictures)
        x = (x * self.factor).round() if self.is_whole else x * self.factor
        return x.to(pictures.dtype).reshape(*pictures.shape[: -len(self.shape)], *self.small).contiguous()


class _Pass(nn.Module):
    def __init__(self, along: Pass) -> None:
        super().__init__()
        self.view, self.result = along.view, along.result
        self.indices = nn.Buffer(torch.tensor(along.indices), persistent=False)
        self.weights = None if along.weights is None else nn.Buffer(torch.tensor(along.weights), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        x = x.reshape(self.view).contiguous()
        taps = (x.index_select(1, index).float() for index in self.indices)
        weighted = taps if self.weights is None else map(torch.mul, taps, self.weights)
        return functools.reduce(torch.add, weighted).reshape(self.result).transpose(1, 2)


class SpatialSoftmax(nn.Module):
    """Each of `points` maps becomes the place where it is strongest, and its strength there (Levine et al. 2016)."""

    def __init__(self, channels: int, height: int, width: int, points: int) -> None:
        super().__init__()
        self.maps, self.output_size = nn.Conv2d(channels, points, 1), 3 * points
        grid = torch.cartesian_prod(torch.linspace(-1, 1, height), torch.linspace(-1, 1, width))
        self.grid = nn.Buffer(grid, persistent=False)

    def forward(self, features: Tensor) -> Tensor:
        maps = self.maps(features).flatten(2)
        attention = maps.softmax(-1)
        strengths = (attention * maps).sum(-1, keepdim=True)
        return torch.cat([2 * attention @ self.grid, (strengths / 8).tanh()], -1).flatten(1)


class KeypointNet(nn.Module):
    """Halves a picture until its shorter side is at most 16, and finds points in what is left."""

    def __init__(self, shape: tuple[int, ...], filters: Sequence[Sequence[int]], width: int) -> None:
        super().__init__()
        self.layout, self.layers = Layout(shape), nn.Sequential()
        channels, size = self.layout.channels, [self.layout.height, self.layout.width]
        for outputs, kernel, stride in filters or self._default_filters(self.layout.side, width):
            convolution = nn.Conv2d(channels, outputs, kernel, stride, padding=kernel // 2)
            self.layers.extend([convolution, nn.GroupNorm(1, outputs), nn.ReLU()])
            channels, size = outputs, [(x + 2 * (kernel // 2) - kernel) // stride + 1 for x in size]
        self.points = SpatialSoftmax(channels, size[0], size[1], points=width)
        self.output_size = self.points.output_size

    @staticmethod
    def _default_filters(side: int, width: int) -> list[list[int]]:
        halvings = max(math.ceil(math.log2(side / 16)), 0)
        first_stride = 2 ** min(halvings, 2 if side > 64 else 1)
        later = [[2 * width, 3, 2]] * (halvings - int(math.log2(first_stride)))
        return [[width, 3 if first_stride == 1 else 5, first_stride], *later, [2 * width, 3, 1]]

    def forward(self, pictures: Tensor) -> Tensor:
        return self.points(self.layers(self.layout.planes(pictures)))


class ConvNet(nn.Module):
    """Convolutions whose last maps are flattened."""

    def __init__(self, shape: tuple[int, ...], filters: Sequence[Sequence[int]]) -> None:
        super().__init__()
        self.layout, self.layers = Layout(shape), nn.Sequential()
        channels, height, width = self.layout.channels, self.layout.height, self.layout.width
        for outputs, kernel, stride in filters or self._default_filters(self.layout.side):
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

    def forward(self, pictures: Tensor) -> Tensor:
        return self.layers(self.layout.planes(pictures)).flatten(1)


def are_features(leaf: Tensor) -> bool:
    """Whether a picture's place holds what `PretrainedNet.frozen_features` gave for it, as `[..., 1, 1, F]`."""
    return leaf.shape[-3:-1] == (1, 1)


class PretrainedNet(nn.Module):
    """A frozen network on each frame in colour. Where it gives maps and not a vector, points are found in them."""

    def __init__(self, shape: tuple[int, ...], network: nn.Module, points: int) -> None:
        super().__init__()
        self.layout, self.network = Layout(shape), network.requires_grad_(False).eval()
        colours = shape[-1] if self.layout.channels_last else shape[-3] if len(shape) > 2 else 1
        self.colours = 3 if colours == 3 else 1  # or else each channel is a grey frame
        try:
            features = self._encoded(torch.zeros(2, *shape))
        except Exception as error:
            raise OfflineRLError(
                f"model.pretrained_encoder must map pictures [B, 3, {self.layout.height}, {self.layout.width}] "
                f"to a tensor, and failed with {located(error)}"
            ) from error
        if not isinstance(features, Tensor) or features.ndim < 2:
            got = (
                f"the shape {list(features.shape)}" if isinstance(features, Tensor) else f"a {type(features).__name__}"
            )
            raise OfflineRLError(
                f"model.pretrained_encoder must give one tensor [B, features, ...], and gave {got}. "
                "Wrap the network in a module whose forward returns the features that you want."
            )
        (size, *grid), frames = features.shape[1:], self.layout.channels // self.colours
        self.frame_features = (size, *grid)
        self.points = SpatialSoftmax(size, grid[0], grid[1], points) if len(grid) == 2 and min(grid) > 1 else None
        self.output_size = frames * (self.points.output_size if self.points else size * math.prod(grid))

    def _encoded(self, pictures: Tensor) -> Tensor:
        frames = self.layout.planes(pictures).reshape(-1, self.colours, self.layout.height, self.layout.width)
        return self.network(frames.expand(-1, 3, -1, -1))

    def frozen_features(self, pictures: Tensor) -> Tensor:
        """All that does not learn. `forward` takes the result in place of the pictures."""
        return self._encoded(pictures).float().reshape(len(pictures), 1, 1, -1)

    def forward(self, pictures: Tensor) -> Tensor:
        features = pictures.reshape(-1, *self.frame_features) if are_features(pictures) else self._encoded(pictures)
        return (self.points(features) if self.points else features).reshape(-1, self.output_size)
