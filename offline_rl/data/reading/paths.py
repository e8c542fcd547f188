"""From a path, glob or URI to the files in it, archives opened in place."""

import fnmatch
import glob
import re
import tarfile
import urllib.parse
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any, NoReturn
from zipfile import BadZipFile, ZipFile

import pyarrow as pa
from pyarrow import fs

from offline_rl.core import addresses
from offline_rl.core.errors import DataError, suggestion
from offline_rl.data.column_names import natural_order
from offline_rl.data.formats import journal, zarr_stores
from offline_rl.data.formats.source import Source, guarded
from offline_rl.data.read_options import Limits

UNFINISHED_UPLOAD = "offline-rl-unfinished-upload"
_CODECS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"BZh": "bz2", b"\x04\x22\x4d\x18": "lz4"}
ERRORS = (OSError, EOFError, RuntimeError, ValueError, BadZipFile, tarfile.TarError, zlib.error, pa.ArrowException)
"""What the libraries for archives and compression raise on damaged input."""
_MAX_ARCHIVE_DEPTH = 3


def find(path: str, limits: Limits) -> list[Source]:
    """The files that a path names, in natural order, without hidden ones."""
    found = _remote(path) if re.match(r"[a-zA-Z][a-zA-Z0-9+.-]+://", path) else _local(path)
    return [inner for source in _in_order(found) for inner in _unwrapped(source, limits)]


def local_path(text: str) -> Path:
    """Of a plain path or a `file://` URI."""
    return Path(urllib.parse.unquote(addresses.parse(text).place) if text.startswith("file://") else text).expanduser()


def _refuse_unfinished(folder: object) -> NoReturn:
    raise DataError(
        f"{folder} is incomplete: its upload is still running or was interrupted, as {UNFINISHED_UPLOAD} in it shows. "
        "Wait for it, or write the dataset again."
    )


def _in_order(sources: list[Source]) -> list[Source]:
    return sorted(zarr_stores.gathered(sources), key=lambda source: natural_order(source.name))


def is_hidden(relative: str) -> bool:
    parts = (part for part in PurePosixPath(relative).parts if part not in zarr_stores.HIDDEN_FILES)
    return any(part.startswith((".", "~$")) or part == "__MACOSX" for part in parts)


def _local(text: str) -> list[Source]:
    path = Path(text).expanduser()
    names = [str(path), f"{path}{journal.SUFFIX}"]
    matches, searched = [Path(name) for name in names if Path(name).exists()], False
    if not matches and glob.has_magic(text):
        matches = [Path(match) for name in names for match in glob.glob(name, recursive=True)]  # noqa: PTH207
        searched = True
    if not matches and (shown := addresses.without_credentials(text)) != text:
        raise DataError(f"{shown} was taken for a local path. Give an address as text that starts with SCHEME://.")
    if not matches:
        siblings = [str(other) for other in path.parent.iterdir()] if path.parent.is_dir() else []
        problem = "matches no file" if searched else "does not exist"
        raise DataError(f"{text} {problem}.{suggestion(str(path), siblings) or ' Check the path.'}")
    files: dict[Path, bool] = {}
    for match in matches:
        inside = (file for file in match.rglob("*") if not is_hidden(file.relative_to(match).as_posix()))
        files |= dict.fromkeys(filter(Path.is_file, inside), True) if match.is_dir() else {match: searched}
    for folder in {file.parent for file in files}:  # a copy of a remote folder brings the marker along
        if (folder / UNFINISHED_UPLOAD).exists():
            _refuse_unfinished(folder)
    return [Source.of(file, found) for file, found in files.items()]


def _remote(uri: str) -> list[Source]:
    shown = addresses.without_credentials(uri)
    try:
        system, path = fs.FileSystem.from_uri(addresses.escaped(uri))
        if isinstance(system, fs.LocalFileSystem):
            return _local(path)
        root = path.partition("*")[0].rpartition("/")[0] if "*" in path else path
        infos = [system.get_file_info(root)]
        if searched := infos[0].type == fs.FileType.Directory:
            infos = system.get_file_info(fs.FileSelector(root, recursive=True))
    except (OSError, ValueError, pa.ArrowException) as error:
        raise DataError(f"Cannot open {shown}: {addresses.redacted(error, uri)}") from None
    wanted = [
        info
        for info in infos
        if info.is_file and not is_hidden(info.path[len(root) :]) and (root == path or fnmatch.fnmatch(info.path, path))
    ]
    scheme = uri.partition("://")[0]
    for folder in (info.path.rpartition("/")[0] for info in infos if info.base_name == UNFINISHED_UPLOAD):
        if any(info.path.startswith(f"{folder}/") for info in wanted):
            _refuse_unfinished(f"{scheme}://{folder}")
    if not wanted:
        raise DataError(f"{shown} does not exist, or holds no file. Check the address.")

    return [
        Source(f"{scheme}://{info.path}", partial(system.open_input_file, info.path), info.size, searched)
        for info in wanted
    ]


def _unwrapped(source: Source, limits: Limits, depth: int = 0) -> Iterator[Source]:
    """The file itself, its decompressed content, or the members of the archive that it is."""
    try:
        head = source.head()
        if codec := next((name for magic, name in _CODECS.items() if head.startswith(magic)), None):
            opener = partial(_unpacking, lambda: pa.CompressedInputStream(source.open(), codec), source.size, limits)
            inner = [Source(source.name, opener, source.size, source.found_by_search)]
        elif head.startswith(b"PK"):
            inner = _zip_members(source, limits)
        elif head[257:262] == b"ustar":
            inner = _tar_members(source, limits)
        else:
            inner = [source]
    except (DataError, *ERRORS) as error:
        reason = getattr(error, "strerror", None) or f"it is damaged or incomplete ({error})"
        raise DataError(f"Cannot read {source.name}: {error if isinstance(error, DataError) else reason}.") from None
    for member in _in_order(inner):
        if member is source:
            yield source
        elif depth == _MAX_ARCHIVE_DEPTH:
            raise DataError(f"{source.name} is packed more than {_MAX_ARCHIVE_DEPTH} times over. Unpack it first.")
        else:
            yield from _unwrapped(member, limits, depth + 1)


def _unpacking(unpack: Callable[[], IO[bytes]], stored_size: int, limits: Limits) -> IO[bytes]:
    return guarded(unpack(), stored_size, limits)


def _zip_members(source: Source, limits: Limits) -> list[Source]:
    archive = ZipFile(source.open_seekable(limits))
    members = [info for info in archive.infolist() if not info.is_dir() and not is_hidden(info.filename)]
    if all(info.filename.endswith(".npy") for info in members) or "[Content_Types].xml" in archive.namelist():
        return [source]  # an NPZ or an office document: one file, not an archive of files
    openers = {info: partial(_unpacking, partial(archive.open, info), info.compress_size, limits) for info in members}
    return [Source(f"{source.name}/{info.filename}", openers[info], info.compress_size, True) for info in members]


def _tar_members(source: Source, limits: Limits) -> list[Source]:
    archive: Any = tarfile.open(fileobj=source.open_seekable(limits))  # noqa: SIM115 - members are read later
    members = [info for info in archive if info.isreg() and not info.issparse() and not is_hidden(info.name)]
    return [
        Source(f"{source.name}/{info.name}", partial(archive.extractfile, info), info.size, True) for info in members
    ]
