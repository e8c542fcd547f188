"""What a page is made of. Users' text goes here, where the template escapes it. Pictures take only their labels."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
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


def short_names(paths: Iterable[str | Path]) -> dict[str, str]:
    """A name for each path that tells it from the others, and not where on this machine they lie."""
    names = {str(path): str(path).removeprefix("file://") for path in paths}
    absolute = [name for name in names.values() if Path(name).is_absolute()]
    root = os.path.commonpath(map(os.path.dirname, map(os.path.normpath, absolute))) if absolute else ""
    return {path: os.path.relpath(name, root) if name in absolute else name for path, name in names.items()}


def shown(value: Any) -> str:
    if value is None:
        return "\N{EN DASH}"
    if isinstance(value, float):
        return f"{value:,.1f}" if 100 <= abs(value) < 1e9 else f"{value:.4g}"
    return f"{value:,}" if type(value) is int else str(value)
