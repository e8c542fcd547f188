"""Scoring a finished run, a group of seeds or a controller, in an environment or on logs."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, cast

from offline_rl.acting.controllers import Predicts, as_actor, is_policy, is_python_name, refuse_saved_model
from offline_rl.acting.evaluation import Evaluation, GroupEvaluation, score
from offline_rl.acting.policy import Actor, Agent
from offline_rl.acting.vector_env import make_vector_env
from offline_rl.acting.video import check_video_path, filming
from offline_rl.core.environments import Environment, EnvLike, is_id, is_same_env, make_env
from offline_rl.core.errors import OfflineRLError, suggests_keywords, warn
from offline_rl.core.tasks import EnvironmentWithTasks, number_of, tasks_of
from offline_rl.data.loading import Sources
from offline_rl.runs.comparison import Checkpoints, Comparison, chosen_checkpoints
from offline_rl.runs.group import RunGroup
from offline_rl.runs.judging import ActionErrors, action_errors
from offline_rl.runs.run import Checkpoint, Run, is_run


@suggests_keywords
def evaluate(
    run: str | Path | Run | RunGroup | Actor | Predicts,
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
    """Evaluate a policy in an environment, or compare a run's actions with logged ones.

    The policy takes its deterministic actions. An episode counts only if it runs to its end, so the copies of a vector
    environment each finish one episode before any starts another.

    Args:
        run: A run folder, or a folder of runs that `train(seeds=...)` made. It may also be a callable from one
            observation to one action, a model with Stable-Baselines3's `predict`, or the `module:name` of either.
        env: A Gymnasium id, `module:Id`, `module:name`, or a function that returns an environment or a vector
            environment. By default it is the one that the run trained in, or that its data was recorded in.
        env_args: Keyword arguments for making the environment.
        demos: Logs to compare the run's actions with, in place of an environment: paths, datasets or streams.
        task: The task to evaluate. By default, a policy that has `tasks` is given the one that the environment's
            `info["task"]` names, or else each in turn. With `demos`, only this task's steps count.
        episodes: The number of episodes.
        seed: Episode `i` is reset with the seed `seed + i`. A vector environment gets the seed of its first copy.
        checkpoint: The checkpoint to evaluate: "best", "last" or a step count.
        checkpoints: "all" or a list of checkpoints, to compare them on the same episodes.
        video: A `.gif`, `.mp4` or `.webm` file, to which the first three episodes are written.
        overwrite: Replace the video if it exists.
        trust: Let a run that someone else made import the Python modules that it names.
        progress: A function that is called with the number of episodes that have just ended.

    Returns:
        An `Evaluation`. With `demos` it is an `ActionErrors`, and with `checkpoints` a `Comparison` of either. The
        first two have each task's result in `by_task`. For several seeds they have each run's result in `runs`, and
        their intervals are taken over the seeds.

    Example:
        ```python
        trained = offline_rl.evaluate("run", episodes=3)
        baseline = offline_rl.evaluate(lambda obs: int(obs[2] > 0), env="CartPole-v1", episodes=3)
        print(trained.return_mean, baseline.return_mean)
        print(offline_rl.evaluate("run", demos="datasets/cartpole-expert.parquet").action_error)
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
    if video is not None:
        check_video_path(video := Path(video).expanduser(), overwrite)
    seeds = range(seed, seed + episodes)

    def played(told: Environment, load: Callable[[], Actor]) -> Evaluation:
        with contextlib.closing(make_env(told.with_copies(1) if video else told, render=video is not None)) as made:
            actor = load()  # second, as a module that --env has imported is trusted
            actor = actor.for_env(made) if isinstance(actor, Agent) else actor
            with contextlib.nullcontext(made) if video is None else filming(made, Path(video)) as shown:
                return score(make_vector_env(told, first=shown), actor, seeds, progress)

    if is_policy(run) or is_python_name(run):
        if demos is not None or checkpoints or checkpoint != "best":
            raise OfflineRLError("--demos and checkpoints are for runs. To judge a controller on logs, use ope.")
        if env is None:
            raise OfflineRLError("A controller has no environment of its own. Name one with --env.")
        controller = as_actor(run)
        tasks = controller.tasks if isinstance(controller, Agent) else []
        return played(_telling(Environment(env, env_args or {}), tasks, task), lambda: controller)
    refuse_saved_model(run)
    run = cast("str | Path | Run", run)
    if (group := RunGroup(run, trust)).runs:
        if video is not None:
            raise OfflineRLError(f"--video records one run. Give one of the group's, such as {group.runs[0].path}.")
        if unfinished := [x for x in group.seeds if not _is_finished(group.folder(x))]:
            warn(f"The seeds {unfinished} of {group.path} have not finished. Go on with `train --resume`.")
    runs = group.runs or [Run(run, trust)]
    chosen = chosen_checkpoints(runs, checkpoints or [checkpoint])

    def results_of(run: Run) -> list[Any]:
        if demos is not None:
            return action_errors(run, demos, chosen, task, progress)
        told = _environment_of(run, env, env_args, task, episodes)
        return [played(told, functools.partial(run.load_policy, x, warm_up=False)) for x in chosen]

    pooled: Any = GroupEvaluation.of if demos is None else ActionErrors.of_group
    results = [
        pooled({str(run.path): own for run, own in zip(runs, of_runs)}) if group.runs else of_runs[0]
        for of_runs in zip(*map(results_of, runs))
    ]
    return Comparison(dict(zip(chosen, results))) if checkpoints else results[0]


def _environment_of(
    run: Run, env: EnvLike | None, env_args: Mapping[str, Any] | None, task: str | None, episodes: int
) -> Environment:
    """A run that was given a task for its environment keeps it there, and so does one that took an id's vector one."""
    made = run.environment(env, env_args)
    if env is None and run.options.get("vector_env") and is_id(made.env):
        made = dataclasses.replace(made, copies=min(run.options["num_envs"], episodes))
    if task is None and is_same_env(made.env, run.settings.get("env")) and not env_args:
        task = run.settings.get("task")
    elif task is not None:
        number_of(task, run.known_tasks)
    return _telling(made, tasks_of(run.spaces[0]), task)


def _telling(env: Environment, tasks: list[str], task: str | None) -> Environment:
    return EnvironmentWithTasks(**vars(env), tasks=tasks, wanted=task) if tasks or task is not None else env


def _is_finished(folder: Path) -> bool:
    return is_run(folder) and max(Run(folder).checkpoints(), default=0) >= Run(folder).settings["steps"]
