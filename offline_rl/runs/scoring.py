"""Scoring a finished run, or a group of seeds, in an environment."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from offline_rl.acting.evaluation import Evaluation, GroupEvaluation, score
from offline_rl.acting.vector_env import make_vector_env
from offline_rl.acting.video import check_video_path, filming
from offline_rl.core.environments import Environment, EnvLike, is_same_env, make_env
from offline_rl.core.errors import OfflineRLError, suggests_keywords, warn
from offline_rl.core.tasks import EnvironmentWithTasks, number_of, tasks_of
from offline_rl.runs.group import RunGroup
from offline_rl.runs.run import Checkpoint, Run, is_run


@suggests_keywords
def evaluate(
    run: str | Path | Run | RunGroup,
    env: EnvLike | None = None,
    *,
    env_args: Mapping[str, Any] | None = None,
    task: str | None = None,
    episodes: int = 100,
    seed: int = 0,
    checkpoint: Checkpoint = "best",
    video: str | Path | None = None,
    overwrite: bool = False,
    trust: bool = False,
    progress: Callable[[int], None] | None = None,
) -> Evaluation:
    """Score a run's policy in `env`, by default the one that it trained in. Episode i starts from `seed + i`.

    `video` names a .gif, .mp4 or .webm file for the first three episodes. For a group of seeds, the result
    has each run's in `runs`, and its intervals are over the seeds. `trust` lets someone else's run import the
    Python that it names.

    A policy that has `tasks` does `task`, or else the one that the environment's `info["task"]` names, or else each
    in turn. The result's `by_task` has the episodes of each.
    """
    if episodes < 1:
        raise OfflineRLError("Evaluate at least 1 episode.")
    if (group := RunGroup(run, trust)).runs:
        if video is not None:
            raise OfflineRLError(f"--video films one run. Give one of the group's, such as {group.runs[0].path}.")
        if unfinished := [x for x in group.seeds if not _is_finished(group.folder(x))]:
            warn(f"The seeds {unfinished} of {group.path} have not finished. Go on with `train --resume`.")
        each = functools.partial(evaluate, env=env, env_args=env_args, episodes=episodes, seed=seed, progress=progress)
        return GroupEvaluation.of({str(run.path): each(run, task=task, checkpoint=checkpoint) for run in group.runs})
    if video is not None:
        check_video_path(video := Path(video).expanduser(), overwrite)
    run = Run(run, trust)
    env = _with_tasks(run, env, env_args, task)
    run.steps_of(checkpoint)
    with contextlib.closing(make_env(env, render=video is not None)) as made:
        policy = run.load_policy(checkpoint).for_env(made)  # second, as a module that --env has imported is trusted
        with contextlib.nullcontext(made) if video is None else filming(made, video) as played:
            return score(make_vector_env(env, first=played), policy, range(seed, seed + episodes), progress)


def _with_tasks(run: Run, env: EnvLike | None, env_args: Mapping[str, Any] | None, task: str | None) -> Environment:
    """A run that was given a task for its environment keeps it there."""
    plain = run.environment(env, env_args)
    if task is None and is_same_env(plain.env, run.settings.get("env")) and not env_args:
        task = run.settings.get("task")
    elif task is not None:
        number_of(task, run.known_tasks)
    if not (tasks := tasks_of(run.spaces[0])) and task is None:
        return plain
    return EnvironmentWithTasks(**vars(plain), tasks=tasks, wanted=task)


def _is_finished(folder: Path) -> bool:
    return is_run(folder) and max(Run(folder).checkpoints(), default=0) >= Run(folder).settings["steps"]
