"""The commands that work on datasets. None of them imports torch."""

import sys
from typing import Any

import click

import offline_rl
from offline_rl.cli import flags
from offline_rl.cli.shell import Result, command, note, number, printable, show_totals, table
from offline_rl.core.progress import progress_bar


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
        **{f"Labels of {name}": ", ".join(labels) for name, labels in names.get("labels", {}).items()},
        "Steps": result["steps"],
        "Episodes": f"{result['episodes']:,} ({ends})",
        "Length": f"{number(result['length_mean'])}, from {result['length_min']:,} to {result['length_max']:,}",
        "Return": "no rewards" if result["return_mean"] is None else f"{number(result['return_mean'])} {spread}",
    }
    table(facts.items())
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


@command(_show_summary)
@click.argument("path")
@flags.reading_with_env
@flags.salvage
def inspect(path: str, **options: Any) -> Result:
    """Show a dataset's spaces, columns and returns.

    PATH is a file, folder, glob, archive or URI, in any format.

    \b
    Example:
      offline-rl inspect demos.parquet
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


@command(_show_faults)
@click.argument("path")
@flags.reading_with_env
def validate(path: str, **options: Any) -> Result:
    """Check a dataset, and exit with 1 if it has a fault.

    Finds damage, non-finite values, values outside the spaces, observations that do not continue, missing or
    misplaced end flags, duplicate episodes, and every check that would keep the file from loading.

    \b
    Example:
      offline-rl validate log.csv --env Pendulum-v1
    """
    return offline_rl.validate(path, **flags.given(options))


@command(show_totals)
@click.argument("src")
@click.argument("dst")
@flags.reading_with_env
@flags.salvage
@flags.writing
def convert(src: str, dst: str, **options: Any) -> Result:
    """Write a dataset in another format.

    SRC is recognised by its content. DST ends in .parquet, .jsonl, .jsonl.gz, .jsonl.zst, .csv, .npz or .hdf5,
    or in / for a folder of shards.

    \b
    Examples:
      offline-rl convert demos.jsonl demos.parquet
      offline-rl convert log.csv log.parquet --map obs=x,y --map actions=throttle --map eps_id=lap
      offline-rl convert demos.parquet demos-v0 --format minari
    """
    with progress_bar("steps") as progress:
        return offline_rl.convert(src, dst, progress=progress, **flags.given(options))


@command(show_totals)
@click.argument("src", nargs=-1, required=True)
@click.option("--out", metavar="PATH", required=True, help="Where to write.")
@flags.reading_with_env
@flags.salvage
@flags.writing
def merge(src: tuple[str, ...], out: str, **options: Any) -> Result:
    """Join datasets, keeping their episodes apart.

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
@click.option("--out", metavar="PATH", required=True, help="Where to write the remaining episodes.")
@click.option("--held-out", metavar="PATH", required=True, help="Where to write the chosen ones.")
@click.option("--fraction", type=float, default=0.1, show_default=True, help="Share of the episodes to hold out.")
@flags.seed
@flags.reading_with_env
@flags.overwrite
def split(src: str, out: str, held_out: str, **options: Any) -> Result:
    """Divide a dataset in two, by whole episodes.

    \b
    Example:
      offline-rl split all.parquet --out train.parquet --held-out test.parquet --fraction 0.2
    """
    with progress_bar("steps") as progress:
        parts = offline_rl.split(src, out, held_out, progress=progress, **flags.given(options))
    return dict(zip(("out", "held_out"), parts))


@command(show_totals, "filter")
@click.argument("src")
@click.option("--out", metavar="PATH", required=True, help="Where to write.")
@click.option("--min-return", type=float, help="Least return to keep.")
@click.option("--max-return", type=float, help="Greatest return to keep.")
@click.option("--min-length", type=int, help="Fewest steps to keep.")
@click.option("--max-length", type=int, help="Most steps to keep.")
@click.option("--best-fraction", type=float, help="Of those that pass, keep this share with the highest returns.")
@flags.reading_with_env
@flags.overwrite
def filter_episodes(src: str, out: str, **options: Any) -> Result:
    """Keep episodes by their return or length.

    \b
    Example:
      offline-rl filter all.parquet --out best.parquet --best-fraction 0.25
    """
    with progress_bar("steps") as progress:
        return offline_rl.filter_episodes(src, out, progress=progress, **flags.given(options))


COMMANDS = (inspect, validate, convert, merge, split, filter_episodes)
