"""What a page is made of. Users' text goes here, where the template escapes it. Pictures take only their labels."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[Any]]
    title: str = ""


@dataclass(frozen=True)
class Picture:
    title: str
    uri: str
    note: str = ""


@dataclass(frozen=True)
class Gallery:
    title: str
    pictures: list[Picture]
    note: str = ""
    small: bool = False


@dataclass(frozen=True)
class Section:
    title: str
    summary: Table
    galleries: list[Gallery]
    legend: dict[str, str] = field(default_factory=dict)
    """Colours by label."""
    tables: list[Table] = field(default_factory=list)


def shown(value: Any) -> str:
    if value is None:
        return "\N{EN DASH}"
    if isinstance(value, float):
        return f"{value:,.1f}" if 100 <= abs(value) < 1e9 else f"{value:.4g}"
    return f"{value:,}" if type(value) is int else str(value)
