"""Times as systems write them, as seconds since 1970."""

import contextlib
import datetime
import math
import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dateutil import parser

from offline_rl.core.errors import DataError
from offline_rl.data.formats import arrow, numerals

HOUR, DAY = 3600, 86_400
_EPOCH = datetime.datetime(1970, 1, 1)
_DATE_AND_HOUR = re.compile(r"(?:(.*?)[\sT,_]+)?([01]?[0-9]|2[0-4])")
_AFTER_HOUR = re.compile(
    r"(?P<minute>[0-5][0-9])(?::(?P<second>[0-6][0-9](?:[.,][0-9]+)?))?\s*(?:(?P<half>[AP])\.?M\b\.?)?\s*"
    r"(?P<zone>[A-Z]*)\s*(?:(?P<sign>[-+])(?P<hours>[0-9][0-9]??):?(?P<minutes>[0-9][0-9])?)?(?:\s*\[.*\]|\s+[A-Z]+)?"
)
_NUMERIC_DATE = re.compile(r"([0-9]{1,2})([-/.]) ?([0-9]{1,2})\2 ?([0-9]{4}|[0-9]{2})")
_ZONES = {"Z": 0, "UTC": 0, "GMT": 0, "WET": 0, "WEST": 1, "BST": 1, "CET": 1, "CEST": 2, "MEZ": 1, "MESZ": 2}
_ZONES |= {"EET": 2, "EEST": 3, "EST": -5, "EDT": -4, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7}


class Times(NamedTuple):
    values: np.ndarray
    """NaN where a cell holds no time."""
    is_local: bool = False
    """Read off a clock that may be put back."""
    is_count: bool = False
    """Plain numbers, in a unit that the file does not state."""


def parse(cells: numerals.Cells, order: str | None) -> Times:
    """`order` is that of the parts of a date, if the user states it."""
    kind = cells.type
    if pa.types.is_date(kind) or pa.types.is_timestamp(kind) or pa.types.is_duration(kind):
        cells = cells.cast(pa.timestamp("s")) if pa.types.is_date(kind) else cells
        ticks = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}[cells.type.unit]
        return Times(_floats(cells.cast(pa.int64())) / ticks, pa.types.is_timestamp(kind) and kind.tz is None)
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        return Times(_floats(cells), is_count=True)
    text = cells.cast(pa.string())
    text = text.fill_null("") if text.null_count else text
    top = numerals.numbers_or_nan(text[:100], ",") * 0, numerals.numbers_or_nan(text[:100], ".") * 0
    if max(np.isfinite(part).mean() for part in top) > 0.5:
        return Times(numerals.numbers_or_nan(text, numerals.decimal_mark([text])).astype(np.float64), is_count=True)
    return _from_text(text.combine_chunks() if isinstance(text, pa.ChunkedArray) else text, order)


def _floats(cells: numerals.Cells) -> np.ndarray:
    return cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def _from_text(cells: pa.Array, order: str | None) -> Times:
    """A million times have few different hours, and few different rests after them. Each is parsed once."""
    halves = pc.split_pattern(cells, ":", max_splits=1)
    has_clock, first = arrow.from_array(pc.list_value_length(halves)) > 1, arrow.from_array(halves.offsets)[:-1]
    heads, head = numerals.distinct(halves.values.take(arrow.wrap(first)))
    tails, tail = numerals.distinct(halves.values.take(arrow.wrap(first + has_clock)))
    clocked = np.bincount(head, has_clock) > 0
    dates, hours = zip(*map(_date_and_hour, heads.to_pylist(), clocked))
    hour = np.array(hours)
    rest, half, offset = np.array([_after_hour(text) for text in tails.to_pylist()]).T.take(tail, 1)
    clock = np.where(has_clock, np.where(np.isnan(half), hour[head], (hour % 12)[head] + half) * HOUR + rest, 0)
    midnights = _midnights(set(dates), order)
    local = np.array([midnights[date] for date in dates])[head] + clock
    zoned = has_clock & ~np.isnan(offset)
    if zoned.any() and (bare := np.flatnonzero(~zoned & ~np.isnan(local))).size:
        raise DataError(f"some times have a time zone, but '{cells[bare[0]]}' has none. Give all of them one")
    return Times(local - np.where(zoned, offset, 0), not zoned.any())


def _date_and_hour(text: str, has_clock: bool) -> tuple[str, float]:
    if has_clock and (found := _DATE_AND_HOUR.fullmatch(text.strip())):
        return found[1] or "1970-01-01", int(found[2])
    return text.strip(), math.nan


def _after_hour(text: str) -> tuple[float, float, float]:
    """Seconds; the hours that AM or PM add; and the zone's seconds ahead of UTC. NaN where there is none."""
    if not (found := _AFTER_HOUR.fullmatch(text.strip().upper())):
        return math.nan, math.nan, math.nan
    seconds = 60 * int(found["minute"]) + float((found["second"] or "0").replace(",", "."))
    offset = HOUR * _ZONES.get(found["zone"], math.nan)
    if found["sign"]:
        offset = int(found["sign"] + "1") * (HOUR * int(found["hours"]) + 60 * int(found["minutes"] or 0))
    return seconds, {"A": 0, "P": 12}.get(found["half"], math.nan), offset


def _midnights(dates: set[str], order: str | None) -> dict[str, float]:
    numeric = {date: found for date in sorted(dates) if (found := _NUMERIC_DATE.fullmatch(date))}
    order = order or (_evident_order(list(numeric.values())) if numeric else None)
    midnights = dict.fromkeys(dates, math.nan)
    for date in dates:
        with contextlib.suppress(ValueError, OverflowError):
            if date in numeric:
                a, _, b, c = numeric[date].groups()
                year, month, day = {"day-first": (c, b, a), "month-first": (c, a, b)}.get(order or "", (a, b, c))
                moment = datetime.datetime(int(year) + (2000 if len(year) <= 2 else 0), int(month), int(day))
            elif (moment := parser.parse(date, default=_EPOCH, ignoretz=True)) != parser.parse(
                date, default=datetime.datetime(1972, 3, 3), ignoretz=True
            ):
                continue  # the parser has made up a part that the text lacks
            midnights[date] = (moment - _EPOCH).total_seconds()
    return midnights


def _evident_order(dates: list[re.Match[str]]) -> str:
    """Nobody writes the month first between points. Otherwise, only a number above 12 tells."""
    firsts, seconds, lasts = ({int(date[part]) for date in dates} for part in (1, 3, 4))
    may_be_year = len(dates[0][4]) == 2 and len(lasts) > len(firsts)
    if not may_be_year and max(seconds) > 12 >= max(firsts):
        return "month-first"
    if not may_be_year and (max(firsts) > 12 >= max(seconds) or dates[0][2] == "."):
        return "day-first"
    raise DataError(
        f"dates such as {dates[0][0]} are ambiguous: nothing shows which number is the day and which the month. "
        "Say so with --dates day-first, month-first or year-first"
    )
