"""Writes the manual's tables of checks and of reading options."""

import re
from pathlib import Path
from types import ModuleType

from offline_rl.data.checks import formats, layouts, tables
from offline_rl.data.checks.check import Check
from offline_rl.data.read_options import OPTIONS

DOCS = Path(__file__).parents[1] / "docs"
TOPICS = {"Rows and episodes": layouts, "Cells, labels and times": tables, "Folders, formats and joins": formats}
"""The checks under each heading of the page."""
GENERAL = {
    "{key}": "eps_id",
    "{slowest:g}s": "DURATION",
    "{advice}": "Export plain numbers, or leave the column out of --map",
    "this order: {labels}": "sorted order",
}
"""What the manual says where a message has the facts of a file. Other fields become capitals."""


def _as_code(text: str) -> str:
    """With flags, their values and examples in backticks."""
    value = r"(?<!--env)(?<!--episode-per-file) (?!(?:and|or|to|column)\b)[\w=,.-]*[\w=](?:\.\.\.)?"
    return re.sub(rf"--[a-z-]+(?:{value})?|\w+=[\w,.*]*[\w*]|(?<!\w)'[^']+'|module:name", r"`\g<0>`", text)


def _remedy(text: str) -> str:
    for field, general in GENERAL.items():
        text = text.replace(field, general)
    return _as_code(re.sub(r"\{(\w+)[^}]*\}", lambda field: field[1].upper(), text))


def _check_rows(topic: ModuleType) -> list[str]:
    checks = [each for each in vars(topic).values() if isinstance(each, Check)]
    return [f"| {check.name} | {check.evidence} | {_remedy(check.remedy)}. |" for check in checks]


def _option_rows() -> list[str]:
    rows = []
    for name, option in OPTIONS.items():
        usage = f"`{option.usage}` " + " or ".join(f"`{choice}`" for choice in option.choices)
        rows.append(f"| {usage.strip()} | `{name}` | {_as_code(option.help)} |")
    return rows


def _with_tables(page: str, rows_by_heading: dict[str, list[str]]) -> tuple[Path, str]:
    """The page, with new rows in the first table under each heading."""
    text = (DOCS / page).read_text()
    for heading, rows in rows_by_heading.items():
        table = re.search(rf"(?s)# {heading}\n.*?\|---\|\n((?:\|[^\n]*\n)*)", text)
        assert table, f"{page} has no table under '{heading}'"
        text = text[: table.start(1)] + "".join(f"{row}\n" for row in rows) + text[table.end(1) :]
    return DOCS / page, text


def pages() -> list[tuple[Path, str]]:
    return [
        _with_tables("checks.md", {heading: _check_rows(topic) for heading, topic in TOPICS.items()}),
        _with_tables("datasets.md", {"Reading options": _option_rows()}),
    ]


if __name__ == "__main__":
    for path, text in pages():
        path.write_text(text)
