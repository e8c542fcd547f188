"""Text as UTF-8, whatever its encoding and its line ends, in lines that are never longer than the limit."""

import codecs
import io
import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from offline_rl.data.formats.source import Source
from offline_rl.data.read_options import Limits


def _as_windows_1252(error: Any) -> tuple[str, int]:
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


# A file from a Western Windows may be plain ASCII up to its last line, so no sample of it would tell.
codecs.register_error("windows-1252", _as_windows_1252)


def opened(source: Source) -> io.TextIOWrapper:
    return io.TextIOWrapper(source.open(), json.detect_encoding(source.head(4)), "windows-1252", newline="")


def beginning(source: Source) -> str:
    with opened(source) as file:
        return file.read(2**16)


def blocks(source: Source, limits: Limits) -> Iterator[bytes]:
    """Whole lines, about a megabyte at a time. DOS ends a file in Ctrl-Z."""
    head = source.head(2**16)
    as_stored = json.detect_encoding(head) == "utf-8" and b"\r" not in head  # decoding adds 15% to JSON Lines
    line_ends: Any = [b"\n"] if as_stored else "\r\n"
    stream: Any = source.open() if as_stored else opened(source)
    with io.BufferedReader(stream, 2**16) if as_stored else stream as file:
        while start := file.read(min(2**20, limits.line_bytes // 2 + 1)):
            rest = file.readline(limits.line_bytes + 1)
            line_start = 1 + max(start.rfind(end) for end in line_ends)
            limits.check("line_bytes", len(start) - line_start + len(rest), "the size of a line")
            block = start + rest
            if as_stored and not block.isascii():
                block = block.decode(errors="windows-1252")
            yield (block.encode() if isinstance(block, str) else block).rstrip(b"\x1a")


def lines(source: Source, limits: Limits) -> Iterator[tuple[int, bytes]]:
    """The lines that are not blank, each with its number and its line end. Files that were joined have a BOM each."""
    first = 1
    for block in blocks(source, limits):
        parts = [] if block.isspace() else block.splitlines(True) if b"\r" in block else io.BytesIO(block).readlines()
        yield from ((n, line.removeprefix(codecs.BOM_UTF8)) for n, line in enumerate(parts, first) if line.lstrip())
        first += len(parts) or count_lines(block)


def count_lines(block: bytes) -> int:
    codes = np.frombuffer(block, np.uint8)
    feeds = codes == ord("\n")
    lone_returns = (codes == ord("\r")) & ~np.append(feeds[1:], False) if b"\r" in block else False
    return int(np.count_nonzero(feeds | lone_returns))
