"""Lines of text as UTF-8, whatever the encoding and the line ends, and never longer than the limit."""

import codecs
import io
import json
from collections.abc import Iterator

from offline_rl.data.formats.source import Source
from offline_rl.data.read_options import Limits


def beginning(source: Source) -> str:
    head = source.head(2**16)
    return head.decode(json.detect_encoding(head), errors="replace")


def decoded(line: bytes) -> str:
    """Text that is not UTF-8 most likely comes from a Western Windows. A file may show that only in its last line."""
    try:
        return line.decode()
    except UnicodeDecodeError:
        return line.decode("cp1252", errors="replace")


def lines(source: Source, limits: Limits) -> Iterator[tuple[int, bytes]]:
    """Each line with its number, counted from 1, and with its line end if it has one."""
    pieces: list[bytes] = []
    number = size = 0
    for block in _blocks(source):
        if not pieces and len(block) > 2**16 and block.isspace() and block.endswith((b"\n", b"\r")):
            number += block.count(b"\n") + block.count(b"\r") - block.count(b"\r\n")  # a small gzip can hold billions
            continue
        for piece in block.splitlines(keepends=True) if b"\r" in block else io.BytesIO(block):
            pieces.append(piece)
            if (size := size + len(piece)) > limits.line_bytes:
                raise limits.exceeded("line_bytes", f"the size in bytes of line {number + 1}")
            if piece.endswith((b"\n", b"\r")):
                yield (number := number + 1), _tidied(b"".join(pieces))
                pieces, size = [], 0
    if pieces:
        yield number + 1, _tidied(b"".join(pieces))


def _tidied(line: bytes) -> bytes:
    """Pasted text has a fence around it, files joined end to end have a mark each, and DOS ends a file in Ctrl-Z."""
    return b"\n" if line.startswith(b"```") else line.removeprefix(codecs.BOM_UTF8).rstrip(b"\x1a")


def _blocks(source: Source) -> Iterator[bytes]:
    """UTF-8 blocks, none of which ends between the two characters of a CRLF."""
    encoding, carried = json.detect_encoding(source.head(4)), b""
    decoder = codecs.getincrementaldecoder(encoding)()
    with source.open() as file:
        while block := file.read(2**20):
            block = carried + (block if encoding.startswith("utf-8") else decoder.decode(block).encode())
            block, carried = (block[:-1], b"\r") if block.endswith(b"\r") else (block, b"")
            yield block
    yield carried
