"""The command `record`."""

from typing import Any

import click

import offline_rl
from offline_rl.cli import flags
from offline_rl.cli.results import trust_flag
from offline_rl.cli.shell import Result, command, show_totals
from offline_rl.core.progress import progress_bar


def _show_recording(result: Result) -> None:
    show_totals(result)
    if "intervened_steps" in result:
        click.echo(f"The supervisor took {result['intervened_steps']:,} of the steps.")


@command(_show_recording)
@click.argument("env")
@click.option(
    "--policy",
    default="random",
    show_default=True,
    help="expert, random, keyboard, a run's folder, or module:name of a callable or an SB3 model.",
)
@click.option(
    "--supervisor",
    metavar="keyboard|module:name",
    help="Who may take over from the policy. A callable returns an action to do so, or None.",
)
@click.option("--episodes", type=click.IntRange(min=1), default=10, show_default=True, help="How many to record.")
@click.option("--out", metavar="PATH", required=True, help="A .jsonl or .parquet file, or a folder/ for shards.")
@flags.env_args
@click.option("--task", metavar="TEXT", help="What the episodes are about. A run's policy is told it.")
@flags.seed
@click.option(
    "--noise", type=click.FloatRange(0, 1), default=0.0, help="Probability that a random action replaces the policy's."
)
@click.option("--append", is_flag=True, help="Add to PATH, with new ids and new seeds.")
@click.option(
    "--workers", type=click.IntRange(min=0), help="Play in this many processes.  [default: 2 with --ray, else 0]"
)
@flags.ray
@flags.keys
@click.option("--fps", type=click.FloatRange(min=0), help="For the keyboard: steps per second; 0 waits for each key.")
@flags.output
@trust_flag
def record(env: str, policy: str, **options: Any) -> Result:
    """Record a policy's episodes.

    ENV is a Gymnasium id, module:Id, or module:name of a function that makes an environment or a vector environment.

    \b
    Examples:
      offline-rl record CartPole-v1 --policy expert --noise 0.2 --episodes 50 --out demos.jsonl
      offline-rl record Pendulum-v1 --policy my_module:controller --episodes 20 --out demos.parquet
      offline-rl record MountainCar-v0 --policy keyboard --episodes 5 --out mine.parquet
      offline-rl record Pendulum-v1 --policy run --supervisor keyboard --out corrections.parquet
    """
    with progress_bar("episodes", options["episodes"]) as progress:
        return offline_rl.record(env, policy, progress=progress, **options)
