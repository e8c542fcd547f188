"""Turning a foreign column's values into numbers, flags and ids, or saying which rows cannot be."""

import collections
import re
import reprlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from offline_rl.core.batch import Tree, leaves, object_column
from offline_rl.data.decoding.fragments import BadRows
from offline_rl.data.decoding.pictures import encoded_pictures

_WORDS = {
    **dict.fromkeys(("true", "t", "yes", "y", "1", "1.0", "wahr", "vrai", "verdadero"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0", "0.0", "falsch", "faux", "falso"), False),
}
_NO_LABEL = re.compile(r"|nan|n/a|null|#[A-Z/0]+[!?]?", re.IGNORECASE)  # the last is a spreadsheet's error
_NO_WORD = re.compile(r"[\[({]|[\w.]+\(.*[0-9]|[-+\u2212]?([0-9]*[.,][0-9]|[0-9]+$|inf$)|(true|false)$", re.IGNORECASE)

Categories = tuple[tuple[str, ...], np.ndarray]
"""Sorted labels, and each row's position among them, or -1 where it has none."""


def names_picture(cell: Any) -> bool:
    return isinstance(cell, str) and cell.strip().lower().endswith(encoded_pictures.SUFFIXES)


def categories(column: Tree) -> Categories | None:
    """Of a column in which every filled cell is a word. One with any number or array in it is not text."""
    if not isinstance(column, np.ndarray) or column.dtype != object or column.ndim != 1:
        return None
    try:
        words = {cell: cell.strip() if isinstance(cell, str) else cell for cell in set(column)}
    except TypeError:  # lists or dicts
        return None
    filled = {word for word in words.values() if word is not None and not _NO_LABEL.fullmatch(str(word))}
    if not all(isinstance(word, str) and not _NO_WORD.match(word) for word in filled):
        return None
    if not any(word[0].isalpha() for word in filled):
        return None
    code_of = {label: code for code, label in enumerate(sorted(filled))}
    codes = {cell: code_of.get(word, -1) for cell, word in words.items()}
    return tuple(code_of), np.fromiter(map(codes.__getitem__, column), np.int64, len(column))


def each(convert: Callable[[Any], Any], column: Any, name: str, expected: str, rows: Sequence[int] = ()) -> list[Any]:
    """Convert row by row, to find all that fail. `rows` numbers the values, if they are only some of a column's."""
    converted, failures = [], {}
    for row, value in zip(rows or range(len(column)), column):
        try:
            converted.append(convert(value))
        except (ValueError, TypeError, KeyError, OverflowError):
            shown = "nothing" if value is None or (isinstance(value, str) and not value) else reprlib.repr(value)
            failures[row] = f"{name} holds {shown}, which is not {expected}"
    if failures:
        raise BadRows(failures)
    return converted


def numbers(column: Tree, name: str) -> Tree:
    """A column of numbers, nested where its rows are dicts or are lists of unlike members. A null becomes NaN."""
    if isinstance(column, dict):
        return {key: numbers(member, f"{name}.{key}") for key, member in column.items()}
    if isinstance(column, tuple):
        return tuple(numbers(member, f"{name}.{i}") for i, member in enumerate(column))
    if column.dtype != object:
        return column
    rows = column.tolist()
    if (array := numeric_array(rows)) is not None:
        return array
    forms = [_form(row) for row in rows]
    usual = collections.Counter(forms).most_common(1)[0][0]
    if usual[0] == "shape":
        rows = each(_numbers_of, rows, name, "a number" if not usual[1] else "an array of numbers")
    if odd := {row: _text(form) for row, form in enumerate(forms) if form != usual}:
        raise BadRows({row: f"{name} has {form}, where other steps have {_text(usual)}" for row, form in odd.items()})
    if usual[0] == "keys":
        return numbers({key: object_column([row[key] for row in rows]) for key in rows[0]}, name)
    if usual[0] == "members":
        return numbers(tuple(object_column(member) for member in zip(*rows)), name)
    return np.array(rows)


def numeric_array(values: Any) -> np.ndarray | None:
    try:
        array = np.array(values)
    except (ValueError, OverflowError):
        return None
    return array if array.dtype.kind in "biuf" else None


def _form(row: Any) -> tuple[str, tuple[Any, ...] | int]:
    if isinstance(row, dict):
        return "keys", tuple(sorted(row))
    try:
        if not isinstance(row, tuple) and not (isinstance(row, list) and any(isinstance(x, dict) for x in row)):
            return "shape", np.shape(row)
    except ValueError:
        pass
    return "members", len(row)


def _text(form: tuple[str, Any]) -> str:
    return f"{form[1]} members" if form[0] == "members" else f"the {form[0]} {form[1]}"


def _numbers_of(row: Any) -> np.ndarray:
    if (array := numeric_array(row)) is not None:
        return array
    try:
        return np.array(row, np.int64) if np.array(row).dtype.kind == "U" else np.array(row, np.float64)
    except ValueError:
        return np.array(row, np.float64)


def side_by_side(columns: Tree) -> np.ndarray:
    """All entries of a row in one vector."""
    members = leaves(tuple(columns) if isinstance(columns, list) else columns)
    return np.concatenate([leaf.reshape(len(leaf), -1) for leaf in members], axis=1)


def are_nan(column: Tree) -> np.ndarray:
    """Which rows hold nothing but NaN."""
    blank = [(leaf != leaf).all(axis=tuple(range(1, leaf.ndim))) & bool(leaf.size) for leaf in leaves(column)]
    return np.all(blank, axis=0)


def scalars(column: Tree, name: str) -> np.ndarray:
    """One value per step, given as `[N]` or `[N, 1]`."""
    if isinstance(column, np.ndarray) and column.size == len(column):
        return column.reshape(-1)
    raise BadRows({0: f"{name} must hold one value per step"})


def flags(column: Tree, name: str) -> np.ndarray:
    column = scalars(column, name)
    if column.dtype == bool or (column.dtype != object and ((column == 0) | (column == 1)).all()):
        return column.astype(bool, copy=False)
    return np.array(each(_flag, column.tolist(), name, "true or false"), bool)


def _flag(value: Any) -> bool:
    return _flag(*value) if isinstance(value, list | np.ndarray) else _WORDS[str(value).strip().lower()]


def ids(column: Tree, name: str) -> np.ndarray:
    """Integers where all are, and otherwise text."""
    column = scalars(column, name)
    if column.dtype.kind in "iu":
        return column
    values = each(_id, column.tolist(), name, "a usable id: text, or a whole number that has not been rounded")
    if all(isinstance(value, int) and abs(value) < 2**63 for value in values):
        return np.array(values, np.int64)
    return object_column([str(value) for value in values])


def _id(value: Any) -> int | str:
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, float):
        if abs(value) >= 2**53 or value != value:
            raise ValueError
        return int(value) if value.is_integer() else str(value)
    if value is None or value == "":
        raise ValueError
    return int(value) if isinstance(value, int | np.integer) else str(value)
