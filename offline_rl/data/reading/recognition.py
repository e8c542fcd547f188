"""Recognising each file by its content, and handing it to its format."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator

import numpy as np

from offline_rl.core.addresses import without_credentials
from offline_rl.core.errors import DataError, OfflineRLError, summary
from offline_rl.data.checks.formats import MULTI_STEP, UNREAD_FILE
from offline_rl.data.decoding.cells import text
from offline_rl.data.decoding.fragments import Fragment
from offline_rl.data.decoding.pictures import cameras, encoded_pictures
from offline_rl.data.decoding.source import LFS_POINTER, Source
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
    workbooks,
    zarr_stores,
)
from offline_rl.data.read_state import Place, Reading
from offline_rl.data.reading import paths

Reader = Callable[[Source, Reading], Iterator[Fragment]]


_BY_FIRST_BYTES: dict[bytes, Reader] = {
    rb"PAR1(?![ -~\t]{4})|ARROW1|\xff\xff\xff\xff": parquet.read,  # a table's first title may be PAR1
    rb"\x89HDF": hdf5.read,
    rb"\xd0\xcf\x11\xe0": workbooks.read,  # Office's older container
    paths.ZIP: npz.read,
    re.escape(journal.MAGIC): journal.read,
}
_REFUSED = {
    LFS_POINTER: "it is a Git LFS pointer, not the data. Fetch that with `git lfs pull`",
    rb"\x93NUMPY": "it is a single array. Save observations, actions and the rest together, with numpy.savez",
    rb"\x80[\x02-\x05]": "it is a pickle, which could run code. Save it as NPZ or Parquet",
    rb"#ROSBAG V|\x89MCAP": "it is a ROS bag or an MCAP file. Export its topics as one table, in CSV or Parquet",
    rb"SQLite format 3": "it is an SQLite database, such as a ROS 2 bag. Export its steps as CSV or Parquet",
    rb"7z\xbc\xaf|Rar!\x1a|\x1f\x9d|LZIP\x01": "it is packed with 7-Zip, RAR, compress or lzip. Unpack it first",
}
_UNKNOWN = "its format is not recognised. docs/datasets.md lists those that can be read"
# Formats that are a folder: each is known by one file in it.
_BY_MARKER = (minari, lerobot, tensordicts)
_DATA_SUFFIXES = {".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".arrow", ".h5", ".hdf5", ".npz"}
_DATA_SUFFIXES |= {".gz", ".zst", ".xz", ".bz2", ".lz4", *workbooks.SUFFIXES}
_MALFORMED = (TypeError, LookupError, ArithmeticError, MemoryError)
# What a name alone shows to hold no steps. Only the first kind goes without a word.
_CUSTOMARY = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation|changelog|authors)(-\w+)?(\.(md|rst|txt|cff))?|_success|.*\.md", re.I
)
_OTHER_SUFFIXES = {".rst", ".py", ".pyc", ".sh", ".ipynb", ".yaml", ".yml", ".toml", ".html", ".pdf", ".svg", ".gif"}
_OTHER_SUFFIXES |= {".doc", ".docx", ".odt", ".ppt", ".pptx", ".odp", ".mp4", ".mov", ".avi", ".mkv", ".webm"}
_OTHER_SUFFIXES |= {".onnx", ".safetensors", ".crc", *encoded_pictures.SUFFIXES}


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
            if not isinstance(source, paths.Unopened) and (members := folder_format.members(source, found)):
                claimed |= {member.name for member in members}
                with _reporting(source, reading):
                    yield from _as_steps(folder_format.read(source, members, reading), reading)
    for folder, arrays in npz.folders(found, reading).items():
        claimed |= {array.name for array in arrays}
        with _reporting(dataclasses.replace(arrays[0], name=folder), reading):
            yield from _as_steps(npz.read_folder(folder, arrays, reading), reading)
    others = []
    for source in paths.each_once([source for source in found if source.name not in claimed]):
        with _reporting(source, reading):
            reader = _recognize(source, reading)
            if callable(reader):
                yield from _as_steps(reader(source, reading), reading)
            elif reader and _must_read(source):
                raise DataError(reader)
            elif reader:
                reading.refuse(UNREAD_FILE, Place(source.name), reason=reader)
            elif source.found_by_search and not _CUSTOMARY.fullmatch(source.path.name):
                others.append(source)
    if others := [source for source in others if source.path.suffix.lower() not in encoded_pictures.SUFFIXES]:
        listed = ", ".join(source.path.name for source in others[:10]) + (", ..." if others[10:] else "")
        reading.note(Place(str(others[0].path.parent)), f"files beside {others[0].name}", f"no steps are in {listed}")


def _as_steps(fragments: Iterator[Fragment], reading: Reading) -> Iterator[Fragment]:
    """What holds in any kind of file: pictures may be encoded, and TorchRL's rows may span several steps."""
    for fragment in fragments:
        if fragment.is_ours:
            yield fragment
            continue
        ahead = fragment.batch.get("steps_to_next_obs")
        if isinstance(ahead, np.ndarray) and ahead.dtype.kind in "iuf" and ahead.max(initial=0) > 1:
            reading.refuse(MULTI_STEP, Place(fragment.place.file), steps=int(ahead.max()))
        yield from cameras.with_pictures_decoded(fragment, reading)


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


def _must_read(source: Source) -> bool:
    return not source.found_by_search or source.path.suffix.lower() in _DATA_SUFFIXES


def _recognize(source: Source, reading: Reading) -> Reader | str | None:
    """The reader for a file, or why there is none, or None for a file that holds no steps."""
    if isinstance(source, zarr_stores.Store):
        return zarr_stores.read
    suffix, must_read = source.path.suffix.lower(), _must_read(source)
    if not must_read and (suffix in _OTHER_SUFFIXES or _CUSTOMARY.fullmatch(source.path.name)):
        return None
    if isinstance(source, paths.Unopened):
        return source.reason
    if not (head := source.head()):
        return None
    if re.match(paths.ZIP, head) and workbooks.is_zipped_workbook(source, reading.limits):
        return workbooks.read
    for first_bytes, outcome in (_REFUSED | _BY_FIRST_BYTES).items():
        if re.match(first_bytes, head):
            return outcome
    beginning = text.beginning(source, reading.options.encoding)
    content = "".join(
        line for line in beginning.splitlines(True) if not line.lstrip().startswith(("#", "//", "```"))
    ).lstrip()
    if re.match(r'\{\s*("|\}|$)|\[\s*([\[\]{]|$)', content) or (content[:1] in ("{", "[") and "json" in suffix):
        if source.found_by_search and json_files.is_side_file(source, reading):
            return None
        may_be_steps = must_read or re.search(r'"(type|obs|state|act)', content) or reading.options.columns
        return json_files.read if may_be_steps else "it is JSON, but names no observations and actions"
    if re.search(r"[\x00-\x08]", beginning[:16]) or 20 * beginning.count("\0") > len(beginning):
        return _UNKNOWN
    if not content:
        return json_files.read  # only blank lines so far
    if must_read or csv_files.has_header(beginning, reading):
        return csv_files.read
    if sum(not char.isprintable() and not char.isspace() for char in content[:1000]) > 20:
        return _UNKNOWN
    return "it is a table of numbers, but no header names observations and actions" if _is_table(content) else None


def _is_table(content: str) -> bool:
    """Whether most lines are rows of several cells, most of them numbers or times."""
    rows = [re.findall(r"[^,;|\s\"]+", line[:10_000]) for line in content.splitlines()[:100] if line.strip()]
    numbers = [sum(bool(re.fullmatch(r"[-+.]*\d[-+.:/\deETZ]*", cell)) for cell in row) for row in rows]
    return 2 * sum(count > max(1, len(row) / 2) for count, row in zip(numbers, rows)) > len(rows)
