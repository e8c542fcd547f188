"""The `offline-rl` command. Each command imports what it needs when it runs, so `--help` is instant."""

import click

from offline_rl import __version__
from offline_rl.cli import datasets, results
from offline_rl.cli.estimates import improve, ope
from offline_rl.cli.evaluating import evaluate
from offline_rl.cli.recording import record
from offline_rl.cli.training import train


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="offline-rl")
def main() -> None:
    """Record experience, check and convert datasets, and train policies on demonstrations and logs.

    Run `offline-rl COMMAND --help` for the flags and examples of a command.

    \b
    Example:
      offline-rl record MountainCar-v0 --policy expert --noise 0.3 --episodes 20 --out demos.parquet
      offline-rl train ppo --env MountainCar-v0 --demos demos.parquet --steps 200000 --out run
      offline-rl evaluate run
    """


for command in (record, train, evaluate, ope, improve, *datasets.COMMANDS, *results.COMMANDS):
    main.add_command(command)
