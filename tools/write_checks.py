"""Writes the manual's tables of checks and of reading options."""

import re
from pathlib import Path

from offline_rl.data.checks import formats, layouts, tables
from offline_rl.data.checks.check import Check
from offline_rl.data.read_options import OPTIONS

CHECKS = [each for topic in (layouts, tables, formats) for each in vars(topic).values() if isinstance(each, Check)]
DOCS = Path(__file__).parents[1] / "docs"


def _remedy(text: str) -> str:
    """With placeholders in capitals, and flags as code."""
    text = re.sub(r"\{(\w+)[^}]*\}", lambda field: field[1].upper(), text)
    value = r"(?<!--env)(?<!--salvage)(?<!--episode-per-file)(?: (?!and\b|or\b|to\b)[\w=,.-]*[\w=](?:\.\.\.)?)?"
    return re.sub(rf"(?<!`)--[a-z-]+(?:{value})?", lambda flag: f"`{flag[0]}`", text).replace("|", r"\|")


def _with_table(page: str, header: str, rows: list[str]) -> tuple[Path, str]:
    before, after = (DOCS / page).read_text().split(header + "\n|---|---|---|\n")
    table = "".join(f"{line}\n" for line in (header, "|---|---|---|", *rows))
    return DOCS / page, before + table + re.sub(r"\A(\|.*\n)*", "", after)


def pages() -> list[tuple[Path, str]]:
    checks = [f"| {check.name} | {check.evidence} | {_remedy(check.remedy)}. |" for check in CHECKS]
    options = []
    for name, option in OPTIONS.items():
        usage = " ".join(filter(None, (option.usage, r"\|".join(option.choices))))
        use = re.sub(r"--[a-z-]+|\w+=[\w,*]*[\w*]|'-.*'", r"`\g<0>`", option.help)
        options.append(f"| `{usage}` | `{name}` | {use} |")
    return [
        _with_table("checks.md", "| Check | It fails when | Remedy |", checks),
        _with_table("datasets.md", "| Flag | Keyword | Use |", options),
    ]


if __name__ == "__main__":
    for path, text in pages():
        path.write_text(text)
