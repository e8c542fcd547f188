"""Pictures that a file holds as JPEG, PNG, TIFF, WebP or BMP files."""

import io
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from offline_rl.core.batch import Tree
from offline_rl.core.errors import DataError
from offline_rl.core.frames import Frames, is_bulky
from offline_rl.data.read_options import Limits

SUFFIXES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".webp", ".bmp")
_FORMATS = ["JPEG", "PNG", "TIFF", "WEBP", "BMP"]  # Pillow hands some others to outside programs
_SIGNATURE = re.compile(
    rb"\xff\xd8\xff[\xc0-\xfe]|\x89PNG\r\n\x1a\n|II\*\0|MM\0\*|RIFF....WEBP|BM....\0\0\0\0..\0\0", re.DOTALL
)
_SHORTEST_FILE = 50


def is_encoded(data: bytes) -> bool:
    return bool(_SIGNATURE.match(data))


def decode(data: bytes, limits: Limits) -> np.ndarray:
    """`[height, width]` for grey or depth, in the file's own precision, and `[height, width, channels]` for colour."""
    from PIL import Image

    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        limits.check("unpacked_bytes", 4 * image.width * image.height, "the size of a picture")
        plain = {"P": "RGB", "CMYK": "RGB", "YCbCr": "RGB", "1": "L"}.get(image.mode)
        picture = np.asarray(image.convert(plain) if plain else image)
    except (OSError, SyntaxError, Image.DecompressionBombError):
        raise DataError(f"a picture is damaged, cut off, or none of {', '.join(_FORMATS)}") from None
    return picture.astype(picture.dtype.newbyteorder("="), copy=False)


def stacked(files: Sequence[bytes], limits: Limits, name: str) -> Tree:
    """A picture for each row of the column `name`. Many large ones are `Frames`, which are decoded as they are read."""
    decoder = _Decoder(files, limits, name)
    frames = Frames.reading(decoder, (len(files), *decoder.first.shape), decoder.first.dtype)
    if is_bulky(frames):
        return frames
    limits.check("unpacked_bytes", frames.nbytes, f"the size of the pictures of {name}")
    return decoder.read(0, len(files))


class _Decoder:
    def __init__(self, files: Sequence[bytes], limits: Limits, name: str) -> None:
        self.files, self.limits, self.name, self.first = files, limits, name, decode(files[0], limits)

    def read(self, start: int, stop: int) -> np.ndarray:
        first = self.first
        pictures = np.empty((stop - start, *first.shape), first.dtype)
        for row in range(start, stop):
            picture = decode(self.files[row], self.limits) if row else first
            if (picture.shape, picture.dtype) != (first.shape, first.dtype):
                raise DataError(
                    f"the pictures of {self.name} change from {first.dtype} {list(first.shape)} to {picture.dtype} "
                    f"{list(picture.shape)}. Save them all in one size and kind"
                )
            pictures[row - start] = picture
        return pictures


def _cells(column: Tree) -> np.ndarray | None:
    """Of a column of pictures: bytes, rows of bytes padded with zeros, or Hugging Face's `{bytes, path}`."""
    if isinstance(column, dict) and column.keys() == {"bytes", "path"}:
        column = column["bytes"]
    if not isinstance(column, np.ndarray) or not column.ndim or not len(column):
        return None
    are_rows = column.dtype == np.uint8 and column.ndim == 2 and column.shape[1] >= _SHORTEST_FILE
    if not are_rows and not (column.ndim == 1 and column.dtype == object):
        return None
    return column if is_encoded(_as_bytes(column[0])) and is_encoded(_as_bytes(column[-1])) else None


def are_in(column: Tree) -> bool:
    members = column.values() if isinstance(column, dict) else column if isinstance(column, tuple) else ()
    return _cells(column) is not None or any(map(are_in, members))


def _as_bytes(cell: Any) -> bytes:
    cell = cell.get("bytes") if isinstance(cell, dict) else cell
    if isinstance(cell, np.void) or (isinstance(cell, np.ndarray) and cell.dtype == np.uint8):
        return cell.tobytes()
    # NumPy's strings of one length drop the zeros in which a file ends.
    return cell + bytes(16) if isinstance(cell, bytes) else b""


def decoded(column: Tree, limits: Limits, name: str = "") -> Tree:
    """With pictures wherever it holds encoded ones, at any depth."""
    if (cells := _cells(column)) is not None:
        return stacked([_as_bytes(cell) for cell in cells], limits, name)
    if isinstance(column, dict):
        return {key: decoded(member, limits, f"{name}.{key}".lstrip(".")) for key, member in column.items()}
    return tuple(decoded(member, limits, name) for member in column) if isinstance(column, tuple) else column
