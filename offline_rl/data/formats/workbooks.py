"""Excel workbooks. Each sheet is read as the CSV that it would be saved as."""

import csv
import datetime
import functools
import io
import re
import zipfile
from collections.abc import Iterator
from typing import Any

from offline_rl.core.errors import DataError
from offline_rl.data.formats import csv_files
from offline_rl.data.formats.fragments import Fragment
from offline_rl.data.formats.source import Source
from offline_rl.data.read_options import Limits, Place, Reading

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls")
_BYTES_PER_CELL = 32  # in the library's grid, which also holds every empty cell between the filled ones


def is_zipped_workbook(source: Source, limits: Limits) -> bool:
    with source.open_seekable(limits) as file, zipfile.ZipFile(file) as archive:
        return any(name.startswith("xl/workbook.") for name in archive.namelist())


def read(source: Source, reading: Reading) -> Iterator[Fragment]:
    sheets = _sheets(source, reading)
    wanted = [name for name, text in sheets.items() if csv_files.has_header(text[: 2**20], reading)]
    if (wanted or source.found_by_search) and (others := [name for name in sheets if name not in wanted]):
        message = f"these sheets name no observations and actions, and are skipped: {', '.join(others)}"
        reading.note(Place(source.name), f"sheets of {source.name}", message)
    elif not wanted and sheets:  # reading the largest explains what is missing
        wanted = [max(sheets, key=lambda name: len(sheets[name]))]
    for name in wanted:
        title, text = f"{source.name}, sheet '{name}'" if len(sheets) > 1 else source.name, sheets[name].encode()
        yield from csv_files.read(Source(title, functools.partial(io.BytesIO, text), len(text)), reading, "row")


def _sheets(source: Source, reading: Reading) -> dict[str, str]:
    import python_calamine

    content = source.read(reading.limits)
    if content.startswith(b"PK"):
        _check_size(content, reading.limits)
    try:
        book = python_calamine.load_workbook(io.BytesIO(content))
        sheets = {name: _as_csv(book.get_sheet_by_name(name).to_python(False)) for name in book.sheet_names}
    except python_calamine.CalamineError as error:
        raise DataError(f"it is a damaged or locked workbook ({error}). Save it again, without a password") from None
    return {name: text for name, text in sheets.items() if text.strip()}


def _check_size(content: bytes, limits: Limits) -> None:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        limits.check("unpacked_bytes", sum(member.file_size for member in archive.infolist()), "its unpacked size")
        for name in (name for name in archive.namelist() if re.search(r"worksheets/[^/]+\.xml$", name)):
            xml = archive.read(name)
            rows = max(map(int, re.findall(rb"""row [^>]*?\br=["']([0-9]+)""", xml)), default=0)
            letters = max(
                set(re.findall(rb""" r=["']([A-Z]+)[0-9]+["'][^>/]*>""", xml)), key=lambda x: (len(x), x), default=b""
            )
            columns = sum((letter - 64) * 26**place for place, letter in enumerate(reversed(letters)))
            limits.check(
                "unpacked_bytes", _BYTES_PER_CELL * rows * columns, f"a sheet of {rows:,} by {columns:,} cells"
            )


def _as_csv(rows: list[list[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text, delimiter="\t", lineterminator="\n").writerows(map(_as_text, row) for row in rows)
    return text.getvalue()


def _as_text(cell: Any) -> str:
    if isinstance(cell, float):
        return str(int(cell)) if cell.is_integer() and abs(cell) < 2**53 else repr(cell)
    return str(cell.total_seconds()) if isinstance(cell, datetime.timedelta) else " ".join(str(cell).split())
