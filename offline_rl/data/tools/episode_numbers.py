"""Episodes by their place in the data, counted from 0, as people write them: `3,17,20-25`."""

import itertools
import numbers
import re
from collections.abc import Iterable

from offline_rl.core.errors import DataError

Places = int | str | Iterable[int | str]


def parse_places(places: Places, flag: str) -> list[range]:
    """Reads numbers and ranges, which include both ends.

    Args:
        places: A number, a text such as `3,17,20-25`, or several of either.
        flag: What to call them in a refusal.

    Returns:
        One range for each part.
    """
    given = [places] if isinstance(places, str | numbers.Number) else places
    text = re.sub(r"\s*[-\N{EN DASH}]\s*(?=\d)", "-", ",".join(map(str, given)))  # type: ignore[arg-type]
    ranges = []
    for part in text.replace(",", " ").split():
        match = re.fullmatch(r"(\d{1,18})(?:-(\d{1,18}))?", part)
        if not match or not (own := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise DataError(f"{flag}: '{part[:40]}' is no episode. Count them from 0, and write them as in 3,17,20-25.")
        ranges.append(own)
    return ranges


def places_as_text(places: Iterable[int]) -> str:
    """The inverse of `parse_places`.

    Args:
        places: Numbers in rising order.

    Returns:
        A text such as `3,17,20-25`.
    """
    runs = ([x for _, x in run] for _, run in itertools.groupby(enumerate(places), lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 2 else ",".join(map(str, run)) for run in runs)


def past_the_end(flag: str, place: int, episodes: int) -> DataError:
    """The refusal of a number that no episode has.

    Args:
        flag: The flag that got it.
        place: The number.
        episodes: How many the data has.
    """
    return DataError(
        f"{flag}: there is no episode {place}. The data has {episodes:,} episodes, numbered 0 to {episodes - 1} by "
        "their place in it, whatever their ids. `inspect --list-episodes` lists them."
    )
