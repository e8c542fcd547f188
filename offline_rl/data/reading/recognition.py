"""Recognising each file by its content, and handing it to its format."""

import contextlib
import re
from collections.abc import Iterator

import numpy as np

from offline_rl.core.addresses import without_credentials
from offline_rl.core.errors import DataError, summary
from offline_rl.data.checks.formats import MULTI_STEP, UNREAD_FILE
from offline_rl.data.decoding.cells import text
from offline_rl.data.decoding.fragments import Fragment
from offline_rl.data.decoding.pictures import cameras, encoded_pictures
from offline_rl.data.decoding.source import COMPRESSED, LFS_POINTER, Source
from offline_rl.data.formats import Format, csv_files, formats, json_files
from offline_rl.data.read_state import Place, Reading
from offline_rl.data.reading import paths

_REFUSED = {
    LFS_POINTER: "it is a Git LFS pointer, not the data. Fetch that with `git lfs pull`",
    rb"\x93NUMPY": "it is a single array. Save observations, actions and the rest together, with numpy.savez",
    rb"\x80[\x02-\x05]": "it is a pickle, which could run code. Save it as NPZ or Parquet",
    rb"SQLite format 3": "it is an SQLite database, and no ROS 2 bag. Export its steps as CSV or Parquet",
    rb"7z\xbc\xaf|Rar!\x1a|\x1f\x9d|LZIP\x01": "it is packed with 7-Zip, RAR, compress or lzip. Unpack it first",
}
_UNKNOWN = "its format is not recognised. docs/datasets.md lists those that can be read"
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
    yield from read_sources(paths.find(path, reading), reading)
    if (policy := reading.options.policy) and policy not in reading.policies_seen:
        choices = ", ".join(sorted(reading.policies_seen)) or "none, since it is not a multi-agent RLlib file"
        raise DataError(f"{without_credentials(path)} has no policy '{policy}' for --policy. It has {choices}.")


def read_sources(found: list[Source], reading: Reading) -> Iterator[Fragment]:
    others = []
    for source in found:
        with _reporting(source, reading):
            outcome = _recognize(source, reading)
            if isinstance(outcome, Format):
                yield from _as_steps(outcome.fragments(source, reading), reading)
            elif outcome and _must_read(source):
                raise DataError(outcome)
            elif outcome:
                reading.refuse(UNREAD_FILE, Place(source.name), reason=outcome)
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
    except (*_MALFORMED, *paths.ERRORS) as error:
        reading.damage(Place(source.name), f"it is damaged, cut off or malformed ({summary(error)})")


def _must_read(source: Source) -> bool:
    if not source.found_by_search or source.name.lower().endswith(COMPRESSED):
        return True
    return any(each.is_named_by(source) for each in formats())


def _recognize(source: Source, reading: Reading) -> Format | str | None:
    """A file's format, or why it has none, or None for a file that holds no steps."""
    if source.format_name:
        return next(each for each in formats() if each.name == source.format_name)
    must_read = _must_read(source)
    if not must_read and (source.path.suffix.lower() in _OTHER_SUFFIXES or _CUSTOMARY.fullmatch(source.path.name)):
        return None
    if isinstance(source, paths.Unopened):
        return source.reason
    if not source.first_bytes:
        return None
    found = next((each for each in formats() if each.recognises(source, reading)), None)
    if found not in (json_files.FORMAT, csv_files.FORMAT, None):
        return found
    if refusal := next((why for magic, why in _REFUSED.items() if re.match(magic, source.first_bytes)), None):
        return refusal
    if found is json_files.FORMAT and source.found_by_search and json_files.is_side_file(source, reading):
        return None
    return _UNKNOWN if found is None else found if must_read else _unless_notes(found, source, reading)


def _unless_notes(found: Format, source: Source, reading: Reading) -> Format | str | None:
    """Text that only turned up in a folder, under a name that says nothing, has to show that it holds steps."""
    beginning = text.beginning(source, reading.options.encoding)
    content = json_files.uncommented(beginning)
    if found is json_files.FORMAT:
        may_be_steps = re.search(r'^$|"(type|obs|state|act)', content) or reading.options.columns
        return found if may_be_steps else "it is JSON, but names no observations and actions"
    if csv_files.has_header(beginning, reading):
        return found
    if sum(not char.isprintable() and not char.isspace() for char in content[:1000]) > 20:
        return _UNKNOWN
    return "it is a table of numbers, but no header names observations and actions" if _is_table(content) else None


def _is_table(content: str) -> bool:
    """Whether most lines are rows of several cells, most of them numbers or times."""
    rows = [re.findall(r"[^,;|\s\"]+", line[:10_000]) for line in content.splitlines()[:100] if line.strip()]
    numbers = [sum(bool(re.fullmatch(r"[-+.]*\d[-+.:/\deETZ]*", cell)) for cell in row) for row in rows]
    return 2 * sum(count > max(1, len(row) / 2) for count, row in zip(numbers, rows)) > len(rows)
