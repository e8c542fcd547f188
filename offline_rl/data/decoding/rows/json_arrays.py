"""Parsing a line's long columns straight into arrays, without a Python object for every number."""

import math
from typing import Any

import numpy as np
import simdjson

from offline_rl.data.schema import objects

_NUMERIC_COLUMNS = frozenset(("obs", "new_obs", "actions", "rewards", "eps_id", "t"))
_LEAST_ROWS = 9  # fewer are not worth it, and might be the members of a Tuple


class LineParser:
    def __init__(self) -> None:
        self._parser = simdjson.Parser()

    def __call__(self, line: bytes) -> Any:
        """What `json.loads` gives, but that the numeric columns of a `SampleBatch` may be arrays."""
        if b'"SampleBatch"' in line[:40]:
            try:
                document: Any = self._parser.parse(line)
                steps = len(document["t" if "t" in document else "rewards"])
                return {key: _column(document[key], steps if key in _NUMERIC_COLUMNS else 0) for key in document}
            except (ValueError, TypeError, KeyError, RuntimeError):
                self._parser = simdjson.Parser()  # the general parser takes more, and explains the rest
        return objects.parse_json(line)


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
                exact = code == "i" or (array.max() < 2**53 and array.min() > -(2**53))
                return array.reshape(shape) if exact else None
        except (TypeError, ValueError):
            continue
    return None


def _is_regular(rows: Any, shape: list[int]) -> bool:
    if len(shape) > 1:
        return all(len(row) == shape[0] and _is_regular(row, shape[1:]) for row in rows)
    return not shape or set(map(len, rows)) == {shape[0]}
