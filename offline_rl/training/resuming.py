"""Planning the rest of a run that was stopped, and noticing what has changed since."""

import dataclasses
import itertools
import logging
import re
import warnings
from typing import Any

from offline_rl.algorithms import trainable_named
from offline_rl.core import imports, spaces
from offline_rl.core.environments import are_plain
from offline_rl.core.errors import DataError, OfflineRLError, warn
from offline_rl.core.options import dotted
from offline_rl.learning.team import Team
from offline_rl.readers import demo_sources
from offline_rl.runs.run import FORMAT_VERSION, Run
from offline_rl.training import hardware
from offline_rl.training.plan import Plan, Request, make_plan

log = logging.getLogger(__name__)

_FREE_TO_CHANGE = ("num_threads",)
_REMEDY = "Leave that as it was, or start a new run from this one with --init and another --out."


def settings_of(plan: Plan) -> dict[str, Any]:
    """The table `[run]` of config.toml."""
    settings: dict[str, Any] = {"format_version": FORMAT_VERSION, "algorithm": plan.algorithm, "steps": plan.task.steps}
    settings |= {"seed": plan.seed, "workers": plan.task.workers, "device": str(plan.device)}
    if plan.env:
        settings |= {"env": str(plan.env), "env_args": dict(plan.env.args) or None}
        settings["env_digest"] = imports.digest(str(plan.env))
    settings["init"] = plan.init and str(plan.init.path)
    if demos := plan.demos:
        settings |= {
            "demos": [path for source in demos.reading for path in source["paths"]],
            "demos_env_id": demos.data.env_id,
        }
        settings |= {"demos_steps": demos.data.steps, "demos_return_mean": demos.data.return_mean}
        recorded_with = demos.data.header.metadata.get("env_args")
        settings["demos_env_args"] = recorded_with if recorded_with is None or are_plain(recorded_with) else "unsafe"
        settings |= {"demos_digest": demos.digest, "demos_reading": demos.reading}
    return {name: value for name, value in settings.items() if value is not None}


def plan_the_rest(run: Run, steps_done: int | None, request: Request, team: Team) -> tuple[Plan, dict[str, Any]]:
    """A plan and its settings. What `request` leaves out is as it was, and what it gives must not differ."""
    saved = run.settings
    _refuse_changes(
        run,
        {
            "the algorithm": (saved["algorithm"], request.algorithm),
            "--env": (saved.get("env"), request.env),
            "--env-arg": (saved.get("env_args"), dict(request.env_args) if request.env_args else None),
            "--seed": (saved["seed"], request.seed),
        },
    )
    # An option that is newer than the run gets its config's own default, which is what used to happen.
    options = dotted(trainable_named(request.algorithm).Config().as_dict()) | dotted(run.options)
    if request.init and "init" not in saved:
        _refuse_changes(run, {"--init": (None, str(request.init.path))})
    starts_from_init = steps_done is None and "init" in saved
    workers_before = None if request.ray and not saved["workers"] else saved["workers"]
    complete = dataclasses.replace(
        request,
        env=request.env or saved.get("env"),
        env_args=saved.get("env_args"),
        seed=saved["seed"],
        device=_device_as_before(saved["device"], team) if request.device == "auto" else request.device,
        init=(request.init or Run(saved["init"])) if starts_from_init else None,
        workers=workers_before if request.workers is None else request.workers,
        options=options | dict(request.options),
        spaces=run.spaces if steps_done is not None else None,
        names=run.names if steps_done is not None else None,
    )
    plan, settings = _plan_with_same_demos(run, complete, team)

    settled = complete.options.keys() - _FREE_TO_CHANGE
    _refuse_changes(
        run, {key: (options.get(key), x) for key, x in dotted(plan.config.as_dict()).items() if key in settled}
    )
    if steps_done is not None:
        spaces.check_fit(f"The run {run.path}", run.spaces, plan.spaces)
    if settings.get("env_digest") != saved.get("env_digest", settings.get("env_digest")):
        warn("The function that makes the environment has other arguments than it had. The run goes on with it.")
    if request.steps != saved["steps"] and request.steps > (steps_done or 0):
        log.info(
            "The run was planned for %s steps. Falling learning rates now follow the new total.", f"{saved['steps']:,}"
        )
    task = dataclasses.replace(plan.task, initialized="init" in saved)
    kept = {name: saved[name] for name in ("init", "format_version") if name in saved}
    return dataclasses.replace(plan, task=task, resumed_at=steps_done), settings | kept


def _device_as_before(device: str, team: Team) -> str:
    if not hardware.exists(device):
        log.info("The run was on %s, which this machine lacks, so the device is chosen anew.", device)
        return "auto"
    return device.partition(":")[0] if team.size > 1 else device  # each member of a team has a GPU of its own


def _plan_with_same_demos(run: Run, request: Request, team: Team) -> tuple[Plan, dict[str, Any]]:
    saved = run.settings
    problem: OfflineRLError | None = None
    # A run that does not say how it read them may have done so without the environment.
    for_env = (True, False) if request.env and "demos_reading" not in saved else (True,)
    for demos, reads_for_env in itertools.product(demo_sources.readings(request.demos, saved), for_env):
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The option .* has no effect")  # config.toml lists every option
                plan = make_plan(dataclasses.replace(request, demos=demos, reads_for_env=reads_for_env), team)
        except DataError as error:
            advice = "The run's demonstrations cannot be read again. Give them with --demos. " * (request.demos is None)
            problem = problem or DataError(f"{advice}{error}")
            continue
        settings = settings_of(plan)
        if settings.get("demos_digest") == saved.get("demos_digest"):
            if "demos_reading" not in saved:  # so that it may still read them without the environment
                settings.pop("demos_reading", None)
            return plan, settings
        problem = OfflineRLError(
            f"Cannot resume {run.path}: the demonstrations have changed. It learned from {_described(saved)}, and "
            f"these are {_described(settings)} with other content. {_REMEDY}"
        )
    assert problem
    raise problem


def _refuse_changes(run: Run, pairs: dict[str, tuple[Any, Any]]) -> None:
    changes = [
        f"{name} was {'not set' if old is None else repr(old)} and is now {new!r}"
        for name, (old, new) in pairs.items()
        if new is not None and _lasting(old) != _lasting(new)
    ]
    if changes:
        raise OfflineRLError(f"Cannot resume {run.path}: {'; '.join(changes)}. {_REMEDY}")


def _lasting(value: Any) -> Any:
    """The name of a lambda or a local class ends in its address, which differs in every process."""
    return re.sub("@[0-9a-f]+$", "", value) if isinstance(value, str) else value


def _described(settings: dict[str, Any]) -> str:
    return f"{settings['demos_steps']:,} steps in {', '.join(settings['demos'])}" if "demos" in settings else "none"
