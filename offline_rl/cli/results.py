"""The commands that turn what exists into something to show or to ship."""

from typing import Any

import click

import offline_rl
from offline_rl.cli import flags
from offline_rl.cli.shell import Result, command, table

trust_flag = click.option(
    "--trust",
    is_flag=True,
    help="Allow a run that someone else made to import the Python modules that its config.toml names.",
)


def _show_report(result: Result) -> None:
    click.echo(f"Wrote {result['path']} (runs: {result['runs']}, datasets: {result['datasets']})")


@command(_show_report)
@click.argument("paths", metavar="RUN|PATH...", nargs=-1, required=True)
@click.option("--out", metavar="FILE.html", required=True, help="The HTML file to write.")
@flags.overwrite
@flags.reading_with_env
def report(paths: tuple[str, ...], out: str, **options: Any) -> Result:
    """Write an HTML page with charts of runs and datasets.

    Each argument is a run folder, a group of seeds or a dataset. Runs that differ only in their seed are drawn as one
    curve, with a band for their spread.

    \b
    Example:
      offline-rl report runs/* demos.parquet --out report.html
    """
    return offline_rl.report(paths, out, **flags.given(options))


def _show_export(result: Result) -> None:
    click.echo(f"Wrote {result['path']}")
    table(
        [side[:-1], each["name"], each["dtype"], f"[{', '.join(map(str, each['shape']))}]"]
        for side in ("inputs", "outputs")
        for each in result[side]
    )
    table([f"task {number}", text] for number, text in enumerate(result.get("tasks", ())))
    names = result.get("names", {})
    table([f"{part}, in order", ", ".join(names[part])] for part in ("obs", "actions") if names.get(part))
    table([f"{name}, from 0", ", ".join(x)] for name, x in names.get("labels", {}).items() if name in names["actions"])


@command(_show_export)
@click.argument("run")
@click.option(
    "--out", metavar="FILE", required=True, help="The file to write: .onnx for ONNX, or .pt2 for torch.export.load."
)
@flags.checkpoint
@flags.overwrite
@trust_flag
def export(run: str, out: str, **options: Any) -> Result:
    """Write a run's policy as an ONNX or torch.export file.

    RUN is a run folder. The exported policy takes raw observations and returns actions in the environment's units.

    \b
    Example:
      offline-rl export run --out policy.onnx
    """
    return offline_rl.export(run, out, **options)


COMMANDS = (report, export)
