"""Recognising each file by its content, and handing it to its format."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator

from offline_rl.core.addresses import without_credentials
from offline_rl.core.errors import DataError, OfflineRLError, summary
from offline_rl.data.formats import (
    csv_files,
    hdf5,
    journal,
    json_files,
    lerobot,
    minari,
    npz,
    parquet,
    tensordicts,
    text,
    workbooks,
    zarr_stores,
)
from offline_rl.data.formats.fragments import Fragment
from offline_rl.data.formats.source import Source
from offline_rl.data.read_options import Place, Reading
from offline_rl.data.reading import paths

Reader = Callable[[Source, Reading], Iterator[Fragment]]


_BY_FIRST_BYTES: dict[bytes, Reader] = {
    b"PAR1": parquet.read,
    b"ARROW1": parquet.read,
    b"\xff\xff\xff\xff": parquet.read,
    b"\x89HDF": hdf5.read,
    b"PK": npz.read,
    journal.MAGIC: journal.read,
}
_REFUSED = {
    b"version https://git-lfs": "it is a Git LFS pointer, not the data. Fetch that with `git lfs pull`",
    b"\x93NUMPY": "it is a single array. Save observations, actions and the rest together, with numpy.savez",
    **{
        bytes([0x80, protocol]): "it is a pickle, which could run code. Save it as NPZ or Parquet"
        for protocol in (2, 3, 4, 5)
    },
}
# Formats that are a folder: each is known by one file in it.
_BY_MARKER = (minari, lerobot, tensordicts)
_DATA_SUFFIXES = {".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".arrow", ".h5", ".hdf5", ".npz"}
_DATA_SUFFIXES |= {".gz", ".zst", *workbooks.SUFFIXES}
_MALFORMED = (TypeError, LookupError, ArithmeticError, MemoryError)
_NOTE_SUFFIXES = {".md", ".rst", ".py", ".ipynb", ".yaml", ".yml", ".toml", ".html"}


def read(path: str, reading: Reading) -> Iterator[Fragment]:
    """Everything under a path."""
    yield from read_sources(paths.find(path, reading.limits), reading)
    if (policy := reading.options.policy) and policy not in reading.policies_seen:
        choices = ", ".join(sorted(reading.policies_seen)) or "none, since it is not a multi-agent RLlib file"
        raise DataError(f"{without_credentials(path)} has no policy '{policy}' for --policy. It has {choices}.")


def read_sources(found: list[Source], reading: Reading) -> Iterator[Fragment]:
    claimed: set[str] = set()
    for source in found:
        for folder_format in _BY_MARKER:
            if members := folder_format.members(source, found):
                claimed |= {member.name for member in members}
                with _reporting(source, reading):
                    yield from folder_format.read(source, members, reading)
    for folder, arrays in npz.folders(found, reading).items():
        claimed |= {array.name for array in arrays}
        with _reporting(dataclasses.replace(arrays[0], name=folder), reading):
            yield from npz.read_folder(folder, arrays, reading)
    for source in found:
        if source.name not in claimed:
            with _reporting(source, reading):
                if reader := _recognize(source, reading):
                    yield from reader(source, reading)


@contextlib.contextmanager
def _reporting(source: Source, reading: Reading) -> Iterator[None]:
    """Whatever stops a reader is told as damage to its file."""
    try:
        yield
    except DataError as error:
        if str(error).startswith(source.name):
            raise
        reading.damage(Place(source.name), str(error))
    except OfflineRLError:
        raise
    except (*_MALFORMED, *paths.ERRORS) as error:
        reading.damage(Place(source.name), f"it is damaged, cut off or malformed ({summary(error)})")


def _recognize(source: Source, reading: Reading) -> Reader | None:
    """The reader for a file, or None for one that turned up in a folder and is not data."""
    if isinstance(source, zarr_stores.Store):
        return zarr_stores.read
    head, suffix = source.head(), source.path.suffix.lower()
    must_read = not source.found_by_search or suffix in _DATA_SUFFIXES
    if not head:
        if source.found_by_search and must_read:
            reading.note(Place(source.name), "empty file", "it is empty, and is skipped")
        return None
    for first_bytes, reason in _REFUSED.items():
        if head.startswith(first_bytes):
            if must_read:
                raise DataError(reason)
            return None
    if head.startswith(b"\xd0\xcf\x11\xe0"):  # Office's older container
        return workbooks.read if must_read else None
    if head.startswith(b"PK") and workbooks.is_zipped_workbook(source, reading.limits):
        return workbooks.read
    for first_bytes, reader in _BY_FIRST_BYTES.items():
        if head.startswith(first_bytes):
            return reader if must_read or reader is not npz.read or suffix not in (".xlsx", ".docx") else None
    if not must_read and suffix in _NOTE_SUFFIXES:
        return None
    beginning = text.beginning(source)
    content = "".join(
        line for line in beginning.splitlines(True) if not line.lstrip().startswith(("#", "//", "```"))
    ).lstrip()
    if re.match(r'\{\s*("|\}|$)|\[\s*([\[\]{]|$)', content) or (content[:1] in ("{", "[") and "json" in suffix):
        if source.found_by_search and json_files.is_side_file(source, reading):
            return None
        return json_files.read if must_read or re.search(r'"(type|obs|state|act)', content) else None
    if re.search(r"[\x00-\x08]", beginning[:16]) or 20 * beginning.count("\0") > len(beginning):
        if must_read:
            raise DataError("its format is not recognised. docs/datasets.md lists those that can be read")
        return None
    if not content:
        return json_files.read  # only blank lines so far
    return csv_files.read if must_read or csv_files.has_header(beginning, reading) else None
