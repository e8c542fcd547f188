"""Parquet and Arrow files. Ours is Parquet with one row per step, and the description in the schema's metadata."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from offline_rl.core import files
from offline_rl.core.errors import DataError
from offline_rl.data.decoding import arrow
from offline_rl.data.decoding.fragments import Fragment
from offline_rl.data.decoding.pictures import pictures
from offline_rl.data.decoding.rows.tables import table_fragments
from offline_rl.data.decoding.source import LFS_POINTER, Source
from offline_rl.data.episode_set import EpisodeSet
from offline_rl.data.formats.base import Format
from offline_rl.data.read_options import Limits
from offline_rl.data.read_state import Reading
from offline_rl.data.schema import layout
from offline_rl.data.schema.header import KEY, Header, describe

_ROW_GROUP_BYTES = 16 * 2**20


def read(source: Source, reading: Reading) -> Iterator[Fragment]:
    with open_tables(source, reading) as (schema, tables):
        yield from table_fragments(tables, schema, source.name, reading)


@contextlib.contextmanager
def open_tables(
    source: Source, reading: Reading, needed: list[str] | None = None
) -> Iterator[tuple[pa.Schema, Iterator[pa.RecordBatch]]]:
    """The schema of a Parquet file, an Arrow file or an Arrow stream, and its rows a part at a time.

    Columns that are not `needed` may be left out.
    """
    if (head := source.first_bytes).startswith(LFS_POINTER):
        raise DataError(f"{source.name} is a Git LFS pointer, not the data. Fetch that with `git lfs pull`")
    with pa.OSFile(str(source.local)) if source.local else source.open_seekable(reading.limits) as file:
        try:
            if head.startswith(b"PAR1"):
                parquet = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)
                yield parquet.schema_arrow, _batches(parquet, reading, needed)
            elif head.startswith(b"ARROW1"):
                reader = pa.ipc.open_file(file)
                yield reader.schema, map(reader.get_batch, range(reader.num_record_batches))
            else:
                stream = pa.ipc.open_stream(file)
                yield stream.schema, iter(stream)
        except (pa.ArrowException, OSError) as error:
            message = f"{source.path.name} is damaged or incomplete ({error}). Copy or download it again"
            raise DataError(f"the file {message}") from None


def _batches(file: pq.ParquetFile, reading: Reading, needed: list[str] | None) -> Iterator[pa.RecordBatch]:
    limits, metadata = reading.limits, file.metadata
    for index in range(metadata.num_row_groups):
        group = metadata.row_group(index)
        columns = [group.column(i) for i in range(group.num_columns)]
        # Repeats take no room in the file, so count the values too.
        size = sum(max(column.total_uncompressed_size, 4 * column.num_values) for column in columns)
        row_bytes = max(size // max(group.num_rows, 1), 1)
        limits.check("unpacked_bytes", row_bytes, "the unpacked size of a row")
        rows = max(min(4 * _ROW_GROUP_BYTES, reading.part_bytes) // row_bytes, 1)
        yield from file.iter_batches(int(rows), row_groups=[index], columns=needed)


def write(datasets: Iterable[EpisodeSet], path: Path) -> None:
    writer = None
    header: Header | None = None
    try:
        for dataset in _regrouped(datasets):
            own = layout.layout_of(dataset.batch)
            before, header = header, header.merged(dataset.header) if header else dataset.header
            if writer is None or before is None:
                columns, description = own, dataset.description()
                writer = _open(path, pictures.to_table(dataset.batch.rows(slice(0)), description).schema)
            elif (wider := layout.widen(columns, own)) != columns or _stated(header) != _stated(before):
                # A file has one schema and one description, so what is already written is copied under the new ones.
                writer.close()
                description = describe(header, (dataset.observation_space, dataset.action_space), wider)
                writer, columns = _rewritten(path, columns, wider, description), wider
            batch = dataset.batch if own == columns else layout.cast(dataset.batch, columns)
            rows = max(_ROW_GROUP_BYTES * dataset.steps // max(layout.size_in_bytes(batch), 1), 1)
            for table in pictures.to_tables(batch, description, rows):
                writer.write_table(table, row_group_size=rows)
    finally:
        if writer is not None:
            writer.close()


def _stated(header: Header) -> object:
    """What a later reader would be misled without."""
    return header.names, header.facts(), header.metadata.get("env_varies")


def _open(path: Path, schema: pa.Schema) -> pq.ParquetWriter:
    # Dictionaries and statistics help with ids and flags, and only cost time on measured numbers.
    measured = (pa.types.is_nested, pa.types.is_floating, pa.types.is_large_binary)
    plain = [field.name for field in schema if not any(is_kind(field.type) for is_kind in measured)]
    codec = "zstd" if pictures.are_in(schema) else "snappy"
    return pq.ParquetWriter(
        path, schema, compression=codec, use_dictionary=plain, write_statistics=plain, write_page_checksum=True
    )


def _rewritten(path: Path, old: layout.Layout, new: layout.Layout, description: dict) -> pq.ParquetWriter:
    narrow = path.replace(files.beside(path, "narrow"))
    try:
        path.touch(narrow.stat().st_mode)
        with pq.ParquetFile(narrow) as file:
            stored = (arrow.from_table(file.read_row_group(i), old) for i in range(file.num_row_groups))
            groups = (layout.cast(batch, new) for batch in map(pictures.Restorer(old), stored))
            first = pictures.to_table(next(groups), description)
            writer = _open(path, first.schema)
            writer.write_table(first)
            for batch in groups:
                writer.write_table(pictures.to_table(batch, description))
        return writer
    finally:
        narrow.unlink()


def _regrouped(datasets: Iterable[EpisodeSet]) -> Iterator[EpisodeSet]:
    """Join small datasets, so that row groups are not tiny."""
    held, size = [], 0
    for dataset in datasets:
        held.append(dataset)
        if (size := size + layout.size_in_bytes(dataset.batch)) >= _ROW_GROUP_BYTES:
            yield EpisodeSet.concatenate(held)
            held, size = [], 0
    if held:
        yield EpisodeSet.concatenate(held)


def _is_ours(source: Source) -> bool:
    with source.open_seekable(Limits()) as file:
        return KEY.encode() in (pq.read_schema(file).metadata or {})


FORMAT = Format(
    "parquet",
    read,
    (".parquet",),
    (".arrow",),
    known_by=rb"PAR1(?![ -~\t]{4})|ARROW1|\xff\xff\xff\xff",  # a table's first title may be PAR1
    write=write,
    is_ours=_is_ours,
    is_lossless=True,
    takes_frames=True,
)
