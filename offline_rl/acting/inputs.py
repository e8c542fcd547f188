"""What a deployed policy is given, as observations of its space, or else a refusal that names the input."""

import contextlib
import math
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Space, Tuple

from offline_rl.core import spaces
from offline_rl.core.batch import Tree, concatenate, named_leaves, with_leaves
from offline_rl.core.errors import OfflineRLError, suggestion, warn
from offline_rl.core.names import Names
from offline_rl.core.tasks import without_task

Ranges = Mapping[str, Mapping[str, np.ndarray]]
"""By the path of a leaf: each entry's `min` and `max` in the training data, and the `low` and `high` of far outside."""

_LARGEST = np.finfo(np.float32).max
_MOST_NAMED = 4


def is_pandas(value: Any, kind: str) -> bool:
    """Without the time that it takes to import pandas."""
    return "pandas" in sys.modules and isinstance(value, getattr(sys.modules["pandas"], kind))


class Inputs:
    def __init__(self, space: Space, names: Names, ranges: Ranges | None = None, allows_nan: bool = False) -> None:
        space = without_task(space)  # which the agent adds
        self.space, self.names, self.ranges, self.allows_nan = space, names, dict(ranges or {}), allows_nan
        self._structure = spaces.space_tree(space)
        self._leaves = list(named_leaves(self._structure, "obs"))
        self._pictures = {path for path, leaf in self._leaves if spaces.is_picture(leaf)}
        self._columns = names.obs_columns

    def one(self, obs: Any) -> Tree:
        """A column of one row."""
        if self._columns and _has_names(obs):
            return self._checked([self._from_columns(obs, is_single=True)])
        return self._checked(self._parts(self.space, obs, "obs", 0))

    def many(self, table: Any) -> Tree:
        if isinstance(table, list) and table and _has_names(table[0]):
            return concatenate([self.one(row) for row in table])
        is_frame = is_pandas(table, "DataFrame")
        if self._columns and (is_frame or isinstance(table, Mapping)):
            columns = [self._from_columns(table, is_single=False)]
        else:
            columns = self._parts(self.space, table, "obs", 1)
        if len(set(map(len, columns))) > 1:
            raise OfflineRLError("The entries of the observations differ in their number of rows.")
        return self._checked(columns, table.index if is_frame else range(len(columns[0])))

    def _parts(self, space: Space, value: Any, path: str, batch_axes: int) -> list[np.ndarray]:
        """A column for each leaf."""
        if not isinstance(space, Dict | Tuple):
            return [self._shaped(value, path, space, batch_axes)]
        if isinstance(space, Tuple) and (not isinstance(value, Sequence | np.ndarray) or len(value) != len(space)):
            raise OfflineRLError(f"The policy takes {len(space)} values as {path}, for {space}.")
        parts: list[np.ndarray] = []
        keys: Iterable[Any] = sorted(space.spaces) if isinstance(space, Dict) else range(len(space))
        for key in keys:
            try:
                part = value[key]
            except (LookupError, TypeError, ValueError):
                raise OfflineRLError(f"The input {path}.{key} is missing. The policy takes {space}.") from None
            parts += self._parts(space[key], part, f"{path}.{key}", batch_axes)
        return parts

    def _shaped(self, value: Any, path: str, leaf: Any, batch_axes: int) -> np.ndarray:
        """Axes of size 1 may come and go, and a flat vector is folded. Any other shape would scramble the values."""
        try:
            array = np.asarray(value)
            if array.dtype.kind not in "biuf":
                array = np.array(array.tolist(), float)
        except (ValueError, TypeError) as error:
            remedy = f" Give a mapping with {', '.join(self._columns)}." if self._columns else ""
            if _has_names(value):
                remedy = " Its training data had no names, so give the numbers in their order."
            raise OfflineRLError(f"The policy takes {path} as numbers, for {leaf} ({error}).{remedy}") from None
        shape = array.shape[batch_axes:]
        if shape != leaf.shape or array.ndim < batch_axes:
            fitting = _squeezed(leaf.shape), _squeezed([math.prod(leaf.shape)])
            if _squeezed(shape) not in fitting or array.ndim < batch_axes:
                wanted = f"rows of shape {leaf.shape}" if batch_axes else f"one observation of shape {leaf.shape}"
                entries = f": {', '.join(self.names.obs)}" if self._columns else ""
                raise OfflineRLError(f"{path} has shape {array.shape}, and the policy takes {wanted}{entries}.")
        return array.reshape(len(array) if batch_axes else 1, *leaf.shape)

    def _from_columns(self, table: Any, is_single: bool) -> np.ndarray:
        parts = []
        for column in self._columns:
            labels = self.names.labels.get(column)
            if labels and column in table:
                codes = [code_of(column, cell, labels) for cell in ([table[column]] if is_single else table[column])]
                parts.append(np.array(codes)[:, None] == np.arange(len(labels)))
                continue
            for name in [f"{column}={label}" for label in labels] if labels else [column]:
                parts.append(_numbers(name, self._cells(table, name, column), is_single))
        if len(set(map(len, parts))) > 1:
            raise OfflineRLError("The inputs differ in their number of rows.")
        return np.concatenate(parts, axis=1).reshape(len(parts[0]), *self._leaves[0][1].shape)

    def _cells(self, table: Any, name: str, column: str) -> Any:
        if name in table:
            return table[name]
        if (entry := re.fullmatch(r"(.+)\[(\d+)\]", name)) and entry[1] in table:  # of a column that holds vectors
            with contextlib.suppress(IndexError, TypeError, ValueError):
                return np.array(list(table[entry[1]]))[..., int(entry[2])]
        spare = [str(key) for key in table.keys() if key not in self._columns]  # noqa: SIM118 (a Series gives values)
        raise OfflineRLError(
            f"The input '{column}' is missing.{suggestion(column, spare).replace('Did you mean', 'Is it')} "
            f"The policy takes {', '.join(self._columns)}."
        )

    def _checked(self, columns: list[np.ndarray], index: Any = None) -> Tree:
        for i, ((path, leaf), column) in enumerate(zip(self._leaves, columns)):
            if known := self.ranges.get(path):
                is_usual = bool(((column >= known["low"]) & (column <= known["high"])).all())  # which a NaN is not
            else:
                is_usual = column.dtype.kind != "f" or self.allows_nan or (np.abs(column) <= _LARGEST).all()
            if not is_usual:
                self._object_to(column.reshape(len(column), -1), path, leaf, index)
            is_picture = path in self._pictures
            if is_picture and column.size and "f" in (column.dtype.kind, leaf.dtype.kind):
                _check_brightness(column, path, leaf)
            if column.size and leaf.dtype.kind != "f" and (column.dtype != leaf.dtype or not isinstance(leaf, Box)):
                columns[i] = _whole(column.round() if is_picture else column, path, leaf)
        typed = (
            x.astype(leaf.dtype, copy=path not in self._pictures) for (path, leaf), x in zip(self._leaves, columns)
        )
        return with_leaves(self._structure, typed)

    def _object_to(self, rows: np.ndarray, path: str, leaf: Any, index: Any) -> None:
        def described(row: int, entry: int) -> str:
            place = [int(i) for i in np.unravel_index(entry, leaf.shape)]
            name = f"'{self.names.obs[entry]}'" if self._columns else f"{path}{place or ''}"
            return f"{name} is {rows[row, entry]:.6g}" + ("" if index is None else f" in row {index[row]}")

        for row, entry in np.argwhere(~(np.abs(rows) <= _LARGEST))[:1]:
            raise OfflineRLError(f"The input {described(row, entry)}, and the policy needs a finite number.")
        known = {name: bound.ravel() for name, bound in self.ranges[path].items()}
        far = (rows < known["low"]) | (rows > known["high"])
        found = [
            f"{described(int(far[:, i].argmax()), i)}, where it had {known['min'][i]:.6g} to {known['max'][i]:.6g}"
            for i in np.flatnonzero(far.any(0))[:_MOST_NAMED].tolist()
        ]
        self.ranges = {}
        warn(
            f"The policy is far outside its training data: {'; '.join(found)}. Check the inputs' order and units. "
            "This is said only once."
        )


def _check_brightness(pictures: np.ndarray, path: str, leaf: Box) -> None:
    """Bytes and fractions are told apart by their values. In the wrong one, a picture is all black or all white."""
    top, peaks = leaf.high.max(), pictures.reshape(len(pictures), -1).max(1)
    if top == 255 and pictures.dtype.kind == "f" and ((peaks > 0) & (peaks <= 1)).any():
        raise OfflineRLError(
            f"{path} holds floats from 0 to 1, and the policy takes pictures from 0 to 255. "
            "Multiply it by 255, and give it as uint8."
        )
    if leaf.dtype.kind == "f" and top != 255 and peaks.max() > 2 and (top == 1 or pictures.dtype == np.uint8):
        raise OfflineRLError(
            f"{path} goes up to {peaks.max():.6g}, and the policy learned from floats, of {leaf}. "
            "Scale it as they were: for floats from 0 to 1, divide it by 255."
        )


def _whole(column: np.ndarray, path: str, leaf: Any) -> np.ndarray:
    """Casting would cut off a fraction, and wrap around what the type cannot hold."""
    low, high = whole_bounds(leaf)
    if (wrong := (column != np.round(column * 1)) | (column < low) | (column > high)).any():
        raise OfflineRLError(f"{path} holds {column[wrong][0]:.6g}, which is no value of {leaf}.")
    return column


def whole_bounds(leaf: Any) -> tuple[Any, Any]:
    """Of the inputs that a leaf of whole numbers can take. A Box's own bounds may be only those of the logs."""
    if not isinstance(leaf, Box):
        return spaces.bounds(leaf)
    return (0, 1) if leaf.dtype.kind == "b" else (np.iinfo(leaf.dtype).min, np.iinfo(leaf.dtype).max)


def _has_names(value: Any) -> bool:
    return isinstance(value, Mapping) or (is_pandas(value, "Series") and value.index.inferred_type != "integer")


def _squeezed(shape: Iterable[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _numbers(name: str, cells: Any, is_single: bool) -> np.ndarray:
    try:
        numbers = np.asarray(cells, float)
        return numbers.reshape(1 if is_single else len(numbers), 1)
    except (ValueError, TypeError) as error:
        raise OfflineRLError(f"The input '{name}' must be one number per observation ({error}).") from None


def code_of(name: str, label: Any, labels: Sequence[str]) -> int:
    if (text := str(label).strip()) not in labels:
        raise OfflineRLError(
            f"'{name}' is {label!r}, which is not among its labels: {', '.join(labels)}.{suggestion(text, labels)}"
        )
    return labels.index(text)
