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
@click.option("--demos", metavar="PATH", multiple=True, required=True, help="The logs, in any format. May be repeated.")
@click.option("--checkpoints", is_flag=True, help="Rank all checkpoints of each run.")
@click.option(
    "--estimator",
    "estimators",
    type=click.Choice(["is", "wis", "fqe", "dr", "world"]),
    multiple=True,
    help="May be repeated.  [default: all but world that the logs allow]",
)
@click.option("--gamma", type=click.FloatRange(0, 1), default=0.99, show_default=True, help="Discount.")
@click.option("--stochastic", is_flag=True, help="Judge a run's distribution over actions.")
@click.option(
    "--deterministic", is_flag=True, default=None, help="Judge the actions that load_policy takes, as by default."
)
@click.option(
    "--fqe-updates", type=click.IntRange(min=1), default=4000, show_default=True, help="Training length of fqe."
)
@trust_flag
@flags.seed
@flags.reading
def ope(run: tuple[str, ...], demos: tuple[str, ...], **arguments: Any) -> Result:
    """Estimate how good policies are from logs alone, and rank them.

    A policy is a run, or module:name of a callable, such as the present controller. The estimators are ordinary and
    weighted importance sampling, fitted Q evaluation, doubly robust, and rollouts in a model of the process. What the
    logs cannot support gets no figure.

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
@click.option("--demos", metavar="PATH", multiple=True, required=True, help="The logs, in any format. May be repeated.")
@click.option("--out", metavar="RUN", required=True, help="The run folder to write.")
@click.option("--gamma", type=click.FloatRange(0, 1), help="Discount.  [default: 0.99]")
@click.option("--seed", type=click.IntRange(min=0), help="Seed for everything random.  [default: 0]")
@click.option(
    "--device", metavar="DEVICE", default="auto", show_default=True, help="Where to train: cpu, cuda or cuda:N."
)
@click.option("--resume", is_flag=True, help="Go on with the work in --out that was stopped.")
@flags.overwrite
@flags.reading
def improve(demos: tuple[str, ...], **arguments: Any) -> Result:
    """Find the best policy that logs can vouch for, without a simulator.

    It holds episodes out, trains several candidates on the others, and judges them on those. The verdict is `better`
    if a gain over the logs is shown. Otherwise it is `not shown`, and the run is a clone of the logs.

    \b
    Examples:
      offline-rl improve --demos logs.parquet --out run
      offline-rl report run --out verdict.html
    """
    reading = flags.given({name: arguments.pop(name) for name in flags.READING})
    return offline_rl.improve([offline_rl.stream(path, **reading) for path in demos], **arguments)
