"""What becomes of pictures as they stream in: they are shrunk for training, and large ones leave memory."""

import collections
import dataclasses
import functools
from collections.abc import Collection
from typing import Any

import numpy as np

from offline_rl.core import spaces
from offline_rl.core.batch import Batch, Tree, leaves, named_leaves, take, tree_map, with_leaves
from offline_rl.core.errors import DataError, summary
from offline_rl.core.frames import Camera, Frames, is_large, loaded
from offline_rl.data.decoding.fragments import Fragment
from offline_rl.data.read_state import Reading
from offline_rl.data.schema.header import Header

_STORE_BYTES = 2**28


class FrameKeeper:
    """Takes each fragment's frames from its file, a piece at a time, so that the file may then be closed."""

    def __init__(self, reading: Reading) -> None:
        self.reading = reading
        self._cameras = collections.defaultdict[str, Camera](lambda: Camera(store_bytes=_STORE_BYTES))
        self._headers: tuple[Header, Header] | None = None

    def __call__(self, fragment: Fragment) -> Fragment | None:
        """Of a fragment under our names. None if its frames are damaged."""
        shrinker, obs = self.reading.shrinker, fragment.batch["obs"]
        if not (shrinker and shrinker.small) and all(leaf.ndim <= 2 for leaf in leaves(fragment.batch)):
            return fragment
        if shrinker is None:
            return self.kept(fragment)
        shapes = {path: leaf.shape[1:] for path, leaf in named_leaves(obs, "obs")}
        if not shapes.keys() <= shrinker.known.keys():
            declared, blank = fragment.header.observation_space, tree_map(_blank_row, obs)
            shrinker.expect(spaces.infer(blank, actions=False) if declared is None else declared)
        try:
            due = {path for path, shape in shapes.items() if shrinker.is_due(path, shape)}
        except DataError as error:  # no damage, and so nothing to salvage
            raise DataError(f"{fragment.place.file}: {error}.") from None
        return self.kept(dataclasses.replace(fragment, header=self._shrunk(fragment.header)), due)

    def _shrunk(self, header: Header) -> Header:
        shrinker = self.reading.shrinker
        if header.observation_space is None or not (shrinker and shrinker.small):
            return header
        if not self._headers or self._headers[0] is not header:  # most files have one for all their fragments
            small = shrinker.space(header.observation_space)
            self._headers = header, dataclasses.replace(header, observation_space=small)
        return self._headers[1]

    def kept(self, fragment: Fragment, due: Collection[str] = ()) -> Fragment | None:
        """Under any names. The leaves whose paths are `due` are shrunk."""
        batch = Batch(fragment.batch)
        is_chained = _shapes(batch.get("obs", ())) == _shapes(batch.get("new_obs"))
        chains: list[tuple[str, ...]] = [("obs", "new_obs")] if is_chained else []
        chains += [(name,) for name in batch if not any(name in chain for chain in chains)]
        try:
            for names in chains:
                by_leaf = zip(named_leaves(batch[names[0]], names[0]), *(leaves(batch[name]) for name in names))
                kept = [self._columns(path, columns, path in due) for (path, _), *columns in by_leaf]
                batch.update({name: with_leaves(batch[name], iter(own)) for name, own in zip(names, zip(*kept))})
        except (DataError, OSError) as error:
            cause = str(error) if isinstance(error, DataError) else f"its pictures are damaged ({summary(error)})"
            self.reading.damage(fragment.place, cause)
            return None
        return dataclasses.replace(fragment, batch=batch)

    def _columns(self, path: str, columns: list[Any], is_due: bool) -> list[Any]:
        shrinker, first = self.reading.shrinker, columns[0]
        if shrinker and is_due:
            shrunk = functools.partial(shrinker.shrunk, path)
            return self._cameras[path].keep(columns, lambda frame: take(shrunk(frame[None]), 0))
        if self.reading.lazy_frames and path.partition(".")[0] != "actions" and is_large(first):
            return self._cameras[path].keep(columns)
        if isinstance(first, Frames):
            self.reading.limits.check("unpacked_bytes", first.nbytes, f"the size of {path}")
        return list(map(loaded, columns))


def _shapes(column: Tree) -> list[tuple[str, Any]]:
    return [(path, getattr(leaf, "shape", None)) for path, leaf in named_leaves(column)]


def _blank_row(leaf: Any) -> np.ndarray:
    return np.zeros((1, *leaf.shape[1:]), leaf.dtype)
