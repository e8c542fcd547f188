"""Numbers as people and their systems write them, read a column at a time."""

import contextlib
import math
import re
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offline_rl.core.batch import object_column
from offline_rl.data.decoding import arrow

Cells: TypeAlias = pa.Array | pa.ChunkedArray
"""Text."""

_AS_PLAIN = {
    mark: bytes(ord(".") if chr(byte) == mark else byte * (chr(byte) in "0123456789-+eE") for byte in range(256))
    for mark in ".,"
}
"""By decimal mark: it becomes a point, and whatever no number holds becomes 0."""
_SPACED = r"[-+]?[0-9]{1,3}([ \u00a0\u202f'\u2019][0-9]{3})+([.,][0-9]+)?"
_GROUPED = {".": r"[-+]?[1-9][0-9]{0,2}(,[0-9]{3})+(\.[0-9]*)?", ",": r"[-+]?[1-9][0-9]{0,2}(\.[0-9]{3})+,[0-9]*"}


def matches(cells: Cells, pattern: str) -> np.ndarray:
    return arrow.from_array(pc.match_substring_regex(cells, pattern))


def is_filled(cells: Cells) -> np.ndarray:
    return arrow.from_array(pc.binary_length(cells)) > 0


def ends_in_digit(cells: Cells) -> np.ndarray:
    text, bounds = _bytes(cells)
    lasts = np.frombuffer(text or b"\0", np.uint8)[bounds[1:] - 1]
    return (np.diff(bounds) > 0) & (lasts >= ord("0")) & (lasts <= ord("9"))


def _whole(cells: Cells) -> pa.Array:
    if isinstance(cells, pa.ChunkedArray):
        return cells.chunk(0) if cells.num_chunks == 1 else cells.combine_chunks()
    return cells


def _bytes(cells: Cells) -> tuple[Any, np.ndarray]:
    """The text of all cells end to end, and the bounds of each in it."""
    _, offsets, text = (cells := _whole(cells)).buffers()
    return text or b"", np.frombuffer(offsets, np.int32)[cells.offset : cells.offset + len(cells) + 1]


def chosen(rows: Any, mask: np.ndarray) -> Any:
    """Of an Arrow array or table."""
    return rows if mask.all() else rows.take(arrow.wrap(np.flatnonzero(mask)))


def distinct(cells: Cells) -> tuple[pa.Array, np.ndarray]:
    """The different cells, and each row's position among them."""
    coded = _whole(cells).dictionary_encode()
    return coded.dictionary, arrow.from_array(coded.indices)


def converted(cells: Cells, convert: Callable[[str], Any]) -> np.ndarray:
    """As objects. Each different cell is converted once."""
    texts, rows = distinct(cells)
    return object_column([convert(text) for text in texts.to_pylist()])[rows]


def decimal_mark(columns: Iterable[Cells]) -> str:
    """As the first number shows it that can be read in one way only."""
    for cells in (part for column in columns for part in (column[:100], column[100:]) if len(part)):
        decimal = matches(cells, "^\\s*[-+\u2212]?([0-9,]*\\.|[0-9.]*,)[0-9]+([eE][-+]?[0-9]+)?\\s*$")
        grouped = matches(cells, r"^\s*[-+]?[1-9][0-9]{0,2}((,[0-9]{3})+|(\.[0-9]{3})+)\s*$")
        for row in np.flatnonzero(decimal & ~grouped)[:1]:
            return max(".,", key=cells[row].as_py().rfind)
    return ""


def number(cell: str, mark: str) -> int | float:
    """`mark` is the decimal mark, or empty where it is not known. Then a comma is refused."""
    cell = re.sub(rf"^\(([0-9]+([.{mark}][0-9]+)?)\)$", r"-\1", cell.strip())  # an accountant's negative
    cell = re.sub(r"^([0-9][0-9.,]*)-$", r"-\1", cell)  # and SAP's
    if cell.lower() in ("true", "false"):
        return cell.lower() == "true"
    cell = cell.removeprefix("'").replace("\u2212", "-")
    if re.fullmatch(_SPACED, cell):
        cell = re.sub(r"[^-0-9.,]", "", cell)
    elif re.fullmatch(r"[-+]?[1-9][0-9]{0,2}(,[0-9]{3}){2,}", cell) and not mark:
        cell = cell.replace(",", "")
    elif mark and re.fullmatch(_GROUPED[mark], cell):
        cell = re.sub(f"[^-0-9{mark}]", "", cell)
    if "_" in cell or not cell.isascii() or (mark == "," and "." in cell):
        raise ValueError
    return int(cell) if re.fullmatch(r"[-+]?[0-9]{1,18}", cell) else float(cell.replace(mark or ".", "."))


def plain_numbers(cells: Cells, mark: str) -> tuple[np.ndarray, np.ndarray]:
    """Which cells Arrow can read as numbers, and those numbers, with anything in the other rows.

    It looks at the bytes of the whole column at once, which takes a fifth of the time that Arrow's text functions do.
    """
    data, bounds = _bytes(cells)
    text = bytes(data).translate(_AS_PLAIN[mark or "."])
    codes, is_plain = np.frombuffer(text, np.uint8)[bounds[0] : bounds[-1]], np.diff(bounds) > 0
    if not codes.any():  # only words
        return np.zeros(len(cells), bool), np.zeros(len(cells))
    is_plain[np.searchsorted(bounds, np.flatnonzero(codes == 0).astype(np.int32) + bounds[0], "right") - 1] = False
    try:
        return is_plain, _cast(text, bounds, is_plain)
    except pa.ArrowInvalid:  # a dash or a date has the same characters
        is_plain &= matches(cells, r"^-?[0-9]+([.,][0-9]+)?$")
        return is_plain, _cast(text, bounds, is_plain)


def _cast(text: bytes, bounds: np.ndarray, is_plain: np.ndarray) -> np.ndarray:
    def cast(kind: pa.DataType) -> np.ndarray:
        buffers = [np.packbits(is_plain, bitorder="little"), bounds, text]
        numbers = pa.Array.from_buffers(pa.string(), len(is_plain), list(map(pa.py_buffer, buffers))).cast(kind)
        return np.frombuffer(numbers.buffers()[1], kind.to_pandas_dtype(), len(is_plain))

    if is_plain.all() and not any(sign in text[bounds[0] : bounds[-1]] for sign in (b".", b"e", b"E")):
        with contextlib.suppress(pa.ArrowInvalid):
            return cast(pa.int64())
    return cast(pa.float64())


def numbers_or_nan(cells: Cells, mark: str, found: tuple[np.ndarray, np.ndarray] | None = None) -> np.ndarray:
    """`found` is `plain_numbers` of the cells, if that is at hand."""

    def attempt(cell: str) -> float:
        try:
            return number(cell, mark)
        except ValueError:
            return math.nan

    is_plain, plain = found or plain_numbers(cells, mark)
    if is_plain.all():
        return plain
    numbers = plain.copy()
    numbers[~is_plain] = converted(chosen(cells, ~is_plain), attempt)
    return numbers
