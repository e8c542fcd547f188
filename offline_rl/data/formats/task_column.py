"""The text column `task` in formats that fix their columns at the first chunk, or otherwise hold only numbers."""

import csv
import itertools
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from offline_rl.core.batch import object_column
from offline_rl.core.errors import DataError
from offline_rl.core.imports import optional
from offline_rl.core.tasks import text_of
from offline_rl.data.decoding.rows.csv_cells import escaped
from offline_rl.data.episode_set import EpisodeSet

_ROWS_AT_ONCE = 10_000


class TaskColumn:
    """Takes the column out of the chunks, to be written after the others. A step without a task gets an empty text."""

    def __init__(self) -> None:
        self._runs: list[tuple[str, int]] = []

    def __bool__(self) -> bool:
        return any(text for text, _ in self._runs)

    def __len__(self) -> int:
        return sum(steps for _, steps in self._runs)

    def taken_from(self, datasets: Iterable[EpisodeSet]) -> Iterator[EpisodeSet]:
        """The chunks without it. A column of numbers under that name stays in them."""
        has_numbers = False
        for dataset in datasets:
            column = dataset.batch.get("task")
            is_text = isinstance(column, np.ndarray) and column.dtype == object
            if is_text and all(text_of(x) or x is None or isinstance(x, str) for x in dataset["task"]):
                self._runs += [(text, len(list(run))) for text, run in itertools.groupby(texts(dataset["task"]))]
                yield EpisodeSet(dataset.batch.without("task"), dataset.offsets, dataset.header)
            else:
                self._runs.append(("", dataset.steps))
                has_numbers |= column is not None
                yield dataset
        if has_numbers and self:
            raise DataError("The column 'task' has text in some episodes, and numbers in others. Write Parquet.")

    def add_to_npz(self, archive: zipfile.ZipFile) -> None:
        """As an array of fixed-width text, which needs no pickling."""
        dtype = np.dtype(f"<U{max(len(text) for text, _ in self._runs)}")
        with archive.open("task.npy", "w", force_zip64=True) as member:
            header = {"descr": dtype.str, "fortran_order": False, "shape": (len(self),)}
            np.lib.format.write_array_header_1_0(member, header)
            for block in self._blocks():
                member.write(np.array(block, dtype).tobytes())

    def add_to_hdf5(self, root: Any) -> None:
        """As a dataset of UTF-8 strings."""
        column = root.create_dataset("task", (len(self),), optional("h5py", "hdf5").string_dtype())
        for start, block in zip(itertools.count(0, _ROWS_AT_ONCE), self._blocks()):
            column[start : start + len(block)] = object_column(block)

    def add_to_csv(self, path: Path) -> None:
        """As the last column. Each of the file's rows has to be one that `csv.writer` wrote."""
        cells = itertools.chain(["task"], map(escaped, itertools.chain.from_iterable(self._blocks())))
        with tempfile.TemporaryFile("w+", encoding="utf-8", newline="", dir=path.parent) as rows:
            with path.open(encoding="utf-8", newline="") as file:
                shutil.copyfileobj(file, rows)
            rows.seek(0)
            with path.open("w", encoding="utf-8", newline="") as file:
                writer, is_quoted = csv.writer(file), False
                for line in rows:  # `csv.reader` would refuse a cell as long as a picture
                    is_quoted ^= line.count('"') % 2 == 1
                    file.write(line if is_quoted else line.removesuffix("\r\n"))
                    if not is_quoted:
                        writer.writerow(["", next(cells)])

    def _blocks(self) -> Iterator[list[str]]:
        rows = itertools.chain.from_iterable(itertools.starmap(itertools.repeat, self._runs))
        return iter(lambda: list(itertools.islice(rows, _ROWS_AT_ONCE)), [])


def texts(column: np.ndarray) -> list[str]:
    """Each step's task as it is written, or an empty text."""
    return [cell if isinstance(cell, str) else text_of(cell) or "" for cell in column.tolist()]
