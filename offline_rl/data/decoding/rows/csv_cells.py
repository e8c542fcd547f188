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

from offline_rl.core.batch import Batch, Tree
from offline_rl.core.errors import DataError
from offline_rl.data.decoding import arrow
from offline_rl.data.decoding.cells import numerals, values
from offline_rl.data.decoding.cells.numerals import is_filled, matches
from offline_rl.data.decoding.fragments import BadRows, Fragment
from offline_rl.data.decoding.rows.records import column_of
from offline_rl.data.decoding.rows.tables import clock_columns
from offline_rl.data.read_state import Place, Reading
from offline_rl.data.schema import column_names, objects
from offline_rl.data.schema.formula import Formula

_NUMERIC = ("obs", "new_obs", "actions", "rewards", "t", "action_logp")
_CODE = r"^(0[0-9]+|[0-9]{19,})$"  # as a number, 007 or a very long code would lose digits
_DATA = re.compile(r"[^a-df-z%°]*[0-9][^a-df-z%°]*|.*[0-9][:.][0-9].*", re.IGNORECASE)  # m3/h is no such cell
_NUMBER_OF_UNKNOWN_MARK = "a number, or is one whose comma could mark either decimals or thousands"
_ROWS_OF_UNITS = 3
_WRAPPERS = r"array|tensor|u?int\d+|float\d+"
_WORDS = {"true": True, "false": False, "null": None, "nan": math.nan, "inf": math.inf, "infinity": math.inf}
_NEEDS_APOSTROPHE = re.compile(r"[-=+@'\s\[({0-9.]|[A-Za-z_][\w.]*\(|(true|false|nan|inf|infinity)\s*$", re.IGNORECASE)


class CellParser:
    def __init__(self, titles: list[str], place: Place, reading: Reading, mark: str | None = None) -> None:
        self.titles = ["" if re.fullmatch(r"Unnamed: \d+", title) else title for title in titles]
        if repeated := [title for title, count in collections.Counter(self.titles).items() if title and count > 1]:
            raise DataError(f"{place.unit} {place.number} names the column '{repeated[0]}' twice. Rename one")
        self.roles = column_names.roles(filter(None, self.titles), reading.options.columns)
        if reading.options.reward:  # of a formula's columns, only those that the file has
            wanted = set(map(column_names.simplified, Formula(reading.options.reward).names))
            for title in self.roles:
                if column_names.simplified(title) in wanted and self.roles[title] not in column_names.ALIASES:
                    self.roles[title] = "obs"
        self.roles |= dict.fromkeys(clock_columns(list(self.roles), reading), "time")
        self.place, self.reading, self.is_at_top = place, reading, True
        self.decimal_mark, self.seeks_mark = mark or "", mark is None

    def fragments(self, table: pa.Table, lines: np.ndarray) -> Iterator[Fragment]:
        """The rows that can be read, if any. The others are reported."""
        if self.is_at_top:
            units, self.is_at_top = _rows_of_units(table), False
            table, lines = table.slice(units), lines[units:]
            self.reading.changes.add("rows of units or remarks skipped under the header", units)
        if not len(lines):
            return
        # An unnamed first column is pandas' index.
        columns = {title or f"column_{i}": table[i] for i, title in enumerate(self.titles) if title or i}
        columns = {name: cells for name, cells in columns.items() if name in self.roles or is_filled(cells).any()}
        columns = self._with_blank_outcomes_as_nan(columns)
        numeric = (cells for name, cells in columns.items() if self.roles.get(name) in _NUMERIC)
        if self.seeks_mark and not self.decimal_mark:
            self.decimal_mark = numerals.decimal_mark(numeric)
        try:
            batch = Batch({name: self._column(cells, name) for name, cells in columns.items()})
        except BadRows as bad:
            for row, message in bad.messages.items():
                self.reading.damage(self.place._replace(number=int(lines[row])), message)
            sound = ~np.isin(np.arange(len(lines)), list(bad.messages))
            yield from self.fragments(numerals.chosen(table, sound), lines[sound])
        else:
            yield Fragment(batch, self.place._replace(number=int(lines[0])), lines)

    def _with_blank_outcomes_as_nan(self, columns: dict[str, pa.ChunkedArray]) -> dict[str, pa.ChunkedArray]:
        """A row without an action or a reward may be an episode's first or last, which only its neighbours show."""
        filled = {name: is_filled(x) for name, x in columns.items() if self.roles.get(name) in ("actions", "rewards")}
        has_action = np.any([x for name, x in filled.items() if self.roles[name] == "actions"], axis=0)
        kept = {name: x | has_action if self.roles[name] == "actions" else x for name, x in filled.items()}
        if self.reading.options.takes_whole_files:
            kept = {name: x for name, x in kept.items() if self.roles[name] == "rewards"}
        return columns | {name: pc.if_else(x, columns[name], "nan") for name, x in kept.items() if not x.all()}

    def _column(self, cells: pa.ChunkedArray, name: str) -> Tree:
        role = self.roles.get(name)
        if role == "time":
            return cells
        is_plain, plain = numerals.plain_numbers(cells, self.decimal_mark)
        is_code = role not in _NUMERIC and is_plain.any() and matches(cells, _CODE).any()
        if is_plain.all() and not is_code and (role != "eps_id" or plain.dtype.kind == "i"):
            return plain
        if role == "eps_id":
            return column_of(numerals.converted(cells, _id).tolist())
        if role in column_names.FLAGS:
            return numerals.converted(cells, lambda cell: re.sub(r"[.,]0+$|[\[\]]", "", cell.strip()))
        if self.reading.options.missing != "refuse" and role in _NUMERIC:
            # A number with a point or a comma in the wrong place is not missing, and must not be dropped as if it were.
            has_marks = matches(numerals.chosen(cells, ~is_plain), r"^\s*[-+]?[0-9]+([.,][0-9]+)+\s*$")
            self._values(cells, np.flatnonzero(~is_plain)[has_marks], name)
        tolerant = self.reading.options.missing != "refuse" and not is_code
        if tolerant and np.count_nonzero(is_plain) > (0 if role in _NUMERIC else len(cells) / 2):
            return numerals.numbers_or_nan(cells, self.decimal_mark, (is_plain, plain))
        if role in _NUMERIC:
            return self._numeric(cells, name, may_be_text=role in column_names.VECTORS and not is_plain.any())
        if is_filled(cells).any() and not is_code:  # an extra is text, unless every filled cell is more
            with contextlib.suppress(ValueError, TypeError, LookupError):
                every = (cell.as_py().strip() for cell in cells)
                return column_of([objects.decode(self._value(cell)) if cell else None for cell in every])
        return numerals.converted(cells, _text)

    def _numeric(self, cells: pa.ChunkedArray, name: str, may_be_text: bool) -> Tree:
        if may_be_text:
            words = numerals.converted(cells, _text)
            if values.names_picture(words[0]) or values.categories(words):
                return words
        if self.reading.options.missing != "refuse":
            return column_of([self._value_or_none(cell) for cell in cells.to_pylist()])
        for row in np.flatnonzero(matches(cells, r"(?s)\[.*\.\.\."))[:1]:
            raise BadRows({row: f"{name} was shortened with '...' and has lost numbers. Save arrays as lists"})
        return column_of(self._values(cells, np.arange(len(cells)), name))

    def _values(self, cells: pa.ChunkedArray, rows: np.ndarray, name: str) -> list[Any]:
        known = f"a number (this file's decimal mark is '{self.decimal_mark}')"
        expected = known if self.decimal_mark else _NUMBER_OF_UNKNOWN_MARK
        return values.each(self._value, cells.take(arrow.wrap(rows)).to_pylist(), name, expected, rows.tolist())

    def _value(self, cell: str) -> Any:
        try:
            return numerals.number(cell, self.decimal_mark)
        except ValueError:
            if not re.match(r"\s*([\[({]|[A-Za-z_][\w.]*\()", cell):
                raise
        return _printed(cell.strip(), self.reading.limits.depth)

    def _value_or_none(self, cell: str) -> Any:
        with contextlib.suppress(ValueError, TypeError):
            return self._value(cell)


def _printed(cell: str, max_depth: int) -> Any:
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


def holds_data(cell: str) -> bool:
    """Whether it is a number or a time."""
    return bool(_DATA.fullmatch(cell))


def _rows_of_units(table: pa.Table) -> int:
    """How many rows at the top hold no number and no time, above one that does."""
    top = zip(*(cells[: _ROWS_OF_UNITS + 1].to_pylist() for cells in table.columns))
    return next((row for row, cells in enumerate(top) if any(map(holds_data, cells))), 0)


def _id(cell: str) -> Any:
    cell = cell.strip()
    if re.fullmatch(r"[0-9]([.,][0-9]+)?E\+[0-9]+", cell):
        return math.nan  # a spreadsheet has rounded it, and different episodes may now share it
    whole = re.sub(r"[.,]0+$", "", cell)
    return int(whole) if re.fullmatch(r"0|-?[1-9][0-9]{0,18}", whole) else _text(cell)


def _text(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and escaped(cell[1:]) == cell else cell


def escaped(text: str) -> str:
    """Text as a cell that no spreadsheet runs as a formula, and that this parser takes for no number or structure."""
    return f"'{text}" if _NEEDS_APOSTROPHE.match(text) else text
