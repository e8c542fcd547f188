"""JSON in any arrangement: lines or one document; steps, episodes, pandas' columns, or RLlib's batches."""

import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from offline_rl.core.errors import DataError
from offline_rl.data import column_names, header, objects
from offline_rl.data.formats import jsonl, records, rllib_json, text
from offline_rl.data.formats.fragments import Fragment
from offline_rl.data.formats.source import Source
from offline_rl.data.read_options import Place, Reading

_STEPS_PER_FRAGMENT = 4096
_BYTES_PER_FRAGMENT = 4 * 2**20
_SEPARATORS = re.compile(r"[\s,]*")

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


def is_side_file(source: Source, reading: Reading) -> bool:
    """Whether a file is one small object that names no observations or actions, such as a dataset's card."""
    try:
        document = json.loads(text.beginning(source))
    except (ValueError, RecursionError):
        return False
    values = _unpacked(document)
    return all(
        isinstance(value, dict) and _as_steps(value) is None and not _names_steps(value, reading) for value in values
    )


def _names_steps(record: dict[str, Any], reading: Reading) -> bool:
    mapped = {theirs for theirs in reading.options.columns.values() if theirs in record}
    return bool(
        mapped or rllib_json.is_batch(record) or column_names.recipes(list(record), {}).keys() & {"obs", "actions"}
    )


def _records(source: Source, reading: Reading) -> Iterator[Record]:
    lines: Iterator[tuple[int, bytes]] = (line for line in text.lines(source, reading.limits) if line[1].lstrip())
    lines = itertools.dropwhile(lambda line: line[1].lstrip().startswith((b"#", b"//")), lines)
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
            value = _parsed(line, parse)
        except ValueError as error:
            if all_ours and jsonl.is_torn(line):
                reading.doubt(place, "interrupted", "the recording was interrupted, so this torn last line is left out")
            else:
                reading.damage(place, _complaint(error, cut=not line.endswith((b"\n", b"\r"))))
        except RecursionError:
            reading.damage(place, str(reading.limits.exceeded("depth", "the depth of nesting")))
        else:
            all_ours = all_ours and line.startswith(jsonl.LINE_START)
            yield from ((number, len(line), item) for item in (_unpacked(value) if len(first) == 1 else [value]))


def _line_parser() -> Callable[[bytes], Any]:
    """pysimdjson only adds speed, and is not installed on a Python for which it has no wheel."""
    try:
        from offline_rl.data.formats.json_arrays import LineParser
    except ImportError:
        return objects.parse_json
    return LineParser()


def _parsed(line: bytes, parse: Callable[[bytes], Any]) -> Any:
    try:
        return parse(line)
    except UnicodeDecodeError:
        return json.loads(text.decoded(line))


def _complaint(error: ValueError, cut: bool) -> str:
    detail = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else str(error)
    return f"it is not valid JSON ({detail})" + ("; the file seems to be cut off" if cut else "")


def _document(lines: Iterable[tuple[int, bytes]], file: str, reading: Reading) -> Iterator[Record]:
    """The items of one array, or several values one after another, each with the line on which it starts."""
    parts, size, previous = [], 0, 0
    for number, line in lines:
        parts.append("\n" * (number - previous) + text.decoded(line).rstrip("\r\n"))
        previous, size = number, size + len(line) + number - previous
        if size > reading.limits.line_bytes:
            raise reading.limits.exceeded(
                "line_bytes", "the size in bytes of a JSON document that is not one value per line"
            )
    document, decoder = "".join(parts), json.JSONDecoder()
    del parts
    position = _skip(document, 0)
    in_array = document.startswith("[", position)
    position, number, counted = _skip(document, position + in_array), 0, 0
    while position < len(document) or in_array:
        number, counted = number + document.count("\n", counted, position), position
        if in_array and document.startswith("]", position):
            position = _skip(document, position + 1)
            in_array = document.startswith("[", position)
            position = _skip(document, position + in_array)
            continue
        try:
            value, end = decoder.raw_decode(document, position)
        except json.JSONDecodeError as error:
            cut = not document[error.pos :].strip() or "Unterminated" in error.msg
            return reading.damage(Place(file, "line", error.lineno - 1), _complaint(error, cut))
        except RecursionError:
            return reading.damage(
                Place(file, "line", number), str(reading.limits.exceeded("depth", "the depth of nesting"))
            )
        items = [value] if in_array else _unpacked(value)
        yield from ((number, (end - position) // len(items), item) for item in items)
        position = _skip(document, end)
    return None


def _skip(document: str, position: int) -> int:
    match = _SEPARATORS.match(document, position)
    return match.end() if match else position


def _unpacked(value: Any) -> list[Any]:
    """The records in a file's one value: those that pandas wrote, or those that a wrapper holds."""
    if not isinstance(value, dict) or not value or rllib_json.is_batch(value):
        return [value]
    members = list(value.values())
    if isinstance(value.get("columns"), list) and _is_list_of(value.get("data"), list):  # orient="split"
        return [dict(zip(map(str, value["columns"]), row)) for row in value["data"]]
    if all(isinstance(member, dict) and member for member in members):
        if all(key.isdecimal() for key in value) or _share_keys(members, "obs"):  # orient="index", or episodes by name
            return members
        if all(member.keys() == members[0].keys() for member in members) and all(map(str.isdecimal, members[0])):
            rows = list(members[0])  # orient="columns"; a tool that sorts keys puts "10" before "2"
            rows = sorted(rows, key=column_names.natural_order) if rows == sorted(rows) else rows
            return [{name: column[row] for name, column in value.items()} for row in rows]
    lists = [member for member in members if _is_list_of(member, dict) or _as_steps(member and _first(member))]
    return (
        lists[0]
        if len(lists) == 1 and not column_names.recipes(list(value), {}).keys() & {"obs", "actions"}
        else [value]
    )


def _first(member: Any) -> Any:
    return member[0] if isinstance(member, list) else None


def _share_keys(members: list[dict[str, Any]], ours: str) -> bool:
    return all(member.keys() == members[0].keys() for member in members) and ours in column_names.recipes(
        list(members[0]), {}
    )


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
    if depth > reading.limits.depth:
        raise reading.limits.exceeded("depth", "the depth of nesting")
    if isinstance(value, dict):
        for key, member in value.items():
            if isinstance(member, list | dict) and not (key == header.KEY and member == known):
                _check_depth(member, reading, known, depth + 1)
