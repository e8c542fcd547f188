"""NumPy's `.npy` format, read a part at a time and never unpickled."""

import math
from typing import IO

import numpy as np

from offline_rl.core.errors import DataError
from offline_rl.data.read_options import Limits


class NpyReader:
    def __init__(self, file: IO[bytes], limits: Limits) -> None:
        version = np.lib.format.read_magic(file)
        read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
        self.file, self.limits = file, limits
        self.shape, self.fortran_order, self.dtype = read_header(file)
        self.row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        self._whole: np.ndarray | None = None

    @property
    def is_plain(self) -> bool:
        """Whether it holds numbers or text, rather than pickled objects or records."""
        return self.dtype.kind in "biufUS"

    def read(self, rows: int) -> np.ndarray:
        """The next `rows` rows."""
        if not self.fortran_order:
            return self._array((rows, *self.shape[1:]))
        if self._whole is None:  # its rows are spread over the whole file
            self._whole = self._array(self.shape)
        part, self._whole = self._whole[:rows], self._whole[rows:]
        return part

    def read_all(self) -> np.ndarray:
        return self._array(self.shape)

    def _array(self, shape: tuple[int, ...]) -> np.ndarray:
        size = math.prod(shape) * self.dtype.itemsize
        if not self.is_plain or size < 0:
            raise DataError(f"arrays of {self.dtype} are not allowed")
        self.limits.check("unpacked_bytes", size, f"the size of an array, {size:,} bytes,")
        array = np.frombuffer(self.file.read(size), self.dtype).reshape(shape, order="F" if self.fortran_order else "C")
        return array.astype(self.dtype.newbyteorder("="), copy=False)


def read_npy(file: IO[bytes], limits: Limits) -> np.ndarray:
    return NpyReader(file, limits).read_all()
