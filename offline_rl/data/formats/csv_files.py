"""CSV as programs, people and spreadsheets save it."""

import contextlib
import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from offline_rl.core.errors import DataError
from offline_rl.data import column_names
from offline_rl.data.formats import text
from offline_rl.data.formats.csv_cells import CellParser
from offline_rl.data.formats.fragments import BadRows, Fragment
from offline_rl.data.formats.source import Source
from offline_rl.data.read_options import Place, Reading

_DELIMITERS = (",", ";", "\t", "|", " ")
_LINES_ABOVE_HEADER = 100
_CELLS_PER_FRAGMENT = 200_000


class _Header(NamedTuple):
    line: int
    delimiter: str
    cells: list[str]


def has_header(beginning: str, reading: Reading) -> bool:
    lines = beginning.splitlines()[:_LINES_ABOVE_HEADER]
    found = _find_header(lines, reading)
    return found is not None and _score(found.cells, reading) >= 100 and found.delimiter != " "


def read(source: Source, reading: Reading) -> Iterator[Fragment]:
    csv.field_size_limit(max(csv.field_size_limit(), min(reading.limits.line_bytes, 2**31 - 1)))
    lines = ((number, text.decoded(line)) for number, line in text.lines(source, reading.limits))
    top = list(itertools.islice(lines, _LINES_ABOVE_HEADER))
    header = _find_header([line for _, line in top], reading)
    if header is None:
        raise DataError("its format is not recognised. A CSV file needs a row of column names")
    titles = ["" if re.fullmatch(r"Unnamed: \d+", cell) else cell for cell in header.cells]
    if repeated := [title for title in titles if title and titles.count(title) > 1]:
        raise DataError(f"line {header.line} names the column '{repeated[0]}' twice. Rename one")
    roles = column_names.roles(filter(None, titles), reading.options.columns)
    parser = CellParser(roles, reading.limits)
    rows = _rows(itertools.chain(top[header.line :], lines), header, source.name, reading)
    while block := _take(rows, reading.part_bytes // 16):
        while block:
            numbers, cells = zip(*block)
            try:
                batch = parser.batch(titles, cells)
            except BadRows as bad:
                for row, message in bad.messages.items():
                    reading.damage(Place(source.name, "line", numbers[row]), message)
                block = [entry for row, entry in enumerate(block) if row not in bad.messages]
            else:
                yield Fragment(batch, Place(source.name, "line", numbers[0]), np.array(numbers))
                break


def _take(rows: Iterator[tuple[int, list[str]]], characters: int) -> list[tuple[int, list[str]]]:
    block, cells = [], 0
    for entry in rows:
        block.append(entry)
        cells, characters = cells + len(entry[1]), characters - sum(map(len, entry[1]))
        if cells >= _CELLS_PER_FRAGMENT or characters < 0:
            break
    return block


def _rows(
    lines: Iterable[tuple[int, str]], header: _Header, file: str, reading: Reading
) -> Iterator[tuple[int, list[str]]]:
    """Rows as wide as the header, each with the line on which it starts."""
    numbers: list[int] = []  # of the lines that the current row spans

    def counted() -> Iterator[str]:
        for number, line in lines:
            numbers.append(number)
            yield line

    reader = _reader(counted(), header.delimiter)
    width, named = len(header.cells), len(list(itertools.dropwhile(lambda cell: not cell, reversed(header.cells))))
    while True:
        numbers.clear()
        try:
            row, number = next(reader), numbers[0]
        except StopIteration:
            return
        except csv.Error as error:
            return reading.damage(Place(file, "line", numbers[0]), f"it is not valid CSV ({error})")
        if not any(map(str.strip, row)) or (row[0].startswith("#") and len(row) != width):
            continue
        if row[-1].strip() == header.cells[-1] and _cleaned(row) == header.cells:  # files joined end to end
            continue
        if len(row) != width:
            if len(row) < named or any(map(str.strip, row[width:])):
                reading.damage(
                    Place(file, "line", number), f"the row is ragged: it has {len(row)} cells, and the header {width}"
                )
                continue
            row = (row + [""] * width)[:width]
        yield number, row


def _reader(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    lines = lines if delimiter != " " else (line.strip() + "\n" for line in lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _cleaned(cells: list[str]) -> list[str]:
    first, *others = (cell.strip().strip("\ufeff\u200b").removeprefix("'") for cell in cells or [""])
    return [first.removeprefix("#").strip() or first, *others]  # numpy.savetxt makes its header a comment


def _find_header(lines: list[str], reading: Reading) -> _Header | None:
    """The first of the lines and delimiters that name the most of our columns; failing that, the widest."""

    def rank(header: _Header) -> tuple[bool, bool, int, int]:
        score = _score(header.cells, reading)
        return score >= 100, header.delimiter != " ", score, len(header.cells)

    best = max(_possible_headers(lines), key=rank, default=None)
    return best if best and any(rank(best)[:2]) else None


def _possible_headers(lines: list[str]) -> Iterator[_Header]:
    for (number, line), delimiter in itertools.product(enumerate(lines, 1), _DELIMITERS):
        if delimiter in line and re.search(r"[^\W\d]{2}|^\W*[^\W\d]", line[:10_000]) and len(line) < 2**22:
            with contextlib.suppress(csv.Error):
                cells = _cleaned(next(_reader([line.removeprefix("# ")], delimiter)))
                if not any(re.fullmatch(r"-?\d*[.,]\d+|\[.*", cell) for cell in cells):
                    yield _Header(number, delimiter, cells)


def _score(cells: list[str], reading: Reading) -> int:
    """How many of our columns the cells name, and 100 more if they include observations and actions."""
    try:
        recipes = column_names.recipes(cells, reading.options.columns)
    except DataError:
        return 0
    found = recipes.keys() & column_names.ALIASES
    return len(found) + 100 * ({"obs", "actions"} <= found)
