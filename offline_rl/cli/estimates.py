"""The commands that judge policies from logs."""

from typing import Any

import click

import offline_rl
from offline_rl.cli import flags
from offline_rl.cli.results import trust_flag
from offline_rl.cli.shell import Result, command, number, table


def _show_estimates(result: Result) -> None:
    click.echo(f"Discounted return (gamma {result['gamma']}) with 95% intervals, from {result['episodes']:,} episodes.")
    if result["logged_value"] is not None:
        click.echo(f"The logged policy's is {number(result['logged_value'])}, and gains are over that.")
    for run in result["runs"]:
        place = f", number {run['rank']} by {result['ranked_by']}" if run["rank"] else ", not ranked"
        step = "" if run["checkpoint"] is None else f" at step {run['checkpoint']:,}"
        size = run["effective_sample_size"]
        sample = "" if size is None else f" (effective sample size {size:.1f})"
        click.echo(f"\n{run['run']}{step}{place * (len(result['runs']) > 1)}{sample}")
        rows, withheld = [], dict[str, list[str]]()
        for name, found in run["estimates"].items():
            if found["value"] is None:
                withheld.setdefault(found["reason"], []).append(name)
            else:
                rows.append([name, found["value"], *found["interval"], found["gain"]])
                rows[-1] += found["gain_interval"] or [None, None]
        if rows:
            table(rows, ("Estimator", "value", "from", "to", "gain", "from", "to"))
        for reason, names in withheld.items():
            click.echo(f"No figure from {', '.join(names)}. {reason}")
    if model := result.get("model"):
        click.echo("\nThe model's mean error on held-out episodes, by steps ahead, in each sensor's units:")
        rows = [[name, model["deviation"][name], *errors] for name, errors in model["error"].items()]
        table(rows, ("Sensor", "its deviation", *(f"after {steps}" for steps in model["steps"])))


@command(_show_estimates)
@click.argument("run", metavar="RUN|module:name...", nargs=-1, required=True)
@click.option(
    "--demos",
    metavar="PATH",
    multiple=True,
    required=True,
    help="The logged episodes, with rewards, in any supported format. May be repeated.",
)
@click.option("--checkpoints", is_flag=True, help="Estimate and rank every checkpoint of each run, not only the best.")
@click.option(
    "--estimator",
    "estimators",
    type=click.Choice(["is", "wis", "fqe", "dr", "world"]),
    multiple=True,
    help="The estimator to use. May be repeated.  [default: all that the logs allow, except world]",
)
@click.option(
    "--gamma",
    type=click.FloatRange(0, 1),
    default=0.99,
    show_default=True,
    help="The discount factor of the estimated returns.",
)
@click.option(
    "--stochastic", is_flag=True, help="Evaluate each run as a policy that samples from its action distribution."
)
@click.option(
    "--deterministic",
    is_flag=True,
    default=None,
    help="Evaluate the deterministic actions that load_policy takes. This is the default.",
)
@click.option(
    "--fqe-updates",
    type=click.IntRange(min=1),
    default=4000,
    show_default=True,
    help="The number of updates that train the Q-network of fitted Q evaluation.",
)
@trust_flag
@flags.seed
@flags.reading
def ope(run: tuple[str, ...], demos: tuple[str, ...], **arguments: Any) -> Result:
    """Estimate the returns of policies from logs alone, and rank the policies.

    Each policy is a run folder, a group of seeds, a sweep, or module:name of a callable such as your current
    controller. The estimators of this off-policy evaluation are ordinary and weighted importance sampling (is, wis),
    fitted Q evaluation (fqe), the doubly robust estimator (dr), and rollouts in a learned model of the process (world).
    Where the logs cannot support an estimate, the command prints the reason in its place.

    \b
    Examples:
      offline-rl ope run-a run-b --demos held-out.parquet
      offline-rl ope run my_module:controller --checkpoints --demos held-out.parquet
    """
    reading = flags.given({name: arguments.pop(name) for name in flags.READING})
    return offline_rl.ope(run, [offline_rl.stream(path, **reading) for path in demos], **arguments)


def _show_verdict(result: Result) -> None:
    rows = [[each["name"], each["gain"], *(each["gain_interval"] or [None, None])] for each in result["candidates"]]
    table(rows, ("Candidate", "gain", "from", "to"))
    for each in result["candidates"]:
        if each["reason"]:
            click.echo(f"No figure for {each['name']}. {each['reason']}")
    if result["verdict"] == "better":
        click.echo(
            f"\nVerdict: better. {result['run']} holds {result['chosen']}, which gains {number(result['gain'])} "
            f"over the logs' discounted return of {number(result['logged_value'])}."
        )
    else:
        click.echo(f"\nVerdict: not shown. {result['run']} holds the clone of the logs. To show a gain, it would take:")
        click.echo("\n".join(f"- {need}" for need in result["needs"]))


@command(_show_verdict)
@click.option(
    "--demos",
    metavar="PATH",
    multiple=True,
    required=True,
    help="The logged episodes, with rewards, in any supported format. May be repeated.",
)
@click.option("--out", metavar="RUN", required=True, help="The run folder to write the chosen policy to.")
@click.option("--gamma", type=click.FloatRange(0, 1), help="The discount factor of the returns.  [default: 0.99]")
@click.option("--seed", type=click.IntRange(min=0), help="The seed for all random numbers.  [default: 0]")
@click.option(
    "--device",
    metavar="DEVICE",
    default="auto",
    show_default=True,
    help="The device to train on: auto, cpu, cuda or cuda:N.",
)
@click.option("--resume", is_flag=True, help="Continue an interrupted improve command in --out.")
@flags.overwrite
@flags.reading
def improve(demos: tuple[str, ...], **arguments: Any) -> Result:
    """Train a policy from logs alone, and test whether it is better than the logged policy.

    The command needs no simulator. It holds some episodes out, trains several candidate policies on the others, and
    estimates each candidate's return on the held-out episodes. The verdict is `better` if a candidate shows a gain over
    the logged policy. Otherwise it is `not shown`, and the run holds a policy that imitates the logs.

    \b
    Examples:
      offline-rl improve --demos logs.parquet --out run
      offline-rl report run --out verdict.html
    """
    reading = flags.given({name: arguments.pop(name) for name in flags.READING})
    return offline_rl.improve([offline_rl.stream(path, **reading) for path in demos], **arguments)
