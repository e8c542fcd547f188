"""What all commands share: output, progress, and turning mistakes into messages."""

import collections
import contextlib
import functools
import io
import json
import math
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import click

from offline_rl.core.addresses import without_credentials
from offline_rl.core.errors import OfflineRLError, OfflineRLWarning
from offline_rl.core.progress import rounded

Result = dict[str, Any]
Decorator = Callable[[Callable[..., Any]], Any]


class _Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Click keeps the last value of a repeated flag. Scripts rely on that, so it is said and not refused."""
        typed = list(args)
        values, _, order = self.make_parser(ctx).parse_args(list(args))
        for flag, count in collections.Counter(order).items():
            if isinstance(flag, click.Option) and count > 1 and not flag.is_flag:
                given = values[str(flag.name)]
                keys = [text.partition("=")[0].strip() for text in given] if "=" in (flag.metavar or "") else []
                repeated = [f"{flag.opts[0]} {key}" for key, times in collections.Counter(keys).items() if times > 1]
                for name in repeated if flag.multiple else flag.opts[:1]:
                    note(f"Warning: {name} is given more than once, and only the last counts.")
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            message = error.format_message()
            for argument in (given.partition("=")[2] if given.startswith("--") else given for given in typed):
                message = message.replace(argument, without_credentials(argument))
            raise click.UsageError(message, ctx) from None


def command(show: Callable[[Result], None], name: str | None = None) -> Decorator:
    """Make a command of a function that gives a result. `show` prints it for people, and `--json` for programs."""

    def decorate(function: Callable[..., Result]) -> click.Command:
        @functools.wraps(function)
        def run(as_json: bool, **arguments: Any) -> None:
            # Whatever environments and users' code print stays out of the result.
            with _friendly_errors(), _messages_on_stderr(), contextlib.redirect_stdout(sys.stderr):
                result = function(**arguments)
            if isinstance(sys.stdout, io.TextIOWrapper):
                sys.stdout.reconfigure(errors="replace")  # not every terminal has every character
            if as_json:
                click.echo(json.dumps(_finite(result)))
            else:
                show(result)
            if result.get("valid") is False:
                sys.exit(1)

        made = click.command(name, cls=_Command)(run)
        made.params.append(
            click.Option(["--json", "as_json"], is_flag=True, help="Print the result as one JSON object.")
        )
        return made

    return decorate


def stacked(*decorators: Decorator) -> Decorator:
    return lambda function: functools.reduce(lambda inner, decorate: decorate(inner), reversed(decorators), function)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(member) for key, member in value.items()}
    if isinstance(value, list):
        return [_finite(member) for member in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


@contextlib.contextmanager
def _friendly_errors() -> Iterator[None]:
    in_main_thread = threading.current_thread() is threading.main_thread()
    # Leaving by an exception closes files and stops workers, which SIGTERM's own effect would not.
    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(143)) if in_main_thread else None
    try:
        yield
    except OfflineRLError as error:
        raise click.ClickException(printable(str(error))) from None
    except OSError as error:
        raise click.ClickException(f"{error.filename or 'A file'}: {error.strerror or error}.") from None
    except MemoryError:
        raise click.ClickException(
            "Out of memory. Lower --limit memory_bytes, or the sizes of batches and buffers."
        ) from None
    except KeyboardInterrupt:
        click.echo("Interrupted.", err=True)
        sys.exit(130)
    finally:
        if previous is not None:
            signal.signal(signal.SIGTERM, previous)


@contextlib.contextmanager
def _messages_on_stderr() -> Iterator[None]:
    import logging

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            note(record.getMessage())

    told = set()

    def show_warning(message: Any, category: type[Warning], *place: Any) -> None:
        if (text := str(message)) not in told:
            told.add(text)
            note(f"Warning: {click.unstyle(text)}")

    logger, handler = logging.getLogger("offline_rl"), Handler()
    level_before = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    with warnings.catch_warnings():
        warnings.simplefilter("always", OfflineRLWarning)
        warnings.showwarning = show_warning  # type: ignore[assignment]
        try:
            yield
        finally:
            logger.removeHandler(handler)
            logger.setLevel(level_before)


def printable(text: str) -> str:
    """Text from a file must not steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def number(value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, float):
        return rounded(value)
    return f"{value:,}" if type(value) is int else printable(str(value))


def table(rows: Iterable[Sequence[Any]], header: Sequence[str] = ()) -> None:
    """Plain aligned columns, which neither wrap nor cut what they hold."""
    cells = [list(header)] * bool(header) + [[number(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    for index, row in enumerate(cells):
        line = "  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip()
        click.secho(line, bold=True if header and not index else None)


def show_totals(result: Result) -> None:
    mean = "" if result["return_mean"] is None else f", mean return {number(result['return_mean'])}"
    click.echo(f"Wrote {result['episodes']:,} episodes ({result['steps']:,} steps{mean}) to {result['path']}")
