"""From a path, glob or URI to the files in it, archives opened in place."""

import fnmatch
import glob
import lzma
import os
import posixpath
import re
import tarfile
import urllib.parse
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any, NoReturn
from zipfile import BadZipFile, ZipFile, ZipInfo

import pyarrow as pa
from pyarrow import fs

from offline_rl.core import addresses
from offline_rl.core.errors import DataError, suggestion
from offline_rl.core.files import is_left_by_a_file_manager
from offline_rl.data.decoding.source import COMPRESSED, ZIP, Source, guarded
from offline_rl.data.formats import formats, journal, minari, zarr_stores
from offline_rl.data.read_options import Limits
from offline_rl.data.read_state import Reading
from offline_rl.data.schema.column_names import natural_order

UNFINISHED_UPLOAD = "offline-rl-unfinished-upload"
_CODECS = {
    rb"\x1f\x8b": "gzip",
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": "zstd",
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": "bz2",
    rb"\x04\x22\x4d\x18": "lz4",
    rb"\xfd7zXZ\0|\x5d\0\0..\xff{8}": "xz",
}
ERRORS = (
    *(OSError, EOFError, RuntimeError, ValueError),
    *(BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, pa.ArrowException),
)
"""What the libraries for archives and compression raise on damaged input."""
_MAX_ARCHIVE_DEPTH = 3


@dataclass(frozen=True)
class Unopened(Source):
    """An entry of a folder or an archive that gives no content, such as a broken link."""

    reason: str = ""


def _unopened(name: object, reason: str) -> Source:
    def refuse() -> NoReturn:
        raise DataError(f"{name}: {reason}.")

    return Unopened(str(name), refuse, 0, True, reason=reason)


def find(path: str, reading: Reading) -> list[Source]:
    """The files that a path names, in natural order, without hidden ones. A dataset of several files is one source."""
    found = _remote(path) if re.match(r"[a-zA-Z][a-zA-Z0-9+.-]+://", path) else _local(path)
    sources = list(_unpacked(found, reading))
    names: dict[str, str] = {}  # one for each file, though a link such as `latest.csv` gives it another
    for name in sorted((source.name for source in sources), key=os.path.islink):
        names.setdefault(os.path.realpath(name), name)
    kept = set(names.values())
    return [source for source in sources if source.files or source.name in kept]


def local_path(text: str) -> Path:
    """Of a plain path or a `file://` URI."""
    return Path(urllib.parse.unquote(addresses.parse(text).place) if text.startswith("file://") else text).expanduser()


def source_path(text: str) -> Path:
    """Likewise, or the folder in Minari's store if the text is an id there and no path."""
    path, stored = local_path(text), minari.in_store(text)
    return stored if stored and not path.exists() and stored.is_dir() else path


def _refuse_unfinished(folder: object) -> NoReturn:
    raise DataError(
        f"{folder} is incomplete: its upload is still running or was interrupted, as {UNFINISHED_UPLOAD} in it shows. "
        "Wait for it, or write the dataset again."
    )


def _gathered(found: list[Source], reading: Reading) -> list[Source]:
    """In natural order, with the files of each dataset that has several replaced by one source."""
    found.sort(key=lambda source: natural_order(source.name))
    datasets: list[Source] = []
    for each in formats():
        try:
            own = each.find_folders(found, reading) if each.find_folders else ()
            datasets += [replace(dataset, format_name=each.name) for dataset in own]
        except ERRORS as error:
            raise DataError(f"Cannot read a file that may describe a dataset: {error}.") from None
        if claimed := {file.name for dataset in datasets for file in dataset.files.values()}:
            found = [source for source in found if source.name not in claimed]
    return sorted([*found, *datasets], key=lambda source: natural_order(source.name)) if datasets else found


def is_hidden(relative: str) -> bool:
    parts = (part for part in PurePosixPath(relative).parts if part not in zarr_stores.HIDDEN_FILES)
    return any(part.startswith((".", "~$")) or part == "__MACOSX" or is_left_by_a_file_manager(part) for part in parts)


def _local(text: str) -> list[Source]:
    path = source_path(text)
    names = [str(path), f"{path}{journal.SUFFIX}"]
    matches = [Path(name) for name in names if Path(name).exists()]
    if searched := not matches and glob.has_magic(text):
        matches = [Path(match) for name in names for match in glob.glob(name, recursive=True)]  # noqa: PTH207
    if not matches and (shown := addresses.without_credentials(text)) != text:
        raise DataError(f"{shown} was taken for a local path. Give an address as text that starts with SCHEME://.")
    if not matches:
        siblings = [str(other) for other in path.parent.iterdir()] if path.parent.is_dir() else []
        problem = "matches no file" if searched else "does not exist"
        advice = suggestion(str(path), siblings) or " Check the path."
        if stored := minari.in_store(text):
            advice += f" Nor is it in Minari's store, at {stored}. If it is an id, run `minari download {text}`."
        raise DataError(f"{text} {problem}.{advice}")
    found: dict[str, Source] = {}
    entered = {match.resolve() for match in matches if match.is_dir() and not match.is_symlink()}
    for match in matches:
        if not match.is_dir():
            found[str(match)] = _entry(match) if searched else Source.of(match, False)
        elif not (match.is_symlink() and match.resolve() in entered):
            found |= {source.name: source for source in _inside(match, entered)}
    for folder in {Path(name).parent for name in found}:  # a copy of a remote folder brings the marker along
        if (folder / UNFINISHED_UPLOAD).exists():
            _refuse_unfinished(folder)
    return list(found.values())


def _inside(top: Path, entered: set[Path]) -> Iterator[Source]:
    """Links to folders are followed last, and only to those that have not been `entered` under another name."""
    folders, links = [top], list[Path]()
    while folders or links:
        folder = folders.pop() if folders else links.pop(0)
        if folder is not top and (real := folder.resolve()) in entered:
            continue
        if folder is not top and real in top.resolve().parents:
            yield _unopened(folder, f"it is a link to {real}, which holds the folder itself")
            continue
        entered.add(folder.resolve())
        try:
            entries = sorted(entry for entry in folder.iterdir() if not is_hidden(entry.name))
        except OSError as error:
            yield _unopened(folder, error.strerror or str(error))
            continue
        for entry in entries:
            if entry.is_dir():
                (links if entry.is_symlink() else folders).append(entry)
            else:
                yield _entry(entry)


def _entry(file: Path) -> Source:
    if file.is_file():
        return Source.of(file, True)
    if file.is_symlink() and not file.exists():
        return _unopened(file, f"it is a link to {file.readlink()}, which does not exist")
    return _unopened(file, "it is a pipe, a socket or a device")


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


def _unpacked(found: list[Source], reading: Reading, depth: int = 0) -> Iterator[Source]:
    """Each file itself, its decompressed content, or the members of the archive that it is."""
    for source in _gathered(found, reading):
        if source.files:  # raw numbers may begin like anything, so here only a name shows compression
            plain = {name: _plain(x, reading.limits) for name, x in source.files.items() if name.endswith(COMPRESSED)}
            yield replace(source, files=source.files | plain)
        elif isinstance(source, Unopened) or (inner := _contents(source, reading.limits)) == [source]:
            yield source
        elif depth == _MAX_ARCHIVE_DEPTH:
            raise DataError(f"{source.name} is packed more than {_MAX_ARCHIVE_DEPTH} times over. Unpack it first.")
        else:
            yield from _unpacked(inner, reading, depth + 1)


def _contents(source: Source, limits: Limits) -> list[Source]:
    try:
        if (plain := _plain(source, limits)) is not source:
            return [plain]
        if re.match(ZIP, source.first_bytes):
            return _zip_members(source, limits)
        return _tar_members(source, limits) if source.first_bytes[257:262] == b"ustar" else [source]
    except (DataError, *ERRORS) as error:
        reason = getattr(error, "strerror", None) or f"it is damaged or incomplete ({error})"
        raise DataError(f"Cannot read {source.name}: {error if isinstance(error, DataError) else reason}.") from None


def _plain(source: Source, limits: Limits) -> Source:
    """Decompressed, if it is compressed."""
    codec = next((name for magic, name in _CODECS.items() if re.match(magic, source.first_bytes, re.DOTALL)), None)

    def decompressed() -> IO[bytes]:
        if codec == "xz":  # it closes only a file that it has opened itself
            return guarded(lzma.LZMAFile(source.local or source.open()), source.size, limits)
        return guarded(pa.CompressedInputStream(source.open(), codec), source.size, limits)

    return Source(source.name, decompressed, source.size, source.found_by_search) if codec else source


def _zip_members(source: Source, limits: Limits) -> list[Source]:
    archive = ZipFile(source.open_for_long(limits))
    members = [info for info in archive.infolist() if not info.is_dir() and not is_hidden(info.filename)]
    is_document = "[Content_Types].xml" in archive.NameToInfo or "META-INF/manifest.xml" in archive.NameToInfo
    if is_document or all(info.filename.endswith(".npy") for info in members):
        return [source]  # an NPZ or an office document: one file, not an archive of files

    def unpacked(info: ZipInfo) -> IO[bytes]:
        return guarded(archive.open(info), info.compress_size, limits)

    return [Source(f"{source.name}/{x.filename}", partial(unpacked, x), x.compress_size, True) for x in members]


def _tar_members(source: Source, limits: Limits) -> list[Source]:
    archive: Any = tarfile.open(fileobj=source.open_for_long(limits))  # noqa: SIM115 - members are read later
    members = [info for info in archive if not info.isdir() and not is_hidden(info.name)]
    names = {posixpath.normpath(name) for info in members for name in (info.name, posixpath.dirname(info.name))}
    found = []
    for info in members:
        name, target = f"{source.name}/{info.name}", posixpath.join(posixpath.dirname(info.name), info.linkname)
        if info.islnk() or (info.isreg() and not info.issparse()):
            found.append(Source(name, partial(archive.extractfile, info), info.size, True))
        elif not (info.issym() and posixpath.normpath(target) in names):  # which is read under its own name
            found.append(_unopened(name, "it is a link that leaves the archive, or a sparse or special file"))
    return found
