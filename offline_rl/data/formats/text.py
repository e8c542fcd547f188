"""Lines of text as UTF-8, whatever the encoding and the line ends, and never longer than the limit."""

import codecs
import io
from collections.abc import Iterator

from offline_rl.data.formats.source import Source
from offline_rl.data.read_options import Limits

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def wide_encoding(head: bytes) -> str | None:
    """The encoding, if it is one with several bytes to every character."""
    if marked := next((name for mark, name in _MARKS.items() if head.startswith(mark)), None):
        return marked
    if len(head) >= 4 and head[:4].count(0) == 2:
        return {(False, True): "utf-16-le", (True, False): "utf-16-be"}.get(
            (head[0] == head[2] == 0, head[1] == head[3] == 0)
        )
    return None


def beginning(source: Source, size: int = 2**16) -> str:
    head = source.head(size)
    return head.decode(wide_encoding(head) or "utf-8-sig", errors="replace")


def decoded(line: bytes) -> str:
    """Text that is not UTF-8 most likely comes from a Western Windows."""
    try:
        return line.decode()
    except UnicodeDecodeError:
        return line.decode("cp1252", errors="replace")


def lines(source: Source, limits: Limits, keep_blank: bool = False) -> Iterator[tuple[int, bytes]]:
    """Each line with its number, counted from 1, and with its line end if it has one."""
    pieces: list[bytes] = []
    number = size = 0
    for block in _blocks(source):
        if not pieces and len(block) > 2**16 and block.isspace() and block.endswith((b"\n", b"\r")):
            number += block.count(b"\n") + block.count(b"\r") - block.count(b"\r\n")
            continue
        for piece in block.splitlines(keepends=True) if b"\r" in block else io.BytesIO(block):
            pieces.append(piece)
            if (size := size + len(piece)) > limits.line_bytes:
                raise limits.exceeded("line_bytes", f"the size in bytes of line {number + 1}")
            if piece.endswith((b"\n", b"\r")):
                line, number, pieces, size = b"".join(pieces), number + 1, [], 0
                if line.startswith(b"```"):  # the fence around text that was pasted from a page
                    line = b"\n"
                if keep_blank or not line.isspace():
                    yield number, line.removeprefix(codecs.BOM_UTF8)  # joined files have a mark each
    if pieces and (line := b"".join(pieces).removeprefix(codecs.BOM_UTF8).rstrip(b"\x1a")).strip(b"` \t"):
        yield number + 1, line


def _blocks(source: Source) -> Iterator[bytes]:
    """UTF-8 blocks, none of which ends between the two characters of a CRLF."""
    with source.open() as file:
        block, carried = file.read(2**20), b""
        encoding = wide_encoding(block)
        decoder = codecs.getincrementaldecoder(encoding)() if encoding else None
        while block:
            block = carried + (decoder.decode(block).encode() if decoder else block)
            block, carried = (block[:-1], b"\r") if block.endswith(b"\r") else (block, b"")
            yield block
            block = file.read(2**20)
        yield carried
