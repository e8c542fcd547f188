"""The pictures of demonstrations, stored once. Past the memory limit they lie in a file, and any can be drawn."""

import collections

from offline_rl.core import spaces
from offline_rl.core.batch import Batch, leaves, named_leaves, tree_map, with_leaves
from offline_rl.core.frames import Camera, Frames, frame_bytes, loaded
from offline_rl.data.dataset import Dataset
from offline_rl.data.schema import layout

_SMALLEST_FRAME_BYTES = 4096  # smaller ones are drawn faster from an array


class StoredOnce:
    """Passes datasets through, with the pictures of `obs` and `new_obs` as `Frames` of one store for each camera."""

    def __init__(self, budget: int) -> None:
        self._cameras = collections.defaultdict[str, Camera](lambda: Camera(budget))

    def __call__(self, data: Dataset) -> Dataset:
        if all(leaf.ndim <= 2 and not isinstance(leaf, Frames) for leaf in leaves(data["obs"])):
            return data
        described, pairs = named_leaves(spaces.space_tree(data.observation_space)), []
        for (path, leaf), *pair in zip(described, leaves(data["obs"]), leaves(data["new_obs"])):
            is_stored = spaces.is_picture(leaf) and frame_bytes(pair[0]) >= _SMALLEST_FRAME_BYTES
            pairs.append(self._cameras[path].keep(pair) if is_stored else loaded(tuple(pair)))
        obs, new_obs = (with_leaves(data["obs"], iter(column)) for column in zip(*pairs))
        return Dataset(Batch(data.batch, obs=obs, new_obs=new_obs), data.offsets, data.header)


def bytes_in_memory(batch: Batch) -> int:
    """Of `Frames`, only their positions count."""
    return layout.size_in_bytes(tree_map(lambda leaf: leaf.positions if isinstance(leaf, Frames) else leaf, batch))
