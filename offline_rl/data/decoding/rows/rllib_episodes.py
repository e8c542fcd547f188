"""RLlib's episode files: a Parquet column `item`, each cell a msgpack map holding one chunk of an episode."""

import base64
import io
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import msgpack
import numpy as np
import pyarrow as pa
from gymnasium import spaces as gym_spaces

from offline_rl.core.batch import Batch, Tree, object_column, tree_map
from offline_rl.core.errors import DataError, summary
from offline_rl.data.decoding.array_columns import PLAIN_KINDS, Column
from offline_rl.data.decoding.cells import values
from offline_rl.data.decoding.fragments import Fragment, check_lengths
from offline_rl.data.decoding.rows.records import column_of
from offline_rl.data.read_options import Limits
from offline_rl.data.read_state import Place, Reading
from offline_rl.data.schema.header import Header


def read(tables: Iterable[pa.Table | pa.RecordBatch], name: str, reading: Reading) -> Iterator[Fragment]:
    cells = (cell.as_py() for table in tables for cell in table.column(0))
    for row, cell in enumerate(cells, 1):
        place = Place(name, "row", row)
        try:
            yield chunk_fragment(cell, place, reading.limits)
        except DataError as error:
            reading.damage(place, str(error))


def chunk_fragment(cell: bytes, place: Place, limits: Limits) -> Fragment:
    try:
        chunk = msgpack.unpackb(cell, object_hook=_array, strict_map_key=False)
        t = np.arange(len(_items(chunk["rewards"]))) + int(chunk["t_started"])
        obs, last = _column(chunk["observations"], "obs"), t == int(chunk["t"]) - 1
        batch = Batch(
            obs=tree_map(lambda leaf: leaf[:-1], obs),
            actions=_column(chunk["actions"], "actions"),
            rewards=_column(chunk["rewards"], "rewards"),
            new_obs=tree_map(lambda leaf: leaf[1:], obs),
            terminateds=last & bool(chunk["is_terminated"]),
            truncateds=last & bool(chunk["is_truncated"]),
            eps_id=object_column([str(chunk["id_"])] * len(t)),
            t=t,
        )
        if chunk.get("infos") and any(infos := _items(chunk["infos"])[1:]):
            batch["infos"] = object_column(infos)
        for name, buffer in (chunk.get("extra_model_outputs") or {}).items():
            batch.setdefault(str(name), column_of(_items(buffer)))
        check_lengths(batch)
        both = [_space(chunk.get(name), limits) for name in ("_observation_space", "_action_space")]
    except DataError:
        raise
    except Exception as error:
        raise DataError(f"it is not an episode as RLlib writes them ({summary(error)})") from None
    return Fragment(batch, place, header=Header(both[0], both[1]), from_rllib=True)


def _array(fields: dict[Any, Any]) -> Any:
    """The maps that msgpack-numpy writes. It would unpickle arrays of objects; this never does."""
    if b"nd" not in fields:
        return fields
    dtype = None if fields.get(b"kind") else np.dtype(fields[b"type"])
    if dtype is None or dtype.kind not in PLAIN_KINDS:
        raise DataError("it holds a pickled or structured array, which is not allowed")
    array = np.frombuffer(fields[b"data"], dtype)
    return array.reshape(fields[b"shape"]) if fields[b"nd"] else array[0]


def _items(buffer: dict[str, Any]) -> Any:
    """A buffer's data, less the items that repeat the previous chunk."""
    data, lookback = buffer["data"], int(buffer["lookback"])
    if isinstance(data, list) and buffer.get("finalized"):  # a Tuple of columns
        data = tuple(data)
    return tree_map(lambda items: items[lookback:], data)


def _column(buffer: dict[str, Any], name: str) -> Tree:
    return values.numbers(column_of(_items(buffer)), name)


def _space(description: Any, limits: Limits) -> gym_spaces.Space | None:
    def array(text: str) -> np.ndarray:
        data = zlib.decompressobj().decompress(base64.b64decode(text), limits.unpacked_bytes)
        column = Column.of_npy(io.BytesIO(data), limits)
        return column.whole() if column.shape else column.read(1).reshape(())

    match description and description.get("space"):
        case "box":
            low, high = array(description["low"]), array(description["high"])
            return gym_spaces.Box(low, high, low.shape, np.dtype(description["dtype"]).type)
        case "discrete":
            return gym_spaces.Discrete(int(description["n"]), start=int(description.get("start", 0)))
        case "multi-discrete":
            return gym_spaces.MultiDiscrete(array(description["nvec"]))
        case "multi-binary":
            return gym_spaces.MultiBinary(description["n"])
        case "tuple" | "dict":
            inner = description["spaces"]
            keys = list(inner) if isinstance(inner, dict) else range(len(inner))
            members: dict[Any, Any] = {key: _space(inner[key], limits) for key in keys}
            if None not in members.values():
                return gym_spaces.Dict(members) if isinstance(inner, dict) else gym_spaces.Tuple(members.values())
    return None
