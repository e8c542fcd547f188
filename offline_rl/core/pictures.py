"""Where a picture has its axes, and shrinking it. Reading and the model share the arithmetic, so their pixels agree."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box, Dict, Space, Tuple

from offline_rl.core import spaces
from offline_rl.core.batch import Tree, named_leaves, with_leaves
from offline_rl.core.errors import DataError
from offline_rl.core.frames import by_pieces

LARGE_PIXELS = 128 * 128
"""A camera with more is shrunk by default."""
Shape = tuple[int, ...]


def height_axis(shape: Shape) -> int:
    """Of `[H, W]`, `[C, H, W]` or `[H, W, C]`, perhaps stacked. The channels are on the shorter outer axis."""
    return len(shape) - 2 - (len(shape) > 2 and shape[-1] <= shape[-3])


def sides(shape: Shape) -> Shape:
    return shape[height_axis(shape) :][:2]


def is_depth_map(leaf: Any) -> bool:
    """A large grid without channels or a range of brightness. Where pictures are shrunk, it becomes one of them."""
    is_grid = isinstance(leaf, Box) and len(leaf.shape) == 2 and not spaces.is_picture(leaf)
    return is_grid and min(leaf.shape) >= 100 and math.prod(leaf.shape) > LARGE_PIXELS


def _is_large_camera(leaf: Any) -> bool:
    """A grid of floats may well be a matrix, so it does not count."""
    if is_depth_map(leaf):
        return leaf.dtype == np.uint16
    return spaces.is_picture(leaf) and math.prod(sides(leaf.shape)) > LARGE_PIXELS


def shrunk_shape(shape: Shape, size: Sequence[int]) -> Shape:
    """No side is ever enlarged."""
    axis = height_axis(shape)
    small = (*shape[:axis], *map(min, sides(shape), size or sides(shape)), *shape[axis + 2 :])
    if height_axis(small) != axis:
        raise DataError(f"model.image_size {list(size)} has too few pixels to tell from the channels of {shape}.")
    return small


class Pass(NamedTuple):
    """Along one side. Whole rows of `view` are weighted and added, which is fast, and the sum is then transposed."""

    view: Shape
    indices: np.ndarray
    weights: np.ndarray | None
    """None where all are 1."""
    result: Shape


@functools.lru_cache(64)
def area_filter(shape: Shape, small: Shape) -> tuple[list[Pass], float]:
    """The passes and the final factor that make each new pixel the mean of the area that it covers.

    The weights are whole numbers, so that sums of bytes are exact in float32, in any runtime.
    """
    (height, width), (new_height, new_width) = sides(shape), sides(small)
    channels = math.prod(shape[height_axis(shape) + 2 :])
    down = (-1, height, width * channels), *_overlaps(height, new_height), (-1, new_height, width * channels)
    across = (-1, width, channels * new_height), *_overlaps(width, new_width), (-1, new_width * channels, new_height)
    area = height // math.gcd(height, new_height) * width // math.gcd(width, new_width)
    return [Pass(*down), Pass(*across)], float(np.float32(1 / area))


def _overlaps(old: int, new: int) -> tuple[np.ndarray, np.ndarray | None]:
    """`[taps, new]`: the old pixels under each new one, and how much of each it covers."""
    old_width, new_width = new // math.gcd(old, new), old // math.gcd(old, new)
    starts = np.arange(new) * new_width
    first, last = starts // old_width, (starts + new_width - 1) // old_width
    pixels = first + np.arange((last - first).max() + 1)[:, None]
    covered = np.minimum((pixels + 1) * old_width, starts + new_width) - np.maximum(pixels * old_width, starts)
    return np.minimum(pixels, last), None if old_width == 1 else covered.clip(min=0).astype(np.float32)[..., None]


def shrink(pictures: np.ndarray, shape: Shape, small: Shape) -> np.ndarray:
    """From `[..., *shape]` to `[..., *small]`, in the same dtype. `models.pictures.Shrink` is its twin in torch."""
    (passes, factor), x = area_filter(shape, small), pictures
    for view, indices, weights, result in passes:
        x = x.reshape(view)
        taps = (x.take(index, 1).astype(np.float32, copy=False) for index in indices)
        weighted = taps if weights is None else map(np.multiply, taps, weights)
        x = functools.reduce(operator.iadd, weighted).reshape(result).swapaxes(1, 2)
    x = x * np.float32(factor)
    x = x if pictures.dtype.kind == "f" else x.round()
    return x.astype(pictures.dtype, order="C").reshape(*pictures.shape[: -len(shape)], *small)


class Shrinker:
    """Brings the pictures of observations down to one size, and remembers the size of each camera.

    Args:
        size: `[height, width]`, as `model.image_size`. Empty leaves pictures as they are.
        space: That of the observations, if it is known. Otherwise the first that pass show it.
        default: The size to take, where none is given, if the first observations have a large camera.
        keys: The entries of a Dict observation that count for this choice. Empty means all.

    Example:
        `small = Shrinker([96, 128], env.observation_space)(observations)`
    """

    def __init__(
        self,
        size: Sequence[int] = (),
        space: Space | None = None,
        default: Sequence[int] = (),
        keys: Sequence[str] = (),
    ) -> None:
        self.size, self._default, self._keys = list(size), list(default), keys
        self.known: dict[str, Any] = {}
        """The space of each leaf as it comes, by its path."""
        self.small: dict[str, Shape] = {}
        """The new shape of those that are shrunk."""
        if space is not None:
            self.expect(space)

    def expect(self, space: Space) -> None:
        """Take note of the leaves that are not yet known."""
        if not self.known and not self.size:
            seen = spaces.leaf_spaces(spaces.narrowed(space, self._keys))
            self.size = self._default if any(map(_is_large_camera, seen)) else []
        for path, leaf in _named(spaces.space_tree(space)):
            if self.known.setdefault(path, leaf) is not leaf or not self.size:
                continue
            if is_depth_map(leaf):
                self.small[path] = (*shrunk_shape(leaf.shape, self.size), 1)
            elif spaces.is_picture(leaf) and (small := shrunk_shape(leaf.shape, self.size)) != leaf.shape:
                self.small[path] = small

    def __call__(self, obs: Tree) -> Tree:
        """A column of observations with its pictures shrunk. Those that are small already pass as they are."""
        if not self.small:
            return obs
        columns = (
            by_pieces(functools.partial(self.shrunk, path), x) if self.is_due(path, x.shape[1:]) else x
            for path, x in _named(obs)
        )
        return with_leaves(obs, columns)

    def is_due(self, path: str, shape: Shape) -> bool:
        """Whether a leaf of this shape has yet to be shrunk."""
        if path not in self.small or shape == self.small[path]:
            return False
        if shape not in (own := self.known[path].shape, (math.prod(own),)):
            raise DataError(f"{path} has shape {shape} here, and {own} elsewhere. Use one size for each camera")
        return True

    def shrunk(self, path: str, pictures: np.ndarray) -> np.ndarray:
        """Rows of one camera."""
        leaf = self.known[path]
        return shrink(spaces.conform(leaf, pictures, path), leaf.shape, self.small[path])

    def space(self, space: Space) -> Space:
        """With its pictures shrunk."""
        return _reshaped(space, "obs", self.small)

    def camera_space(self, space: Space) -> Space:
        """The inverse of `space`."""
        return _reshaped(space, "obs", {path: self.known[path].shape for path in self.small})


def _named(tree: Tree) -> list[tuple[str, Any]]:
    return [(_without_task(path), leaf) for path, leaf in named_leaves(tree, "obs")]


def _without_task(path: str) -> str:
    """A camera has the same path before and after the task joins the observation."""
    return path.replace(f".{spaces.OBS}", "", 1)


def _reshaped(space: Any, path: str, shapes: dict[str, Shape]) -> Space:
    if shapes and isinstance(space, Dict):
        return Dict([(key, _reshaped(member, _without_task(f"{path}.{key}"), shapes)) for key, member in space.items()])
    if shapes and isinstance(space, Tuple):
        return Tuple([_reshaped(member, f"{path}.{i}", shapes) for i, member in enumerate(space)])
    if shapes.get(path, space.shape) == space.shape:
        return space
    return Box(space.low.min(), space.high.max(), shapes[path], space.dtype.type)
