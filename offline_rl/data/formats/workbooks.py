"""Excel and OpenDocument workbooks. Each sheet is read as the CSV that it would be saved as."""

import csv
import dataclasses
import datetime
import functools
import io
import re
import zipfile
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from offline_rl.core.errors import DataError
from offline_rl.data.checks.tables import MERGED_OUTCOMES, SHEET_LEFT_OUT, UNCOMPUTED_FORMULAS
from offline_rl.data.decoding.cells import numerals
from offline_rl.data.decoding.fragments import Fragment
from offline_rl.data.decoding.rows import workbook_xml
from offline_rl.data.decoding.rows.csv_cells import CellParser, holds_data
from offline_rl.data.decoding.source import ZIP, Source
from offline_rl.data.formats import csv_files
from offline_rl.data.formats.base import Format
from offline_rl.data.read_options import Limits
from offline_rl.data.read_state import Place, Reading
from offline_rl.data.schema import column_names

_OUTCOMES = ("rewards", "terminateds", "truncateds", "dones", "episode_starts")


@dataclasses.dataclass
class _Sheet:
    text: str
    mark: str
    """The decimal mark of the numbers that were typed as text. True numbers show none."""
    first_row: list[str]
    merged: list[tuple[int, int]]
    """The first row and the column of the cells that span several rows."""
    uncomputed: set[int]
    """The columns with formulas that have no value."""


def _is_workbook(source: Source, reading: Reading) -> bool:
    if not re.match(ZIP, source.first_bytes):
        return source.first_bytes.startswith(b"\xd0\xcf\x11\xe0")  # Office's older container
    with source.open_seekable(reading.limits) as file, zipfile.ZipFile(file) as archive:
        if "mimetype" in archive.namelist():
            return b"opendocument.spreadsheet" in archive.open("mimetype").read(100)
        return any(name.startswith("xl/workbook.") for name in archive.namelist())


def read(source: Source, reading: Reading) -> Iterator[Fragment]:
    sheets = _sheets(source.read(reading.limits), reading.limits)
    wanted = [name for name, sheet in sheets.items() if csv_files.has_header(sheet.text[: 2**20], reading)]
    if (wanted or source.found_by_search) and (others := [name for name in sheets if name not in wanted]):
        for name in (name for name in others if wanted and _continues(sheets[name], sheets[wanted[0]], reading)):
            reading.refuse(SHEET_LEFT_OUT, Place(source.name), sheet=name, other=wanted[0])
        message = f"these sheets name no observations and actions, and are skipped: {', '.join(others)}"
        reading.note(Place(source.name), f"sheets of {source.name}", message)
    elif not wanted and sheets:  # reading the largest explains what is missing
        wanted = [max(sheets, key=lambda name: len(sheets[name].text))]
    as_written = dataclasses.replace(source, local=None, found_by_search=False)
    for name in wanted:
        title = f"{source.name}, sheet '{name}'" if len(sheets) > 1 else source.name
        _check_columns(sheet := sheets[name], Place(title, "row"), reading)
        opener = functools.partial(io.BytesIO, sheet.text.encode("utf-8-sig"))  # the mark outranks --encoding
        yield from csv_files.read(dataclasses.replace(as_written, name=title, open=opener), reading, "row", sheet.mark)


def _continues(sheet: _Sheet, first: _Sheet, reading: Reading) -> bool:
    header = csv_files.find_header(first.text[: 2**20], reading)
    titles, cells = set(filter(None, header.titles if header else ())), sheet.first_row
    is_data = len(cells) == len(titles) and 2 * sum(map(holds_data, cells)) > len(cells)
    return is_data or 2 * len(titles.intersection(cells)) > len(titles)


def _check_columns(sheet: _Sheet, place: Place, reading: Reading) -> None:
    if not (sheet.merged or sheet.uncomputed) or not (header := csv_files.find_header(sheet.text[: 2**20], reading)):
        return
    roles = CellParser(header.titles, place._replace(number=header.line), reading).roles
    used = {i: title for i, title in enumerate(header.titles) if roles.get(title) in (*column_names.ALIASES, "time")}
    for column in sorted(sheet.uncomputed & used.keys()):
        reading.refuse(UNCOMPUTED_FORMULAS, Place(place.file), column=used[column])
    for row, column in sheet.merged:
        if row >= header.line and column in used and roles[used[column]] in _OUTCOMES:
            reading.refuse(MERGED_OUTCOMES, place._replace(number=row + 1), column=used[column])


def _sheets(content: bytes, limits: Limits) -> dict[str, _Sheet]:
    import python_calamine

    content_marked = workbook_xml.with_uncomputed_marked(content, limits) if content.startswith(b"PK") else None
    try:
        book = python_calamine.load_workbook(io.BytesIO(content))
        marked = content_marked and python_calamine.load_workbook(io.BytesIO(content_marked))
        sheets = {name: _sheet(name, book, marked) for name in book.sheet_names}
    except python_calamine.CalamineError as error:
        raise DataError(f"it is a damaged or locked workbook ({error}). Save it again, without a password") from None
    return {name: sheet for name, sheet in sheets.items() if sheet.text.strip()}


def _sheet(name: str, book: Any, marked: Any) -> _Sheet:
    sheet = book.get_sheet_by_name(name)
    rows, merged = sheet.to_python(False), []
    for (top, column), (bottom, _) in sheet.merged_cell_ranges or ():
        if top < bottom and top < len(rows) and column < len(rows[top]):
            merged.append((top, column))
            for row in rows[top + 1 : bottom + 1]:
                row[column] = rows[top][column]
    texts = (cell for row in rows for cell in row if isinstance(cell, str))
    typed = [cell for cell in texts if re.fullmatch(r"\W*[0-9.,]*[.,][0-9]+\s*", cell)]
    mark = numerals.decimal_mark([pa.array(typed, pa.string())]) if typed else ""
    text = io.StringIO()
    csv.writer(text, delimiter="\t", lineterminator="\n").writerows([_as_text(x, mark) for x in row] for row in rows)
    first = next((cells for row in rows if (cells := [_as_text(cell, mark) for cell in row if cell != ""])), [])
    marked_rows = marked.get_sheet_by_name(name).to_python(False) if marked else []
    uncomputed = {i for row in marked_rows for i, cell in enumerate(row) if cell == workbook_xml.UNCOMPUTED}
    return _Sheet(text.getvalue(), mark, first, merged, uncomputed)


def _as_text(cell: Any, mark: str) -> str:
    if isinstance(cell, datetime.timedelta):
        cell = cell.total_seconds()
    if isinstance(cell, float):
        return str(int(cell)) if cell.is_integer() and abs(cell) < 2**53 else repr(cell).replace(".", mark or ".")
    return " ".join(str(cell).split())


FORMAT = Format("workbook", read, (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), known_by=_is_workbook)
