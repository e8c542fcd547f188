"""An array in a file that is read a few rows at a time, in order."""

import math
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any, NamedTuple

import numpy as np

from offline_rl.core.errors import DataError
from offline_rl.core.frames import PIECE_BYTES, Camera, is_bulky
from offline_rl.data.read_options import Limits
from offline_rl.data.read_state import Reading

PLAIN_KINDS = "biufUS"  # numbers and text, rather than pickled objects or records
_MOST_ROWS = 50_000


class Column(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[int], np.ndarray]
    """Gives the next so many rows."""

    @classmethod
    def of(cls, array: Any, view: Any = None) -> "Column":
        """From anything that can be sliced. Its rows may come through a `view` that converts them."""
        position, view = 0, array if view is None else view

        def read(rows: int) -> np.ndarray:
            nonlocal position
            position += rows
            return np.array(view[position - rows : position], copy=True if isinstance(array, np.memmap) else None)

        return cls(array.shape, array.dtype, read)

    @classmethod
    def of_npy(cls, file: IO[bytes], limits: Limits) -> "Column":
        """From NumPy's `.npy` format. Nothing is ever unpickled."""
        version = np.lib.format.read_magic(file)
        read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
        shape, is_fortran, dtype = read_header(file)

        def read(rows: int) -> np.ndarray:
            part = shape if is_fortran else (rows, *shape[1:])  # in Fortran's order, a row is spread over the file
            size = math.prod(part) * dtype.itemsize
            if dtype.kind not in PLAIN_KINDS or size < 0:
                raise DataError(f"arrays of {dtype} are not allowed")
            limits.check("unpacked_bytes", size, f"the size of an array, {size:,} bytes,")
            array = np.frombuffer(file.read(size), dtype).reshape(part, order="F" if is_fortran else "C")
            return array.astype(dtype.newbyteorder("="), copy=False)

        return cls(shape, dtype, read).buffered() if is_fortran else cls(shape, dtype, read)

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def whole(self) -> np.ndarray:
        return self.read(self.shape[0])

    def episode(self, rows: int) -> Any:
        """The next rows, which have to stay together. Many large pictures go to a temporary file, as `Frames`."""
        if not is_bulky(np.broadcast_to(np.zeros((), self.dtype), (rows, *self.shape[1:]))):
            return self.read(rows)
        camera, size = Camera(), max(PIECE_BYTES // self.row_bytes, 1)
        return np.concatenate([camera.keep([self.read(min(size, rows - start))])[0] for start in range(0, rows, size)])

    def buffered(self, first: np.ndarray | None = None) -> "Column":
        """Keeps the rows that `read` gives beyond those asked for. It begins with any that were read `first`."""
        ahead = np.empty((0, *self.shape[1:]), self.dtype) if first is None else first

        def read(rows: int) -> np.ndarray:
            nonlocal ahead
            if (lacking := rows - len(ahead)) > 0:
                ahead = np.concatenate([ahead, self.read(lacking)]) if len(ahead) else self.read(lacking)
            part, ahead = ahead[:rows], ahead[rows:]
            return part

        return self._replace(read=read)

    def spooled(self, reading: Reading) -> np.ndarray:
        """All rows, to be taken in any order. Many are kept in a temporary file."""
        if self.dtype.kind not in "biuf" or self.shape[0] * self.row_bytes <= reading.part_bytes:
            return self.whole()
        with tempfile.TemporaryFile() as file:
            dtype = self.dtype
            for _, part in parts({"": self}, reading):
                dtype = part[""].dtype if not file.tell() else dtype
                file.write(part[""].astype(dtype, casting="safe", copy=False).tobytes())
            file.flush()
            return np.memmap(file, dtype, "r", shape=self.shape)


def rows_per_part(columns: Mapping[str, Column], reading: Reading) -> int:
    row_bytes = max(sum(column.row_bytes for column in columns.values()), 1)
    reading.limits.check("unpacked_bytes", row_bytes, "the size of a row")
    return min(max(reading.part_bytes // row_bytes, 1), _MOST_ROWS)


def parts(columns: Mapping[str, Column], reading: Reading) -> Iterator[tuple[np.ndarray, dict[str, np.ndarray]]]:
    """The numbers of a few rows, and their values."""
    rows, size = min(column.shape[0] for column in columns.values()), rows_per_part(columns, reading)
    for start in range(0, rows, size):
        numbers = np.arange(start, min(start + size, rows))
        yield numbers, {name: column.read(len(numbers)) for name, column in columns.items()}
