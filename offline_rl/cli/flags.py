"""Flags that several commands have."""

import json
import re
from typing import Any

import click

from offline_rl.cli.shell import stacked
from offline_rl.core.errors import OfflineRLError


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
    "--seed", type=click.IntRange(min=0), default=0, show_default=True, help="Seed for everything random."
)
ray = click.option("--ray", metavar="ADDRESS", help="Run the workers on the Ray cluster at HOST:PORT.")
keys = click.option(
    "--key",
    "keys",
    metavar="NAME=ACTION",
    multiple=True,
    callback=_keys,
    help="For the keyboard: a key's action. The name none stands for no key.",
)
checkpoint = click.option(
    "--checkpoint",
    metavar="best|last|STEPS",
    default="best",
    show_default=True,
    callback=lambda _, __, text: int(text) if text.isdecimal() else text,
    help="Which policy of the run.",
)
overwrite = click.option("--overwrite", is_flag=True, help="Replace an existing output.")
env_args = click.option(
    "--env-arg",
    "env_args",
    metavar="KEY=VALUE",
    multiple=True,
    callback=_env_args,
    help="A keyword for making the environment. The value is TOML.",
)
env_for_spaces = stacked(
    click.option("--env", metavar="ENV", help="Take the spaces from this environment, and fit the data to them."),
    env_args,
)
salvage = click.option("--salvage", is_flag=True, help="Leave out damaged episodes, and report them.")

reading = stacked(
    click.option(
        "--map",
        "columns",
        metavar="OURS=THEIRS",
        multiple=True,
        callback=_pairs,
        help="Name a column, as in obs=x,y or actions=motor_*.",
    ),
    click.option("--policy", metavar="NAME", help="The policy to take from a multi-agent RLlib file."),
    click.option(
        "--action-units",
        type=click.Choice(["env", "normalized"]),
        help="Restore RLlib's normalized actions, given --env.",
    ),
    click.option("--horizon", type=click.IntRange(min=1), help="The time limit, where the file does not mark it."),
    click.option(
        "--episode-per-file", is_flag=True, help="Take each file as one episode, where nothing marks the ends."
    ),
    click.option(
        "--time", metavar="COLUMN", help="Order rows by this time, drop exact repeats, and truncate at outages."
    ),
    click.option(
        "--dates",
        type=click.Choice(["day-first", "month-first", "year-first"]),
        help="How to read dates such as 01/02/2026.",
    ),
    click.option("--every", metavar="DURATION", help="With --time: resample to an interval such as 5min."),
    click.option(
        "--missing",
        type=click.Choice(["refuse", "cut", "hold"]),
        help="For a cell that is not a number: drop its row and truncate, or repeat the last value.  [default: refuse]",
    ),
    click.option("--reward", metavar="FORMULA", help="Rewards from the row's columns, as in '-abs(`Temp in` - 70)'."),
    click.option(
        "--actions",
        type=click.Choice(["continuous", "discrete"]),
        help="The kind of the actions, where the values leave it open.",
    ),
    click.option("--encoding", metavar="NAME", help="Of text files that are not UTF-8, such as cp1251."),
    click.option(
        "--assume",
        metavar="LAYOUT",
        multiple=True,
        callback=lambda _, __, words: words or None,
        help="What the file leaves open: time-first, time-second, padded, autoreset, previous-action, reused-ids, "
        "terminal or gymnasium-order. as-is goes on past every check.",
    ),
    click.option(
        "--limit",
        "limits",
        metavar="NAME=SIZE",
        multiple=True,
        callback=_limits,
        help="Change line_bytes, unpacked_bytes, depth or memory_bytes.",
    ),
)

READING: tuple[str, ...] = ("columns", "policy", "action_units", "horizon", "episode_per_file", "limits")
READING += ("time", "dates", "every", "missing", "reward", "actions", "encoding", "assume")

writing = stacked(
    click.option(
        "--format",
        "file_format",
        metavar="FORMAT",
        help="The format, where the suffix does not say: minari, or that of shards.",
    ),
    click.option(
        "--shard-bytes",
        metavar="SIZE",
        callback=lambda _, __, text: text and _size(text),
        help="Size of each shard in a folder.  [default: 64M]",
    ),
    overwrite,
)


def given(options: dict[str, Any]) -> dict[str, Any]:
    """The flags that were set."""
    return {name: value for name, value in options.items() if value is not None and value is not False and value != {}}
