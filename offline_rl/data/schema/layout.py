"""The structure, dtypes and shapes of a batch's columns, and joining batches whose layouts differ."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from offline_rl.core.batch import Batch, Tree, concatenate, leaves, object_column, take, tree_map
from offline_rl.core.errors import DataError

CORE = ("obs", "actions", "rewards", "new_obs", "terminateds", "truncateds", "eps_id", "t")
TEXT, OBJECT = "text", "object"


@dataclass(frozen=True)
class Leaf:
    dtype: str
    """A NumPy dtype's name, `text` for strings, or `object` for any other values."""
    shape: tuple[int, ...] = ()

    @property
    def is_picture(self) -> bool:
        """A grid of 8 by 8 or more, with or without channels and stacking. A matrix that is not bytes needs 32."""
        least = 8 if self.dtype == "uint8" or len(self.shape) > 2 else 32
        return len(self.shape) > 1 and 0 not in self.shape and sorted(self.shape)[-2] >= least


Layout = dict[str, Tree]
"""By column, a tree of `Leaf`."""


def leaf_of(column: np.ndarray) -> Leaf:
    if column.dtype != object:
        return _numeric_leaf(column.dtype, column.shape[1:])
    return Leaf(TEXT if all(issubclass(kind, str | None) for kind in set(map(type, column.tolist()))) else OBJECT)


@functools.lru_cache(256)  # it is asked for every column of every line, and a dtype's name is slow to make
def _numeric_leaf(dtype: np.dtype, shape: tuple[int, ...]) -> Leaf:
    return Leaf(dtype.name, shape)


def layout_of(batch: Batch) -> Layout:
    return {name: leaf_of(x) if isinstance(x, np.ndarray) else tree_map(leaf_of, x) for name, x in batch.items()}


def to_json(layout: Tree) -> Any:
    if isinstance(layout, Leaf):
        return {"dtype": layout.dtype, "shape": list(layout.shape)} if layout.shape else {"dtype": layout.dtype}
    if isinstance(layout, tuple):
        return {"tuple": [to_json(member) for member in layout]}
    return {"dict": {key: to_json(member) for key, member in layout.items()}}


def from_json(description: Any) -> Tree:
    if "tuple" in description:
        return tuple(from_json(member) for member in description["tuple"])
    if "dict" in description:
        return {key: from_json(member) for key, member in description["dict"].items()}
    dtype = description["dtype"]
    if dtype not in (TEXT, OBJECT) and np.dtype(dtype).kind not in "biuf":
        raise ValueError(f"unknown dtype {dtype!r}")
    return Leaf(dtype, tuple(int(size) for size in description.get("shape", ())))


def describe(layout: Tree) -> str:
    if isinstance(layout, Leaf):
        return f"{layout.dtype} of shape {layout.shape}" if layout.shape else layout.dtype
    if isinstance(layout, tuple):
        return "(" + ", ".join(map(describe, layout)) + ")"
    return "{" + ", ".join(f"{key}: {describe(member)}" for key, member in layout.items()) + "}"


def widen(first: Layout, second: Layout) -> Layout:
    """The narrowest layout that holds both. An extra that only some rows have becomes objects, None elsewhere."""
    if first == second:
        return first
    joined = {}
    for name in first | second:
        ours, theirs = first.get(name), second.get(name)
        if ours is None or theirs is None:
            if name in CORE:
                remedy = ". To set the rewards aside, first convert the set that has them with --map score=rewards"
                cause = f"some steps have {name} and others have none, so they cannot form one dataset"
                raise DataError(cause + remedy * (name == "rewards"))
            present = theirs if ours is None else ours
            joined[name] = present if name == "has_new_obs" or present == Leaf(TEXT) else Leaf(OBJECT)
        elif (common := _common(ours, theirs, exact=name not in CORE)) is not None:
            joined[name] = common
        elif name == "eps_id":
            joined[name] = Leaf(TEXT)
        elif name in CORE:
            raise DataError(f"the shape of {name} changes from {describe(ours)} to {describe(theirs)}")
        else:
            joined[name] = Leaf(OBJECT)
    return joined


def _common(first: Tree, second: Tree, exact: bool) -> Tree:
    if first == second:
        return first
    if isinstance(first, Leaf) and isinstance(second, Leaf):
        if first.shape != second.shape or {first.dtype, second.dtype} & {TEXT, OBJECT}:
            return None
        if exact and "bool" in (first.dtype, second.dtype):
            return None
        return Leaf(np.result_type(first.dtype, second.dtype).name, first.shape)
    if isinstance(first, dict) and isinstance(second, dict) and first.keys() == second.keys():
        members = {key: _common(first[key], second[key], exact) for key in first}
        return None if None in members.values() else members
    if isinstance(first, tuple) and isinstance(second, tuple) and len(first) == len(second):
        parts = tuple(_common(a, b, exact) for a, b in zip(first, second))
        return None if None in parts else parts
    return None


def cast(batch: Batch, layout: Layout) -> Batch:
    """A batch in a layout that `widen` made from its own."""
    count, result = batch.count, Batch()
    for name, wanted in layout.items():
        column = batch.get(name)
        if name == "has_new_obs" and column is None:
            column = np.ones(count, bool)
        elif column is None:
            column = object_column([{} if name == "infos" else None for _ in range(count)])
        elif wanted == Leaf(TEXT) and column.dtype != object:
            column = object_column([str(value) for value in column.tolist()])
        elif wanted in (Leaf(TEXT), Leaf(OBJECT)):
            column = as_objects(column)
        else:
            column = tree_map(_cast_leaf, wanted, column)
        result[name] = column
    return result


def _cast_leaf(leaf: Leaf, values: np.ndarray) -> np.ndarray:
    return values if values.dtype == object else values.astype(leaf.dtype, copy=False)


def as_objects(column: Tree) -> np.ndarray:
    """One Python value per row."""
    if isinstance(column, np.ndarray):
        return (
            column if column.dtype == object else object_column(column.tolist() if column.ndim == 1 else list(column))
        )
    return object_column([take(column, row) for row in range(len(leaves(column)[0]))])


def join(batches: Sequence[Batch]) -> Batch:
    """Batches end to end, in a layout that holds them all."""
    if len(batches) == 1:
        return batches[0]
    layouts = [layout_of(batch) for batch in batches]
    widest = functools.reduce(widen, layouts)
    return concatenate([b if own == widest else cast(b, widest) for b, own in zip(batches, layouts)])


def size_in_bytes(batch: Batch) -> int:
    """Roughly, where columns hold objects."""
    return sum(leaf.nbytes if leaf.dtype != object else _object_bytes(leaf) for leaf in leaves(batch))


def _object_bytes(column: np.ndarray) -> int:
    return len(column) * (80 + 3 * len(repr(column[len(column) // 2]))) if len(column) else 0
