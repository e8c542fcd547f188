"""RLlib's packed values: base64 of an LZ4 frame of a pickle, read without running anything that the pickle names.

Even NumPy's own constructors are not called, since crafted arguments can make them read arbitrary memory. The
names that arrays use resolve to stand-ins, which check their arguments and build plain numeric arrays.
"""

import base64
import io
import pickle
import pickletools
from collections.abc import Callable
from typing import Any

import lz4.frame
import numpy as np

from offline_rl.core.batch import object_column
from offline_rl.core.errors import DataError, summary
from offline_rl.data.read_options import Limits

PREFIX = "BCJNG"  # an LZ4 frame's magic number, in base64


def unpack(text: str, name: str, limits: Limits) -> Any:
    try:
        data = _decompress(base64.b64decode(text), name, limits)
        return _Builder(limits, len(data)).build(_Unpickler(io.BytesIO(_checked(data)), encoding="latin1").load())
    except DataError:
        raise
    except Exception as error:
        raise DataError(f"{name} is neither a list nor a valid packed column ({summary(error)})") from None


def _decompress(frame: bytes, name: str, limits: Limits) -> bytes:
    stated, decompressor = lz4.frame.get_frame_info(frame)["content_size"], lz4.frame.LZ4FrameDecompressor()
    most = min(stated or 256 * len(frame), limits.unpacked_bytes)  # LZ4 shrinks nothing more than 256-fold
    if stated > most or len(data := decompressor.decompress(frame, max_length=most + 1)) > most:
        raise limits.exceeded("unpacked_bytes", f"the unpacked size of {name}")
    if not decompressor.eof:
        raise ValueError("the frame is cut off")
    return data


def _checked(data: bytes) -> bytes:
    """The unpickler allocates whatever sizes and memo slots a pickle states, so this pass finds untrue ones first.

    Frames are removed, because with a wrong one the unpickler would read other opcodes than this pass saw.
    """
    kept, start = [], 0
    for opcode, argument, position in pickletools.genops(data):
        if opcode.name.startswith("EXT") or (opcode.name.endswith("PUT") and (argument or 0) > len(data)):
            raise ValueError(f"the pickle has an invalid {opcode.name}")
        if opcode.name == "FRAME" and position is not None:
            kept.append(memoryview(data)[start:position])
            start = position + 9
    return b"".join([*kept, memoryview(data)[start:]])


class _Dtype:
    def __init__(self, code: str, *flags: object) -> None:
        self.code = code
        self.order: Any = "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.order = state[1]

    def resolve(self) -> np.dtype:
        dtype = np.dtype(str(self.code))
        if dtype.kind not in "biufUSO":
            raise DataError(f"packed arrays of {dtype} are not allowed")
        return dtype.newbyteorder(self.order)


class _Array:
    def __init__(self, *arguments: Any) -> None:
        self.data, self.dtype, self.shape, self.order = arguments[:4] if len(arguments) >= 4 else (None, None, (), "C")
        self.axes = arguments[4] if len(arguments) > 4 else None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.shape, self.dtype, fortran, self.data = state[-4:]
        self.order = "F" if fortran else "C"


_STAND_INS: dict[tuple[str, str], Callable[..., Any]] = {
    ("numpy", "dtype"): _Dtype,
    ("numpy", "ndarray"): _Array,
    ("numpy.core.numeric", "_frombuffer"): _Array,
    ("numpy.core.multiarray", "_reconstruct"): _Array,
    ("numpy.core.multiarray", "scalar"): lambda dtype, data: _Array(data, dtype, (), "C"),
    ("collections", "OrderedDict"): dict,
    ("_codecs", "encode"): lambda text, _: str(text).encode("latin1"),  # bytes, under protocol 2
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        stand_in = _STAND_INS.get((module.replace("._core", ".core"), name))
        if stand_in is None:
            raise DataError(f"a packed column names {module}.{name}, which is not allowed: only arrays are unpacked")
        return lambda *arguments: stand_in(*arguments)  # a fresh function, so that a pickle cannot alter ours


class _Builder:
    """Replaces the stand-ins with arrays. A pickle can repeat its parts, so it counts what it builds."""

    def __init__(self, limits: Limits, size: int) -> None:
        self.limits, self.allowance, self.values_left = limits, limits.unpacked_bytes, 100 * size

    def build(self, value: Any, depth: int = 0) -> Any:
        self.values_left -= 1
        self.limits.check("depth", depth, "the depth of nesting")
        if self.allowance < 0 or self.values_left < 0:
            raise self.limits.exceeded("unpacked_bytes", "the unpacked size")
        if isinstance(value, dict):
            return {str(key): self.build(member, depth + 1) for key, member in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(self.build(member, depth + 1) for member in value)
        if isinstance(value, _Array):
            return self._array(value, depth)
        if value is None or isinstance(value, bool | int | float | str | bytes):
            return value
        raise ValueError("the pickle holds something other than data")

    def _array(self, array: _Array, depth: int) -> Any:
        dtype = array.dtype.resolve()
        if dtype.kind == "O":
            flat = object_column(self.build(list(array.data), depth + 1))
        else:
            flat = np.frombuffer(array.data.encode("latin1") if isinstance(array.data, str) else array.data, dtype)
            flat = flat.astype(dtype.newbyteorder("="), copy=False)
        self.allowance -= flat.nbytes
        if array.order == "K" and array.axes is not None:
            return flat.reshape(array.shape).transpose(array.axes)
        return flat.reshape(array.shape, order="F" if array.order == "F" else "C")[()]
