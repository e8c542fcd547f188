"""Writing must not change what a source reads: neither replace a part of it, nor add one that it would find."""

import fnmatch
import functools
import glob
import os
import urllib.parse
from pathlib import Path

from offline_rl.core import addresses
from offline_rl.core.errors import DataError
from offline_rl.data.formats import journal
from offline_rl.data.formats.registry import Output, output_for, outputs
from offline_rl.data.loading import PathLike, Source, Sources, datasets_of, listed, paths_of, source_names
from offline_rl.data.read_options import ReadKeywords
from offline_rl.data.reading.paths import is_hidden, local_path, source_path
from offline_rl.data.statistics.duplicates import fingerprints, has_few_states
from offline_rl.data.writing import saving


def check_output(sources: Sources, out: PathLike, file_format: str | None, options: ReadKeywords) -> None:
    """The one exception: a file may be replaced if it is named as a source, read whole, and written without loss."""
    others = listed(sources)
    named = [part for part in others if isinstance(part, str | os.PathLike) and is_same_file(os.fspath(part), out)]
    output = output_for(source_names(out)[0].partition("?")[0], file_format)
    drops_rows = any(map(options.get, ("salvage", "policy", "time"))) or options.get("missing") in ("cut", "hold")
    if is_in_place := named and output and output.format.is_lossless and not drops_rows:
        others.remove(named[0])
    refuse_overlap(others, out, file_format)
    if is_in_place and others:
        _refuse_doubling(named[0], others, options)


def refuse_overlap(sources: Sources, out: PathLike, file_format: str | None = None) -> None:
    for path in paths_of(sources):
        if overlaps(path, out, file_format):
            shown_out, shown_source = source_names([out, path])
            raise DataError(
                f"The output {shown_out} overlaps the source {shown_source}, so it would replace those episodes or be "
                "read with them. Choose a different path, outside the source."
            )


def refuse_replacing(sources: Sources, file: PathLike) -> None:
    """Refuses a file that is no dataset, such as a video, where it would replace a part of a source.

    Args:
        sources: What is read.
        file: What is to be written.
    """
    for path in paths_of(sources):
        if Path(file).exists() and overlaps(path, file, "parquet"):
            raise DataError(f"{file} is a part of the source {source_names(path)[0]}. Choose a path outside it.")


def _refuse_doubling(out: PathLike, others: list[Source], options: ReadKeywords) -> None:
    """Run a second time, `merge data/* --out data/all.parquet` names its earlier result among the sources."""
    held, by_chance = set[bytes](), False
    for dataset in datasets_of(out, options, lazy_frames=True):
        held.update(fingerprints(dataset))
        by_chance = has_few_states(dataset)
    for other in others:
        coming = {
            digest for dataset in datasets_of(other, options, lazy_frames=True) for digest in fingerprints(dataset)
        }
        if (shared := held & coming) and (not by_chance or shared in (held, coming)):
            raise DataError(
                f"The output {source_names(out)[0]} overlaps the source {', '.join(source_names(other))}: both hold "
                f"{len(shared):,} of the episodes, which would be doubled. Leave one of the two out of the sources."
            )


def is_same_file(source: str, out: PathLike) -> bool:
    place = _place(source)
    return place == _place(out) and bool(output_for(place.name) if addresses.is_remote(source) else place.is_file())


def overlaps(source: str, out: PathLike, file_format: str | None = None) -> bool:
    """`source` is a file, folder, glob or URI. `out` need not exist yet."""
    if addresses.is_remote(out := os.fspath(out)):
        read, written, is_folder = _place(source), _place(out), addresses.parse(out).place.endswith("/")
        new = _new_files(written, output_for("", file_format) or outputs()["parquet"], is_folder)
        return read.is_relative_to(written) or any(x.is_relative_to(read) or fnmatch.fnmatch(x, read) for x in new)
    if addresses.is_remote(source):
        return False
    matches = functools.cache(_matches)

    def would_match(pattern: Path, path: Path) -> bool:
        if path in matches(pattern):
            return True
        if not glob.has_magic(str(pattern)) or pattern.exists() or path == path.parent:
            return False
        if pattern.name == "**":
            return would_match(pattern.parent, path) or (not is_hidden(path.name) and would_match(pattern, path.parent))
        visible = pattern.name.startswith(".") or not is_hidden(path.name)
        return visible and fnmatch.fnmatch(path.name, pattern.name) and would_match(pattern.parent, path.parent)

    found = matches(pattern := source_path(source))
    found = found | {entry.resolve() for match in found for entry in match.rglob("*") if entry.is_symlink()}
    written, output, is_folder = saving.destination(out, file_format)
    # Writing replaces a link, but what it points to is spared too.
    places = {written.resolve(), written.parent.resolve() / written.name}
    if journal.path_for(written).resolve() in found or any(x.is_relative_to(place) for x in found for place in places):
        return True
    new = [file for place in places for file in _new_files(place, output, is_folder)]
    leading_to_new = {x for file in new for x in (file, *file.parents) if not is_hidden(str(file.relative_to(x)))}
    return any(path in found or would_match(pattern, path) for path in leading_to_new)


def _place(path: PathLike) -> Path:
    """What all names of one thing share. That of an address is relative, so that it equals no local one."""
    if not addresses.is_remote(text := os.fspath(path)):
        return local_path(text).resolve()
    address = addresses.parse(text)
    store = urllib.parse.quote(f"{address.scheme}:{address.endpoint}", safe="")
    return Path(store, urllib.parse.unquote(address.place).lstrip("/"))


def _new_files(out: Path, output: Output, is_folder: bool) -> list[Path]:
    """Files such as writing to `out` makes."""
    inside = [f"output-0_worker-0_00000{output.suffix}"] if is_folder else output.format.written_files
    return [out / name for name in inside] or [out]


def _matches(pattern: Path) -> set[Path]:
    if pattern.exists() or not glob.has_magic(str(pattern)):
        return {pattern.resolve()}
    return {Path(match).resolve() for match in glob.glob(str(pattern), recursive=True)}  # noqa: PTH207
