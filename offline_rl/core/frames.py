"""Columns of pictures that are too large to hold: each frame lies once in a store, and is read when it is needed."""

import io
import itertools
import math
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from offline_rl.core.batch import Tree, leaves, object_column, take, tree_map
from offline_rl.core.errors import OfflineRLError
from offline_rl.core.scratch import ScratchFile

PIECE_BYTES = 8 * 2**20
LARGE_FRAME_BYTES = 2**16


class FrameSource(Protocol):
    def read(self, start: int, stop: int) -> np.ndarray:
        """These consecutive frames."""


class FrameStore:
    """Frames of one shape and dtype. They stay in memory up to `budget` bytes, and then move to a temporary file."""

    def __init__(self, like: np.ndarray, budget: float = 0) -> None:
        self.shape, self.dtype, self.frame_bytes = like.shape, like.dtype, like.nbytes
        self.budget, self.count = budget, 0
        self._held: list[bytes] = []
        self.file: ScratchFile | None = None

    def add(self, frame: np.ndarray) -> int:
        """Gives the frame's position."""
        self._held.append(frame.tobytes())
        self.count += 1
        if self.count * self.frame_bytes > self.budget:
            try:
                self.file = self.file or ScratchFile()
                self.file.file.writelines(self._held)
                self.file.file.flush()
            except OSError as error:  # no fault of the data, and so nothing to salvage
                raise OfflineRLError(
                    f"Cannot keep pictures in a temporary file: {error.strerror}. Set TMPDIR to a folder with room."
                ) from None
            self._held.clear()
        return self.count - 1

    def read(self, start: int, stop: int) -> np.ndarray:
        size = self.frame_bytes
        data = self.file.read(start * size, (stop - start) * size) if self.file else b"".join(self._held[start:stop])
        return np.frombuffer(data, self.dtype).reshape(-1, *self.shape)


class _Sliced:
    def __init__(self, array: Any) -> None:
        self.array = array

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.array[start:stop]


class Frames(NDArrayOperatorsMixin):
    """A column that stands for an array `[rows, *frame]`, and holds only where each row's frame lies.

    Choosing, joining, copying and assigning rows read nothing, so that `obs` and `new_obs` share their frames.
    Iterating and reducing read a piece at a time. Whatever else NumPy does with it reads the whole column.
    """

    is_lazy = True

    def __init__(self, sources: np.ndarray, positions: np.ndarray, frame_shape: Sequence[int], dtype: Any) -> None:
        self.sources, self.positions = sources, positions
        self.shape, self.dtype = (len(positions), *frame_shape), np.dtype(dtype)
        self.ndim, self.size = len(self.shape), math.prod(self.shape)
        self.nbytes = self.size * self.dtype.itemsize

    @staticmethod
    def reading(source: FrameSource, shape: Sequence[int], dtype: Any) -> "Frames":
        """All frames of a source, in order."""
        return Frames(object_column([source] * shape[0]), np.arange(shape[0]), shape[1:], dtype)

    @staticmethod
    def of(array: Any) -> "Frames":
        """The rows of anything that can be sliced, such as an array in an open HDF5 file."""
        return array if isinstance(array, Frames) else Frames.reading(_Sliced(array), array.shape, array.dtype)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"Frames({self.dtype} of shape {self.shape})"

    def __iter__(self) -> Iterator[np.ndarray]:
        return itertools.chain.from_iterable(pieces(self))

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, tuple):
            rows, *within = key
            if (isinstance(rows, slice) or np.ndim(rows) == 1) and all(isinstance(x, slice | int) for x in within):
                return by_pieces(lambda piece: piece[:, *within].copy(), self[rows])
            return np.asarray(self)[key]
        positions = self.positions[key]
        chosen = Frames(np.ravel(self.sources[key]), np.ravel(positions), self.shape[1:], self.dtype)
        return chosen if positions.ndim == 1 else np.asarray(chosen).reshape(*positions.shape, *self.shape[1:])

    def __setitem__(self, rows: Any, frames: Any) -> None:
        frames = Frames.of(frames)
        self.sources[rows], self.positions[rows] = frames.sources, frames.positions

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        array, sources, positions = np.empty(self.shape, dtype or self.dtype), self.sources, self.positions
        begins_run = np.arange(len(self)) % _rows_per_piece([self]) == 0
        begins_run[1:] |= (sources[1:] != sources[:-1]) | (np.diff(positions) != 1)
        for start, stop in itertools.pairwise([*np.flatnonzero(begins_run).tolist(), len(self)]):
            first = int(positions[start])
            array[start:stop] = sources[start].read(first, first + stop - start).reshape(stop - start, *self.shape[1:])
        return array

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        return getattr(ufunc, method)(*loaded(inputs), **keywords)

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, keywords: Any) -> Any:
        if function in (np.ndim, np.shape, np.size) and len(args) == 1 and not keywords:
            return getattr(self, function.__name__)
        if function is np.copy:
            return self.copy()
        if function is np.concatenate and len(args) == 1 and not keywords:
            parts = [Frames.of(part) for part in args[0]]
            if all((part.shape[1:], part.dtype) == (self.shape[1:], self.dtype) for part in parts):
                sources, positions = zip(*((part.sources, part.positions) for part in parts))
                return Frames(np.concatenate(sources), np.concatenate(positions), self.shape[1:], self.dtype)
        arrays = ([loaded(x) for x in each] if isinstance(each, list) else loaded(each) for each in args)
        return function(*arrays, **loaded(keywords))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle may outlive the store, or leave this machine, so it gets the frames themselves."""
        return np.asarray, (np.asarray(self),)

    def copy(self) -> "Frames":
        return Frames(self.sources.copy(), self.positions.copy(), self.shape[1:], self.dtype)

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        return (self.copy() if copy else self) if dtype == self.dtype else np.asarray(self, dtype)

    def reshape(self, *shape: Any) -> Any:
        shape = np.broadcast_to(False, self.shape).reshape(*shape).shape
        if shape[:1] == self.shape[:1]:
            return Frames(self.sources, self.positions, shape[1:], self.dtype)
        return np.asarray(self).reshape(shape)

    def min(self, axis: int | None = None, **keywords: Any) -> Any:
        return self._reduced(np.minimum, axis, keywords)

    def max(self, axis: int | None = None, **keywords: Any) -> Any:
        return self._reduced(np.maximum, axis, keywords)

    def _reduced(self, ufunc: np.ufunc, axis: int | None, keywords: dict[str, Any]) -> Any:
        if axis not in (None, 0):
            return ufunc.reduce(self, axis, **keywords)
        first, *others = _slices([self])
        result = ufunc.reduce(self[first], axis, **keywords)
        for rows in others:
            result = ufunc(result, ufunc.reduce(self[rows], axis, **keywords))
        return result


def loaded(tree: Tree) -> Tree:
    """With plain arrays in place of any `Frames`."""
    return tree_map(lambda leaf: np.asarray(leaf) if isinstance(leaf, Frames) else leaf, tree)


def pieces(tree: Tree) -> Iterator[Tree]:
    """Consecutive rows of a column or a batch as plain arrays, a few megabytes at a time.

    Args:
        tree: Arrays or `Frames` with the same number of rows, perhaps nested.

    Returns:
        Trees of the same structure. There is always at least one.

    Example:
        `brightest = max(piece.max() for piece in pieces(dataset["obs"]))`
    """
    return (loaded(take(tree, rows)) for rows in _slices(leaves(tree)))


def by_pieces(function: Callable[[Tree], np.ndarray], tree: Tree) -> np.ndarray:
    """`function(tree)`, for a function that treats each row by itself."""
    return np.concatenate([function(piece) for piece in pieces(tree)])


def _slices(columns: Sequence[Any]) -> list[slice]:
    rows = _rows_per_piece(columns)
    return [slice(start, start + rows) for start in range(0, len(columns[0]) or 1, rows)]


def _rows_per_piece(columns: Sequence[Any]) -> int:
    return max(PIECE_BYTES * len(columns[0]) // (sum(column.nbytes for column in columns) or 1), 1)


def frame_bytes(column: Any) -> int:
    return math.prod(column.shape[1:]) * column.dtype.itemsize


def is_large(column: Any) -> bool:
    """Whether its rows are pictures that are worth keeping out of memory."""
    return getattr(column, "ndim", 0) > 2 and column.dtype.kind in "uif" and frame_bytes(column) >= LARGE_FRAME_BYTES


def is_bulky(column: Any) -> bool:
    """Whether it has so many large pictures that a reader should not take them from its file at once."""
    return is_large(column) and column.shape[0] * frame_bytes(column) > 4 * PIECE_BYTES


class Camera:
    """Stores the frames that pass, each once: one that equals the frame before it is not stored again.

    A store is closed at `store_bytes`, so that it can go once no column refers to it.
    """

    def __init__(self, budget: float = 0, store_bytes: float = math.inf) -> None:
        self.budget, self.store_bytes = budget, store_bytes
        self._store: FrameStore | None = None
        self._last: tuple[Any, ...] = ()

    def keep(self, columns: Sequence[Any], change: Callable[[np.ndarray], np.ndarray] = np.asarray) -> list[Frames]:
        """`columns` take turns row by row, as `obs` and `new_obs` do. What is stored of a frame is `change(frame)`."""
        shape = len(columns[0]), len(columns)
        stores, positions = np.empty(shape, object), np.empty(shape, np.int64)
        for place, frame in zip(np.ndindex(shape), itertools.chain.from_iterable(zip(*columns))):
            if (content := (frame.shape, frame.dtype, frame.tobytes())) != self._last:
                self._add(change(frame))
                self._last = content
            assert self._store
            stores[place], positions[place] = self._store, self._store.count - 1
        return [Frames(own, at, own[0].shape, own[0].dtype) for own, at in zip(stores.T.copy(), positions.T.copy())]

    def _add(self, frame: np.ndarray) -> None:
        store = self._store
        fits = store and (store.shape, store.dtype) == (frame.shape, frame.dtype)
        if not (store and fits and store.count * store.frame_bytes < self.store_bytes):
            store = self._store = FrameStore(frame, self.budget)
        store.add(frame)


class Pickles:
    """Pickles values for later in the same process. Their frames stay where they are, for as long as this lives."""

    def __init__(self) -> None:
        self._sources: dict[int, FrameSource] = {}

    def dumps(self, value: Any) -> bytes:
        pickler = _Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        pickler.sources = self._sources
        pickler.dump(value)
        return file.getvalue()

    def loads(self, data: bytes) -> Any:
        unpickler = _Unpickler(io.BytesIO(data))
        unpickler.sources = self._sources
        return unpickler.load()


class _Pickler(pickle.Pickler):
    sources: dict[int, FrameSource]

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, Frames):
            return None
        self.sources.update({id(source): source for source in value.sources})
        return list(map(id, value.sources)), value.positions, value.shape[1:], value.dtype


class _Unpickler(pickle.Unpickler):
    sources: dict[int, FrameSource]

    def persistent_load(self, parts: Any) -> Frames:
        return Frames(object_column([self.sources[key] for key in parts[0]]), *parts[1:])
