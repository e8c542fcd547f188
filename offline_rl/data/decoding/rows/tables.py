"""Arrow tables, from Parquet or Arrow files or from memory: one row per step, or one per episode."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from offline_rl.core.batch import Batch, Tree, take
from offline_rl.core.errors import DataError
from offline_rl.data.decoding import arrow
from offline_rl.data.decoding.cells import packed
from offline_rl.data.decoding.fragments import NO_HEADER, Fragment
from offline_rl.data.decoding.pictures import pictures
from offline_rl.data.decoding.rows import records, rllib_episodes
from offline_rl.data.read_state import Place, Reading
from offline_rl.data.schema import column_names, header, layout, objects

_INDEX = "__index_level_"  # how pandas names the columns of its index


def table_fragments(
    tables: Iterable[pa.Table | pa.RecordBatch], schema: pa.Schema, name: str, reading: Reading
) -> Iterator[Fragment]:
    if len(set(schema.names)) < len(schema.names):
        raise DataError(f"two of its columns have the same name: {', '.join(schema.names)}")
    description = (schema.metadata or {}).get(header.KEY.encode())
    known, layouts = header.parse(objects.parse_json(description)) if description else (NO_HEADER, {})
    if schema.names == ["item"]:
        yield from rllib_episodes.read(tables, name, reading)
        return
    is_episodes, start = None, 1
    restore = pictures.Restorer(layouts)
    for table in (part for whole in tables if whole.num_rows for part in restore.parts(whole, reading)):
        place = Place(name, "row", start)
        if is_episodes is None:
            is_episodes = not description and records.holds_episode(_record(table, 0), reading)
        if is_episodes:
            for row in range(table.num_rows):
                try:
                    yield records.episode_fragment(_record(table, row), place._replace(number=start + row), reading)
                except DataError as error:
                    reading.damage(place._replace(number=start + row), str(error))
        else:
            clock = [] if description else clock_columns(table.schema.names, reading)
            clock = [name for name in clock if table[name].null_count or not _is_number(table[name].type)]
            batch = restore(arrow.from_table(table.drop_columns(clock), layouts))
            is_ours = bool(description) and _as_described(batch, layouts)
            if not description:
                batch = Batch({key: _unpacked(batch[key], key, reading) for key in batch if not key.startswith(_INDEX)})
            batch.update({name: table[name] for name in clock})
            numbers = np.arange(start, start + table.num_rows)
            from_rllib = not description and bool(batch.keys() & {"module_id", "unroll_id"})
            yield Fragment(batch, place, numbers, header=known, is_ours=is_ours, from_rllib=from_rllib)
        start += table.num_rows


def clock_columns(titles: list[str], reading: Reading) -> list[str]:
    """Those of `--time`. They stay in Arrow, which spares a Python object for every time."""
    return column_names.find_all(reading.options.time, titles, "--time") if reading.options.time else []


def _is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind)


def _as_described(batch: Batch, layouts: layout.Layout) -> bool:
    """Other tools carry a table's metadata along while they change its columns."""
    core = batch.select(*layout.CORE)
    return layout.layout_of(core) == {name: layouts[name] for name in layouts if name in layout.CORE}


def _record(table: pa.Table | pa.RecordBatch, row: int) -> dict[str, Tree]:
    record = {}
    for name, column in zip(table.schema.names, table.slice(row, 1).columns):
        cell = column[0]
        if arrow.is_list(column.type) and cell.is_valid:
            record[name] = arrow.from_array(cell.values)
        else:
            record[name] = take(arrow.from_array(column), 0) if pa.types.is_struct(column.type) else cell.as_py()
    return record


def _unpacked(column: Tree, name: str, reading: Reading) -> Tree:
    """RLlib packs each cell on its own."""
    if isinstance(column, np.ndarray) and isinstance(column[0], str) and column[0].startswith(packed.PREFIX):
        return records.column_of([packed.unpack(cell, name, reading.limits) for cell in column])
    return column
