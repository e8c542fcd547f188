"""JSON in any arrangement: lines or one document; steps, episodes, pandas' columns, or RLlib's batches."""

import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from offline_rl.core.errors import DataError
from offline_rl.data.decoding.cells import text
from offline_rl.data.decoding.fragments import Fragment
from offline_rl.data.decoding.rows import records, rllib_json
from offline_rl.data.decoding.source import Source
from offline_rl.data.formats import jsonl
from offline_rl.data.formats.base import Format
from offline_rl.data.read_state import Place, Reading
from offline_rl.data.schema import header, objects
from offline_rl.data.schema.column_names import names_steps, natural_order, recipes

_STEPS_PER_FRAGMENT = 4096
_BYTES_PER_FRAGMENT = 4 * 2**20
_NEXT = re.compile(r"[^\s,]")

Record = tuple[int, int, Any]
"""A JSON value, after the line on which it starts and its size."""


def read(source: Source, reading: Reading) -> Iterator[Fragment]:
    found = _records(source, reading)
    first = list(itertools.islice(found, 2))
    alone = len(first) == 1
    ours, rllib = jsonl.Decoder(), rllib_json.Decoder(reading)
    rows: list[dict[str, Any]] = []
    numbers: list[int] = []
    size, is_steps = 0, None
    for number, record_size, record in itertools.chain(first, found):
        place = Place(source.name, "line", number)
        try:
            _check_depth(record, reading, ours.description)
            if jsonl.is_ours(record):
                yield ours(record, place)
            elif rllib_json.is_batch(record):
                yield from rllib(record, place)
            elif (steps := _as_steps(record)) is not None:
                fragment = records.rows_fragment(steps, [number] * len(steps), place)
                yield Fragment(fragment.batch, place, is_episode=True)
            elif not isinstance(record, dict):
                raise DataError(f"it holds {type(record).__name__} where a step or an episode should be")
            elif is_steps or (is_steps := is_steps is None and not records.holds_episode(record, reading)):
                rows.append(record)
                numbers.append(number)
                size += record_size
            else:
                yield records.episode_fragment(record, place, reading, alone)
        except DataError as error:
            reading.damage(place, str(error))
        if len(rows) >= _STEPS_PER_FRAGMENT or size > _BYTES_PER_FRAGMENT:
            yield records.rows_fragment(rows, numbers, place)
            rows, numbers, size = [], [], 0
    if rows:
        yield records.rows_fragment(rows, numbers, Place(source.name, "line"))


def uncommented(beginning: str) -> str:
    return "".join(x for x in beginning.splitlines(True) if not x.lstrip().startswith(("#", "//", "```"))).lstrip()


def _is_json(source: Source, reading: Reading) -> bool:
    """Only blank lines so far count too."""
    content = uncommented(text.beginning(source, reading.options.encoding))
    is_named_so = content[:1] in ("{", "[") and "json" in source.path.suffix.lower()
    return is_named_so or bool(re.match(r'$|\{\s*("|\}|$)|\[\s*([\[\]{]|$)', content))


def is_side_file(source: Source, reading: Reading) -> bool:
    """Whether a file is one small object that names no observations or actions, such as a dataset's card."""
    try:
        document = json.loads(text.beginning(source, reading.options.encoding))
    except (ValueError, RecursionError):
        return False
    mapped = set(reading.options.columns.values())

    def holds_steps(value: dict[str, Any]) -> bool:
        return bool(_as_steps(value) or rllib_json.is_batch(value) or mapped & value.keys() or names_steps(value))

    return all(isinstance(value, dict) and not holds_steps(value) for value in _unpacked(document))


def _records(source: Source, reading: Reading) -> Iterator[Record]:
    lines: Iterator[tuple[int, bytes]] = itertools.dropwhile(
        lambda line: line[1].lstrip().startswith((b"#", b"//")),
        (line for line in text.lines(source, reading) if not line[1].startswith(b"```")),
    )
    first = list(itertools.islice(lines, 2))
    if not first:
        return
    opening = first[0][1].strip()
    lines = itertools.chain(first, lines)
    pretty = len(first) > 1 and opening.endswith((b"[", b"{", b",", b":")) and not first[1][1].startswith(b'{"type"')
    if pretty or (opening.startswith(b"[") and len(first) == 1):
        yield from _document(lines, source.name, reading)
        return
    all_ours, parse = True, _line_parser()
    for number, line in lines:
        place = Place(source.name, "line", number)
        try:
            value = parse(line)
        except (ValueError, RecursionError) as error:
            if all_ours and jsonl.is_torn(line) and isinstance(error, ValueError):
                reading.note(place, "interrupted", "the recording was interrupted, so this torn last line is left out")
            else:
                reading.damage(place, _complaint(error, reading, cut=not line.endswith((b"\n", b"\r"))))
        else:
            all_ours = all_ours and line.startswith(jsonl.LINE_START)
            yield from ((number, len(line), item) for item in (_unpacked(value) if len(first) == 1 else [value]))


def _line_parser() -> Callable[[bytes], Any]:
    """pysimdjson only adds speed, and is not installed on a Python for which it has no wheel."""
    try:
        from offline_rl.data.decoding.rows.json_arrays import LineParser
    except ImportError:
        return objects.parse_json
    return LineParser()


def _complaint(error: Exception, reading: Reading, cut: bool = False) -> str:
    if isinstance(error, RecursionError):
        return str(reading.limits.exceeded("depth", "the depth of nesting"))
    detail = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else str(error)
    return f"it is not valid JSON ({detail})" + ("; the file seems to be cut off" if cut else "")


def _document(lines: Iterable[tuple[int, bytes]], file: str, reading: Reading) -> Iterator[Record]:
    """The items of one array, or several values one after another, each with the line on which it starts."""
    parts, size, previous = [], 0, 0
    for number, line in lines:
        parts.append("\n" * (number - previous) + line.decode().rstrip("\r\n"))
        previous, size = number, size + len(line) + number - previous
        reading.limits.check("line_bytes", size, "the size in bytes of a JSON document that is not one value per line")
    document, decoder = "".join(parts), json.JSONDecoder()
    del parts
    position, number, counted, in_array = 0, 0, 0, False
    while (found := _NEXT.search(document, position)) or in_array:
        position = found.start() if found else len(document)
        number, counted = number + document.count("\n", counted, position), position
        if document.startswith("]" if in_array else "[", position):
            position, in_array = position + 1, not in_array
            continue
        try:
            value, end = decoder.raw_decode(document, position)
        except json.JSONDecodeError as error:
            cut = not document[error.pos :].strip() or "Unterminated" in error.msg
            return reading.damage(Place(file, "line", error.lineno - 1), _complaint(error, reading, cut))
        except RecursionError as error:
            return reading.damage(Place(file, "line", number), _complaint(error, reading))
        items = [value] if in_array else _unpacked(value)
        yield from ((number, (end - position) // len(items), item) for item in items)
        position = end
    return None


def _unpacked(value: Any) -> list[Any]:
    """The records in a file's one value: those that pandas wrote, or those that a wrapper holds."""
    if not isinstance(value, dict) or not value or rllib_json.is_batch(value):
        return [value]
    members = list(value.values())
    if isinstance(value.get("columns"), list) and _is_list_of(value.get("data"), list):  # orient="split"
        return [dict(zip(map(str, value["columns"]), row)) for row in value["data"]]
    if _is_list_of(members, dict) and all(members):
        alike = all(member.keys() == members[0].keys() for member in members)
        if all(map(str.isdecimal, value)) or (alike and "obs" in recipes(members[0], {})):
            return members  # orient="index", or episodes by name
        if alike and all(map(str.isdecimal, rows := list(members[0]))):  # orient="columns"
            rows = sorted(rows, key=natural_order) if rows == sorted(rows) else rows  # sorted keys put "10" before "2"
            return [{name: column[row] for name, column in value.items()} for row in rows]
    lists = [member for member in members if isinstance(member, list) and member]
    lists = [member for member in lists if _is_list_of(member, dict) or _as_steps(member[0])]
    return lists[0] if len(lists) == 1 and not names_steps(value) else [value]


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, kind) for item in value)


def _as_steps(record: Any) -> list[dict[str, Any]] | None:
    """An episode given as a list of steps, on its own or under `steps` or `transitions` beside facts about it."""
    if isinstance(record, dict):
        key = next((key for key in ("steps", "transitions", "trajectory") if _is_list_of(record.get(key), dict)), None)
        facts = {name: value for name, value in record.items() if name != key} if key else {}
        return [facts | step for step in record[key]] if key else None
    return record if _is_list_of(record, dict) else None


def _check_depth(value: Any, reading: Reading, known: Any, depth: int = 0) -> None:
    """Lists are followed through their first item only: the others have its shape, or fail later.

    A part that equals `known` has passed before.
    """
    while isinstance(value, list) and value:
        value, depth = value[0], depth + 1
    reading.limits.check("depth", depth, "the depth of nesting")
    if isinstance(value, dict):
        for key, member in value.items():
            if isinstance(member, list | dict) and not (key == header.KEY and member == known):
                _check_depth(member, reading, known, depth + 1)


FORMAT = Format(
    "jsonl",
    read,
    (".jsonl", ".json"),
    (".ndjson",),
    known_by=_is_json,
    write=jsonl.write,
    write_compressed=jsonl.write,
    is_ours=jsonl.is_our_file,
    is_lossless=True,
)
