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
    """One file. `open` gives its bytes, already unpacked if it was compressed."""

    name: str
    open: Callable[[], IO[bytes]]
    size: int
    """Bytes as stored."""
    found_by_search: bool = False
    """Whether it turned up in a folder or an archive, and so may be a note rather than data."""
    local: Path | None = None
    """Where it is on disk, if it can be read from there as it is."""
    files: dict[str, "Source"] = field(default_factory=dict)
    """If it describes a dataset of several files: those, by their paths within its folder."""
    format_name: str = ""
    """Of the format that found those."""

    @staticmethod
    def of(file: Path, found_by_search: bool) -> "Source":
        return Source(str(file), lambda: file.open("rb"), file.stat().st_size, found_by_search, file)

    @cached_property
    def path(self) -> PurePosixPath:
        return PurePosixPath(self.name.replace("\\", "/"))

    @cached_property
    def first_bytes(self) -> bytes:
        return self.head(512)

    def head(self, size: int = 512) -> bytes:
        with self.open() as file:
            return file.read(size)

    def read(self, limits: Limits) -> bytes:
        with self.open() as file:
            blocks, size = [], 0
            while block := file.read(2**20):
                blocks.append(block)
                if (size := size + len(block)) > limits.unpacked_bytes:
                    raise limits.exceeded("unpacked_bytes", "its size")
            return b"".join(blocks)

    def open_seekable(self, limits: Limits) -> IO[bytes]:
        file = self.open()
        if file.seekable():
            return file
        file.close()
        return io.BytesIO(self.read(limits))

    def open_for_long(self, limits: Limits) -> IO[bytes]:
        """Seekable, and without holding a local file open, since a folder may have more archives than we may open."""
        return io.BufferedReader(_Reopening(self.local)) if self.local else self.open_seekable(limits)


def folders(descriptions: Mapping[PurePosixPath, Source], found: list[Source]) -> list[Source]:
    """The file that describes each of these folders, with the `files` that lie in it and in no inner one."""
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
