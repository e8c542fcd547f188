"""Times as systems write them, as seconds since 1970."""

import math
import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offline_rl.core.errors import DataError
from offline_rl.data.checks.tables import MIXED_DATES, UNKNOWN_ZONE
from offline_rl.data.decoding import arrow
from offline_rl.data.decoding.cells import dates, numerals
from offline_rl.data.read_state import Place, Reading

HOUR, DAY = 3600, 86_400
_NO_DATE = "1970-01-01"
_DATE_AND_HOUR = re.compile(r"(?:(.*?)[\sT,_]+)?([01]?[0-9]|2[0-4])")
_AFTER_HOUR = re.compile(
    r"(?P<minute>[0-5][0-9])(?::(?P<second>[0-6][0-9](?:[.,][0-9]*)?))?\s*(?:(?P<half>[AP])\.?M\b\.?)?\s*"
    r"(?P<zone>[A-Z]*)\s*(?:(?P<sign>[-+])(?P<hours>[0-9][0-9]??):?(?P<minutes>[0-9][0-9])?)?(?:\s*\[.*\]|\s+[A-Z]+)?"
)
_DIGITS = r"^(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(([01]\d|2[0-3])([0-5]\d([0-5]\d(\d{3}|\.\d+)?)?)?)?$"
_WITHOUT_COLONS = r"^\s*(\d{8}|\d{4}-\d\d-\d\d[ T_])[ T_-]?(\d\d)[-.h]?(\d\d)?[-.]?(\d\d)?\.?(\d*)"
_ZONES: dict[str, float] = {"Z": 0, "UTC": 0, "GMT": 0, "WET": 0, "WEST": 1, "BST": 1, "CET": 1, "CEST": 2, "MEZ": 1}
_ZONES |= {"MESZ": 2, "EET": 2, "EEST": 3, "EST": -5, "EDT": -4, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7}
_ZONES |= {"CDT": -5, "AKST": -9, "AKDT": -8, "ADT": -3, "NST": -3.5, "NDT": -2.5, "IDT": 3, "NZST": 12, "NZDT": 13}
_ZONES |= {"AEST": 10, "AEDT": 11, "ACST": 9.5, "ACDT": 10.5}
_BESIDE = {"CDT": {"CST": -6}, "ADT": {"AST": -4}, "IDT": {"IST": 2}, "GMT": {"IST": 1}}
"""Names that several countries use, and that only that of the other half of the year tells apart."""


class Times(NamedTuple):
    values: np.ndarray
    """NaN where a cell holds no time."""
    is_local: bool = False
    """Read off a clock that may be put back."""
    is_count: bool = False
    """Plain numbers, in a unit that the file does not state."""
    shows_seconds: bool = True


class _Split(NamedTuple):
    """A million times have few different hours, and few different texts after them. Each is parsed once."""

    dates: list[str]
    zones: list[str | float]
    """Each a name, or seconds ahead of UTC."""
    date: np.ndarray
    zone: np.ndarray
    clock: np.ndarray
    """By row, the positions in those two lists, and the seconds since midnight."""
    shows_seconds: bool


class Clock:
    """Reads the times of one log. What any of its files shows about dates and zones holds for all that it has seen."""

    def __init__(self, reading: Reading) -> None:
        self.reading = reading
        self._dates: dict[str, None] = {}
        self._midnights: dict[str, float] = {}
        self._zones: set[str | float] = set()

    def see(self, cells: numerals.Cells) -> Times | _Split:
        found = _without_context(cells)
        if isinstance(found, _Split):
            self._dates |= dict.fromkeys(found.dates)
            self._zones.update(found.zones)
        return found

    def parse(self, cells: numerals.Cells, place: Place) -> Times:
        if isinstance(found := self.see(cells), Times):
            return found
        if len(self._midnights) < len(self._dates):
            self._midnights = dates.midnights(self._dates, self.reading.options.dates)
        self._check_one_format(list(dict.fromkeys(found.dates)), place)
        local = np.array([self._midnights[date] for date in found.dates])[found.date] + found.clock
        if _NO_DATE in found.dates:
            local = _past_midnight(local)
        offset = self._offsets(found.zones, place)[found.zone]
        zoned = ~np.isnan(offset)
        if zoned.any() and (bare := np.flatnonzero(~zoned & ~np.isnan(local))).size:
            raise DataError(f"some times have a time zone, but '{cells[bare[0]]}' has none. Give all of them one")
        return Times(local - np.where(zoned, offset, 0), not zoned.any(), shows_seconds=found.shows_seconds)

    def _check_one_format(self, written: list[str], place: Place) -> None:
        """A spreadsheet with other regional settings misreads the dates that it can, and leaves the others as text."""
        read = [date for date in written if not math.isnan(self._midnights[date])]
        if first := next(filter(dates.is_numeric, read), None):
            others = [date for date in read if not dates.is_numeric(date)]
            unread = [date for date in written if math.isnan(self._midnights[date]) and dates.is_numeric(date)]
            if unread and not self.reading.options.dates:
                swapped = dates.midnights(unread, "day-first"), dates.midnights(unread, "month-first")
                others += [date for date in unread if not all(math.isnan(each[date]) for each in swapped)]
            if others:
                self.reading.refuse(MIXED_DATES, place, first=first, second=others[0])

    def _offsets(self, zones: list[str | float], place: Place) -> np.ndarray:
        """NaN for local times. One unknown zone throughout is as good as those."""
        known = _ZONES | {name: hours for zone in self._zones for name, hours in _BESIDE.get(str(zone), {}).items()}
        unknown = sorted(zone for zone in zones if isinstance(zone, str) and zone and zone not in known)
        if unknown and len(set(zones) - {""}) > 1:
            self.reading.refuse(UNKNOWN_ZONE, place, zone=unknown[0])
            return np.full(len(zones), np.nan)
        return np.array([HOUR * known.get(zone, math.nan) if isinstance(zone, str) else zone for zone in zones])


def _without_context(cells: numerals.Cells) -> Times | _Split:
    kind = cells.type
    if pa.types.is_date(kind) or pa.types.is_timestamp(kind) or pa.types.is_duration(kind):
        cells = cells.cast(pa.timestamp("s")) if pa.types.is_date(kind) else cells
        ticks = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}[cells.type.unit]
        return Times(_floats(cells.cast(pa.int64())) / ticks, pa.types.is_timestamp(kind) and kind.tz is None)
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        numbers = _floats(cells)
        top = numbers[:100][~np.isnan(numbers[:100])]
        if not top.size or not all(re.match(_DIGITS, f"{number:.0f}") and number % 1 == 0 for number in top):
            return Times(numbers, is_count=True)
        if pa.types.is_floating(kind):
            cells = pa.array([f"{number:.18g}" for number in numbers])
    text = cells.cast(pa.string())
    text = text.fill_null("") if text.null_count else text
    text = text.combine_chunks() if isinstance(text, pa.ChunkedArray) else text
    tried = numerals.numbers_or_nan(text[:100], ",") * 0, numerals.numbers_or_nan(text[:100], ".") * 0
    if max(np.isfinite(part).mean() for part in tried) > 0.5:
        numbers = numerals.numbers_or_nan(text, numerals.decimal_mark([text])).astype(np.float64)
        if not all(numerals.matches(x, _DIGITS)[~np.isnan(numbers[: len(x)])].all() for x in (text[:100], text)):
            return Times(numbers, is_count=True)
    if numerals.matches(text[:100], _WITHOUT_COLONS + r"([^:]*|[-+]\d\d:\d\d)$").mean() > 0.5:
        text = pc.replace_substring_regex(text, _WITHOUT_COLONS, r"\1 \2:\3:\4.\5")
        text = pc.replace_substring(pc.replace_substring(text, "::", ":00:"), ":.", ":00.")
    return _split(text)


def _floats(cells: numerals.Cells) -> np.ndarray:
    return cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def _split(cells: pa.Array) -> _Split:
    halves = pc.split_pattern(cells, ":", max_splits=1)
    has_clock, first = arrow.from_array(pc.list_value_length(halves)) > 1, arrow.from_array(halves.offsets)[:-1]
    heads, head = numerals.distinct(halves.values.take(arrow.wrap(first)))
    tails, tail = numerals.distinct(halves.values.take(arrow.wrap(first + has_clock)))
    days, hours = zip(*map(_date_and_hour, heads.to_pylist(), np.bincount(head, has_clock) > 0))
    seconds, halves_of_day, zones = zip(*map(_after_hour, tails.to_pylist()))
    hour, half = np.array(hours)[head], np.array(halves_of_day)[tail]
    clock = np.where(has_clock, np.where(np.isnan(half), hour, hour % 12 + half) * HOUR + np.array(seconds)[tail], 0)
    return _Split(list(days), list(zones), head, tail, clock, bool(numerals.matches(tails, r"^\d\d:\d\d").any()))


def _date_and_hour(text: str, has_clock: bool) -> tuple[str, float]:
    if has_clock and (found := _DATE_AND_HOUR.fullmatch(text.strip())):
        return found[1] or _NO_DATE, int(found[2])
    return text.strip(), math.nan


def _after_hour(text: str) -> tuple[float, float, str | float]:
    """Seconds; the hours that AM or PM add, or else NaN; and the zone."""
    if not (found := _AFTER_HOUR.fullmatch(text.strip().upper())):
        return math.nan, math.nan, ""
    seconds = 60 * int(found["minute"]) + float((found["second"] or "0").replace(",", "."))
    zone = found["zone"]
    if found["sign"]:
        zone = int(found["sign"] + "1") * (HOUR * int(found["hours"]) + 60 * int(found["minutes"] or 0))
    return seconds, {"A": 0, "P": 12}.get(found["half"], math.nan), zone


def _past_midnight(times: np.ndarray) -> np.ndarray:
    """Times of day without a date go on into the next day, where that puts the file's rows in order."""
    unwrapped = times.copy()
    unwrapped[np.isfinite(times)] = known = np.unwrap(times[np.isfinite(times)], period=DAY)
    steps = np.diff(known)
    return unwrapped if (steps >= 0).all() or (steps <= 0).all() else times
