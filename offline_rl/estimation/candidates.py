"""The policies that `ope` is asked to judge: runs, their checkpoints, and plain callables."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from offline_rl.acting.controllers import Predicts, as_actor, is_python_name, refuse_saved_model
from offline_rl.acting.policy import Actor, Agent
from offline_rl.core import files, imports, spaces
from offline_rl.core.pictures import Shrinker
from offline_rl.core.tasks import tasks_of
from offline_rl.data.dataset import Dataset
from offline_rl.data.demos.gathering import gather, pools
from offline_rl.data.demos.tasks import episodes_per_task, told, varying_tasks
from offline_rl.data.loading import Sources
from offline_rl.models.model import Model
from offline_rl.runs.group import RunGroup
from offline_rl.runs.run import Run
from offline_rl.runs.sweep import Sweep, is_sweep

Judged = str | os.PathLike[str] | Actor | Predicts


@dataclass(frozen=True)
class Candidate:
    name: str
    checkpoint: int | None
    load: Callable[[], Model | Actor]
    learned_from: str | None = None
    """The digest of the logs, if it learned from their rewards."""


def members(given: Judged, trust: bool) -> Sequence[Judged]:
    """A sweep or a group of seeds stands for all of its runs."""
    if not isinstance(given, str | os.PathLike):
        return [given]
    groups: Sequence[Any] = Sweep(given, trust).runs if is_sweep(Path(given).expanduser()) else [given]
    return [run for group in groups for run in RunGroup(group, trust).runs or [group]]


def candidates(given: Judged, checkpoints: bool, trust: bool) -> Iterator[Candidate]:
    if not isinstance(given, str | os.PathLike):
        name = getattr(given, "__name__", type(given).__name__)
        yield Candidate(name, None, functools.partial(as_actor, given))
        return
    files.refuse_uri(given)
    refuse_saved_model(given)
    if is_python_name(name := os.fspath(given)):
        yield Candidate(name, None, functools.partial(as_actor, imports.resolve(name)))
        return
    run = Run(given, trust=trust)
    load = run.load_policy if run.has_custom_policy else run.load_model
    is_clone = run.settings.get("algorithm") in ("bc", "flow") and run.options.get("best_fraction", 1) == 1
    learned_from = None if is_clone else run.settings.get("demos_digest")
    for steps in (checkpoints and run.checkpoints()) or [run.steps_of("best")]:
        yield Candidate(name, steps, functools.partial(load, steps), learned_from)


def logs_for(policy: Model | Actor, demos: Sources) -> Dataset:
    """Under the policy's names and in its spaces. A plain callable takes the logs as they are.

    Where the task varies, it is part of the estimators' states, even for a policy that is not told it.
    """
    if isinstance(policy, Model):
        both, shrinker = (policy.observation_space, policy.action_space), Shrinker(policy.config.image_size)
        logs = gather(demos, both, policy.config.kept_keys, policy.data_names, shrinker=shrinker)
    elif isinstance(policy, Agent):
        seen = policy.observation_space
        logs = gather(demos, (policy.input_space, policy.action_space), spaces.entry_paths(seen), policy.names)
    else:
        logs = gather(demos)
    if not tasks_of(logs.observation_space):
        logs = told(logs, varying_tasks(episodes_per_task(logs)))
    return logs if isinstance(logs, Dataset) else Dataset.concatenate(list(pools(logs, whole_episodes=True)))
