"""The dates of a column of times. One order of day, month and year holds for all of them."""

import contextlib
import datetime
import functools
import math
import re
from collections.abc import Iterable

from offline_rl.core.errors import DataError

_PLAIN = ("%Y %m %d", "%Y%m%d", "%Y %b %d", "%d %b %Y", "%b %d %Y", "%b %d %y")
"""Formats that can be read in one way only. They are of dates with single spaces between their parts."""
_BY_ORDER = {
    "day-first": ("%d %m %Y", "%d %m %y"),
    "month-first": ("%m %d %Y", "%m %d %y"),
    "year-first": ("%y %m %d",),
}
_NUMERIC = re.compile(r"[0-9]{1,2} [0-9]{1,2} [0-9]{2,4}")
_FILLERS = re.compile(
    r"\b(mon|tue|wed|thu|fri|sat|sun)[a-z]*|\b(at|of)\b|(?<=[0-9])(st|nd|rd|th)\b"
    r"|^[a-z]+\W+(?=[0-9]+[./][0-9]+[./])"  # a weekday in any language
)


def is_numeric(date: str) -> bool:
    """Whether it takes an order to read it."""
    return bool(_NUMERIC.fullmatch(_bare(date)))


def midnights(dates: Iterable[str], order: str | None) -> dict[str, float]:
    """In seconds since 1970, and NaN for what is no date. `order` is the user's."""
    dates = list(dates)
    order = order or _evident_order([date for date in dates if is_numeric(date)])
    named = "%y %b %d" if order == "year-first" else "%d %b %y"
    found = _parsed([date for date in dates if not is_numeric(date)], (*_PLAIN, named))
    return dict.fromkeys(dates, math.nan) | found | _parsed(filter(is_numeric, dates), _BY_ORDER[order])


@functools.lru_cache(4096)
def _bare(date: str) -> str:
    """Without weekday and punctuation, and with months in three letters."""
    parts = re.findall(r"[0-9]+|[a-z]+", _FILLERS.sub("", date.lower()))
    return " ".join(part[:3] if part.isalpha() else part for part in parts)


def _parsed(dates: Iterable[str], formats: Iterable[str]) -> dict[str, float]:
    """Those that fit. pandas would take longer to import than a log of two weeks takes to read."""
    whole = {date: bare for date in dates if (bare := _bare(date)).count(" ") == 2 or len(bare) == 8}
    found: dict[str, float] = {}
    for spelling in formats:
        for date in whole.keys() - found.keys():
            with contextlib.suppress(ValueError):
                found[date] = datetime.datetime.strptime(whole[date], spelling).replace(tzinfo=datetime.UTC).timestamp()
    return found


def _evident_order(dates: list[str]) -> str:
    """Only a number above 12 tells, but nobody writes the month first between points."""
    if not dates:
        return "day-first"
    firsts, seconds, lasts = zip(*(_bare(date).split() for date in dates))
    may_be_year = max(map(len, lasts)) == 2 and len(set(lasts)) > len(set(firsts))
    days, months = (sum(int(month) <= 12 for month in part) for part in (seconds, firsts))
    if not may_be_year and (days != months or re.search(r"[0-9]\. ?[0-9]", dates[0])):
        return "month-first" if months > days else "day-first"
    raise DataError(
        f"dates such as {dates[0]} are ambiguous: nothing shows which number is the day and which the month. "
        "Say so with --dates day-first, month-first or year-first"
    )
