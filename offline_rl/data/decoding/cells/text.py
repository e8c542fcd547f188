"""Text as UTF-8, whatever its encoding and its line ends, in lines that are never longer than the limit."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from offline_rl.core.errors import DataError
from offline_rl.data.checks.tables import ENCODING
from offline_rl.data.decoding.source import Source
from offline_rl.data.read_state import Place, Reading

# These look at the bytes that are not UTF-8, which the decoder gives as U+DC80 to U+DCFF.
# A last character that was torn off matches none of them.
_UNDECODED = re.compile("[\udc80-\udcff]+")
_NOT_WESTERN = re.compile(
    r"[\udc81\udc83\udc87\udc88\udc8a\udc8d-\udc90\udc98\udc9a\udc9d-\udc9f].*[ -~\s]"  # unassigned or rare
    r"|^[\udc80-\udcff][\udc80-\udcff]?[\udcbf-\udcff](?=[^A-Za-z\udc80-\udcff])"  # a word without a plain letter
    r"|[\udc80-\udc84\udc86-\udc95\udc98-\udc9f\udca1-\udcff]{4}"
    r"|(?<=[a-z\udcb3])[\udc80-\udc91\udc93-\udc95\udc98\udc99\udca1-\udcac\udcb9-\udcd6](?=[a-z])"
    r"|(?<=[a-ln-z])\udcb3(?=[a-z])"  # a sign inside a word, here and above
)


def _opened(source: Source, stated: str | None) -> io.TextIOWrapper:
    """A byte order mark, or the zeros of UTF-16, outrank what the user states."""
    shown = json.detect_encoding(source.head(4))
    encoding = stated or shown if shown == "utf-8" else shown
    errors = "surrogateescape" if shown.startswith("utf-8") and not stated else "replace"
    return io.TextIOWrapper(source.open(), encoding, errors, newline="")


def _as_windows_1252(text: str) -> str:
    return _UNDECODED.sub(lambda run: run[0].encode(errors="surrogateescape").decode("cp1252", "replace"), text)


def beginning(source: Source, encoding: str | None = None) -> str:
    with _opened(source, encoding) as file:
        return _as_windows_1252(file.read(2**16))


def blocks(source: Source, reading: Reading) -> Iterator[bytes]:
    """Whole lines, about a megabyte at a time. DOS ends a file in Ctrl-Z."""
    head, limits, stated = source.head(2**16), reading.limits, reading.options.encoding
    ends_in_feeds = b"\r" not in head.replace(b"\r\n", b"")[:-1]
    as_stored = json.detect_encoding(head).startswith("utf-8") and ends_in_feeds and not stated  # decoding adds 15%
    line_ends: Any = [b"\n"] if as_stored else "\r\n"
    stream: Any = source.open() if as_stored else _opened(source, stated)
    with io.BufferedReader(stream, 2**16) if as_stored else stream as file:
        while start := file.read(min(2**20, limits.line_bytes // 2 + 1)):
            ending = file.readline(limits.line_bytes + 1)
            line_start = 1 + max(start.rfind(end) for end in line_ends)
            limits.check("line_bytes", len(start) - line_start + len(ending), "the size of a line")
            block = start + ending
            if as_stored and not block.isascii():
                block = block.decode("utf-8-sig", "surrogateescape")
            yield (_encoded(block, source, reading) if isinstance(block, str) else block).rstrip(b"\x1a")


def _encoded(text: str, source: Source, reading: Reading) -> bytes:
    """A file from a Western Windows may be plain ASCII up to its last line, so no sample of it would tell."""
    if reading.options.encoding and "\ufffd" in text:
        raise DataError(f"it holds bytes that are not {reading.options.encoding}. Check --encoding")
    try:
        return text.encode()
    except UnicodeEncodeError:
        for word in dict.fromkeys(re.findall(r"(?s)[A-Za-z]?[\udc80-\udcff][A-Za-z\udc80-\udcff]*.?", text)):
            if _NOT_WESTERN.search(word):
                reading.refuse(ENCODING, Place(source.name), text=_as_windows_1252(word).strip(" ,;\t\r\n"))
        return _as_windows_1252(text).encode()


def lines(source: Source, reading: Reading) -> Iterator[tuple[int, bytes]]:
    """The lines that are not blank, each with its number and its line end. Files that were joined have a BOM each."""
    first = 1
    for block in blocks(source, reading):
        parts = [] if block.isspace() else block.splitlines(True) if b"\r" in block else io.BytesIO(block).readlines()
        yield from ((n, line.removeprefix(codecs.BOM_UTF8)) for n, line in enumerate(parts, first) if line.lstrip())
        first += len(parts) or count_lines(block)


def count_lines(block: bytes) -> int:
    codes = np.frombuffer(block, np.uint8)
    feeds = codes == ord("\n")
    lone_returns = np.count_nonzero((codes[:-1] == ord("\r")) > feeds[1:]) if b"\r" in block else 0
    return int(np.count_nonzero(feeds) + lone_returns) + block.endswith(b"\r")
