"""The parts of `evaluate` that judge on logs, and that compare checkpoints."""

from typing import Any

import click

import offline_rl
from offline_rl.cli import flags
from offline_rl.cli.shell import Result, number, stacked, table

_EPISODES = {
    "unseen": "that the run did not train on",
    "training": "that the run trained on, so the errors are lower than on new ones",
    "all": "of which the run may have trained on some",
}


def _checkpoints(context: click.Context, parameter: click.Parameter, text: str | None) -> Any:
    if text in (None, "all"):
        return text or False
    names = str(text).replace(",", " ").split()
    if not names or not all(name.isdecimal() or name in ("best", "last") for name in names):
        raise click.BadParameter(f"write '{text}' as all, or as a list such as 1000,2000,last. Put RUN before it.")
    return [int(name) if name.isdecimal() else name for name in names]


judging_flags = stacked(
    click.option(
        "--demos",
        metavar="PATH",
        multiple=True,
        help="Compare the policy's actions with the actions in this dataset, instead of running an environment. "
        "May be repeated.",
    ),
    click.option(
        "--checkpoints",
        metavar="[all|LIST]",
        is_flag=False,
        flag_value="all",
        callback=_checkpoints,
        help="Compare several checkpoints on the same episodes: all of them if no value follows, or a list such as "
        "1000,2000,last.",
    ),
    flags.reading,
)


def logs_in(options: dict[str, Any]) -> list[Any] | None:
    """Take `--demos` and the flags for reading out of a command's options, and give the streams that they describe."""
    paths, reading = options.pop("demos"), flags.given({name: options.pop(name) for name in flags.READING})
    if reading and not paths:
        raise click.UsageError("The flags for reading data are for --demos.")
    return [offline_rl.stream(path, **reading) for path in paths] or None


def show_action_errors(result: Result) -> None:
    """Print `ActionErrors.as_dict()` for people."""
    seeds = f", summed over {len(result['runs'])} seeds" if "runs" in result else ""
    episodes = f"{result['episodes']:,} episode{'s' * (result['episodes'] != 1)}"
    click.echo(f"On {episodes} ({result['steps']:,} steps{seeds}) {_EPISODES[result['judged_on']]}:")
    columns = {"Mean error": result["action_error"], "Repeating the last action": result["baseline_error"]}
    if result["judged_on"] == "unseen":
        columns["On training episodes"] = result["training_error"]
    columns = {title: column for title, column in columns.items() if column}
    table(zip(result["names"], *columns.values()), ["Action", *columns])
    click.echo(f"Relative error: {number(result['relative_error'])}, where logged actions drawn at random have 1.")
    if "runs" in result:
        click.echo(f"That of each seed: {', '.join(number(run['relative_error']) for run in result['runs'])}.")
    if "tasks" in result:
        click.echo()
        rows = [[x["task"], f"{x['episodes']:,} {x['judged_on']}", *_errors(x).values()] for x in result["tasks"]]
        table(rows, ["Task", "Episodes", *_errors(result)])


def show_checkpoints(result: Result) -> None:
    """Print the table of `Comparison.as_dict()`, and introduce the figures of the best."""
    figures = _errors if "action_error" in result else _returns
    table(
        [[str(x["checkpoint"]), *figures(x).values()] for x in result["checkpoints"]], ["Checkpoint", *figures(result)]
    )
    if "action_error" in result:
        click.echo(
            f"\nCheckpoint {result['checkpoint']} is closest to the logs, which need not mean that it acts best."
        )
    else:
        click.echo(f"\nCheckpoint {result['checkpoint']} did best on these episodes.")


def _errors(result: Result) -> dict[str, Any]:
    return {"Relative error": result["relative_error"], "Mean errors": ", ".join(map(number, result["action_error"]))}


def _returns(result: Result) -> dict[str, Any]:
    interval, success = result["return_interval"], result["success_rate"]
    row = {"Mean return": result["return_mean"], "95% interval": interval and " to ".join(map(number, interval))}
    return row | {"Success": None if success is None else f"{success:.0%}"}
