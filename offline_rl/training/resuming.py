"""The settings that a run stores, and planning the rest of one that was stopped, noticing what has changed since."""

import dataclasses
import logging
import re
import warnings
from pathlib import Path
from typing import Any

from offline_rl.algorithms import trainable_named
from offline_rl.core import imports, private, spaces
from offline_rl.core.addresses import without_credentials
from offline_rl.core.environments import NONE, are_plain, is_same_env
from offline_rl.core.errors import DataError, OfflineRLError, warn
from offline_rl.core.options import dotted
from offline_rl.core.tasks import EnvironmentWithTasks
from offline_rl.learning.replicas import Replicas
from offline_rl.readers.demonstrations import readings
from offline_rl.runs import migrations, trust
from offline_rl.runs.migrations import FORMAT_VERSION
from offline_rl.runs.run import Run
from offline_rl.training import hardware
from offline_rl.training.plan import Plan, make_plan
from offline_rl.training.request import NO_CLUSTER, Request
from offline_rl.workers import on_ray

log = logging.getLogger(__name__)

_FREE_TO_CHANGE = ("num_threads",)
_REMEDY = "Leave that as it was, or start a new run from this one with --init and another --out."


def settings_of(plan: Plan) -> dict[str, Any]:
    """The table `[run]` of config.toml."""
    settings: dict[str, Any] = {"format_version": FORMAT_VERSION, "algorithm": plan.algorithm, "steps": plan.task.steps}
    settings |= {"seed": plan.seed, "workers": plan.task.workers, "device": str(plan.device)}
    settings |= {"recipe": plan.recipe, "compile": plan.compile or None, "ray": on_ray.stored_address(plan.ray)}
    if plan.env:
        settings |= {"env": str(plan.env), "env_args": dict(plan.env.args) or None}
        settings["env_digest"] = imports.digest(str(plan.env))
    if isinstance(plan.env, EnvironmentWithTasks):
        settings |= {"task": plan.env.wanted, "tasks_in_turn": plan.env.ignores_task or None}
    settings["init"] = plan.init and str(plan.init.path)
    if demos := plan.demos:
        paths = [path for source in demos.reading for path in source["paths"]]
        settings |= {"demos": paths, "demos_env_id": demos.data.env_id}
        settings |= {"demos_steps": demos.data.steps, "demos_return_mean": demos.data.return_mean}
        settings |= _recorded_env(demos.data.header.metadata)
        settings |= {"demos_digest": demos.digest, "demos_reading": demos.reading}
        settings["demos_tasks"] = dict(demos.episodes_per_task) or None
    return {name: value for name, value in settings.items() if value is not None}


def plan_from_the_start(request: Request, replicas: Replicas) -> tuple[Plan, dict[str, Any]]:
    """An offline learner is scored in the environment that its logs came from, so it takes their keywords."""
    request = dataclasses.replace(request, ray=None if request.ray == NO_CLUSTER else request.ray)
    settings = settings_of(plan := make_plan(request, replicas))
    recorded, given = settings.get("demos_env_args"), dict(request.env_args or {})
    if not (request.env and isinstance(recorded, dict) and is_same_env(request.env, settings.get("demos_env_id"))):
        return plan, settings
    if left_out := ", ".join(key for key in recorded if key not in given):
        if plan.kind.source.is_online:
            warn(f"The demonstrations were recorded with {left_out}. The run learns without, unless you add --env-arg.")
        else:
            log.info("The environment takes %s from the recording.", left_out)
            del plan  # and its demonstrations, which are read anew for that environment
            settings = settings_of(plan := make_plan(dataclasses.replace(request, env_args=recorded | given), replicas))
    return plan, settings


def _recorded_env(metadata: dict[str, Any]) -> dict[str, Any]:
    """A dataset's keywords are passed on only where they can name no file or module. The user gives the others."""
    args, wrappers = metadata.get("env_args"), metadata.get("env_wrappers")
    if isinstance(args, dict):
        args = {str(key): NONE if x is None else x if are_plain(x) else private.WITHHELD for key, x in args.items()}
    elif args is not None:
        args = private.WITHHELD
    return {
        "demos_env_args": args or None,
        "demos_env_wrappers": list(map(str, wrappers)) if isinstance(wrappers, list) and wrappers else None,
        "demos_env_varies": bool(metadata.get("env_varies")) or None,
    }


def plan_the_rest(
    run: Run, steps_done: int | None, request: Request, replicas: Replicas
) -> tuple[Plan, dict[str, Any]]:
    """A plan and its settings. What `request` leaves out is as it was, and what it gives must not differ."""
    saved = run.settings
    run.check_trust(named_by_user=request.python_names)
    saved_args, given_args = saved.get("env_args", {}), dict(request.env_args or {})
    stored_args = private.without_secrets(saved_args)
    free = {key for key, x in stored_args.items() if private.is_withheld(x)}  # these have to be given again
    args = stored_args | private.without_secrets({key: x for key, x in given_args.items() if key not in free})
    pairs = {
        "the algorithm": (saved["algorithm"], request.algorithm),
        "--env": (saved.get("env"), request.env),
        "--env-arg": (stored_args or None, args or None),
        "--task": (saved.get("task"), request.task),
        "--hold-out": (saved.get("hold_out", 0), request.hold_out),
        "--seed": (saved["seed"], request.seed),
        "--recipe": (saved.get("recipe"), request.recipe),
        "--init": (None, str(request.init.path) if request.init and "init" not in saved else None),
    }
    _refuse_changes(run, pairs)
    # An option that is newer than the run gets its config's default, and never a recipe's value.
    options = dotted(trainable_named(request.algorithm).Config().as_dict()) | dotted(run.options)
    remembered = saved if saved["workers"] and request.workers != 0 else {}
    ray = cluster_to_use(request.ray, remembered, run.path / "config.toml", run.trust)
    starts_from_init = steps_done is None and "init" in saved
    workers_before = None if ray and not saved["workers"] else saved["workers"]
    complete = dataclasses.replace(
        request,
        env=request.env or saved.get("env"),
        env_args=saved_args | given_args,
        task=saved.get("task"),
        seed=saved["seed"],
        ray=ray,
        device=device_as_before(saved["device"], replicas) if request.device == "auto" else request.device,
        init=(request.init or _saved_init(run, request)) if starts_from_init else None,
        workers=workers_before if request.workers is None else request.workers,
        options=options | dict(request.options),
        recipe=None,  # every option is given
        compile=request.compile or saved.get("compile", False),
        spaces=run.spaces if steps_done is not None else None,
        names=run.names if steps_done is not None else None,
    )
    plan, settings = _plan_with_same_demos(run, complete, replicas)

    fixed, values = complete.options.keys() - _FREE_TO_CHANGE, dotted(plan.config.as_dict())
    _refuse_changes(run, {key: (options.get(key), x) for key, x in values.items() if key in fixed})
    if steps_done is not None:
        spaces.check_fit(f"The run {run.path}", run.spaces, plan.spaces)
    if settings.get("env_digest") != saved.get("env_digest", settings.get("env_digest")):
        raise OfflineRLError(
            f"Cannot resume {run.path}: the function that makes the environment has other arguments than it had. "
            f"{_REMEDY} If it still makes the same environment, remove env_digest from config.toml."
        )
    if request.steps != saved["steps"] and request.steps > (steps_done or 0):
        log.info(
            "The run was planned for %s steps. Falling learning rates now follow the new total.", f"{saved['steps']:,}"
        )
    task = dataclasses.replace(plan.task, initialized="init" in saved)
    settings = migrations.resumed_settings(saved, settings)
    settings |= {name: saved[name] for name in saved.keys() & {"init", "recipe", "hold_out"}}
    reasons = dict.fromkeys(plan.reasons, "The run was started with it.")
    recipe = settings.get("recipe", "not recorded")
    return dataclasses.replace(plan, task=task, resumed_at=steps_done, recipe=recipe, reasons=reasons), settings


def _saved_init(run: Run, request: Request) -> Run:
    if private.is_withheld(run.settings["init"]):
        raise OfflineRLError(f"{run.path} has saved nothing yet, and was to start from another run. Give --init again.")
    source = Run(run.settings["init"], run.trust)
    source.check_trust(trust.model_names(source.options), request.python_names)
    return source


def cluster_to_use(given: str | None, saved: dict[str, Any], config: Path, is_trusted: bool) -> str | None:
    """The `given` address, or else that among the `saved` settings, unless someone else wrote it into `config`."""
    address = saved.get("ray", private.WITHHELD if saved.get("on_ray") else None)
    if given is not None or address is None:
        return None if given == NO_CLUSTER else given
    if private.is_withheld(address):
        warn(f"{config.parent} was on a Ray cluster whose address is not stored. Without --ray it goes on here.")
        return None
    if not (is_trusted or trust.is_own(config)):
        warn(
            f"{config} names the Ray cluster {address}, and you did not make it on this machine. So the work goes on "
            "here. To use a cluster, give it with --ray."
        )
        return None
    try:
        on_ray.check_address(address)
    except OfflineRLError as error:
        raise OfflineRLError(f"{config.parent} was on Ray. {error} To go on without, add --ray {NO_CLUSTER}.") from None
    log.info("Using the Ray cluster at %s, as before. --ray %s goes on without it.", address, NO_CLUSTER)
    return address


def device_as_before(device: str, replicas: Replicas) -> str:
    """The device that a run was on, or "auto" where this machine lacks it."""
    if not hardware.exists(device):
        log.info("The run was on %s, which this machine lacks, so the device is chosen anew.", device)
        return "auto"
    return device.partition(":")[0] if replicas.size > 1 else device  # each replica has a GPU of its own


def _plan_with_same_demos(run: Run, request: Request, replicas: Replicas) -> tuple[Plan, dict[str, Any]]:
    saved = run.settings
    problem: OfflineRLError | None = None
    ways = migrations.ways_to_read(saved, readings(request.demos, saved), request.env is not None)
    for demos, reads_for_env in ways:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The option .* has no effect")  # config.toml lists every option
                plan = make_plan(dataclasses.replace(request, demos=demos, reads_for_env=reads_for_env), replicas)
        except DataError as error:
            advice = "The run's demonstrations cannot be read again. Give them with --demos. " * (request.demos is None)
            problem = problem or DataError(f"{advice}{error}")
            continue
        settings = settings_of(plan)
        if settings.get("demos_digest") == saved.get("demos_digest"):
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
        if new is not None
        and not (isinstance(old, str) and private.is_withheld(old))
        and _lasting(old) != _lasting(new)
    ]
    if changes:
        raise OfflineRLError(f"Cannot resume {run.path}: {'; '.join(changes)}. {_REMEDY}")


def _lasting(value: Any) -> Any:
    """The name of a lambda or a local class ends in its address, which differs in every process."""
    if not isinstance(value, str):
        return value
    return migrations.lasting_name(re.sub("@[0-9a-f]+$", "", without_credentials(value)))


def _described(settings: dict[str, Any]) -> str:
    return f"{settings['demos_steps']:,} steps in {', '.join(settings['demos'])}" if "demos" in settings else "none"
