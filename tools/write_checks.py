"""Writes the table in docs/checks.md from `offline_rl.data.checks.CHECKS`."""

import re
from pathlib import Path

from offline_rl.data.checks import CHECKS

PAGE = Path(__file__).parents[1] / "docs" / "checks.md"
HEADER = "| Check | It fails when | Remedy |\n|---|---|---|\n"


def _remedy(text: str) -> str:
    """With placeholders in capitals, and flags as code."""
    text = re.sub(r"\{(\w+)[^}]*\}", lambda field: field[1].upper(), text)
    value = r"(?<!--env)(?<!--salvage)(?<!--episode-per-file)(?: (?!and\b|or\b|to\b)[\w=,.-]*[\w=](?:\.\.\.)?)?"
    return re.sub(rf"(?<!`)--[a-z-]+(?:{value})?", lambda flag: f"`{flag[0]}`", text).replace("|", r"\|")


def page() -> str:
    rows = (f"| {check.name} | {check.evidence} | {_remedy(check.remedy)}. |\n" for check in CHECKS)
    return PAGE.read_text().partition(HEADER)[0] + HEADER + "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(page())
