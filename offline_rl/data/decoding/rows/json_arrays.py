"""Parsing a line's long columns straight into arrays, without a Python object for every number."""

import math
from typing import Any

import numpy as np
import simdjson

from offline_rl.data.schema import objects

_NUMERIC_COLUMNS = frozenset(("obs", "new_obs", "actions", "rewards", "eps_id", "t", "$obs"))
_FLAGS = frozenset(("terminateds", "truncateds", "dones"))
_OBS, _NEW_OBS = b'"obs":[[', b'"new_obs":[['
_LEAST_ROWS = 9  # fewer are not worth it, and might be the members of a Tuple


class LineParser:
    def __init__(self) -> None:
        self._parser = simdjson.Parser()

    def __call__(self, line: bytes) -> Any:
        """What `json.loads` gives, but that the numeric columns of a `SampleBatch` may be arrays."""
        if b'"SampleBatch"' in line[:40]:
            try:
                return self._sharing_rows(line) or self._columns(line)
            except (ValueError, TypeError, KeyError, RuntimeError):
                self._parser = simdjson.Parser()  # the general parser takes more, and explains the rest
        return objects.parse_json(line)

    def _columns(self, line: bytes) -> dict[str, Any]:
        document: Any = self._parser.parse(line)
        steps = len(document["t" if "t" in document else "rewards"])
        return {
            key: _flags(document[key]) if key in _FLAGS else _column(document[key], steps * (key in _NUMERIC_COLUMNS))
            for key in document
        }

    def _sharing_rows(self, line: bytes) -> dict[str, Any] | None:
        """`new_obs` nearly always begins with the very text of all but the first of `obs`, which is parsed once."""
        obs, new_obs = line.find(_OBS), line.rfind(_NEW_OBS)
        second, end = line.find(b"],[", obs) + 2, line.find(b'"', obs + len(_OBS)) - 2
        rows, view = new_obs + len(_NEW_OBS) - 1, memoryview(line)
        if not 0 < obs < second < end < new_obs or not line.startswith(view[second:end], rows):
            return None
        # Renamed keys that turn up among the columns show that these were the columns, and no entries of one.
        rest = view[rows + end - second :]
        record = self._columns(b"".join([view[: obs + 1], b"$", view[obs + 1 : new_obs], b'"$last":[0', rest]))
        first, last = record.pop("$obs", None), np.array(record.pop("$last", [])[1:])
        if not isinstance(first, np.ndarray) or last.shape != first[:1].shape or last.dtype != first.dtype:
            return None
        return record | {"obs": first, "new_obs": np.concatenate([first[1:], last])} if _is_exact(last) else None


def _flags(value: Any) -> Any:
    if isinstance(value, simdjson.Array) and len(value) >= _LEAST_ROWS:
        text: Any = value.mini  # bytes, though its stub says str
        codes = text.replace(b"false", b"\0").replace(b"true", b"\1")[1::2]
        if len(codes) == len(value) and not codes.translate(None, b"\0\1"):
            return np.frombuffer(codes, bool).copy()
    return _column(value, 0)


def _column(value: Any, steps: int) -> Any:
    if isinstance(value, simdjson.Array):
        array = _array(value) if steps >= _LEAST_ROWS and len(value) == steps else None
        return value.as_list() if array is None else array
    if isinstance(value, simdjson.Object):
        return {key: _column(value[key], steps) for key in value}
    return value


def _array(value: Any) -> np.ndarray | None:
    shape: list[int] = []
    first = value
    while isinstance(first, simdjson.Array) and len(first) and len(shape) < 8:
        shape.append(len(first))
        first = first[0]
    for code in {int: "id", float: "d"}.get(type(first), ""):  # integers if all are, or else doubles
        try:
            array = np.frombuffer(value.as_buffer(of_type=code), np.int64 if code == "i" else np.float64)
            # The buffer is flat, so it does not show rows of different lengths.
            if array.size == math.prod(shape) and _is_regular(value, shape[1:]):
                return array.reshape(shape) if _is_exact(array) else None
        except (TypeError, ValueError):
            continue
    return None


def _is_exact(array: np.ndarray) -> bool:
    """Whether no whole number among these can have been rounded to a double."""
    return array.dtype.kind == "i" or bool(np.abs(array).max() < 2**53)


def _is_regular(rows: Any, shape: list[int]) -> bool:
    if len(shape) > 1:
        return all(len(row) == shape[0] and _is_regular(row, shape[1:]) for row in rows)
    return not shape or set(map(len, rows)) == {shape[0]}
