"""Whether an output would replace its own source, or be read as a part of it the next time."""

import fnmatch
import functools
import glob
import os
import urllib.parse
from collections.abc import Iterator
from pathlib import Path

from offline_rl.core import addresses
from offline_rl.core.errors import DataError
from offline_rl.data.dataset import Dataset
from offline_rl.data.formats import journal
from offline_rl.data.formats.registry import Output, output_for, outputs
from offline_rl.data.loading import PathLike, Source, Sources, Stream, datasets_of, listed, source_names
from offline_rl.data.read_options import ReadKeywords
from offline_rl.data.reading.paths import is_hidden, local_path
from offline_rl.data.statistics.duplicates import fingerprints, has_few_states
from offline_rl.data.writing import saving


def check_output(sources: Sources, out: PathLike, file_format: str | None, options: ReadKeywords) -> None:
    """An output may be one of the sources if it is named as such, is read whole, and is written without loss."""
    parts = listed(sources)
    named = [part for part in parts if isinstance(part, str | os.PathLike) and is_same_file(os.fspath(part), out)]
    output = output_for(source_names(out)[0].partition("?")[0], file_format)
    drops_rows = any(map(options.get, ("salvage", "policy", "time"))) or options.get("missing") in ("cut", "hold")
    if drops_rows or not (named and output and output.format.is_lossless):
        refuse_overlap(sources, out, file_format)
    elif others := [part for index, part in enumerate(parts) if index != parts.index(named[0])]:
        refuse_overlap(others, out, file_format)
        _refuse_doubling(named[0], others, options)


def refuse_overlap(sources: Sources, out: PathLike, file_format: str | None = None) -> None:
    for path in paths_of(sources):
        if overlaps(path, out, file_format):
            shown_out, shown_source = source_names([out, path])
            raise DataError(
                f"The output {shown_out} overlaps the source {shown_source}, so it would replace those episodes or be "
                "read with them. Choose a different path, outside the source."
            )


def _refuse_doubling(out: PathLike, others: list[Source], options: ReadKeywords) -> None:
    """Run a second time, `merge data/* --out data/all.parquet` names its earlier result among the sources."""
    held, by_chance = set[bytes](), False
    for dataset in datasets_of(out, options):
        held.update(fingerprints(dataset))
        by_chance = has_few_states(dataset)
    for other in others:
        coming = {digest for dataset in datasets_of(other, options) for digest in fingerprints(dataset)}
        if (shared := held & coming) and (not by_chance or shared in (held, coming)):
            raise DataError(
                f"The output {source_names(out)[0]} overlaps the source {', '.join(source_names(other))}: both hold "
                f"{len(shared):,} of the episodes, which would be doubled. Leave one of the two out of the sources."
            )


def paths_of(sources: Sources) -> list[str]:
    groups = (s.paths if isinstance(s, Stream) else [] if isinstance(s, Dataset) else [s] for s in listed(sources))
    return [os.fspath(path) for group in groups for path in group]


def is_same_file(source: str, out: PathLike) -> bool:
    if addresses.is_remote(source) or addresses.is_remote(os.fspath(out)):
        return _remote_place(source) == _remote_place(os.fspath(out)) and bool(output_for(_remote_place(source).name))
    return local_path(source).is_file() and local_path(source).resolve() == local_path(os.fspath(out)).resolve()


def overlaps(source: str, out: PathLike, file_format: str | None = None) -> bool:
    """`source` is a file, folder, glob or URI. `out` need not exist yet."""
    out = os.fspath(out)
    if addresses.is_remote(source) != addresses.is_remote(out):
        return False
    if addresses.is_remote(out):
        read, written = _remote_place(source), _remote_place(out)
        new = _new_files(
            written, output_for("", file_format) or outputs()["parquet"], addresses.parse(out).place.endswith("/")
        )
        return read.is_relative_to(written) or any(x.is_relative_to(read) or fnmatch.fnmatch(x, read) for x in new)
    written, output, is_folder = saving.destination(out, file_format)
    # Writing replaces a link, but what it points to is spared too.
    places = {written.resolve(), written.parent.resolve() / written.name}
    found = list(_entries(pattern := local_path(source)))
    if journal.path_for(written).resolve() in found or any(x.is_relative_to(place) for x in found for place in places):
        return True
    new = [file for place in places for file in _new_files(place, output, is_folder)]
    return any(_would_find(searched, file) for searched in (pattern, *filter(Path.is_dir, found)) for file in new)


def _remote_place(uri: str) -> Path:
    """A path that two addresses share if they name the same thing in the same store."""
    if not addresses.is_remote(uri):
        return Path()
    address = addresses.parse(uri)
    store = urllib.parse.quote(f"{address.scheme}:{address.endpoint}", safe="")
    return Path(store, urllib.parse.unquote(address.place).lstrip("/"))


def _new_files(out: Path, output: Output, is_folder: bool) -> list[Path]:
    """Files such as writing to `out` makes."""
    inside = [f"output-0_worker-0_00000{output.suffix}"] if is_folder else output.format.written_files
    return [out / name for name in inside] or [out]


def _matches(pattern: Path) -> list[Path]:
    if pattern.exists() or not glob.has_magic(str(pattern)):
        return [pattern]
    return [Path(match) for match in glob.glob(str(pattern), recursive=True)]  # noqa: PTH207


def _entries(pattern: Path) -> Iterator[Path]:
    """What the pattern names, and where the links inside those folders lead."""
    for match in _matches(pattern):
        yield match.resolve()
        yield from (entry.resolve() for entry in match.rglob("*") if entry.is_symlink())


def _would_find(source: Path, file: Path) -> bool:
    """Whether reading `source` would find `file` once it exists, itself or in a folder."""
    existing = functools.cache(lambda pattern: {match.resolve() for match in _matches(pattern)})

    def names(pattern: Path, path: Path) -> bool:
        if path in existing(pattern):
            return True
        if not glob.has_magic(str(pattern)) or pattern.exists() or path == path.parent:
            return False
        if pattern.name == "**":
            return names(pattern.parent, path) or (not is_hidden(path.name) and names(pattern, path.parent))
        visible = pattern.name.startswith(".") or not is_hidden(path.name)
        return visible and fnmatch.fnmatch(path.name, pattern.name) and names(pattern.parent, path.parent)

    return any(names(source, path) for path in (file, *file.parents) if not is_hidden(str(file.relative_to(path))))
