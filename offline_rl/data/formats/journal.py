"""Finished episodes, appended beside a file that cannot be appended to, until they are folded into it.

A journal is `MAGIC`, the fingerprint of the file as it was, and then records: a length, a CRC-32, an Arrow stream.
"""

import re
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from offline_rl.data.decoding.fragments import Fragment
from offline_rl.data.decoding.pictures import pictures
from offline_rl.data.decoding.rows.tables import table_fragments
from offline_rl.data.decoding.source import Source
from offline_rl.data.episode_set import EpisodeSet
from offline_rl.data.formats.base import Format
from offline_rl.data.read_state import Place, Reading
from offline_rl.data.schema import layout

SUFFIX = ".journal"
MAGIC = b"offline-rl journal 1\n"
_NUMBERS = struct.Struct("<QI")


def path_for(path: Path) -> Path:
    return path.with_name(path.name + SUFFIX)


def opening(path: Path) -> bytes:
    """How a journal for `path` begins. Once the file has changed, the journal is known to be folded in."""
    if not path.exists():
        return MAGIC + _NUMBERS.pack(0, 0)
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - 2**16, 0))
        return MAGIC + _NUMBERS.pack(path.stat().st_size, zlib.crc32(file.read()))


def record(dataset: EpisodeSet) -> bytes:
    table, sink = pictures.to_table(dataset.batch, dataset.description()), pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression="zstd" if pictures.are_in(table.schema) else None)
    with pa.ipc.new_stream(sink, table.schema, options=options) as stream:
        stream.write_table(table)
    payload = sink.getvalue().to_pybytes()
    return _NUMBERS.pack(len(payload), zlib.crc32(payload)) + payload


def read(source: Source, reading: Reading) -> Iterator[Fragment]:
    with source.open() as file:
        begins = file.read(len(MAGIC) + _NUMBERS.size)
        base = source.local.with_suffix("") if source.local and source.local.suffix == SUFFIX else None
        if base and base.exists() and begins != opening(base):
            return
        message = "the recording is still running or was interrupted; its finished episodes are read from this journal"
        reading.note(Place(source.name), "interrupted", message)
        number = 0
        while len(numbers := file.read(_NUMBERS.size)) == _NUMBERS.size:
            size, checksum = _NUMBERS.unpack(numbers)
            payload = file.read(min(size, source.size if source.local else reading.limits.unpacked_bytes))
            place = Place(source.name, "episode", number := number + 1)
            if not size or len(payload) < size:
                return  # torn by the crash
            if zlib.crc32(payload) != checksum:
                reading.damage(place, "the record is damaged")
                continue
            table = pa.ipc.open_stream(payload).read_all()
            if parts := list(table_fragments([table], table.schema, source.name, reading)):
                batch = layout.join([part.batch for part in parts])
                yield Fragment(batch, place, is_episode=True, header=parts[0].header, is_ours=parts[0].is_ours)


def is_journal(path: Path) -> bool:
    """Or as much of one as a crash left."""
    return path.is_file() and MAGIC.startswith(Source.of(path, False).head(len(MAGIC)).rstrip(b"\0"))


FORMAT = Format("journal", read, known_by=re.escape(MAGIC))
