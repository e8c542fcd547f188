"""The command `evaluate`."""

from typing import Any

import click

import offline_rl
from offline_rl.cli import flags
from offline_rl.cli.judging import judging_flags, logs_in, show_action_errors, show_checkpoints
from offline_rl.cli.results import trust_flag
from offline_rl.cli.shell import Result, command, number, table
from offline_rl.core.progress import progress_bar


def _show_evaluation(result: Result) -> None:
    interval = result["return_interval"] and " (95% interval {} to {})".format(*map(number, result["return_interval"]))
    low, high, deviation = (number(result[f"return_{name}"]) for name in ("min", "max", "std"))
    facts = {
        "Episodes": result["episodes"],
        "Mean return": number(result["return_mean"]) + (interval or ""),
        "Spread": f"{low} to {high}, standard deviation {deviation}",
        "Length": result["length_mean"],
    }
    if result["success_rate"] is not None:
        facts["Success"] = "{:.0%} (95% interval {:.0%} to {:.0%})".format(
            result["success_rate"], *result["success_interval"]
        )
    if result["success_once_rate"] not in (None, result["success_rate"]):
        facts["Success at any step"] = f"{result['success_once_rate']:.0%}"
    if "runs" in result:
        facts["Seeds"] = ", ".join(number(run["return_mean"]) for run in result["runs"]) + "; intervals are over these"
    table(facts.items())
    if "tasks" in result:
        click.echo()
        table([["Task", "Episodes", "Mean return", "Success"], *map(_task_row, result["tasks"])])


def _task_row(own: Result) -> list[Any]:
    success = "" if own["success_rate"] is None else f"{own['success_rate']:.0%}"
    return [own["task"], own["episodes"], own["return_mean"], success]


def _show(result: Result) -> None:
    if "checkpoints" in result:
        show_checkpoints(result)
    (show_action_errors if "action_error" in result else _show_evaluation)(result)


@command(_show)
@click.argument("run")
@click.option(
    "--env",
    metavar="ENV",
    help="The environment to evaluate in.  [default: the one that the run trained in, or its data came from]",
)
@flags.env_args
@click.option(
    "--task",
    metavar="TEXT",
    help="The task to perform, for a policy that learned several. By default the environment names the task, "
    "or else the policy performs each of its tasks in turn.",
)
@click.option(
    "--episodes", type=click.IntRange(min=1), default=100, show_default=True, help="The number of episodes to run."
)
@flags.seed
@flags.checkpoint
@judging_flags
@click.option("--video", metavar="FILE", help="Write a video of the first 3 episodes to a .gif, .mp4 or .webm file.")
@flags.overwrite
@trust_flag
def evaluate(run: str, **options: Any) -> Result:
    """Score a policy on new episodes, or compare its actions with logged ones.

    RUN is a run folder or a group of seeds. With --env, it may also be module:name of a callable or of a
    Stable-Baselines3 model.

    \b
    Examples:
      offline-rl evaluate run --episodes 100 --json
      offline-rl evaluate run --demos held-out.parquet --checkpoints
      offline-rl evaluate my_module:controller --env Pendulum-v1
    """
    demos, played = logs_in(options), options["episodes"] * max(len(offline_rl.RunGroup(run).runs), 1)
    with progress_bar("episodes", None if demos or options["checkpoints"] else played) as progress:
        return offline_rl.evaluate(run, demos=demos, progress=progress, **options).as_dict()
