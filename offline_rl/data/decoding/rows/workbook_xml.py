"""What a zipped workbook's XML shows and its reader does not: the size of its sheets, and formulas without a value."""

import io
import re
import zipfile

from offline_rl.data.read_options import Limits

UNCOMPUTED = "(a formula without a value)"
_BYTES_PER_CELL = 32  # in the reader's grid, which also holds every empty cell between the filled ones
_FORMULA = re.compile(rb"<c ([^>]*)><f\b[^>]*(?:/>|>[^<]*</f>)(?:<v ?/>|<v>([^<]*)</v>)?</c>")


def with_uncomputed_marked(content: bytes, limits: Limits) -> bytes | None:
    """A copy with `UNCOMPUTED` in place of such formulas, if there are any. Too large a sheet is refused."""
    marked = {}
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        limits.check("unpacked_bytes", sum(member.file_size for member in archive.infolist()), "its unpacked size")
        names = archive.namelist()
        book = archive.read("xl/workbook.xml") if "xl/workbook.xml" in names else b""
        for name in (name for name in names if re.search(r"worksheets/[^/]+\.xml$|^content\.xml$", name)):
            xml = archive.read(name)
            rows, columns = _opendocument_size(xml) if name == "content.xml" else _excel_size(xml)
            size = _BYTES_PER_CELL * rows * columns
            limits.check("unpacked_bytes", size, f"a sheet of {rows:,} by {columns:,} cells")
            if b"<f" in xml and (changed := _marked(xml, bool(re.search(rb'fullCalcOnLoad="(1|true)"', book)))) != xml:
                marked[name] = changed
        if not marked:
            return None
        with zipfile.ZipFile(copy := io.BytesIO(), "w") as written:
            for name in dict.fromkeys(names):
                written.writestr(name, marked.get(name) or archive.read(name))
    return copy.getvalue()


def _marked(xml: bytes, asks_to_be_computed: bool) -> bytes:
    """A script that writes formulas stores nothing for them, or 0 for all."""
    are_placeholders = asks_to_be_computed and all(cell[2] in (None, b"", b"0") for cell in _FORMULA.finditer(xml))

    def replaced(cell: re.Match[bytes]) -> bytes:
        if not are_placeholders and (cell[2] or b't="str"' in cell[1]):
            return cell[0]
        attributes = re.sub(rb'\bt="\w*"', b"", cell[1])
        return b'<c %s t="inlineStr"><is><t>%s</t></is></c>' % (attributes, UNCOMPUTED.encode())

    return _FORMULA.sub(replaced, xml)


def _excel_size(xml: bytes) -> tuple[int, int]:
    rows = max(map(int, re.findall(rb"""row [^>]*?\br=["']([0-9]+)""", xml)), default=0)
    names = set(re.findall(rb""" r=["']([A-Z]+)[0-9]+["'][^>/]*>""", xml))
    letters = max(names, key=lambda name: (len(name), name), default=b"")
    return rows, sum((letter - 64) * 26**place for place, letter in enumerate(reversed(letters)))


def _opendocument_size(xml: bytes) -> tuple[int, int]:
    """Up to the last filled cell. A row or a cell may stand for many, and each sheet ends in a million empty rows."""
    rows = columns = 0
    for table in map(_up_to_last_value, xml.split(b"</table:table>")):
        filled = [row.partition(b"</table:table-row>")[0] for row in table.split(b"<table:table-row")]
        rows += _repeats(table, b"rows") + len(filled)
        widths = (_repeats(part, b"columns") + part.count(b"<table:") for part in map(_up_to_last_value, filled[1:]))
        columns = max(columns, max(widths, default=0))
    return rows, columns


def _up_to_last_value(xml: bytes) -> bytes:
    last = max(xml.rfind(b"office:value"), xml.rfind(b"<text:p"))
    return xml[: xml.find(b">", last)] if last >= 0 else b""


def _repeats(xml: bytes, what: bytes) -> int:
    return sum(map(int, re.findall(rb"""number-%s-repeated=["']([0-9]{1,18})""" % what, xml)))
