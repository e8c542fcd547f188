"""The exceptions and warnings that speak to users."""

import difflib
import traceback
import warnings
from collections.abc import Iterable


class OfflineRLError(Exception):
    """A problem that the user can put right. The command line prints it without a traceback."""


class DataError(OfflineRLError):
    """A dataset cannot be read or written as asked."""


class OfflineRLWarning(UserWarning):
    """Work goes on, but something was left out or assumed."""


def warn(message: str) -> None:
    warnings.warn(message, OfflineRLWarning, stacklevel=2)


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that proposes the nearest choice, or nothing when none is near."""
    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def summary(error: BaseException) -> str:
    """An exception from someone else's code, in one line."""
    return str(error) if isinstance(error, OfflineRLError) else f"{type(error).__name__}: {error}"


def located(error: BaseException) -> str:
    """The same, with the file and line that raised it."""
    frames = traceback.extract_tb(error.__traceback__)
    return summary(error) + (f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else "")
