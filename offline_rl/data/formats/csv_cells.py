"""From columns of text to numbers, flags and structures. No cell is ever evaluated as code."""

import ast
import collections
import contextlib
import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offline_rl.core.batch import Batch, Tree, object_column
from offline_rl.core.errors import DataError
from offline_rl.data import column_names, objects
from offline_rl.data.formats import arrow, values
from offline_rl.data.formats.fragments import BadRows, Fragment
from offline_rl.data.formats.records import column_of
from offline_rl.data.read_options import Place, Reading

_NUMERIC = ("obs", "new_obs", "actions", "rewards", "t", "action_logp")
_CODE = r"^(0[0-9]+|[0-9]{19,})$"  # as a number, 007 or a very long code would lose digits
_SPACED = r"[-+]?[0-9]{1,3}([ \u00a0\u202f'\u2019][0-9]{3})+([.,][0-9]+)?"
_GROUPED = {".": r"[-+]?[1-9][0-9]{0,2}(,[0-9]{3})+(\.[0-9]*)?", ",": r"[-+]?[1-9][0-9]{0,2}(\.[0-9]{3})+,[0-9]*"}
_NEEDS_APOSTROPHE = re.compile(r"[-=+@'\s\[({0-9.]|[A-Za-z_][\w.]*\(|(true|false|nan|inf|infinity)\s*$", re.IGNORECASE)
_WRAPPERS = r"array|tensor|u?int\d+|float\d+"
_WORDS = {"true": True, "false": False, "null": None, "nan": math.nan, "inf": math.inf, "infinity": math.inf}


def matches(cells: pa.ChunkedArray, pattern: str) -> np.ndarray:
    return arrow.from_array(pc.match_substring_regex(cells, pattern))


class CellParser:
    def __init__(self, titles: list[str], place: Place, reading: Reading) -> None:
        self.titles = ["" if re.fullmatch(r"Unnamed: \d+", title) else title for title in titles]
        if repeated := [title for title, count in collections.Counter(self.titles).items() if title and count > 1]:
            raise DataError(f"{place.unit} {place.number} names the column '{repeated[0]}' twice. Rename one")
        self.roles = column_names.roles(filter(None, self.titles), reading.options.columns)
        self.place, self.reading, self.decimal_mark = place, reading, ""

    def fragments(self, table: pa.Table, lines: np.ndarray) -> Iterator[Fragment]:
        """The rows that can be read, if any. The others are reported."""
        columns = {title or f"column_{i}": table[i] for i, title in enumerate(self.titles) if title or i}
        self.decimal_mark = self.decimal_mark or _decimal_mark(
            [cells for name, cells in columns.items() if self.roles.get(name) in _NUMERIC]
        )
        try:  # an unnamed first column is pandas' index
            kept = (name for name, cells in columns.items() if name in self.roles or matches(cells, "(?s).").any())
            if len(lines):
                batch = Batch({name: self._column(columns[name], name) for name in kept})
                yield Fragment(batch, self.place._replace(number=int(lines[0])), lines)
        except BadRows as bad:
            for row, message in bad.messages.items():
                self.reading.damage(self.place._replace(number=int(lines[row])), message)
            sound = np.delete(np.arange(len(lines)), list(bad.messages))
            yield from self.fragments(table.take(sound), lines[sound])

    def _column(self, column: pa.ChunkedArray, name: str) -> Tree:
        role = self.roles.get(name)
        if (role in _NUMERIC or not matches(column, _CODE).any()) and not matches(column, "^0[xX]").any():
            for kind in (pa.int64(), pa.float64()) if role != "eps_id" else (pa.int64(),):
                with contextlib.suppress(pa.ArrowInvalid):
                    swapped = pc.replace_substring(pc.replace_substring(column, ".", "?"), ",", ".")
                    return arrow.from_array((swapped if self.decimal_mark == "," else column).cast(kind))
        cells = column.to_pylist()
        if role == "eps_id":
            return column_of([_id(cell.strip()) for cell in cells])
        if role in ("terminateds", "truncateds", "dones", "episode_starts"):
            return object_column([re.sub(r"[.,]0+$|[\[\]]", "", cell.strip()) for cell in cells])
        if role in column_names.VECTORS and values.categories(words := object_column([_text(x) for x in cells])):
            return words
        if role in _NUMERIC:
            for row in np.flatnonzero(matches(column, r"(?s)\[.*\.\.\."))[:1]:
                raise BadRows({row: f"{name} was shortened with '...' and has lost numbers. Save arrays as lists"})
            doubt = "a number, or is one whose comma could mark either decimals or thousands"
            expected = f"a number (this file's decimal mark is '{self.decimal_mark}')" if self.decimal_mark else doubt
            return column_of(values.each(self._value, cells, name, expected))
        if any(cells) and not matches(column, _CODE).any():  # an extra is text, unless every filled cell is more
            with contextlib.suppress(ValueError, TypeError, LookupError):
                return column_of([objects.decode(self._value(cell)) if cell.strip() else None for cell in cells])
        return object_column([_text(cell) for cell in cells])

    def _value(self, cell: str) -> Any:
        cell, mark = cell.strip(), self.decimal_mark
        cell = re.sub(rf"^\(([0-9]+([.{mark}][0-9]+)?)\)$", r"-\1", cell)  # an accountant's negative
        if re.match(r"[\[({]|[A-Za-z_][\w.]*\(", cell):
            return parse_printed(cell, self.reading.limits.depth)
        if cell.lower() in ("true", "false"):
            return cell.lower() == "true"
        cell = cell.removeprefix("'").replace("\u2212", "-")
        if re.fullmatch(_SPACED, cell):
            cell = re.sub(r"[^-0-9.,]", "", cell)
        elif mark and re.fullmatch(_GROUPED[mark], cell):
            cell = re.sub(f"[^-0-9{mark}]", "", cell)
        if "_" in cell or not cell.isascii() or (mark == "," and "." in cell):
            raise ValueError
        return int(cell) if re.fullmatch(r"[-+]?[0-9]{1,18}", cell) else float(cell.replace(mark or ".", "."))


def _decimal_mark(columns: list[pa.ChunkedArray]) -> str:
    """As the first number shows it that can be read in one way only."""
    for cells in columns:
        decimal = matches(cells, "^\\s*[-+\u2212]?([0-9,]*\\.|[0-9.]*,)[0-9]+([eE][-+]?[0-9]+)?\\s*$")
        grouped = matches(cells, r"^\s*[-+]?[1-9][0-9]{0,2}((,[0-9]{3})+|(\.[0-9]{3})+)\s*$")
        for row in np.flatnonzero(decimal & ~grouped)[:1]:
            return max(".,", key=cells[row].as_py().rfind)
    return ""


def _id(cell: str) -> Any:
    if re.fullmatch(r"[0-9]([.,][0-9]+)?E\+[0-9]+", cell):
        return math.nan  # a spreadsheet has rounded it, and different episodes may now share it
    whole = re.sub(r"[.,]0+$", "", cell)
    return int(whole) if re.fullmatch(r"0|-?[1-9][0-9]{0,18}", whole) else _text(cell)


def _text(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and escaped(cell[1:]) == cell else cell


def escaped(text: str) -> str:
    """Text as a cell that no spreadsheet runs as a formula, and that this parser takes for no number or structure."""
    return f"'{text}" if _NEEDS_APOSTROPHE.match(text) else text


def parse_printed(cell: str, max_depth: int) -> Any:
    """JSON, or what Python, NumPy or torch print for lists, tuples, dicts and arrays."""
    if "[" * (max_depth + 1) in cell:
        raise ValueError
    with contextlib.suppress(ValueError, RecursionError):
        return objects.parse_json(cell)
    gaps = r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|;|(?<=[\w.\])])\s+(?=[-+\w.\[(])"""  # NumPy prints no commas
    try:
        return _literal(ast.parse(re.sub(gaps, lambda found: found[1] or ",", cell), mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError, LookupError):
        raise ValueError from None


def _literal(node: ast.AST | None) -> Any:
    match node:
        case ast.Constant(value=int() | float() | str() | None as value):
            return value
        case ast.List(items) | ast.Tuple(items):
            return [_literal(item) for item in items]
        case ast.Dict(keys, members):
            return dict(zip(map(_literal, keys), map(_literal, members)))
        case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
            return -_literal(operand) if isinstance(sign, ast.USub) else +_literal(operand)
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name), [content]) if re.fullmatch(_WRAPPERS, name):
            return _literal(content)
        case ast.Name(word) | ast.Attribute(attr=word):
            return _WORDS[word.lower().rstrip("_")]
    raise ValueError
