"""Python values, such as `infos`, as JSON that anyone can read and that we can restore exactly.

Values stay plain. What JSON forgets of them (dtypes, tuples, bytes) is noted beside them, under `$types`.
"""

import base64
import datetime
import decimal
import json
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import orjson

from offline_rl.core.errors import warn

TYPES, VALUE = "$types", "$value"
_PLAIN = (str, bool, type(None))
_FROM_TEXT: dict[str, Callable[[Any], Any]] = {
    "float": float,
    "int": int,
    "bytes": base64.b64decode,
    "datetime": lambda text: _moment(text),
    "date": datetime.date.fromisoformat,
    "time": datetime.time.fromisoformat,
    "timedelta": lambda seconds: datetime.timedelta(seconds=seconds),
    "decimal": decimal.Decimal,
    "complex": complex,
}


def encode(value: Any) -> Any:
    """Strict JSON data. A dict stays a dict, so that other readers find its entries where they expect them."""
    plain, types = _split(value)
    reserved = isinstance(plain, dict) and (TYPES in plain or VALUE in plain)
    if types is None and not reserved:
        return plain
    return {**plain, TYPES: types} if isinstance(plain, dict) and not reserved else {VALUE: plain, TYPES: types}


def decode(data: Any) -> Any:
    if not isinstance(data, dict) or TYPES not in data:
        return data
    plain = dict(data)
    types = plain.pop(TYPES)
    return _join(plain.get(VALUE, plain), types)


def dumps(value: Any) -> bytes:
    return orjson.dumps(encode(value))


def loads(text: str | bytes) -> Any:
    return decode(parse_json(text))


def parse_json(text: str | bytes) -> Any:
    """JSON, with the bare `NaN` and `Infinity` that Python's own module writes."""
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        return json.loads(text)


def _moment(text: str) -> datetime.datetime:
    """Python's own type ends at microseconds."""
    if re.search(r"\.[0-9]{7}", text):
        import pandas as pd

        return pd.Timestamp(text)
    return datetime.datetime.fromisoformat(text)


def _split(value: Any) -> tuple[Any, Any]:
    """A value as plain data, and a note of its types that is None where JSON needs no help."""
    if type(value) in _PLAIN:
        return value, None
    if isinstance(value, float):  # NumPy's float64 too
        return (float(value), None) if math.isfinite(value) else (str(value), "float")
    if isinstance(value, str):
        return str.__str__(value), None
    if isinstance(value, int):
        return (int(value), None) if -(2**63) <= value < 2**64 else (str(value), "int")
    if isinstance(value, Mapping):
        if not all(type(key) is str for key in value):
            plain, types = _split([[key, member] for key, member in value.items()])
            return plain, {"pairs": types}
        parts = {key: _split(member) for key, member in value.items()}
        types = {key: part[1] for key, part in parts.items() if part[1] is not None}
        return {key: part[0] for key, part in parts.items()}, {"dict": types} if types else None
    if isinstance(value, list | tuple):
        items = [_split(member) for member in value]
        types = [item[1] for item in items] if any(item[1] is not None for item in items) else None
        kind = "tuple" if isinstance(value, tuple) else "list"
        return [item[0] for item in items], {kind: types} if types or kind == "tuple" else None
    if isinstance(value, bytes):
        return base64.b64encode(value).decode(), "bytes"
    if isinstance(value, np.ndarray | np.generic):
        return _split_array(value)
    for moment in (datetime.datetime, datetime.date, datetime.time):
        if isinstance(value, moment):
            return value.isoformat(), moment.__name__
    if isinstance(value, datetime.timedelta):
        return value.total_seconds(), "timedelta"
    if isinstance(value, decimal.Decimal | complex):
        return str(value), type(value).__name__.lower()
    if hasattr(value, "detach"):  # a tensor
        return _split(value.detach().cpu().numpy())
    warn(f"A {type(value).__name__} cannot be stored as data, so its printed form is stored instead.")
    return repr(value), None


def _split_array(value: np.ndarray | np.generic) -> tuple[Any, Any]:
    note: dict[str, Any] = {"dtype": value.dtype.str if value.dtype.kind in "USMm" else value.dtype.name}
    if isinstance(value, np.ndarray):
        note["shape"] = list(value.shape)
    if value.dtype.kind in "biuU" or (value.dtype.kind == "f" and np.isfinite(value).all()):
        return value.tolist(), note
    if value.dtype.kind == "V":
        return _split(value.tolist())
    plain, note["items"] = _split(np.ravel(value.astype(np.int64) if value.dtype.kind in "Mm" else value).tolist())
    return plain, note


def _join(plain: Any, types: Any) -> Any:
    if types is None:
        return plain
    if isinstance(types, str):
        return _FROM_TEXT[types](plain)
    if "dtype" in types:
        items, dtype = _join(plain, types.get("items")), np.dtype(types["dtype"])
        if dtype.itemsize > 2**20:
            raise ValueError(f"the dtype {dtype} is too large")
        array = np.fromiter(items, object, len(items)) if dtype.kind == "O" else np.array(items, dtype)
        return array.reshape(types["shape"]) if "shape" in types else array.reshape(())[()]
    ((kind, inner),) = types.items()
    if kind == "dict":
        return {key: _join(member, inner.get(key)) for key, member in plain.items()}
    if kind == "pairs":
        return dict(_join(plain, inner))
    members = [_join(member, note) for member, note in zip(plain, inner, strict=True)] if inner else plain
    return tuple(members) if kind == "tuple" else members
