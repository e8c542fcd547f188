"""The files of one recording, opened through rosbags."""

import contextlib
import heapq
import shutil
import struct
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from offline_rl.core import scratch
from offline_rl.core.errors import DataError, summary
from offline_rl.core.imports import optional
from offline_rl.data.decoding.ros.definitions import unpacker
from offline_rl.data.decoding.source import LFS_POINTER, Source, guarded
from offline_rl.data.read_options import Limits
from offline_rl.data.read_state import Place, Reading

SECOND = 10**9
"""Times are whole nanoseconds."""
SIGNATURES = {".bag": b"#ROSBAG V", ".mcap": b"\x89MCAP", ".db3": b"SQLite format 3"}
_ZSTANDARD = b"\x28\xb5\x2f\xfd"
_REPAIRS = {".bag": "rosbag reindex", ".mcap": "mcap recover", ".db3": "sqlite3's .recover"}


class Message(NamedTuple):
    time: int
    """When the recorder received it."""
    connection: Any
    data: bytes


class File(NamedTuple):
    name: str
    suffix: str
    reader: Any
    start: int
    end: int
    messages: int

    def continues(self, before: "File") -> bool:
        """Whether one recorder went on from that file to this. Starting another takes longer."""
        pause = max(SECOND // 10, 2 * (before.end - before.start) // max(before.messages, 1))
        return before.start < self.start and abs(self.start - before.end) <= pause


@contextlib.contextmanager
def opened(source: Source) -> Iterator[File]:
    suffix = next((suffix for suffix, magic in SIGNATURES.items() if source.first_bytes.startswith(magic)), None)
    if source.first_bytes.startswith(LFS_POINTER):
        raise DataError("it is a Git LFS pointer, not the data. Fetch that with `git lfs pull`")
    if suffix is None:
        raise DataError("it does not begin as a bag does. Copy it again")
    if source.local and (log := Path(f"{source.local}-wal")).is_file() and log.stat().st_size:
        raise DataError(
            f"some of its messages are still in {log.name}. Stop the recorder, or if it crashed, move them into the "
            f"bag with `sqlite3 {source.local.name} 'pragma wal_checkpoint'`"
        )
    library = optional("rosbags.rosbag1" if suffix == ".bag" else "rosbags.rosbag2", "ros")
    with scratch.folder() as folder, contextlib.ExitStack() as stack:
        path = Path(folder, f"bag{suffix}")  # rosbags goes by the suffix, and reads a database's path as a URI
        if source.local:
            path.symlink_to(source.local.absolute())
        else:
            with source.open() as packed, path.open("wb") as plain:
                shutil.copyfileobj(packed, plain)
        with _reporting(source.path.name, suffix):
            reader = stack.enter_context(library.Reader(path))
        yield File(source.name, suffix, reader, reader.start_time, reader.end_time, reader.message_count)


@contextlib.contextmanager
def _reporting(name: str, suffix: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # those of rosbags, SQLite and three decompressors
        if "Profile is not" in str(error):
            raise DataError("it is an MCAP file, but not one of ROS 2 messages. Export it as a table") from None
        raise DataError(
            f"the bag {name} is damaged or was not closed ({summary(error)}). Copy it again, or repair it with "
            f"{_REPAIRS[suffix]}"
        ) from None


class Bag:
    """One recording, which may be split over several files."""

    def __init__(self, files: list[File], limits: Limits) -> None:
        self.files, self.limits, self.name = files, limits, files[0].name
        self.topics: dict[str, list[Any]] = {}
        """By name, the connections that have messages."""
        for connection in (each for file in files for each in file.reader.connections if each.msgcount):
            self.topics.setdefault(connection.topic, []).append(connection)
        self.seconds = (max(file.end for file in files) - min(file.start for file in files)) / SECOND

    def messages(self, topics: Collection[str]) -> Iterator[Message]:
        """In the order of their times."""

        def of_file(file: File) -> Iterator[Message]:
            if connections := [each for each in file.reader.connections if each.topic in topics]:
                with _reporting(Path(file.name).name, file.suffix):
                    for connection, time, data in file.reader.messages(connections):
                        yield Message(time, connection, data)

        return heapq.merge(*map(of_file, self.files), key=lambda message: message.time)

    def unpacked(self, message: Message) -> Any:
        connection, data, is_ros1 = message.connection, message.data, self.files[0].suffix == ".bag"
        if not is_ros1 and data[:4] == _ZSTANDARD:
            data = guarded(pa.CompressedInputStream(pa.py_buffer(data), "zstd"), len(data), self.limits).read()
        unpack = unpacker(connection.msgtype, connection.msgdef.data, connection.msgdef.format.name, is_ros1)
        try:
            return unpack(data)
        except (optional("rosbags.serde", "ros").SerdeError, struct.error) as error:
            raise DataError(f"a message on {connection.topic} is no {connection.msgtype} ({summary(error)})") from None


def recordings(sources: list[Source], are_one: bool, reading: Reading) -> Iterator[Bag]:
    """Unless the files are known to be of one recording, their times tell. Each is open until the next is taken."""
    files: list[File] = []
    with contextlib.ExitStack() as held:
        for source in sources:
            with contextlib.ExitStack() as latest:
                try:
                    file = latest.enter_context(opened(source))
                except DataError as error:
                    reading.damage(Place(source.name), str(error))
                    continue
                if files and file.messages and not are_one and not file.continues(files[-1]):
                    yield Bag(files, reading.limits)
                    files = []
                    held.close()
                files += [file] if file.messages else []
                held.enter_context(latest.pop_all())
        if files:
            yield Bag(files, reading.limits)
