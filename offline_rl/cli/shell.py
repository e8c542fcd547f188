"""What all commands share: output, progress, and turning mistakes into messages."""

import collections
import contextlib
import functools
import io
import itertools
import json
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


class ReadingFlag(click.Option):
    """`--help` lists these apart from a command's own options."""


class _Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        words = [word for arg in args for word in (arg.split("=", 1) if arg.startswith("--") else [arg])]
        self._warn_of_repeats(words)
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            message = error.format_message()
            for word in words:
                message = message.replace(word, without_credentials(word))
            raise click.UsageError(message, ctx) from None

    def _warn_of_repeats(self, words: list[str]) -> None:
        """Click keeps the last value of a repeated flag. Scripts rely on that, so it is said and not refused."""
        flags = [flag for flag in self.params if isinstance(flag, click.Option) and not flag.is_flag]
        single = {flag.opts[0] for flag in flags if not flag.multiple}
        keyed = {flag.opts[0] for flag in flags if flag.multiple and "=" in (flag.metavar or "")}
        keyed -= {"--sweep"}  # which refuses a repeated key
        names = [word for word in words if word in single]
        names += [
            f"{word} {text.partition('=')[0].strip()}" for word, text in itertools.pairwise(words) if word in keyed
        ]
        for name in (name for name, count in collections.Counter(names).items() if count > 1):
            note(f"Warning: {name} is given more than once, and only the last counts.")

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for heading, reads in (("Options", False), ("Reading data", True)):
            flags = [flag for flag in self.get_params(ctx) if isinstance(flag, ReadingFlag) == reads]
            if rows := [row for flag in flags if isinstance(flag, click.Option) and (row := flag.get_help_record(ctx))]:
                with formatter.section(heading):
                    formatter.write_dl(rows)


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
                click.echo(json.dumps(json.loads(json.dumps(result), parse_constant=lambda _: None)))  # JSON has no NaN
            else:
                show(result)
            if result.get("valid") is False:
                sys.exit(1)

        as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
        return as_json(click.command(name, cls=_Command)(run))

    return decorate


def stacked(*decorators: Decorator) -> Decorator:
    return lambda function: functools.reduce(lambda inner, decorate: decorate(inner), reversed(decorators), function)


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

    logger, handler, note_once = logging.getLogger("offline_rl"), logging.Handler(), functools.cache(note)
    handler.emit = lambda record: note(record.getMessage())  # type: ignore[method-assign]
    level_before = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    with warnings.catch_warnings():
        warnings.simplefilter("always", OfflineRLWarning)
        warnings.showwarning = lambda message, *_, **__: note_once(f"Warning: {click.unstyle(str(message))}")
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
