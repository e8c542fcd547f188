"""`task` and `intervened` in formats that fix their columns at the first chunk, or otherwise hold only numbers.

Both change what a policy learns, and often only some of the merged files have them.
"""

import contextlib
import csv
import itertools
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from offline_rl.core.batch import Batch
from offline_rl.core.errors import DataError
from offline_rl.core.imports import optional
from offline_rl.core.tasks import text_of
from offline_rl.data.decoding.rows.csv_cells import escaped
from offline_rl.data.episode_set import EpisodeSet
from offline_rl.data.schema import layout

BLANKS = {"task": "", "intervened": False}
"""What a step gets that lacks the column. An episode without a takeover counts as a plain demonstration."""
_ROWS_AT_ONCE = 10_000


class LateColumns:
    """Takes the columns out of the chunks, to be written after the others."""

    def __init__(self) -> None:
        self._runs: dict[str, list[tuple[Any, int]]] = {name: [] for name in BLANKS}
        self._stated: set[str] = set()
        self._steps = 0

    def taken_from(self, datasets: Iterable[EpisodeSet]) -> Iterator[EpisodeSet]:
        """The chunks without them. A column of something else under such a name stays."""
        others: set[str] = set()
        for dataset in datasets:
            found = of_steps(dataset.batch)
            for name, runs in self._runs.items():
                cells = found.get(name, [BLANKS[name]] * dataset.steps)
                runs += [(cell, len(list(run))) for cell, run in itertools.groupby(cells)]
            self._stated |= {name for name, cells in found.items() if name != "task" or any(cells)}
            self._steps += dataset.steps
            others |= (BLANKS.keys() & dataset.batch) - found.keys()
            yield EpisodeSet(dataset.batch.without(*found), dataset.offsets, dataset.header)
        for name in others & self._stated:
            raise DataError(f"The column '{name}' holds numbers in only some episodes. Write Parquet.")

    def add_to_npz(self, archive: zipfile.ZipFile) -> None:
        """Text has a fixed width there, which needs no pickling."""
        for name in sorted(self._stated):
            dtype = np.array([cell for cell, _ in self._runs[name]]).dtype
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                header = {"descr": dtype.str, "fortran_order": False, "shape": (self._steps,)}
                np.lib.format.write_array_header_1_0(member, header)
                for block in self._blocks(name):
                    member.write(np.array(block, dtype).tobytes())

    def add_to_hdf5(self, root: Any) -> None:
        for name in sorted(self._stated):
            dtype = optional("h5py", "hdf5").string_dtype() if name == "task" else bool
            column = root.create_dataset(name, (self._steps,), dtype)
            for start, block in zip(itertools.count(0, _ROWS_AT_ONCE), self._blocks(name)):
                column[start : start + len(block)] = np.array(block, dtype)

    def add_to_csv(self, path: Path) -> None:
        """As the last columns. Each of the file's rows has to be one that `csv.writer` wrote."""
        if not (names := sorted(self._stated)):
            return
        columns = (itertools.chain([name], self._cells(name)) for name in names)
        ends = (["", *(escaped(str(cell)) for cell in row)] for row in zip(*columns))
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
                        writer.writerow(next(ends))

    def _cells(self, name: str) -> Iterator[Any]:
        return itertools.chain.from_iterable(itertools.starmap(itertools.repeat, self._runs[name]))

    def _blocks(self, name: str) -> Iterator[list[Any]]:
        cells = self._cells(name)
        return iter(lambda: list(itertools.islice(cells, _ROWS_AT_ONCE)), [])


def of_steps(batch: Batch) -> dict[str, list[Any]]:
    """Each step's task as a text, and its `intervened` as a bool, where the batch has such columns."""
    found: dict[str, list[Any]] = {}
    if "task" in batch:
        cells = layout.as_objects(batch["task"]).tolist()
        if all(cell is None or isinstance(cell, str) or text_of(cell) for cell in cells):
            found["task"] = [cell if isinstance(cell, str) else text_of(cell) or "" for cell in cells]
    if "intervened" in batch:
        with contextlib.suppress(ValueError, TypeError, AttributeError):
            flags = np.nan_to_num(np.array(batch["intervened"].tolist(), float).reshape(batch.count))
            found |= {"intervened": (flags == 1).tolist()} if np.isin(flags, (0, 1)).all() else {}
    return found
