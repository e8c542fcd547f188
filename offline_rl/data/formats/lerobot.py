"""LeRobot's folders: `meta/info.json`, and the steps in Parquet under `data/`. Videos are not read."""

import dataclasses
import json
import math
from collections.abc import Iterator

import numpy as np

from offline_rl.core.batch import Batch
from offline_rl.data.formats import parquet
from offline_rl.data.formats.fragments import Fragment
from offline_rl.data.formats.source import Source
from offline_rl.data.read_options import Place, Reading


def members(source: Source, found: list[Source]) -> list[Source]:
    """The files of the dataset that `source` describes, if it is a LeRobot dataset's description."""
    if source.path.parts[-2:] != ("meta", "info.json") or b'"codebase_version"' not in source.head(2**20):
        return []
    return [other for other in found if other.path.is_relative_to(source.path.parent.parent)]


def read(source: Source, parts: list[Source], reading: Reading) -> Iterator[Fragment]:
    features = json.loads(source.read(reading.limits))["features"]
    pictures = [name for name, feature in features.items() if feature["dtype"] in ("video", "image")]
    if pictures:
        message = (
            f"only the state tables are read, so these video or image features are left out: {', '.join(pictures)}"
        )
        reading.doubt(Place(source.name), "left out", message)
    for file in parts:
        if file.path.is_relative_to(source.path.parent.parent / "data") and file.path.suffix == ".parquet":
            for fragment in parquet.read(file, reading):
                kept = fragment.batch.without(*pictures)
                batch = Batch({name: _shaped(x, features.get(name, {}).get("shape")) for name, x in kept.items()})
                yield dataclasses.replace(fragment, batch=batch)


def _shaped(column: np.ndarray, shape: list[int] | None) -> np.ndarray:
    flattened = shape and len(shape) > 1 and isinstance(column, np.ndarray) and column.shape[1:] == (math.prod(shape),)
    return column.reshape(-1, *shape) if shape and flattened else column
