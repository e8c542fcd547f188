"""From the text of CSV cells to columns. No cell is ever evaluated as code."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from offline_rl.core.batch import Batch, Tree, object_column
from offline_rl.data import objects
from offline_rl.data.formats import values
from offline_rl.data.formats.fragments import BadRows
from offline_rl.data.formats.records import column_of
from offline_rl.data.read_options import Limits

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n", "'")
"""Text that starts with one of these is written after an apostrophe, so that no spreadsheet runs it."""

_NUMERIC = ("obs", "new_obs", "actions", "rewards", "t", "action_logp")
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_DECIMAL_COMMA = re.compile(r"[-+\u2212]?[0-9.]*,[0-9]+([eE][-+]?[0-9]+)?")
_DECIMAL_POINT = re.compile(r"[-+\u2212]?[0-9,]*\.[0-9]+([eE][-+]?[0-9]+)?")
_GROUPED = {mark: re.compile(rf"[-+]?[1-9][0-9]{{0,2}}({re.escape(mark)}[0-9]{{3}})+") for mark in ",."}
_LOOKS_TYPED = re.compile(r"\s*([\[({0-9.]|[A-Za-z_][\w.]*\(|(true|false|nan|inf|infinity)\s*$)|\s", re.IGNORECASE)
_PRINTED = re.compile(
    r"""(?P<text>'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
    r"|(?P<noise>,\s*(?:dtype|device|shape|grad_fn)=(?:\([^()]*\)|[^,()]+))"
    r"|(?P<call>[A-Za-z_][\w.]*\()"
    r"|(?P<mark>[\[\](){}:,;])"
    r"""|(?P<word>[^\s\[\](){}:,;'"]+)"""
)
_WORDS = {"True": True, "False": False, "None": None, "true": True, "false": False, "null": None}
_WORDS |= {"np.True_": True, "np.False_": False}
_CLOSING = {"[": "]", "(": ")", "{": "}"}


class CellParser:
    def __init__(self, roles: dict[str, str], limits: Limits) -> None:
        self.roles, self.limits = roles, limits
        self.decimal_mark: str | None = None

    def batch(self, titles: list[str], rows: Iterable[list[str]]) -> Batch:
        columns, batch = list(zip(*rows)), Batch()
        self._look_at(cells for title, cells in zip(titles, columns) if self.roles.get(title) in _NUMERIC)
        for index, (title, cells) in enumerate(zip(titles, columns)):
            if title or (index and any(cells)):  # an unnamed first column is pandas' index
                batch[title or f"column_{index}"] = self._column(cells, title, self.roles.get(title))
        return batch

    def _look_at(self, columns: Iterable[Sequence[str]]) -> None:
        """Settle the decimal mark by the first number that can be read in one way only."""
        for cell in () if self.decimal_mark else (cell.strip() for column in columns for cell in column):
            for mark, pattern in ((".", _DECIMAL_POINT), (",", _DECIMAL_COMMA)):
                if pattern.fullmatch(cell) and not _GROUPED[mark].fullmatch(cell):
                    self.decimal_mark = mark
                    return

    def _column(self, cells: Sequence[str], name: str, role: str | None) -> Tree:
        if role == "eps_id":
            return column_of([self._id(cell.strip()) for cell in cells])
        if (plain := self._plain_numbers(cells)) is not None and (role in _NUMERIC or _keeps_its_digits(cells)):
            return plain
        if role in _NUMERIC:
            for row, cell in enumerate(cells):
                if "..." in cell and "[" in cell:
                    raise BadRows({row: f"{name} was shortened with '...' and has lost numbers. Save arrays as lists"})
            return column_of(values.each(self._value, cells, name, self._expected_number()))
        if role in ("terminateds", "truncateds", "dones", "episode_starts"):
            return object_column([re.sub(r"[.,]0+$|[\[\]]", "", cell.strip()) for cell in cells])
        return self._extra(cells)

    def _expected_number(self) -> str:
        if self.decimal_mark:
            return f"a number (this file's decimal mark is '{self.decimal_mark}')"
        return "a number, or is one whose comma could mark either decimals or thousands"

    def _plain_numbers(self, cells: Sequence[str]) -> np.ndarray | None:
        joined = "".join(cells)
        if "_" in joined or (self.decimal_mark == "," and "." in joined) or not joined.isascii():
            return None
        if self.decimal_mark == ",":
            cells = [cell.replace(",", ".") for cell in cells]
        for kind in (int, float):
            try:
                return np.array(list(map(kind, cells)), kind)
            except (ValueError, OverflowError):
                pass
        return None

    def _id(self, cell: str) -> Any:
        if re.fullmatch(r"[0-9]([.,][0-9]+)?E\+[0-9]+", cell):
            return float("nan")  # a spreadsheet has rounded it, and different episodes may now share it
        whole = re.sub(r"[.,]0+$", "", cell)
        return int(whole) if re.fullmatch(r"0|-?[1-9][0-9]{0,18}", whole) else _text(cell)

    def _extra(self, cells: Sequence[str]) -> Tree:
        """Numbers, flags or structures if every filled cell is one, and otherwise the text as it stands."""
        if _keeps_its_digits(cells) and any(cells):
            try:
                parsed = [self._value(cell) if cell.strip() else None for cell in cells]
                return column_of([objects.decode(value) for value in parsed])
            except (ValueError, TypeError, LookupError):
                pass
        return object_column([_text(cell) for cell in cells])

    def _value(self, cell: str) -> Any:
        cell = cell.strip()
        if re.fullmatch(r"\([0-9]+(\.[0-9]+)?\)", cell) or (
            self.decimal_mark == "," and re.fullmatch(r"\([0-9]+,[0-9]+\)", cell)
        ):
            return -self._number(cell[1:-1])  # an accountant's negative
        if re.match(r"[\[({]|[A-Za-z_][\w.]*\(", cell):
            return parse_printed(cell, self.limits.depth)
        if cell.lower() in ("true", "false"):
            return cell.lower() == "true"
        return self._number(cell)

    def _number(self, cell: str) -> int | float:
        cell = cell.removeprefix("'").replace("\u2212", "-")
        if re.fullmatch(r"[-+]?[0-9]{1,3}([ \u00a0\u202f'\u2019][0-9]{3})+([.,][0-9]+)?", cell):
            cell = re.sub(r"[ \u00a0\u202f'\u2019]", "", cell)
        if self.decimal_mark:
            grouping = "." if self.decimal_mark == "," else ","
            whole, mark, decimals = cell.partition(self.decimal_mark)
            if grouping in cell and not (_GROUPED[grouping].fullmatch(whole) and (mark or grouping == ",")):
                raise ValueError
            cell = whole.replace(grouping, "") + (f".{decimals}" if mark else "")
        return _number(cell)


def _number(word: str) -> int | float:
    if "_" in word or not word.isascii():
        raise ValueError
    return int(word) if re.fullmatch(r"[-+]?[0-9]{1,18}", word) else float(word)


def _keeps_its_digits(cells: Sequence[str]) -> bool:
    """Whether reading as numbers would lose nothing, as it would with 007 or a very long code."""
    return not any(cell.isdigit() and not _INTEGER.fullmatch(cell) for cell in cells)


def _text(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and escaped(cell[1:]) == cell else cell


def escaped(text: str) -> str:
    """Text as a cell that stays text, for spreadsheets and for this parser."""
    return f"'{text}" if text.lstrip(" ").startswith(FORMULA_STARTS) or _LOOKS_TYPED.match(text) else text


def parse_printed(cell: str, max_depth: int) -> Any:
    """JSON, or what Python, NumPy or torch print for lists, tuples, dicts and arrays."""
    if cell.count("[") + cell.count("{") <= max_depth or "[" * max_depth not in cell:
        try:
            return objects.parse_json(cell)
        except (ValueError, RecursionError):
            pass
    stack: list[tuple[str, list[Any]]] = [("", [])]
    position = 0
    for token in _PRINTED.finditer(cell):
        if cell[position : token.start()].strip():
            raise ValueError
        kind, word, position = token.lastgroup, token[0], token.end()
        if kind == "text":
            stack[-1][1].append(json.loads(word) if word[0] == '"' else word[1:-1].replace("\\'", "'"))
        elif kind == "word":
            stack[-1][1].append(_WORDS[word] if word in _WORDS else _number(word))
        elif kind == "call" or word in _CLOSING:
            if len(stack) > max_depth or (
                kind == "call" and not re.fullmatch(r"((np|numpy|torch)\.)?(array|tensor|u?int\d+|float\d+)\(", word)
            ):
                raise ValueError
            stack.append((word, []))
        elif word in ")]}":
            opening, items = stack.pop()
            if not stack or _CLOSING[opening[-1]] != word:
                raise ValueError
            if opening == "{":
                stack[-1][1].append(dict(zip(items[::2], items[1::2], strict=True)))
            else:
                stack[-1][1].extend(items[:1] if len(opening) > 1 else [items])
    if len(stack) > 1 or len(stack[0][1]) != 1 or cell[position:].strip():
        raise ValueError
    return stack[0][1][0]
