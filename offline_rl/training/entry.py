"""`train`: a run from start to end, or one for each of several seeds and combinations of options."""

import contextlib
import inspect
import operator
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, overload

from offline_rl.core.errors import OfflineRLError, suggests_keywords
from offline_rl.core.progress import is_watched, progress_bar, show_row
from offline_rl.learning.replicas import Replicas
from offline_rl.runs.group import RunGroup
from offline_rl.runs.run import Run
from offline_rl.runs.sweep import Sweep, is_sweep
from offline_rl.training.request import Arguments, Request
from offline_rl.training.seeds import train_seeds
from offline_rl.training.sweeps import train_sweep
from offline_rl.training.trainer import Trainer, planned


def _with_keywords_of_trainer(function: Any) -> Any:
    """So that `help`, notebooks and the message for a misspelt keyword show what `**keywords` stands for."""
    own = inspect.signature(function)
    further = [each for each in own.parameters.values() if each.kind is each.KEYWORD_ONLY]
    function.__signature__ = own.replace(parameters=[*inspect.signature(Trainer).parameters.values(), *further])
    return suggests_keywords(function)


@overload
def train(algorithm: str | type, *, explain: Literal[True], **keywords: Any) -> dict[str, Any]: ...
@overload
def train(algorithm: str | type, *, sweep: Mapping[str, Any], **keywords: Any) -> Sweep: ...
@overload
def train(algorithm: str | type, *, seeds: Sequence[int], **keywords: Any) -> RunGroup: ...
@overload
def train(algorithm: str | type, **keywords: Any) -> Run: ...
@_with_keywords_of_trainer
def train(
    algorithm: str | type,
    *,
    seeds: Sequence[int] | None = None,
    sweep: Mapping[str, Any] | None = None,
    explain: bool = False,
    **keywords: Any,
) -> Run | RunGroup | Sweep | dict[str, Any]:
    """Train a policy, and write its config, metrics and checkpoints to a run folder.

    In a terminal or a notebook it shows a progress bar, unless you give `progress`. With `seeds` or `sweep`, the runs
    train in parallel as far as the cores allow, or on the cluster in `ray` if there are no `workers`. Each row that
    `on_row` gets then also has its `run` folder, its `seed` and its swept `options`, and False ends only that run.

    Args:
        algorithm: The name of a built-in algorithm, such as "ppo" or "bc". Or an `Algorithm` subclass or a `Policy`
            class, or the `module:name` of either.
        seeds: Train one run for each of these seeds, in `out/seed-N`.
        sweep: Lists of values to try, by option. Each combination gets a run, or a group of seeds, inside `out`.
        explain: Do not train, and return the recipe and the options that it sets. No `out` is needed.
        **keywords: The arguments of `Trainer`. `steps` and `out` are required, and most runs need `env`, `demos` or
            both. `options` sets the hyperparameters.

    Returns:
        The `Run`, or with `seeds` a `RunGroup`, or with `sweep` a `Sweep`. With `explain`, a dict with the name of the
        `recipe` and with `options`, which maps each key to its `value` and `reason`.

    Example:
        ```python
        demos = "datasets/mountaincar-noisy.jsonl"
        run = offline_rl.train("ppo", env="MountainCar-v0", demos=demos, steps=20_000, out="run", options={"lr": 3e-4})
        policy = run.load_policy()
        ```
    """
    if explain:
        if sweep is not None:
            raise OfflineRLError("--explain is for one run. Give one combination with --set, in place of --sweep.")
        keywords.setdefault("out", "")
        return planned(Request.of(Arguments(algorithm, **keywords)), Replicas())[0].explanation()
    arguments = Arguments(algorithm, **keywords)
    seeds = None if seeds is None else list(map(operator.index, seeds))
    if sweep is not None or (arguments.resume and is_sweep(Path(arguments.out).expanduser())):
        return train_sweep(sweep, seeds, arguments.by_name())
    if seeds is None and arguments.resume:
        seeds = RunGroup(arguments.out).seeds or None
    if seeds is not None:
        return train_seeds(seeds, arguments.by_name())
    return _with_progress(vars(arguments))


def holds_several(out: str | Path) -> bool:
    """Whether a folder is a sweep or a group of seeds."""
    return is_sweep(Path(out).expanduser()) or bool(RunGroup(out).seeds)


def _with_progress(arguments: dict[str, Any]) -> Run:
    progress, steps = arguments["progress"], arguments["steps"]
    shows = progress is None and is_watched() and Replicas.from_environment().leads
    with progress_bar("steps", steps) if shows else contextlib.nullcontext(progress) as advance:
        arguments["progress"] = advance
        trainer = Trainer(**arguments)
        for row in trainer:
            if shows:
                show_row(row)
    return trainer.run
