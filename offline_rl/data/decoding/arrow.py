"""Batches to and from Arrow tables."""

import contextlib
import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from offline_rl.core.batch import Batch, Tree, as_column, object_column
from offline_rl.data.schema import header, layout, objects
from offline_rl.data.schema.layout import OBJECT, TEXT, Layout, Leaf


def to_table(batch: Batch, description: dict[str, Any]) -> pa.Table:
    """The description's `columns` say how each is stored."""
    columns = layout.from_json({"dict": description["columns"]})
    arrays = {name: _to_array(batch[name], column, batch.count) for name, column in columns.items()}
    return pa.table(arrays, metadata={header.KEY: orjson.dumps(description)})


def _to_array(column: Tree, expected: Tree, count: int) -> pa.Array:
    if not isinstance(expected, Leaf):
        keys = list(expected) if isinstance(expected, dict) else range(len(expected))
        members = [_to_array(column[key], expected[key], count) for key in keys]
        return pa.StructArray.from_arrays(members, list(map(str, keys))) if members else pa.nulls(count)
    if isinstance(column, pa.Array):
        return column
    if expected.dtype == TEXT:
        return pa.array(column.tolist(), pa.large_string())
    if expected.dtype == OBJECT:
        return pa.array([objects.dumps(value) for value in column], pa.large_string())
    if 0 in expected.shape:
        return pa.nulls(count)
    array = wrap(np.ascontiguousarray(column, expected.dtype).reshape(-1))
    for size in reversed(expected.shape):
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return array


def wrap(values: np.ndarray) -> pa.Array:
    """Without a copy, and without `pa.array`, which imports pandas."""
    data = np.packbits(values, bitorder="little") if values.dtype == bool else values
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(data)])


def from_table(table: pa.Table | pa.RecordBatch, columns: Layout) -> Batch:
    """`columns` holds the layouts that the table's description gives, if it has one."""
    pairs = zip(table.schema, table.columns)
    return Batch({field.name: from_array(array, columns.get(field.name), field) for field, array in pairs})


def from_array(array: pa.Array | pa.ChunkedArray, expected: Tree = None, field: pa.Field | None = None) -> Tree:
    if isinstance(array, pa.ChunkedArray):
        array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        return _reshaped(from_array(array.storage, expected), getattr(kind, "shape", None))
    if pa.types.is_dictionary(kind):
        return from_array(array.dictionary_decode(), expected)
    if pa.types.is_null(kind) and expected is not None:
        return _empty(expected, len(array))
    if expected == Leaf(OBJECT):
        return object_column([None if text is None else objects.loads(text) for text in array.to_pylist()])
    if array.null_count:
        return _objects(array)
    if pa.types.is_struct(kind):
        layouts = dict(enumerate(expected)) if isinstance(expected, tuple) else expected
        layouts = {str(key): member for key, member in layouts.items()} if isinstance(layouts, dict) else {}
        members = {f.name: from_array(member, layouts.get(f.name), f) for f, member in zip(kind, array.flatten())}
        return tuple(members.values()) if isinstance(expected, tuple) else members
    if is_list(kind):
        return _reshaped(_from_lists(array), _ray_tensor_shape(field))
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return _unwrap(array)
    return _objects(array)


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def _unwrap(array: pa.Array) -> np.ndarray:
    data, start, stop = array.buffers()[1] or b"", array.offset, array.offset + len(array)
    if pa.types.is_boolean(array.type):
        return np.unpackbits(np.frombuffer(data, np.uint8), count=stop, bitorder="little")[start:].view(bool)
    return np.frombuffer(data, array.type.to_pandas_dtype(), stop)[start:]


def _from_lists(array: pa.Array) -> np.ndarray:
    if pa.types.is_fixed_size_list(array.type):
        size = array.type.list_size
        flat = array.values.slice(array.offset * size, len(array) * size)
    else:
        offsets = _unwrap(array.offsets)
        sizes = np.diff(offsets)
        if not len(sizes) or (sizes != sizes[0]).any():
            return _objects(array)
        size, flat = int(sizes[0]), array.values.slice(offsets[0], offsets[-1] - offsets[0])
    inner = from_array(flat)
    if isinstance(inner, np.ndarray) and inner.dtype != object:
        return inner.reshape(len(array), size, *inner.shape[1:])
    return _objects(array)


def _ray_tensor_shape(field: pa.Field | None) -> list[int] | None:
    """Ray Data stores tensors flat. Some releases pickle the shape; those stay flat until a space shapes them."""
    metadata = (field.metadata if field is not None else None) or {}
    if metadata.get(b"ARROW:extension:name", b"").startswith(b"ray.data.arrow_tensor"):
        with contextlib.suppress(ValueError, KeyError, TypeError):
            return [int(size) for size in json.loads(metadata[b"ARROW:extension:metadata"])]
    return None


def _reshaped(column: Tree, shape: Sequence[int] | None) -> Tree:
    if shape is None or not isinstance(column, np.ndarray) or None in shape:
        return column
    return column.reshape(len(column), *shape) if column.size == len(column) * math.prod(shape) else column


def _objects(array: pa.Array) -> np.ndarray:
    if pa.types.is_timestamp(array.type) and array.type.unit == "ns" and array.type.tz is None:
        return as_column(array.to_numpy(zero_copy_only=False))
    return object_column(array.to_pylist())


def _empty(expected: Tree, count: int) -> Tree:
    if not isinstance(expected, Leaf):
        return expected
    if expected.dtype in (TEXT, OBJECT) or 0 not in expected.shape:
        return object_column([None] * count)
    return np.zeros((count, *expected.shape), expected.dtype)
