"""Intervals as users type them."""

import contextlib
import math
import re


def parse(text: str) -> tuple[float | None, bool]:
    """A number, and whether it had a unit and so is in seconds. None for what is no duration above 0."""
    try:
        size, has_unit = float(text), False
    except ValueError:
        size, has_unit = _seconds(text.strip().lower()), True
    return size if 0 < size < math.inf else None, has_unit


def _seconds(text: str) -> float:
    import pandas as pd

    text = re.sub(r"(?<=hr|in|ec)s\b", "", re.sub(r"(?<![a-z])d(?![a-z])", "days", text))  # as pandas spells them
    with contextlib.suppress(ValueError, OverflowError):
        if "," not in text:  # pandas would read 1,5h as 15 hours
            return pd.Timedelta("1" * text[:1].isalpha() + text.replace("w", "W")) / pd.Timedelta(seconds=1)
    return math.nan
