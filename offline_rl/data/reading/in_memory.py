"""Datasets from arrays, Arrow tables and pandas frames, by the same rules as from files."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from offline_rl.core.batch import Batch, Tree, as_column, leaves, object_column, tree_map
from offline_rl.core.errors import DataError
from offline_rl.data.decoding.cells import values
from offline_rl.data.decoding.fragments import Fragment, check_lengths
from offline_rl.data.decoding.rows.tables import clock_columns, table_fragments
from offline_rl.data.episode_set import EpisodeSet
from offline_rl.data.read_options import ReadOptions
from offline_rl.data.read_state import Place, Reading
from offline_rl.data.reading.chunks import assemble, joined, sound_datasets
from offline_rl.data.reading.logs import segments
from offline_rl.data.schema import header, layout
from offline_rl.data.schema.header import Header

if TYPE_CHECKING:
    import pandas as pd


def from_arrays(columns: Mapping[str, Any], known: Header) -> EpisodeSet:
    batch = Batch(as_column(columns))
    check_lengths(batch)
    fragment = _fragment(batch, "the arrays", known, _is_standard(batch))
    dataset = _dataset([fragment], Reading(ReadOptions()), "the arrays")
    if known.observation_space is None and known.action_space is None:
        return dataset
    return dataset.with_spaces(dataset.observation_space, dataset.action_space)


def _is_standard(batch: Batch) -> bool:
    """Whether the columns are ours already, so that no name or shape needs interpreting."""
    kinds = {"rewards": "f", "terminateds": "b", "truncateds": "b", "t": "iu", "eps_id": "iuO"}
    return (
        set(layout.CORE) <= batch.keys()
        and all(leaf.dtype != object for leaf in leaves(batch.select("obs", "actions", "new_obs")))
        and all(np.ndim(batch[name]) == 1 and batch[name].dtype.kind in kind for name, kind in kinds.items())
    )


def from_arrow(table: pa.Table, options: Mapping[str, Any]) -> EpisodeSet:
    reading = Reading(ReadOptions(**options))
    return _dataset(table_fragments([table], table.schema, "the table", reading), reading, "the table")


def from_pandas(frame: "pd.DataFrame", options: Mapping[str, Any]) -> EpisodeSet:
    is_ours = header.KEY in frame.attrs
    known, layouts = header.parse(frame.attrs[header.KEY]) if is_ours else (Header(), {})
    clock_name = options.get("time") or (None if frame.index.is_monotonic_increasing else "index")
    if frame.index.dtype.kind in "mM" and clock_name and clock_name not in frame:  # for ordering, or checking the order
        frame = frame.rename_axis(frame.index.name or clock_name)
    frame = frame.reset_index(drop=not any(frame.index.names))
    frame, reading = frame.rename(columns=str), Reading(ReadOptions(**options))
    if frame.columns.has_duplicates:
        repeated = frame.columns[frame.columns.duplicated()][0]
        raise DataError(f"The frame has two columns named '{repeated}'. Rename one.")
    clock = [name for name in clock_columns(list(frame), reading) if frame[name].dtype.kind in "mM"]
    columns = {name: _column(frame[name].to_numpy(), layouts.get(name)) for name in frame if name not in clock}
    fragment = _fragment(Batch(columns), "the frame", known, is_ours)
    fragment.batch.update({name: pa.array(frame[name]) for name in clock})
    return _dataset([fragment], reading, "the frame")


def _column(cells: np.ndarray, expected: Tree) -> Tree:
    if cells.dtype != object:
        return as_column(cells)
    if isinstance(expected, dict | tuple):
        keys = expected if isinstance(expected, dict) else range(len(expected))
        members = {key: _column(object_column([cell[key] for cell in cells]), expected[key]) for key in keys}
        return members if isinstance(expected, dict) else tuple(members.values())
    if expected == layout.Leaf(layout.OBJECT):
        return cells
    if expected == layout.Leaf(layout.TEXT):  # pandas shows missing text as NaN
        return object_column([cell if isinstance(cell, str) else None for cell in cells])
    array = values.numeric_array(cells.tolist())
    return cells if array is None else array


def _fragment(batch: Batch, name: str, known: Header, is_ours: bool) -> Fragment:
    numbers = np.arange(batch.count if batch else 0)
    return Fragment(tree_map(np.asarray, batch), Place(name, "row"), numbers, header=known, is_ours=is_ours)


def _dataset(fragments: Iterable[Fragment], reading: Reading, name: str) -> EpisodeSet:
    chunks = assemble(segments.prepared(fragments, reading, name), reading, float("inf"))
    return joined(list(sound_datasets(chunks, reading, name)), [name])
