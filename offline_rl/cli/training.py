"""The command `train`."""

import functools
import gc
import importlib
import json
import logging
import re
import sys
from pathlib import Path
from typing import Any

import click

import offline_rl
from offline_rl.cli import flags
from offline_rl.cli.results import trust_flag
from offline_rl.cli.shell import Result, command, number, printable, table
from offline_rl.core.errors import OfflineRLError
from offline_rl.core.progress import progress_bar, show_row
from offline_rl.data.read_options import OPTIONS

_MEASURES = {
    "evaluation/return_mean": "the highest evaluated return",
    "evaluation/success_rate": "the highest rate of success",
    "evaluation/imitation_return": "the highest return of the reward made of demonstrations",
    "validation_loss": "the lowest validation loss",
    "fqe": "the highest value that fqe estimates",
    "steps": "being the last",
}
_RANKINGS = {
    "return_mean": "the mean return of each run's best policy, on the same {episodes} fresh episodes",
    "success_rate": "the rate of success of each run's best policy, on the same {episodes} fresh episodes",
    "action_error": "the relative error of the actions, on {episodes} held-out episodes",
}
_BY_ESTIMATE = "the return that {ranked_by} estimates at gamma {gamma}, on {episodes} held-out episodes"


def _seeds(context: click.Context, parameter: click.Parameter, text: str | None) -> list[int] | None:
    try:
        return None if text is None else [int(part) for part in text.replace(",", " ").split()]
    except ValueError:
        raise click.BadParameter(f"write '{text}' as whole numbers with commas, such as 0,1,2.") from None


def _sweep(context: click.Context, parameter: click.Parameter, given: tuple[str, ...]) -> dict[str, list[Any]] | None:
    """Values are divided at the commas that stand outside brackets and quotes."""
    from offline_rl.core.options import parse_assignment

    sweep: dict[str, list[Any]] = {}
    for text in given:
        key, _, listed = (part.strip() for part in text.partition("="))
        values, depth = [""], 0
        for token in re.findall(r""""(?:[^"\\]|\\.)*"|'[^']*'|.""", listed, re.DOTALL):
            depth += (token in ("[", "{")) - (token in ("]", "}"))
            if token == "," and not depth:
                values.append("")
            else:
                values[-1] += token
        if not key or not all(map(str.strip, values)):
            raise click.BadParameter(f"write '{text}' as KEY=VALUE,VALUE, such as lr=0.001,0.01.")
        if key in sweep:
            raise click.BadParameter(f"'{key}' is given twice. List all of its values at once, with commas.")
        try:
            sweep[key] = [parse_assignment(f"{key}={value}", "--sweep")[1] for value in values]
        except OfflineRLError as error:
            raise click.UsageError(str(error)) from None
    return sweep or None


@functools.cache
def _import_trainer() -> None:
    """Torch's import makes many objects that last. Searching them for garbage, even at exit, takes half a second."""
    gc.disable()
    try:
        importlib.import_module("offline_rl.training.entry")
    finally:
        gc.freeze()
        gc.enable()


def _summary(run: "offline_rl.Run", name: str) -> Result:
    (best, measure), rows = run.best(), run.metrics()
    summary = {"run": name, "steps": rows[-1]["steps"], "seconds": rows[-1]["seconds"], "best_by": measure}
    summary["evaluation_steps"] = sum(row.get("evaluation/steps", 0) for row in rows)
    return summary | {"best": best, "last": rows[-1], "demos_return_mean": run.settings.get("demos_return_mean")}


def _summaries(folder: str) -> Result:
    """Of the run or the group of seeds in a folder, as far as there are rows."""
    from offline_rl.runs.run import is_run

    if is_run(Path(folder).expanduser()):
        return _summary(run, folder) if (run := offline_rl.Run(folder)).metrics() else {}
    runs = [_summary(run, str(run.path)) for run in offline_rl.RunGroup(folder).runs if run.metrics()]
    return {"run": folder, "runs": runs} if runs else {}


def _show_sweep(result: Result) -> None:
    from offline_rl.runs.sweep import written

    entries, measure = result["runs"], result["ranked_by"]
    if measure:
        over_seeds = ", as the mean over the seeds" * (len(entries[0].get("runs", ())) > 1)
        click.echo(f"Ranked by {_RANKINGS.get(measure, _BY_ESTIMATE).format_map(result)}{over_seeds}.")
    rows = []
    for each in entries:
        interval = each["interval"] and " to ".join(map(number, each["interval"]))
        rows.append([each["rank"], *map(written, each["options"].values()), each["score"], interval, each["run"]])
    table(rows, ["Rank", *map(printable, entries[0]["options"]), measure or "score", "95% interval", "Folder"])
    for reason in dict.fromkeys(each["reason"] for each in entries if each["reason"]):
        names = ", ".join(Path(each["run"]).name for each in entries if each["reason"] == reason)
        click.echo(printable(f"No rank for {names}. {reason}"))


def _needs_no_out(context: click.Context, parameter: click.Parameter, explain: bool) -> bool:
    context.default_map = {"out": ""} if explain else None
    return explain


def _show_run(result: Result) -> None:
    if "recipe" in result:
        click.echo(f"Recipe: {result['recipe']}")
        for key, each in result["options"].items():
            click.echo(f"  {key} = {json.dumps(each['value'])}  # {each['reason']}")
        return
    if "ranked_by" in result:
        _show_sweep(result)
        return
    if "runs" in result:
        for each in result["runs"]:
            _show_run(each)
        return
    best, measure = result["best"], result["best_by"]
    click.echo(f"Trained for {result['steps']:,} steps in {result['seconds']:.0f} s. The run is in {result['run']}")
    if result["evaluation_steps"]:
        click.echo(f"Evaluation took {result['evaluation_steps']:,} further steps in the environment.")
    value = "" if measure == "steps" else f", {number(best[measure])}"
    click.echo(f"Its policy is that of step {best['steps']:,}, chosen for {_MEASURES[measure]}{value}.")
    if result["demos_return_mean"] is not None:
        click.echo(f"The demonstrations' mean return is {number(result['demos_return_mean'])}.")


@command(_show_run)
@click.argument("algo")
@click.option(
    "--env",
    metavar="ENV",
    help="The environment: a Gymnasium id, module:Id, or module:name of a function that makes one. Online "
    "algorithms learn in it, and offline algorithms are only evaluated in it.",
)
@flags.env_args
@click.option(
    "--task",
    metavar="TEXT",
    help="The task to perform in --env, for a policy that learns from data with several tasks.",
)
@click.option(
    "--demos",
    metavar="PATH",
    multiple=True,
    help="Demonstrations or logs to learn from, in any supported format. May be repeated.",
)
@click.option(
    "--steps",
    type=click.IntRange(min=1),
    required=True,
    help="The length of the run: environment steps for online algorithms, and gradient updates for offline ones.",
)
@click.option(
    "--out",
    metavar="RUN",
    required=True,
    help="The run folder to write, for the config, the metrics and the checkpoints. --explain needs none.",
)
@click.option("--seed", type=click.IntRange(min=0), help="The seed for all random numbers.  [default: 0]")
@click.option(
    "--seeds",
    metavar="0,1,2",
    callback=_seeds,
    help="Train one run for each of these seeds, in RUN/seed-N, in parallel as far as the cores allow.",
)
@click.option(
    "--sweep",
    metavar="KEY=A,B",
    multiple=True,
    callback=_sweep,
    help="Try each of these values of an option. May be repeated. Every combination gets a run inside RUN, and "
    "the runs are ranked.",
)
@click.option(
    "--hold-out",
    metavar="SHARE",
    type=float,
    help="Leave this fraction of the episodes out of an offline algorithm's training, to evaluate on.  "
    "[default: 0.2 in a sweep without --env, else 0]",
)
@click.option(
    "--device",
    metavar="auto|cpu|cuda[:N]",
    default="auto",
    show_default=True,
    help="The device to train on. auto takes a GPU, if there is one, for images and for layers of 512 units or more.",
)
@click.option("--init", metavar="RUN", help="Start from the policy of another run, which may be of another algorithm.")
@click.option(
    "--workers",
    type=click.IntRange(min=0),
    help="Collect experience in this many worker processes. 0 collects in the main process.  [default: 2 for "
    "a3c and with --ray, else 0]",
)
@click.option(
    "--ray",
    metavar="ADDRESS",
    help="Run the workers on the Ray cluster at HOST:PORT. With --seeds or --sweep and without --workers, the "
    "cluster takes whole runs. With --resume, none stops using the cluster that the run was started on.",
)
@click.option(
    "--compile",
    is_flag=True,
    help="Compile the update step. The first compilation takes a while, and later runs use the cached result.",
)
@click.option(
    "--recipe",
    metavar="NAME",
    help="Use this recipe (a named set of defaults) instead of the one chosen for the task. none gives the "
    "plain algorithm.",
)
@click.option(
    "--explain",
    is_flag=True,
    is_eager=True,
    callback=_needs_no_out,
    help="Do not train. Print the run's recipe and each option that it sets, with the reason.",
)
@click.option(
    "--config", metavar="FILE.toml", help="Read options from a TOML file, such as the config.toml of another run."
)
@click.option(
    "--set",
    "assignments",
    metavar="KEY=VALUE",
    multiple=True,
    help="Set an option, overriding --config and the recipe. The value is TOML, so put single quotes around an "
    "assignment that has brackets or quotes. May be repeated.",
)
@click.option("--tensorboard", is_flag=True, help="Also write the metrics for TensorBoard, in RUN/tensorboard.")
@click.option("--resume", is_flag=True, help="Continue the run in --out until it has made --steps steps in total.")
@flags.overwrite
@trust_flag
@flags.reading
def train(
    algo: str, demos: tuple[str, ...], config: str | None, assignments: tuple[str, ...], **arguments: Any
) -> Result:
    """Train a policy, and write it to a run folder.

    ALGO is an online algorithm, which learns in --env and may also use --demos: ppo, a3c, ddpg, td3, sac or dqn. Or it
    is an offline algorithm, which learns from --demos alone: bc, flow, marwil, td3bc, iql, cql or world. It may also be
    module:name of your own algorithm or policy class. The manual's page of options lists the keys for --set.

    \b
    Examples:
      offline-rl train bc --demos demos.parquet --steps 5000 --out clone
      offline-rl train ppo --env MountainCar-v0 --demos demos.parquet --steps 200000 --out run
      offline-rl train td3 --env Pendulum-v1 --steps 20000 --out run --set 'actor_hiddens=[64,64]'
      offline-rl train flow --demos arm --steps 10000 --out run --set 'model.obs_keys=["front","joints"]'
      offline-rl train ppo --env CartPole-v1 --steps 50000 --out sweep --sweep lr=0.0003,0.003 --seeds 0,1,2
    """
    _import_trainer()
    from offline_rl.core import private
    from offline_rl.core.options import dotted, parse_assignment, read_toml
    from offline_rl.learning.replicas import Replicas
    from offline_rl.runs import trust
    from offline_rl.training.entry import holds_several

    from_file = private.with_paths(read_toml(config)) if config else {}
    assigned = dict(map(parse_assignment, assignments))
    if from_file.pop("run", None) and config and not arguments["trust"]:  # a run's own config.toml serves as well
        trust.require(Path(config), trust.model_names(from_file), [algo, arguments["env"], *assigned.values()])
    reading = flags.given({name: arguments.pop(name) for name in flags.READING})
    if reading and not demos:
        raise click.UsageError(f"{OPTIONS[next(iter(reading))].usage.split()[0]} is for --demos.")
    arguments["demos"] = [offline_rl.stream(path, **reading) for path in demos] or None
    swept = arguments["sweep"] or {}
    arguments["options"] = {key: value for key, value in dotted(from_file).items() if key not in swept} | assigned
    if arguments.pop("explain"):
        return offline_rl.train(algo, explain=True, **arguments)
    if not Replicas.from_environment().leads:  # under torchrun, one process speaks for all
        logging.getLogger("offline_rl").setLevel(logging.WARNING)
        offline_rl.train(algo, **arguments)
        sys.exit()
    seeds, sweep = arguments.pop("seeds"), arguments.pop("sweep")
    if seeds is not None or sweep or (arguments["resume"] and holds_several(arguments["out"])):
        trained: Any = offline_rl.train(algo, seeds=seeds, sweep=sweep, **arguments)
        if isinstance(trained, offline_rl.RunGroup):
            return _summaries(arguments["out"])
        ranking = trained.ranking
        return {"run": arguments["out"], **ranking, "runs": [x | _summaries(x["run"]) for x in ranking["runs"]]}
    with progress_bar("steps", arguments["steps"]) as progress:
        for row in (trainer := offline_rl.Trainer(algo, progress=progress, **arguments)):
            show_row(row)
    return _summary(trainer.run, arguments["out"])
