"""Flags that several commands have."""

import json
import re
from typing import Any

import click

from offline_rl.cli.shell import Decorator, ReadingFlag, stacked
from offline_rl.core.errors import OfflineRLError
from offline_rl.data.read_options import OPTIONS


def _pairs(context: click.Context, parameter: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    pairs = [tuple(part.strip() for part in text.partition("=")) for text in given]
    for text, (key, _, value) in zip(given, pairs):
        if not key or not value:
            raise click.BadParameter(f"write '{text}' as {parameter.metavar}.")
    return {key: value for key, _, value in pairs}


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?(?:e\d\d?)?)\s*([KMGT]?)(?:i?B)?", text.replace("_", ""), re.IGNORECASE)
    if not match or not (size := int(float(match[1]) * 1024 ** " KMGT".index(match[2].upper() or " "))):
        raise click.BadParameter(f"'{text}' is not a size above 0, such as 2000000 or 2G.")
    return size


def _limits(context: click.Context, parameter: click.Parameter, given: tuple[str, ...]) -> dict[str, int]:
    return {name: _size(value) for name, value in _pairs(context, parameter, given).items()}


def _env_args(context: click.Context, parameter: click.Parameter, given: tuple[str, ...]) -> dict[str, Any] | None:
    from offline_rl.core.options import parse_assignment

    try:
        return dict(parse_assignment(text, "--env-arg") for text in given) or None
    except OfflineRLError as error:
        raise click.UsageError(str(error)) from None


def _keys(context: click.Context, parameter: click.Parameter, given: tuple[str, ...]) -> dict[str, Any] | None:
    try:
        return {name: json.loads(text) for name, text in _pairs(context, parameter, given).items()} or None
    except ValueError:
        raise click.BadParameter("write each action as JSON, as in left=0 or up=[0.5,0].") from None


seed = click.option(
    "--seed", type=click.IntRange(min=0), default=0, show_default=True, help="The seed for all random numbers."
)
ray = click.option(
    "--ray", metavar="ADDRESS", help="Run the workers on the Ray cluster at this address, given as HOST:PORT."
)
keys = click.option(
    "--key",
    "keys",
    metavar="NAME=ACTION",
    multiple=True,
    callback=_keys,
    help="Bind a key to an action, written as JSON, as in left=0. The name none sets the action that is taken "
    "while no key is pressed. May be repeated.",
)
checkpoint = click.option(
    "--checkpoint",
    metavar="best|last|STEPS",
    default="best",
    show_default=True,
    callback=lambda _, __, text: int(text) if text.isdecimal() else text,
    help="The checkpoint of the run to use: the best, the last, or the one saved at this step count.",
)
overwrite = click.option("--overwrite", is_flag=True, help="Replace the output if it exists.")

_REPEATABLE = {"env_args": _env_args, "columns": _pairs, "limits": _limits, "assume": None}


def _reading_flag(name: str, cls: type[click.Option] = ReadingFlag) -> Decorator:
    option = OPTIONS[name]
    flag, _, metavar = option.usage.partition(" ")
    kind = click.Choice(option.choices) if option.choices else int if metavar == "N" else str if metavar else None
    details: dict[str, Any] = {"multiple": name in _REPEATABLE, "callback": _REPEATABLE.get(name), "help": option.help}
    is_flag = True if kind is None else None  # with False, click would take a value such as -abs(x) for a flag
    return click.option(flag, name, cls=cls, type=kind, metavar=metavar or None, is_flag=is_flag, **details)


READING = [name for name in OPTIONS if name not in ("env", "env_args", "salvage")]
"""The options that every command which reads data has. For `train`, the environment is more than a way to read."""
reading = stacked(*map(_reading_flag, READING))
reading_with_env = stacked(_reading_flag("env"), _reading_flag("env_args"), reading)
salvage = _reading_flag("salvage")
env_args = _reading_flag("env_args", click.Option)


_FORMAT_HELP = "The format to write, where the output is a folder or its suffix names no format."


class _FormatFlag(click.Option):
    """Lists its choices only for `--help`, since finding the installed formats takes time."""

    def get_help_record(self, ctx: click.Context) -> tuple[str, str] | None:
        from offline_rl.data.formats import formats

        self.help = f"{_FORMAT_HELP} Choose from {', '.join(each.name for each in formats() if each.write)}."
        return super().get_help_record(ctx)


output = stacked(
    click.option("--format", "file_format", metavar="FORMAT", cls=_FormatFlag, help=_FORMAT_HELP),
    click.option(
        "--shard-bytes",
        metavar="SIZE",
        callback=lambda _, __, text: text and _size(text),
        help="The size of each file when the output is a folder of shards, as in 2000000 or 2G.  [default: 64M]",
    ),
    overwrite,
)
writing = stacked(
    output,
    click.option(
        "--fps", type=float, help="The steps per second to write into the output, for data that states no rate."
    ),
    click.option("--task", metavar="TEXT", help="Write this text as the task of every step, as in 'stack the cups'."),
)


def given(options: dict[str, Any]) -> dict[str, Any]:
    """The flags that were set."""
    return {name: value for name, value in options.items() if value is not False and value not in (None, {}, ())}
