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
    with opened(source) as file:
        while start := file.read(min(2**20, limits.line_bytes // 2 + 1)):
            rest = file.readline(limits.line_bytes + 1)
            limits.check("line_bytes", len(start) - 1 - max(map(start.rfind, "\r\n")) + len(rest), "the size of a line")
            yield (start + rest).encode().rstrip(b"\x1a")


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
