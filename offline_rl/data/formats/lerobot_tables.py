"""Writing the Parquet files of a LeRobot folder: its steps, its episodes and its tasks."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from offline_rl.core.batch import Batch
from offline_rl.data.decoding import arrow
from offline_rl.data.formats.lerobot_videos import FILES_PER_CHUNK

DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
MEGABYTES = 100
_EPISODES, _TASKS = "meta/episodes/chunk-000/file-000.parquet", "meta/tasks.parquet"
FILES = ("data/chunk-*/file-*.parquet", _EPISODES, _TASKS)
_EPISODES_PER_GROUP = 200
_IMAGE = pa.struct({"bytes": pa.binary(), "path": pa.string()})

Features = dict[str, dict[str, Any]]


class Episode(NamedTuple):
    """What follows the batches of its steps."""

    row: dict[str, Any]
    statistics: dict[str, dict[str, list]]


def write(items: Iterable[Batch | Episode], features: Features, tasks: list[str], root: Path) -> None:
    import pandas as pd

    rows = _with_steps_written(items, features, root)
    (root / _EPISODES).parent.mkdir(parents=True)
    with contextlib.ExitStack() as stack:
        writer = None
        while group := list(itertools.islice(rows, _EPISODES_PER_GROUP)):
            table = pa.Table.from_pylist(group)
            writer = writer or stack.enter_context(pq.ParquetWriter(root / _EPISODES, table.schema))
            writer.write_table(table)
    # LeRobot reads this file with pandas, and takes the text from the index.
    pd.DataFrame({"task_index": range(len(tasks))}, pd.Index(tasks, name="task")).to_parquet(root / _TASKS)


def _with_steps_written(items: Iterable[Batch | Episode], features: Features, root: Path) -> Iterator[dict[str, Any]]:
    """The rows of `meta/episodes`. A file of steps holds whole episodes."""
    remaining = iter(items)
    for number, first in enumerate(remaining):
        chunk, file = divmod(number, FILES_PER_CHUNK)
        path = root / DATA_PATH.format(chunk_index=chunk, file_index=file)
        path.parent.mkdir(parents=True, exist_ok=True)
        place = {"data/chunk_index": chunk, "data/file_index": file}
        place |= {"meta/episodes/chunk_index": 0, "meta/episodes/file_index": 0}
        assert isinstance(first, Batch)
        with pq.ParquetWriter(path, _table(first, features).schema) as writer:
            for item in itertools.chain([first], remaining):
                if isinstance(item, Batch):
                    writer.write_table(_table(item, features))
                    continue
                kept = ((name, own) for name, own in item.statistics.items() if name in features)
                yield item.row | place | {f"stats/{name}/{key}": x for name, own in kept for key, x in own.items()}
                if path.stat().st_size > MEGABYTES * 2**20:
                    break


def _table(steps: Batch, features: Features) -> pa.Table:
    return pa.table({name: _array(steps[name], x) for name, x in features.items() if x["dtype"] != "video"})


def _array(column: np.ndarray, feature: dict[str, Any]) -> pa.Array:
    if feature["dtype"] == "image":
        return pa.array([{"bytes": file} for file in column], _IMAGE)
    if feature["dtype"] == "string":
        return pa.array([text or "" for text in column], pa.string())
    array = arrow.wrap(np.ascontiguousarray(column, feature["dtype"]).reshape(-1))
    for size in reversed(feature["shape"]) if feature["shape"] != [1] else ():
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return array
