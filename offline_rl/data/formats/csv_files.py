"""CSV as programs, people and spreadsheets save it. Arrow splits the rows, and every cell stays text until then."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from offline_rl.core.batch import Batch, named_leaves
from offline_rl.core.errors import DataError, warn
from offline_rl.core.names import Names
from offline_rl.data.checks.tables import ROW_NAMES
from offline_rl.data.decoding import arrow
from offline_rl.data.decoding.cells import numerals, text
from offline_rl.data.decoding.fragments import Fragment
from offline_rl.data.decoding.rows.csv_cells import CellParser, escaped, holds_data
from offline_rl.data.decoding.source import Source
from offline_rl.data.episode_set import EpisodeSet
from offline_rl.data.formats.base import Format
from offline_rl.data.formats.late_columns import LateColumns
from offline_rl.data.formats.limited import header_of, same_columns
from offline_rl.data.read_state import Place, Reading
from offline_rl.data.schema import column_names, objects

_LINES_ABOVE_HEADER = 100
_BYTES_PER_COLUMN = 4096  # of a block, each of which costs some time for every column
_CELLS_PER_BLOCK = 500_000  # in writing
_UNKNOWN = "its format is not recognised"
_LINE_END = r"\r\n?|\n"


class _Header(NamedTuple):
    names_steps: bool
    is_delimited: bool
    known_names: int
    filled: int
    delimiter: str
    line: int
    titles: list[str]

    @property
    def width(self) -> int:
        return len(self.titles)


def has_header(beginning: str, reading: Reading) -> bool:
    found = find_header(beginning, reading)
    return found is not None and found.names_steps and found.is_delimited


def read(source: Source, reading: Reading, unit: str = "line", mark: str | None = None) -> Iterator[Fragment]:
    """`mark` is the decimal mark, where the cells are not to be asked for it."""
    blocks = text.blocks(source, reading)
    header = find_header((first := next(blocks)).decode(), reading)
    lines = first.splitlines(keepends=True)[header.line if header else 0 :]
    top = [line.decode() for line in lines[:_LINES_ABOVE_HEADER] if line.strip()]
    if header is None or _is_like_its_rows(header, top):
        cause = "it has no header" if any(map(holds_data, re.split(r"[,;|\s]", "".join(top[:1])))) else _UNKNOWN
        raise DataError(f"{cause}. A CSV file needs a row of column names above its data")
    place = Place(source.name, unit, header.line)
    header = _with_row_names(header, top, place, reading)
    parser, line = CellParser(header.titles, place, reading, mark), header.line + 1
    for block in _whole_rows(itertools.chain([b"".join(lines)], blocks), header, reading):
        if block and not block.isspace():
            yield from parser.fragments(*_rows(block, header, Place(source.name, unit, line), reading))
        line += text.count_lines(block)


def _is_like_its_rows(header: _Header, top: list[str]) -> bool:
    """Whether a line that names none of our columns has numbers or times just where the next one has."""
    kinds = [list(map(holds_data, cells)) for cells in (header.titles, *(_split(x, header.delimiter) for x in top[:1]))]
    return not header.known_names and any(kinds[0]) and kinds[0] == kinds[-1]


def _with_row_names(header: _Header, top: list[str], place: Place, reading: Reading) -> _Header:
    """R writes no title above them."""
    rows = [_split(line, header.delimiter) for line in top[: 2 + 2**16 // header.width]]
    if len(rows) < 2 or any(len(row) != header.width + 1 for row in rows) or not all(row[-1] for row in rows[:2]):
        return header
    if len({row[0] for row in rows}) < len(rows):
        return header
    if not all(re.match(r'"[0-9]+"', line) for line in top) or all(line.count('"') > 2 * header.width for line in top):
        reading.refuse(ROW_NAMES, place)
    return header._replace(titles=["", *header.titles])


def _whole_rows(blocks: Iterator[bytes], header: _Header, reading: Reading) -> Iterator[bytes]:
    """Blocks that do not end inside a quoted cell. A quote in the middle of a cell is only text."""
    edge = re.escape(header.delimiter)
    opening = rf"(?:(?<![^\r\n{edge}])|(?<={edge} ))"
    rows = re.compile(rf'(?:(?:[^"\r\n]++|{opening}"[^"]*+(?:""[^"]*+)*+"|(?!{opening})")*+[\r\n])*+'.encode())
    held, size = b"", min(_BYTES_PER_COLUMN * header.width, reading.part_bytes)
    for block in blocks:
        if len(held) >= size:
            end = found.end() if b'"' in held and (found := rows.match(held)) else len(held)
            yield held[:end]
            held = held[end:]
            reading.limits.check("line_bytes", len(held), "the size of a row, in which a quote may never be closed,")
        held += block
    yield held


def _rows(block: bytes, header: _Header, start: Place, reading: Reading) -> tuple[pa.Table, np.ndarray]:
    """The rows that hold data, and the line on which each starts."""
    odd: dict[int, str] = {}  # by row, the text of those that are not as wide as the header
    names, delimiter = list(map(str, range(header.width))), header.delimiter
    codes, has_quotes = np.frombuffer(block, np.uint8), b'"' in block
    if delimiter == " " or ((codes[:-1] == ord(delimiter)) & (codes[1:] == ord(" "))).any():  # as aligned columns are
        trailing = r"| +(?![^\r\n])" if delimiter == " " else ""
        block = re.sub(rf'("[^"]*")|(?<![^\r\n{delimiter}]) +{trailing}'.encode(), rb"\1", block)
    table = pyarrow.csv.read_csv(
        pa.BufferReader(block),
        pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(block) + 1),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter,
            quote_char='"' if has_quotes else False,
            newlines_in_values=has_quotes,
            ignore_empty_lines=False,
            invalid_row_handler=lambda row: odd.update({row.number - 1: row.text}) or "skip",
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
    )
    spans = np.ones(table.num_rows + len(odd), int)
    rows = np.delete(np.arange(len(spans)), list(odd))
    if has_quotes and len(spans) < text.count_lines(block) + (not block.endswith((b"\n", b"\r"))):
        spans[rows] += sum(arrow.from_array(pc.count_substring_regex(cells, _LINE_END)) for cells in table.columns)
        spans[list(odd)] = [len(re.split(_LINE_END, row)) for row in odd.values()]
        _check_quotes(block, spans, delimiter, start)
    lines, padded = start.number + spans.cumsum() - spans, {}
    for row, cells in zip(odd, (_split(row, delimiter) for row in odd.values())):
        if any(header.titles[len(cells) :]) or any(cells[header.width :]):
            if any(cells) and not odd[row].startswith(("#", "```")):
                message = f"the row is ragged: it has {len(cells)} cells, and the header {header.width}"
                reading.damage(start._replace(number=int(lines[row])), message)
        else:  # only empty cells are missing, or too many
            padded[row] = dict(itertools.zip_longest(names, cells[: header.width], fillvalue=""))
    if padded:
        rows = np.append(rows, list(padded))
        table = pa.concat_tables([table, pa.Table.from_pylist(list(padded.values()))]).take(rows.argsort())
    # Files that were joined end to end repeat their header.
    suspects = ~numerals.ends_in_digit(table[0]) | header.titles[0][-1:].isdigit()
    if suspects.any():
        suspects &= numerals.matches(table[0], rf"^\W*({re.escape(header.titles[0])})?\s*$")
    found = (_cleaned(list(row.values())) for row in numerals.chosen(table, suspects).to_pylist())
    kept = ~suspects
    kept[suspects] = [row != header.titles and any(row) for row in found]
    return numerals.chosen(table, kept), lines[np.sort(rows)[kept]]


def _check_quotes(block: bytes, spans: np.ndarray, delimiter: str, start: Place) -> None:
    """A quote that opens a cell and never closes it would take the rows below for the cell's text."""
    lines, firsts = block.splitlines(keepends=True), spans.cumsum() - spans
    for first, span in zip(firsts[spans > 1], spans[spans > 1]):
        try:
            _split(b"".join(lines[first : first + span]).decode(), delimiter, strict=True)
        except csv.Error:
            where = f"{start.unit} {start.number + first}"
            raise DataError(f"a quote on {where} is never closed. Close it, or write it twice inside quotes") from None


def _split(line: str, delimiter: str, strict: bool = False) -> list[str]:
    csv.field_size_limit(max(csv.field_size_limit(), len(line)))
    return next(csv.reader([line.strip("\r\n ")], delimiter=delimiter, skipinitialspace=True, strict=strict))


def _cleaned(cells: list[str]) -> list[str]:
    first, *others = (cell.strip().strip("\ufeff\u200b").removeprefix("'") for cell in cells or [""])
    return [first.removeprefix("#").strip() or first, *others]  # numpy.savetxt makes its header a comment


def _is_data(cells: list[str]) -> bool:
    """Columns may be numbered, but no header holds a number twice, or a flag."""
    numbers = [int(cell) for cell in cells if re.fullmatch(r"-?[0-9]{1,18}", cell)]
    return len(set(numbers)) < len(numbers) or any(cell.lower() in ("true", "false") for cell in cells)


def find_header(beginning: str, reading: Reading) -> _Header | None:
    """The first of the lines and delimiters that name the most of our columns; failing that, the widest."""
    possible, lines = [], re.split(_LINE_END, beginning, maxsplit=_LINES_ABOVE_HEADER)[:_LINES_ABOVE_HEADER]
    for (number, line), delimiter in itertools.product(enumerate(lines, 1), ",;\t| "):
        if delimiter in line and re.search(r"[^\W\d]{2}|^\W*[^\W\d]", line[:10_000]) and len(line) < 2**22:
            titles = _cleaned(_split(line.removeprefix("# "), delimiter))
            if not any(re.fullmatch(r"-?\d*[.,]\d+|\[.*", title) for title in titles) and not _is_data(titles):
                known = column_names.known(titles, reading.options.columns)
                rank = ({"obs", "actions"} <= known, delimiter != " ", len(known), sum(map(bool, titles)))
                possible.append(_Header(*rank, delimiter, number, titles))
    return max((header for header in possible if any(header[:2])), key=lambda header: header[:4], default=None)


def _is_text(source: Source, reading: Reading) -> bool:
    beginning = text.beginning(source, reading.options.encoding)
    return not re.search(r"[\x00-\x08]", beginning[:16]) and 20 * beginning.count("\0") <= len(beginning)


def write(datasets: Iterable[EpisodeSet], path: Path) -> None:
    """A row per step, with vectors spread over columns and anything deeper as JSON in a cell."""
    late = LateColumns()
    header, datasets = header_of(late.taken_from(datasets))
    warn(
        "CSV cannot hold spaces, dtypes or the environment's id, and a Tuple comes back as a Dict. Read it with --env."
    )
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        for index, batch in enumerate(same_columns(datasets, "CSV")):
            if not index:
                writer.writerow(escaped(title) for title, _ in _cells(batch.rows(slice(1)), header.names))
            rows = max(_CELLS_PER_BLOCK // max(sum(leaf[:1].size for _, leaf in named_leaves(batch)), 1), 1)
            for start in range(0, batch.count, rows):
                columns = _cells(batch.rows(slice(start, start + rows)), header.names)
                writer.writerows(zip(*(cells for _, cells in columns)))
    late.add_to_csv(path)


def _named_cells(part: str, rows: np.ndarray, names: Names) -> Iterator[tuple[str, list[str]]]:
    """A text column is written as its labels again."""
    sources = [(name, None) for name in names.actions] if part == "actions" else names.obs_sources
    for name, entries in itertools.groupby(zip(sources, rows.reshape(len(rows), -1).T), lambda entry: entry[0][0]):
        numbers = np.array([entry[1] for entry in entries])
        if labels := [escaped(label) for label in names.labels.get(name, ())]:
            yield f"{part}:{name}", [labels[int(i)] for i in (numbers[0] if part == "actions" else numbers.argmax(0))]
        else:
            yield f"{part}:{name}", _numbers(numbers[0])


def _cells(batch: Batch, names: Names) -> Iterator[tuple[str, list[str]]]:
    for column, tree in batch.items():
        if column in column_names.VECTORS and (names.actions if column == "actions" else names.obs):
            yield from _named_cells(column, tree, names)
            continue
        for name, leaf in named_leaves(tree, column):
            if leaf.dtype == object:
                yield (name, ["" if x is None else escaped(x) if isinstance(x, str) else _json(x) for x in leaf])
            elif leaf.ndim == 1:
                yield name, _numbers(leaf)
            elif leaf.ndim == 2 and column in column_names.VECTORS:
                for i, entry in enumerate(leaf.T):
                    yield f"{name}_{i}" if name == column else f"{name}[{i}]", _numbers(entry)
            else:
                yield name, [_json(row.tolist()) for row in leaf]


def _numbers(column: np.ndarray) -> list[str]:
    cells = column.astype(str).tolist()
    # To a spreadsheet, "-inf" is a formula.
    return ["-1e999" if cell == "-inf" else cell for cell in cells] if column.dtype.kind == "f" else cells


def _json(value: object) -> str:
    return objects.dumps(value).decode()


FORMAT = Format("csv", read, (".csv",), (".tsv",), known_by=_is_text, write=write)
