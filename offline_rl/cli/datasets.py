"""The commands that work on datasets. None of them imports torch."""

import json
import shlex
import sys
from typing import Any

import click

import offline_rl
from offline_rl.cli import flags
from offline_rl.cli.shell import Result, command, note, number, printable, show_totals, table
from offline_rl.core import private
from offline_rl.core.addresses import without_credentials
from offline_rl.core.progress import progress_bar
from offline_rl.data.read_options import OPTIONS
from offline_rl.data.tools.episode_numbers import places_as_text

_LISTED = 20


def _places(places: list[int]) -> str:
    text = places_as_text(places)
    return text if len(text) <= 60 else text[: text.rindex(",", 0, 57)] + ",..."


def _show_summary(result: Result) -> None:
    inferred = " (inferred from the data)" if result["spaces_inferred"] else ""
    spread = f"± {number(result['return_std'])}, from {number(result['return_min'])} to {number(result['return_max'])}"
    ends = ", ".join(f"{result[kind]:,} {kind}" for kind in ("terminated", "truncated", "unfinished") if result[kind])
    names = result["names"]
    facts = {
        "Environment": result["env_id"] or "not recorded",
        "Observations": " ".join(result["observation_space"].split()) + inferred,
        "Actions": " ".join(result["action_space"].split()) + inferred,
        **{f"Names of {part}": ", ".join(names[part]) for part in ("obs", "actions") if names[part]},
        **{f"Names of {path}": ", ".join(own) for path, own in names.get("vectors", {}).items()},
        **{f"Labels of {name}": ", ".join(labels) for name, labels in names.get("labels", {}).items()},
        "Steps": result["steps"],
        "Episodes": f"{result['episodes']:,} ({ends or 'no end flags'})",
        **({"Rate": f"{result['rate']:g} steps a second"} if result["rate"] else {}),
        "Length": f"{number(result['length_mean'])}, from {result['length_min']:,} to {result['length_max']:,}",
        "Return": "no rewards" if result["return_mean"] is None else f"{number(result['return_mean'])} {spread}",
    }
    table(facts.items())
    if tasks := result["tasks"]:
        click.echo()
        rows = ([x["task"], x["episodes"], x["steps"], x["return_mean"], _places(x["places"])] for x in tasks[:_LISTED])
        table(rows, ("Task", "episodes", "steps", "mean return", "their numbers"))
        if len(tasks) > _LISTED:
            click.echo(f"and {len(tasks) - _LISTED:,} more. --list-episodes shows the task of every episode.")
    click.echo()
    statistics = ("min", "mean", "std", "max")
    columns = result["column_statistics"].items()
    table(
        (
            [name, column["dtype"], tuple(column["shape"]) or None, *map(column.get, statistics)]
            for name, column in columns
        ),
        ("Column", "dtype", "shape", *statistics),
    )
    if histogram := result["return_histogram"]:
        edges, counts = histogram["edges"], histogram["counts"]
        block = "█" if "utf" in (sys.stdout.encoding or "").lower() else "#"
        bars = (block * -(-40 * count // max(counts)) for count in counts)
        click.echo()
        table(zip(edges, edges[1:], counts, bars), ("Return from", "to", "episodes", ""))
    if "episode_list" in result:
        click.echo()
        rows = ([str(x["episode"]), str(x["eps_id"]), *list(x.values())[2:]] for x in result["episode_list"])
        table(rows, ("Episode", "eps_id", "steps", "return", "end", "task"))
    if "video" in result:
        click.echo(f"\nWrote the video {result['video']}")


@command(_show_summary)
@click.argument("path")
@click.option(
    "--list-episodes", is_flag=True, help="List each episode with its number, length, return, ending and task."
)
@click.option("--episode", metavar="N", type=int, help="Show only this episode. Episodes are numbered from 0.")
@click.option(
    "--video",
    metavar="FILE",
    help="Write the cameras of --episode, beside plots of its states and actions, to an .mp4, .webm or .gif file.",
)
@flags.overwrite
@flags.reading_with_env
@flags.salvage
def inspect(path: str, **options: Any) -> Result:
    """Show a dataset's spaces, tasks, columns and returns, or write one episode as a video.

    PATH is a file, a folder, a glob pattern, an archive or a URI, in any supported format.

    \b
    Examples:
      offline-rl inspect demos.parquet --list-episodes
      offline-rl inspect demos.parquet --episode 3 --video three.mp4
    """
    return offline_rl.inspect(path, **flags.given(options))


def _show_faults(result: Result) -> None:
    for warning in result["warnings"]:
        note(f"Warning: {warning['message']}")
    for kind, count in result["counts"].items():
        faults = [fault for fault in result["faults"] if fault["kind"] == kind][:10]
        click.secho(f"{kind}: {count:,}", bold=True)
        for fault in faults:
            click.echo(f"  {printable(fault['message'])}")
        if count > len(faults):
            click.echo(f"  and {count - len(faults):,} more")
    found = "No faults" if result["valid"] else f"Faults: {sum(result['counts'].values()):,},"
    click.echo(f"{found} in {result['episodes']:,} readable episodes ({result['steps']:,} steps).")
    if result["drop_command"]:
        click.echo("To leave out the episodes with frozen sensors, spikes or no motion:")
        click.echo(f"  {printable(result['drop_command'])}")
    elif result["drop"] is None and result["counts"].keys() & {"frozen", "spike", "motionless"}:
        click.echo("Put right what keeps the data from loading, and validate again to learn which episodes to drop.")


def _drop_command(path: str, drop: list[int], options: dict[str, Any]) -> str:
    """It reads the data as `validate` did, so that the numbers mean the same episodes."""
    words = ["offline-rl", "filter", without_credentials(path), "--drop", places_as_text(drop)]
    for name, value in private.without_secrets(options).items():
        flag = OPTIONS[name].usage.split()[0]
        if isinstance(value, dict):
            spelt = _as_toml if name == "env_args" else str
            words += [word for key, each in value.items() for word in (flag, f"{key}={spelt(each)}")]
        else:
            values = value if isinstance(value, list) else [value]
            words += [flag] if value is True else [word for each in values for word in (flag, str(each))]
    return shlex.join([*words, "--out", "clean.parquet"])


def _as_toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {_as_toml(each)}" for key, each in value.items()) + "}"
    return json.dumps(value, default=str)


@command(_show_faults)
@click.argument("path")
@flags.reading_with_env
def validate(path: str, **options: Any) -> Result:
    """Check a dataset, and exit with status 1 if it has a fault.

    PATH is a dataset in any supported format. The command looks for damaged files, non-finite values, values outside
    the spaces, observations that do not follow from the previous step, missing or misplaced end flags, duplicate
    episodes, frozen sensors, spikes, motionless episodes, and anything else that would keep the data from loading.

    \b
    Example:
      offline-rl validate log.csv --env Pendulum-v1
    """
    result = offline_rl.validate(path, **flags.given(options))
    leaves_some = 0 < len(result["drop"] or ()) < result["episodes"]
    return result | {"drop_command": _drop_command(path, result["drop"], flags.given(options)) if leaves_some else None}


@command(show_totals)
@click.argument("src")
@click.argument("dst")
@flags.reading_with_env
@flags.salvage
@flags.writing
def convert(src: str, dst: str, **options: Any) -> Result:
    """Write a dataset in another format.

    The format of SRC is recognised from its content. The format of DST follows its suffix (.parquet, .jsonl, .jsonl.gz,
    .jsonl.zst, .csv, .npz or .hdf5) or --format. A DST that ends in / becomes a folder of shards.

    \b
    Examples:
      offline-rl convert demos.jsonl demos.parquet
      offline-rl convert log.csv log.parquet --map obs=x,y --map actions=throttle --map eps_id=lap
      offline-rl convert demos.parquet demos-v0 --format minari
      offline-rl convert demos.parquet arm --format lerobot --fps 30 --task "stack the cups"
    """
    with progress_bar("steps") as progress:
        return offline_rl.convert(src, dst, progress=progress, **flags.given(options))


@command(show_totals)
@click.argument("src", nargs=-1, required=True)
@click.option("--out", metavar="PATH", required=True, help="The file or folder to write.")
@flags.reading_with_env
@flags.salvage
@flags.writing
def merge(src: tuple[str, ...], out: str, **options: Any) -> Result:
    """Join several datasets into one.

    Each SRC is a dataset in any supported format. Episodes stay separate: one whose id is already taken gets a new id.

    \b
    Example:
      offline-rl merge monday.jsonl tuesday.parquet --out all.parquet
    """
    with progress_bar("steps") as progress:
        return offline_rl.merge(list(src), out, progress=progress, **flags.given(options))


def _show_parts(result: Result) -> None:
    for part in result.values():
        show_totals(part)


@command(_show_parts)
@click.argument("src")
@click.option("--out", metavar="PATH", required=True, help="The file or folder for the episodes that are not held out.")
@click.option("--held-out", metavar="PATH", required=True, help="The file or folder for the held-out episodes.")
@click.option(
    "--fraction", type=float, default=0.1, show_default=True, help="The fraction of the episodes to hold out."
)
@flags.seed
@flags.reading_with_env
@flags.writing
def split(src: str, out: str, held_out: str, **options: Any) -> Result:
    """Divide a dataset in two at random, by whole episodes.

    SRC is a dataset in any supported format. Duplicates of an episode go into the same part.

    \b
    Example:
      offline-rl split all.parquet --out train.parquet --held-out test.parquet --fraction 0.2
    """
    with progress_bar("steps") as progress:
        parts = offline_rl.split(src, out, held_out, progress=progress, **flags.given(options))
    return dict(zip(("out", "held_out"), parts))


def _show_filtered(result: Result) -> None:
    if result["left_out"]:
        click.echo(f"Left out {len(result['left_out']):,} episodes: {_places(result['left_out'])}")
    if result.get("motionless"):
        click.echo(f"Of those, these never move: {_places(result['motionless'])}")
    if trimmed := result.get("trimmed"):
        start, end = (sum(cut[side] for cut in trimmed) for side in ("start", "end"))
        click.echo(f"Cut {start:,} still steps from the starts and {end:,} from the ends of {len(trimmed):,} episodes.")
        longest = sorted(trimmed, key=lambda cut: -cut["start"] - cut["end"])[:10]
        table(
            ([str(x["episode"]), x["start"], x["end"]] for x in longest), ("Episode", "from the start", "from the end")
        )
        if len(trimmed) > len(longest):
            click.echo(f"and {len(trimmed) - len(longest):,} shorter cuts, which --json lists.")
    elif "trimmed" in result:
        click.echo("No written episode starts or ends with still steps, so none were cut.")
    show_totals(result)


@command(_show_filtered, "filter")
@click.argument("src")
@click.option("--out", metavar="PATH", required=True, help="The file or folder to write.")
@click.option(
    "--drop",
    metavar="N,N-N",
    multiple=True,
    help="Leave out these episodes, numbered from 0, as in 3,17,20-25. May be repeated.",
)
@click.option(
    "--where", metavar="FORMULA", help="Keep only the episodes that meet this condition, as in 'max(rewards) > 0'."
)
@click.option(
    "--trim-idle",
    is_flag=True,
    help="Cut the motionless steps at the start and the end of each episode, and leave out episodes that never move.",
)
@click.option("--min-return", type=float, help="Keep only episodes with at least this return.")
@click.option("--max-return", type=float, help="Keep only episodes with at most this return.")
@click.option("--min-length", type=int, help="Keep only episodes with at least this many steps.")
@click.option("--max-length", type=int, help="Keep only episodes with at most this many steps.")
@click.option(
    "--best-fraction",
    type=float,
    help="Keep only this fraction of the episodes that pass the other filters, choosing the highest returns.",
)
@flags.reading_with_env
@flags.writing
def filter_episodes(src: str, out: str, **options: Any) -> Result:
    """Drop episodes, keep those that meet a condition, or trim their motionless ends.

    SRC is a dataset in any supported format. The formula of --where may use an episode's length, return, terminated,
    truncated and task. It may also use a column, or one entry of a column, inside any(), all(), first(), last(), min(),
    max(), mean() or sum(). The formula and the limits on return and length apply to each episode after trimming.

    \b
    Examples:
      offline-rl filter arm --out clean --format lerobot --drop 3,17,20-25 --trim-idle
      offline-rl filter all.parquet --out drawer.parquet --where 'task == "open the drawer" and length < 300'
      offline-rl filter all.parquet --out gentle.parquet --where 'max(abs(actions[0])) < 1.5'
      offline-rl filter all.parquet --out best.parquet --best-fraction 0.25
    """
    with progress_bar("steps") as progress:
        return offline_rl.filter_episodes(src, out, progress=progress, **flags.given(options))


COMMANDS = (inspect, validate, convert, merge, split, filter_episodes)
