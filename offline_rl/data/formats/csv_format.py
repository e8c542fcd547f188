"""CSV as a format. We write a row per step, with vectors spread over columns and anything deeper as JSON in a cell."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from offline_rl.core.batch import Batch, named_leaves
from offline_rl.core.errors import warn
from offline_rl.core.names import Names
from offline_rl.data.decoding.cells import text
from offline_rl.data.decoding.rows.csv_cells import escaped
from offline_rl.data.decoding.source import Source
from offline_rl.data.episode_set import EpisodeSet
from offline_rl.data.formats import csv_files
from offline_rl.data.formats.base import Format
from offline_rl.data.formats.limited import header_of, same_columns
from offline_rl.data.read_state import Reading
from offline_rl.data.schema import column_names, objects

_CELLS_PER_BLOCK = 500_000


def _is_text(source: Source, reading: Reading) -> bool:
    beginning = text.beginning(source, reading.options.encoding)
    return not re.search(r"[\x00-\x08]", beginning[:16]) and 20 * beginning.count("\0") <= len(beginning)


def write(datasets: Iterable[EpisodeSet], path: Path) -> None:
    header, datasets = header_of(datasets)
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
                yield from (
                    (f"{name}_{i}" if name == column else f"{name}[{i}]", _numbers(x)) for i, x in enumerate(leaf.T)
                )
            else:
                yield name, [_json(row.tolist()) for row in leaf]


def _numbers(column: np.ndarray) -> list[str]:
    cells = column.astype(str).tolist()
    # To a spreadsheet, "-inf" is a formula.
    return ["-1e999" if cell == "-inf" else cell for cell in cells] if column.dtype.kind == "f" else cells


def _json(value: object) -> str:
    return objects.dumps(value).decode()


FORMAT = Format("csv", csv_files.read, (".csv",), (".tsv",), known_by=_is_text, write=write)
