"""Batches: named columns of equal length, nested for Dict and Tuple spaces."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

Tree = Any
"""An array or tensor, or dicts and tuples of them nested in any way."""
_BRANCHES = dict, tuple


def tree_map(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Apply `function` to the corresponding leaves of trees that share one structure."""
    if isinstance(tree, dict):
        mapped = {key: tree_map(function, tree[key], *[other[key] for other in others]) for key in tree}
        return Batch(mapped) if isinstance(tree, Batch) else mapped
    if isinstance(tree, tuple):
        return tuple(tree_map(function, *members) for members in zip(tree, *others, strict=True))
    return function(tree, *others)


def named_leaves(tree: Tree, name: str = "") -> Iterator[tuple[str, Any]]:
    """Leaves with their dotted names. Keys are sorted, so that equal trees give equal orders."""
    if isinstance(tree, dict | tuple):
        for key in sorted(tree) if isinstance(tree, dict) else range(len(tree)):
            yield from named_leaves(tree[key], f"{name}.{key}" if name else str(key))
    else:
        yield name, tree


def leaves(tree: Tree) -> list[Any]:
    if not isinstance(tree, _BRANCHES):
        return [tree]
    found: list[Any] = []
    for member in map(tree.__getitem__, sorted(tree)) if isinstance(tree, dict) else tree:
        found += leaves(member) if isinstance(member, _BRANCHES) else (member,)  # a call less for each leaf
    return found


def with_leaves(structure: Tree, values: Iterator[Any]) -> Tree:
    """The inverse of `leaves`: `structure` refilled from `values`."""
    if isinstance(structure, dict):
        filled = Batch() if isinstance(structure, Batch) else {}
        for key in sorted(structure):
            member = structure[key]
            filled[key] = with_leaves(member, values) if isinstance(member, _BRANCHES) else next(values)
        return filled
    if isinstance(structure, tuple):
        return tuple(with_leaves(member, values) for member in structure)
    return next(values)


def take(tree: Tree, index: Any) -> Tree:
    """The rows `index` of every leaf."""
    if isinstance(index, np.ndarray) and index.dtype.kind == "i":  # NumPy's `take` copies short rows far faster
        return tree_map(lambda leaf: leaf.take(index, 0) if _is_dense(leaf) else leaf[index], tree)
    return tree_map(lambda leaf: leaf[index], tree)


def _is_dense(leaf: Any) -> bool:
    return type(leaf) is np.ndarray and leaf.flags.c_contiguous


def unstacked(tree: Tree) -> Iterator[Tree]:
    """One tree for each position on the first axis."""
    return (with_leaves(tree, iter(columns)) for columns in zip(*leaves(tree)))


def concatenate(trees: Sequence[Tree]) -> Tree:
    return trees[0] if len(trees) == 1 else tree_map(lambda *parts: np.concatenate(parts), *trees)


def extremes(column: np.ndarray) -> np.ndarray:
    """The least and the greatest of each entry, as two rows. NumPy is slow over narrow rows, so they are folded."""
    whole = len(column) - len(column) % 256
    if whole and column.ndim == 2 and column.size:
        wide = column[:whole].reshape(-1, 256, column.shape[1])
        column = np.concatenate([wide.min(axis=0), wide.max(axis=0), column[whole:]])
    return np.stack([column.min(axis=0), column.max(axis=0)])


def object_column(values: Sequence[Any]) -> np.ndarray:
    """One Python object per row, even where the objects are themselves sequences."""
    return np.fromiter(values, dtype=object, count=len(values))


def as_column(values: Any) -> Tree:
    """Per-row values as a column: a numeric array where they form one, otherwise objects."""
    if isinstance(values, Mapping):
        return {key: as_column(member) for key, member in values.items()}
    if isinstance(values, tuple):
        return tuple(as_column(member) for member in values)
    if getattr(values, "is_lazy", False):  # `Frames`
        return values
    if not isinstance(values, list):
        array = np.asarray(values)
        if array.ndim == 0 or array.dtype.kind in "biuf" or (array.dtype == object and array.ndim == 1):
            return array
        return object_column(array.tolist() if array.dtype.kind in "USO" else list(array))
    if values and isinstance(values[0], str | bytes | dict):
        return object_column(values)
    try:
        array = np.array(values)
    except ValueError:  # rows of different shapes
        return object_column(values)
    return array if array.dtype.kind in "biuf" else object_column(values)


class Batch(dict[str, Any]):
    """A dict of columns with a common leading shape: `[B]` for steps, or `[B, T]` for sequences.

    A column is a NumPy array or a torch tensor, or for a Dict or Tuple space a dict or tuple of them. Text and other
    objects are always NumPy object arrays. Sequences have a column `mask`, which is 1 on real steps and 0 on padding. A
    batch is constructed like any dict.

    Example:
        ```python
        import numpy as np

        batch = offline_rl.Batch(obs=np.zeros((3, 4)), rewards=np.array([1.0, 2.0, 6.0]))
        assert batch.count == 3 and batch.mean(batch["rewards"]) == 3
        ```
    """

    @property
    def count(self) -> int:
        """The number of rows, B."""
        return len(next(leaf for column in self.values() for leaf in leaves(column)))

    def rows(self, index: Any) -> "Batch":
        """Select rows of every column.

        Args:
            index: A slice, an array of row numbers, or a boolean mask.

        Returns:
            A batch of those rows.
        """
        return take(self, index)

    def select(self, *names: str) -> "Batch":
        """Keep some columns.

        Args:
            *names: The columns to keep. Names that the batch lacks are ignored.

        Returns:
            A batch that shares those columns with this one.
        """
        return Batch({name: self[name] for name in names if name in self})

    def without(self, *names: str) -> "Batch":
        """Leave out some columns.

        Args:
            *names: The columns to leave out. Names that the batch lacks are ignored.

        Returns:
            A batch that shares the other columns with this one.
        """
        return Batch({name: column for name, column in self.items() if name not in names})

    def info(self, key: str, default: float = 0.0) -> Any:
        """Collect one numeric entry from the `infos` of every step.

        Args:
            key: The entry's key in the environment's `info` dict.
            default: The value for steps that lack the entry.

        Returns:
            The values as float32, `[B]` or `[B, T]`. They are a tensor if the batch holds tensors.
        """
        like = leaves(self["obs"])[0]
        infos = self["infos"] if "infos" in self else np.full(self["mask"].shape if "mask" in self else len(like), {})
        values = np.array([info.get(key, default) for info in infos.ravel()], np.float32)
        values = values.reshape(*infos.shape, *values.shape[1:])
        return values if isinstance(like, np.ndarray) else like.new_empty(0).float().new_tensor(values)

    def masked(self, values: Any) -> Any:
        """Set values on padding to 0.

        Args:
            values: One value per step.

        Returns:
            The values times the `mask`, or unchanged if the batch has none.
        """
        return values * self["mask"] if "mask" in self else values

    def mean(self, values: Any) -> Any:
        """Average over the steps, leaving out padding.

        Args:
            values: One value per step.

        Returns:
            The mean, as a scalar.
        """
        if "mask" not in self:
            return values.mean()
        return self.sum(values) / self["mask"].sum().clip(min=1)

    def sum(self, values: Any) -> Any:
        """Sum over the steps, leaving out padding.

        Args:
            values: One value per step.

        Returns:
            The sum, as a scalar.
        """
        return self.masked(values).sum()
