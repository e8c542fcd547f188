"""The exceptions and warnings that speak to users."""

import difflib
import functools
import inspect
import traceback
import warnings
from collections.abc import Callable, Iterable
from typing import ParamSpec, TypeVar, get_args

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class OfflineRLError(Exception):
    """An error that the user can correct, such as an unknown option. Its message names the cause and the remedy.

    The command line prints the message without a traceback.

    Example:
        ```python
        try:
            offline_rl.load_policy("missing")
        except offline_rl.OfflineRLError as error:
            print(error)
        ```
    """


class DataError(OfflineRLError):
    """An `OfflineRLError` for a dataset that cannot be read or written as asked.

    Example:
        ```python
        try:
            offline_rl.load("missing.parquet")
        except offline_rl.DataError as error:
            print(error)
        ```
    """


class OfflineRLWarning(UserWarning):
    """The category of this library's warnings, such as that an option has no effect. The work continues.

    Example:
        ```python
        import warnings

        warnings.simplefilter("error", offline_rl.OfflineRLWarning)
        ```
    """


def warn(message: str) -> None:
    warnings.warn(message, OfflineRLWarning, stacklevel=2)


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that proposes the nearest choice, or nothing when none is near."""
    by_spelling = {plainly_spelt(choice): choice for choice in choices}
    nearest = difflib.get_close_matches(plainly_spelt(word), by_spelling, n=1)
    return f" Did you mean '{by_spelling[nearest[0]]}'?" if nearest else ""


def plainly_spelt(word: str) -> str:
    return str(word).lower().lstrip("-").replace("-", "_").replace(" ", "_")


def suggests_keywords(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Make the error for an unknown keyword propose the one that was meant. Any `**options` must be an `Unpack`."""
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    known = [each.name for each in parameters if each.kind is not each.VAR_KEYWORD]
    reading = [get_args(each.annotation)[0] for each in parameters if each.kind is each.VAR_KEYWORD]
    known += [name for options in reading for name in options.__annotations__]
    kind = DataError if reading else TypeError  # as without this check

    @functools.wraps(function)
    def checked(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        for name in (name for name in kwargs if name not in known):
            hint = suggestion(name, known) or f" It takes {', '.join(known)}."
            hint += f" An option goes into options={{{name!r}: ...}}." * ("options" in known)
            raise kind(f"{function.__qualname__}() got an unexpected keyword argument '{name}'.{hint}")
        return function(*args, **kwargs)

    return checked


def summary(error: BaseException) -> str:
    """An exception from someone else's code, in one line."""
    return str(error) if isinstance(error, OfflineRLError) else f"{type(error).__name__}: {error}"


def located(error: BaseException) -> str:
    """The same, with the file and line that raised it."""
    frames = traceback.extract_tb(error.__traceback__)
    return summary(error) + (f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else "")
