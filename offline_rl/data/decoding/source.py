"""What a format's reader is given: one file, wherever it lies and however it was packed."""

import io
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import IO, Any

from offline_rl.data.read_options import Limits

LFS_POINTER = b"version https://git-lfs"
COMPRESSED = (".gz", ".zst", ".zstd", ".xz", ".bz2", ".lz4")
ZIP = rb"PK(\x03\x04|\x05\x06|\x07\x08)"
_MAX_GROWTH = 200


@dataclass(frozen=True)
class Source:
    """The file that a format's `read` is given. It may be local, remote, compressed or inside an archive.

    Args:
        name: The path or address of the file, for messages.
        open: A function that opens the file for reading bytes. They are already decompressed.
        size: The size of the file as it is stored, in bytes.
        found_by_search: Whether the file was found in a folder or an archive, and so may not be data at all.
        local: The path of the file, if it lies uncompressed on a local disk.
        files: If the file describes a dataset of several files, those files by their paths within its folder.
        format_name: The name of the format whose `find_folders` found those files.

    Example:
        ```python
        from pathlib import Path

        from offline_rl.data.formats import Source

        source = Source.of(Path("datasets/room-export.csv"), found_by_search=False)
        with source.open() as file:
            print(source.path.suffix, file.readline())
        ```
    """

    name: str
    open: Callable[[], IO[bytes]]
    size: int
    found_by_search: bool = False
    local: Path | None = None
    files: dict[str, "Source"] = field(default_factory=dict)
    format_name: str = ""

    @staticmethod
    def of(file: Path, found_by_search: bool) -> "Source":
        """The source for an uncompressed local file."""
        return Source(str(file), lambda: file.open("rb"), file.stat().st_size, found_by_search, file)

    @cached_property
    def path(self) -> PurePosixPath:
        """`name` as a path, for its suffix or its parents. Use `open` to read the file."""
        return PurePosixPath(self.name.replace("\\", "/"))

    @cached_property
    def first_bytes(self) -> bytes:
        """The first 512 bytes of the content."""
        return self.head(512)

    def head(self, size: int = 512) -> bytes:
        with self.open() as file:
            return file.read(size)

    def read(self, limits: Limits) -> bytes:
        """Read the whole content into memory.

        Args:
            limits: `reading.limits`. Content that is larger than its `unpacked_bytes` raises `DataError`.

        Returns:
            The decompressed bytes.

        Example:
            ```python
            def read(source, reading):
                for line in source.read(reading.limits).splitlines():
                    states, actions = line.split(b"|")
                    yield {"state": list(map(float, states.split())), "action": list(map(float, actions.split()))}
            ```
        """
        with self.open() as file:
            blocks, size = [], 0
            while block := file.read(2**20):
                blocks.append(block)
                if (size := size + len(block)) > limits.unpacked_bytes:
                    raise limits.exceeded("unpacked_bytes", "its size")
            return b"".join(blocks)

    def open_seekable(self, limits: Limits) -> IO[bytes]:
        """Open the file for a library that needs to seek. A compressed stream is first read into memory.

        Args:
            limits: `reading.limits`. Its `unpacked_bytes` bounds what is read into memory.

        Returns:
            A seekable binary file, which the caller closes.

        Example:
            ```python
            import numpy as np


            def read(source, reading):
                with source.open_seekable(reading.limits) as file:
                    yield dict(np.load(file))
            ```
        """
        file = self.open()
        if file.seekable():
            return file
        file.close()
        return io.BytesIO(self.read(limits))

    def open_for_long(self, limits: Limits) -> IO[bytes]:
        """Seekable, and without holding a local file open, since a folder may have more archives than we may open."""
        return io.BufferedReader(_Reopening(self.local)) if self.local else self.open_seekable(limits)


def folders(descriptions: Mapping[PurePosixPath, Source], found: list[Source]) -> list[Source]:
    """Group files into datasets that are folders, for a format's `find_folders`.

    Args:
        descriptions: For each folder that is a dataset, the file that describes it.
        found: All the files that `find_folders` was given.

    Returns:
        Each describing file, with the files of its folder as `files`. Those of a dataset nested in it are left out.

    Example:
        ```python
        from offline_rl.data.formats import folders


        def find_folders(found, reading):
            return folders({file.path.parent: file for file in found if file.path.name == "trials.ini"}, found)
        ```
    """
    datasets = {folder: replace(source, files={}) for folder, source in descriptions.items()}
    for source in found if datasets else ():
        if folder := next((parent for parent in source.path.parents if parent in datasets), None):
            datasets[folder].files[source.path.relative_to(folder).as_posix()] = source
    return list(datasets.values())


class _Reopening(io.RawIOBase):
    def __init__(self, path: Path) -> None:
        self.path, self.position = path, 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = 0) -> int:
        start = self.path.stat().st_size if whence == io.SEEK_END else self.position * whence
        if start + offset < 0:
            raise OSError("the file is too short")
        self.position = start + offset
        return self.position

    def readinto(self, buffer: Any) -> int:
        with self.path.open("rb", buffering=0) as file:
            file.seek(self.position)
            self.position += (size := file.readinto(buffer))
        return size


def guarded(unpacked: IO[bytes], stored_size: int, limits: Limits) -> IO[bytes]:
    """A stream that refuses to grow without bound."""
    return io.BufferedReader(_Guard(unpacked, max(limits.unpacked_bytes, _MAX_GROWTH * stored_size), limits), 2**16)


class _Guard(io.RawIOBase):
    def __init__(self, file: Any, allowance: int, limits: Limits) -> None:
        self.file, self.allowance, self.limits = file, allowance, limits

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = self.file.readinto(buffer)
        self.allowance -= size
        if self.allowance < 0:
            raise self.limits.exceeded("unpacked_bytes", "its decompressed size")
        return size

    def close(self) -> None:
        self.file.close()
        super().close()
