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
    help="The policy to record: expert (a built-in scripted controller), random, keyboard, a run folder, or "
    "module:name of a callable or of a Stable-Baselines3 model.",
)
@click.option(
    "--supervisor",
    metavar="keyboard|module:name",
    help="Let the keyboard or a callable take over from the policy. The callable gets each observation, and "
    "returns an action to take over or None to let the policy act.",
)
@click.option(
    "--episodes", type=click.IntRange(min=1), default=10, show_default=True, help="The number of episodes to record."
)
@click.option(
    "--out",
    metavar="PATH",
    required=True,
    help="The .jsonl or .parquet file to write, or a path that ends in / for a folder of shards.",
)
@flags.env_args
@click.option(
    "--task",
    metavar="TEXT",
    help="Write this text as the task of every step. A run's policy that learned several tasks performs this one.",
)
@flags.seed
@click.option(
    "--noise",
    type=click.FloatRange(0, 1),
    default=0.0,
    help="The probability, at each step, that a random action replaces the policy's.  [default: 0]",
)
@click.option(
    "--append", is_flag=True, help="Add the episodes to the dataset in --out, with new episode ids and new seeds."
)
@click.option(
    "--workers",
    type=click.IntRange(min=0),
    help="Run the episodes in this many worker processes. 0 runs them in the main process.  [default: 2 with "
    "--ray, else 0]",
)
@flags.ray
@flags.keys
@click.option(
    "--fps",
    type=click.FloatRange(min=0),
    help="The steps per second when the keyboard is in use. At 0, each step waits for a key.",
)
@flags.output
@trust_flag
def record(env: str, policy: str, **options: Any) -> Result:
    """Run a policy in an environment, and write its episodes to a dataset.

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
