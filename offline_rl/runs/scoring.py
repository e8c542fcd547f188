"""Scoring a finished run, or a group of seeds, in an environment or on logs."""

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from offline_rl.acting.evaluation import Evaluation, GroupEvaluation, score
from offline_rl.acting.vector_env import make_vector_env
from offline_rl.acting.video import check_video_path, filming
from offline_rl.core.environments import Environment, EnvLike, is_same_env, make_env
from offline_rl.core.errors import OfflineRLError, suggests_keywords, warn
from offline_rl.core.tasks import EnvironmentWithTasks, number_of, tasks_of
from offline_rl.data.loading import Sources
from offline_rl.runs.comparison import Checkpoints, Comparison, chosen_checkpoints
from offline_rl.runs.group import RunGroup
from offline_rl.runs.judging import ActionErrors, action_errors
from offline_rl.runs.run import Checkpoint, Run, is_run


@suggests_keywords
def evaluate(
    run: str | Path | Run | RunGroup,
    env: EnvLike | None = None,
    *,
    env_args: Mapping[str, Any] | None = None,
    demos: Sources | None = None,
    task: str | None = None,
    episodes: int = 100,
    seed: int = 0,
    checkpoint: Checkpoint = "best",
    checkpoints: Checkpoints = False,
    video: str | Path | None = None,
    overwrite: bool = False,
    trust: bool = False,
    progress: Callable[[int], None] | None = None,
) -> Any:
    """Score a run's policy in an environment, or compare its actions with logged ones.

    Args:
        run: A run, or a group of seeds.
        env: The environment, by default the one that the run trained in.
        env_args: Keywords for the environment.
        demos: Logs to judge on, in place of an environment: paths, datasets, or streams with options for reading.
        task: The one to do. By default, a policy that has `tasks` does the one that the environment's `info["task"]`
            names, or else each in turn. Of `demos`, only this task's steps count.
        episodes: How many to play.
        seed: Episode i starts from `seed + i`.
        checkpoint: "best", "last" or a step count.
        checkpoints: "all" or a list of checkpoints, to compare on the same episodes.
        video: A .gif, .mp4 or .webm file for the first three episodes.
        overwrite: Replace an existing video.
        trust: Let someone else's run import the Python that it names.
        progress: Called with the number of episodes that have just ended.

    Returns:
        An `Evaluation`, or with `demos` the `ActionErrors`, or with `checkpoints` a `Comparison` of either. The first
        two have each task's result in `by_task`. For a group of seeds they have each run's in `runs`, and intervals
        are over the seeds.

    Example:
        ```python
        offline_rl.evaluate("run", episodes=20).return_mean
        offline_rl.evaluate("run", demos="held-out.parquet").action_error
        ```
    """
    if episodes < 1:
        raise OfflineRLError("Evaluate at least 1 episode.")
    if checkpoints and (checkpoint != "best" or video is not None):
        raise OfflineRLError("--checkpoints compares several policies. --checkpoint and --video are for one.")
    if demos is not None and (env is not None or env_args or video is not None):
        raise OfflineRLError("--demos judges on logs, without an environment. Leave out --env, --env-arg and --video.")
    if demos is not None and (episodes, seed) != (100, 0):
        warn("--episodes and --seed have no effect with --demos, which judges on all of the logs.")
    if (group := RunGroup(run, trust)).runs:
        if video is not None:
            raise OfflineRLError(f"--video films one run. Give one of the group's, such as {group.runs[0].path}.")
        if unfinished := [x for x in group.seeds if not _is_finished(group.folder(x))]:
            warn(f"The seeds {unfinished} of {group.path} have not finished. Go on with `train --resume`.")
    if video is not None:
        check_video_path(video := Path(video).expanduser(), overwrite)
    runs = group.runs or [Run(run, trust)]
    chosen = chosen_checkpoints(runs, checkpoints or [checkpoint])

    def played(run: Run, checkpoint: Checkpoint) -> Evaluation:
        told = _with_tasks(run, env, env_args, task)
        with contextlib.closing(make_env(told, render=video is not None)) as made:
            # Second, as a module that --env has imported is trusted.
            policy = run.load_policy(checkpoint, warm_up=False).for_env(made)
            with contextlib.nullcontext(made) if video is None else filming(made, Path(video)) as shown:
                return score(make_vector_env(told, first=shown), policy, range(seed, seed + episodes), progress)

    def results_of(run: Run) -> list[Any]:
        return [played(run, x) for x in chosen] if demos is None else action_errors(run, demos, chosen, task, progress)

    pooled: Any = GroupEvaluation.of if demos is None else ActionErrors.of_group
    results = [
        pooled({str(run.path): own for run, own in zip(runs, of_runs)}) if group.runs else of_runs[0]
        for of_runs in zip(*map(results_of, runs))
    ]
    return Comparison(dict(zip(chosen, results))) if checkpoints else results[0]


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
