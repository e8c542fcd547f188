"""`train`: a run from start to end, or one for each of several seeds."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, overload

from offline_rl.core.environments import EnvLike
from offline_rl.core.errors import suggests_keywords
from offline_rl.core.progress import is_watched, progress_bar, show_row
from offline_rl.data.loading import Sources
from offline_rl.learning.replicas import Replicas
from offline_rl.runs.group import RunGroup
from offline_rl.runs.run import Run
from offline_rl.training.seeds import train_seeds
from offline_rl.training.trainer import Trainer


@overload
def train(
    algorithm: str | type,
    *,
    steps: int,
    out: str | Path,
    env: EnvLike | None = None,
    env_args: Mapping[str, Any] | None = None,
    demos: Sources | None = None,
    seed: int | None = None,
    seeds: None = None,
    device: str = "auto",
    init: str | Path | Run | None = None,
    workers: int | None = None,
    ray: str | None = None,
    options: Mapping[str, Any] | None = None,
    compile: bool = False,
    tensorboard: bool = False,
    resume: bool = False,
    overwrite: bool = False,
    trust: bool = False,
    progress: Callable[[int], None] | None = None,
) -> Run: ...
@overload
def train(
    algorithm: str | type, *, steps: int, out: str | Path, seeds: Sequence[int], **arguments: Any
) -> RunGroup: ...
@suggests_keywords  # type: ignore[misc]  # the second form leaves its keywords to this one
def train(
    algorithm: str | type,
    *,
    steps: int,
    out: str | Path,
    env: EnvLike | None = None,
    env_args: Mapping[str, Any] | None = None,
    demos: Sources | None = None,
    seed: int | None = None,
    seeds: Sequence[int] | None = None,
    device: str = "auto",
    init: str | Path | Run | None = None,
    workers: int | None = None,
    ray: str | None = None,
    options: Mapping[str, Any] | None = None,
    compile: bool = False,
    tensorboard: bool = False,
    resume: bool = False,
    overwrite: bool = False,
    trust: bool = False,
    progress: Callable[[int], None] | None = None,
) -> Run | RunGroup:
    """Train to the end, and give the run. `Trainer` explains the arguments.

    With `seeds` there is one run for each, in `out/seed-N`, side by side as far as the cores allow.
    Without `progress`, it shows how far it has come in a terminal or a notebook.
    """
    arguments = dict(locals())
    del arguments["seeds"]
    if seeds is None and resume:
        seeds = RunGroup(out).seeds or None
    if seeds is not None:
        return train_seeds(_with_progress, list(seeds), arguments)
    return _with_progress(arguments)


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
