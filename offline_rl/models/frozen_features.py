"""What a pretrained encoder makes of a frame never changes, so it is computed once, and takes the frame's place."""

import hashlib
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from offline_rl.core.batch import Batch, Tree, leaves, object_column, with_leaves
from offline_rl.core.frames import Frames, FrameStore
from offline_rl.data.dataset import Dataset
from offline_rl.data.read_options import Limits
from offline_rl.models.encoders import Encoder
from offline_rl.models.pictures import PretrainedNet, are_features
from offline_rl.models.preprocessing import Standardize
from offline_rl.readers.tensors import to_numpy, to_tensors

Prepare = Callable[[Dataset], Dataset]
_OBSERVATIONS = ("obs", "new_obs", "final_obs")
_FRAMES_AT_ONCE = 16
_caches: weakref.WeakKeyDictionary[Any, dict[int, "_Cache"]] = weakref.WeakKeyDictionary()
"""By model and camera. All readers of a model share them, and no copy or checkpoint of it does."""


def with_features(model: Any, prepare: Prepare | None = None) -> Prepare | None:
    """For a `Reader`: `prepare`, and then features in place of the pictures, if this model can learn from those."""
    if not _cameras(model):
        return prepare

    def prepared(episodes: Dataset) -> Dataset:
        episodes, caches = prepare(episodes) if prepare else episodes, _caches.setdefault(model, {})
        batch = _replaced(model, episodes.batch, lambda i, x: caches.setdefault(i, _Cache())(model, i, x))
        return Dataset(batch, episodes.offsets, episodes.header)

    return prepared


def encoded(model: Any, steps: Batch, scales_move: bool = False) -> Batch:
    """Collected steps with features in place of their pictures. Where `scales_move`, only bytes keep their meaning."""
    is_scaled = any(isinstance(model.preprocess.parts[i], Standardize) for i in _cameras(model))
    if model.config.chunks.length or (scales_move and is_scaled):
        return steps
    caches: dict[int, _Cache] = {}
    return _replaced(model, steps, lambda i, x: np.asarray(caches.setdefault(i, _Cache(np.inf))(model, i, x)))


def _cameras(model: Any) -> list[int]:
    """The leaves whose features can be kept. Shifted pictures differ every time, and users' code may want pixels."""
    encoder = model.actor.encoder
    if not model.config.pretrained_encoder or model.config.random_shift or type(encoder) is not Encoder:
        return []
    if model.reads_whole_batch or model.overrides("augmented") or model.overrides("build_tower"):
        return []
    pretrained = ((i, part) for i, part in enumerate(encoder.parts) if isinstance(part, PretrainedNet))
    return [i for i, part in pretrained if not any(weight.requires_grad for weight in part.network.parameters())]


def _replaced(model: Any, batch: Batch, features: Callable[[int, Any], Any]) -> Batch:
    def of_column(column: Tree) -> Tree:
        parts = enumerate(leaves(column))
        return with_leaves(column, (features(i, x) if i in cameras and not are_features(x) else x for i, x in parts))

    cameras = _cameras(model)
    return (
        Batch(batch, **{name: of_column(x) for name, x in batch.select(*_OBSERVATIONS).items()}) if cameras else batch
    )


class _Cache:
    """Knows a frame by its content, so that `obs` and `new_obs`, pools and readers all find the same features."""

    def __init__(self, budget: float = Limits().memory_bytes) -> None:
        self.budget, self.positions = budget, dict[bytes, int]()
        self.store: FrameStore | None = None

    def __call__(self, model: Any, camera: int, pictures: Any) -> Frames:
        positions, waiting = [], []
        for picture in pictures:
            if (key := hashlib.sha256(np.ascontiguousarray(picture).data).digest()) not in self.positions:
                self.positions[key] = len(self.positions)
                waiting.append(picture)
            positions.append(self.positions[key])
            if waiting and (len(waiting) == _FRAMES_AT_ONCE or len(positions) == len(pictures)):
                for features in _features(model, camera, np.stack(waiting)):
                    self.store = self.store or FrameStore(features, self.budget)
                    self.store.add(features)
                waiting.clear()
        assert self.store
        return Frames(object_column([self.store] * len(positions)), np.array(positions), self.store.shape, np.float32)


@torch.no_grad()
def _features(model: Any, camera: int, pictures: np.ndarray) -> np.ndarray:
    x, shrinks = to_tensors(pictures, model.device), model.preprocess.shrinks
    x = model.preprocess.parts[camera](shrinks[str(camera)](x) if str(camera) in shrinks else x)
    return to_numpy(model.actor.encoder.parts[camera].frozen_features(x))
