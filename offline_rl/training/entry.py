"""`train`: a run from start to end, or one for each of several seeds."""

import contextlib
import inspect
from collections.abc import Sequence
from typing import Any, Literal, overload

from offline_rl.core.errors import suggests_keywords
from offline_rl.core.progress import is_watched, progress_bar, show_row
from offline_rl.learning.replicas import Replicas
from offline_rl.runs.group import RunGroup
from offline_rl.runs.run import Run
from offline_rl.training.request import Arguments, Request
from offline_rl.training.seeds import train_seeds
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
def train(algorithm: str | type, *, seeds: Sequence[int], **keywords: Any) -> RunGroup: ...
@overload
def train(algorithm: str | type, **keywords: Any) -> Run: ...
@_with_keywords_of_trainer
def train(
    algorithm: str | type, *, seeds: Sequence[int] | None = None, explain: bool = False, **keywords: Any
) -> Run | RunGroup | dict[str, Any]:
    """Train to the end, and give the run. `Trainer` explains the arguments.

    With `seeds` there is one run for each, in `out/seed-N`, side by side as far as the cores allow.
    Without `progress`, it shows how far it has come in a terminal or a notebook.
    With `explain` it trains nothing, needs no `out`, and gives the `recipe` and the `options` that this sets.
    """
    if explain:
        keywords.setdefault("out", "")
        return planned(Request.of(Arguments(algorithm, **keywords)), Replicas())[0].explanation()
    arguments = Arguments(algorithm, **keywords)
    if seeds is None and arguments.resume:
        seeds = RunGroup(arguments.out).seeds or None
    if seeds is not None:
        return train_seeds(_with_progress, list(seeds), arguments.by_name())
    return _with_progress(vars(arguments))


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
