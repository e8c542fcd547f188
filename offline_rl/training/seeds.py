"""One run per seed. A sweep does the same for each of its combinations."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from offline_rl.core import files, imports
from offline_rl.core.errors import OfflineRLError
from offline_rl.core.options import dotted
from offline_rl.learning.replicas import ALONE, Replicas
from offline_rl.readers.demonstrations import readings
from offline_rl.runs import trust
from offline_rl.runs.group import RunGroup
from offline_rl.runs.run import Run, is_run
from offline_rl.runs.sweep import is_sweep
from offline_rl.training.resuming import cluster_to_use, device_as_before
from offline_rl.training.side_by_side import Job, Placement, train_all
from offline_rl.training.trainer import Trainer


def train_seeds(seeds: list[int], arguments: dict[str, Any]) -> RunGroup:
    group = RunGroup(arguments["out"], arguments["trust"])
    check_several(seeds, arguments)
    if is_sweep(group.path):
        raise OfflineRLError(f"{group.path} is a sweep, and cannot hold a group of seeds. Choose another --out.")
    if arguments["overwrite"] and (others := sorted(set(group.seeds) - set(seeds))):
        raise OfflineRLError(f"{group.path} also holds the seeds {others}, which would mix with the new. Remove them.")
    first = next(iter(group.runs), None) if arguments["resume"] else None
    saved = first.settings if first else {}
    cluster = cluster_to_use(arguments["ray"], saved, Path(first or "", "config.toml"), group.trust)
    where = Placement.of(arguments | left_out(arguments, saved, "workers"), cluster)
    jobs = seed_jobs(group, seeds, arguments, named_by_user(arguments))
    check_jobs(jobs, where)
    with files.sole_writer(group.path):
        for job in jobs:
            job.folder.mkdir(parents=True, exist_ok=True)  # so that --resume knows of those that never began
        if failures := [f"{job.name.capitalize()}: {job.failure}" for job in train_all(jobs, where) if job.failure]:
            raise OfflineRLError(" ".join(failures))
    return group


def check_several(seeds: Sequence[int] | None, arguments: dict[str, Any]) -> None:
    """What holds for any folder of several runs."""
    imports.refuse_while_importing("train")
    files.refuse_uri(arguments["out"])
    out = Path(arguments["out"]).expanduser()
    if seeds is not None and arguments["seed"] is not None:
        raise OfflineRLError("--seed makes one run and --seeds several. Give only one of them.")
    if seeds is not None and (not seeds or len(set(seeds)) < len(seeds) or min(seeds) < 0):
        raise OfflineRLError("--seeds takes different numbers of 0 or more, such as 0,1,2.")
    if Replicas.from_environment().size > 1:
        raise OfflineRLError("torchrun shares one run among processes, so it cannot take --seeds or --sweep.")
    if is_run(out):
        raise OfflineRLError(f"{out} is a single run, and cannot hold several. Choose another --out.")
    if arguments["resume"] and arguments["overwrite"]:
        raise OfflineRLError("--resume keeps the runs and --overwrite replaces them. Give only one.")
    if not (arguments["resume"] or arguments["overwrite"]):
        files.refuse_existing(out, "Use --resume to continue it or --overwrite to replace it")


def seed_jobs(group: RunGroup, seeds: Sequence[int], arguments: dict[str, Any], named: Sequence[Any]) -> list[Job]:
    """When the group resumes, a seed that has not begun follows one that has. The user has `named` that Python."""
    for_new = arguments
    if arguments["resume"] and group.runs and not all(is_run(group.folder(seed)) for seed in seeds):
        (first := group.runs[0]).check_trust(named_by_user=named)
        init = first.settings.get("init", "").removesuffix(f"/{first.path.name}")  # a member stands for its group
        for_new = as_begun(first.settings | {"init": init or None, "seed": None}, first.options, arguments, named)
    jobs = []
    for seed in seeds:
        own = arguments if is_run(group.folder(seed)) else for_new
        own = own | {"seed": seed, "out": group.folder(seed)}
        if own["init"] and seed in (starts := RunGroup(own["init"])).seeds:
            own |= {"init": starts.folder(seed), "trust": own["trust"] or starts.trust}
        jobs.append(Job(f"seed {seed}", own))
    return jobs


def check_jobs(jobs: Sequence[Job], where: Placement) -> Trainer:
    """Runs that differ only in their seed share their mistakes, so one that has begun and one that has not will do."""
    for job in {is_run(job.folder): job for job in jobs}.values():
        trainer = where.check(job)
    return trainer


def as_begun(
    saved: Mapping[str, Any], options: Mapping[str, Any], arguments: dict[str, Any], named: Sequence[Any]
) -> dict[str, Any]:
    """With what a resuming call leaves out, for a run that has no folder of its own to take it from."""
    if arguments["init"] is None and saved.get("init"):  # stored names must not make that run trusted
        for start in RunGroup(saved["init"], arguments["trust"]).runs or [Run(saved["init"], arguments["trust"])]:
            start.check_trust(trust.model_names(start.options), named)
    is_chosen = arguments["device"] != "auto" or saved.get("device", "auto") == "auto"
    return (
        arguments
        | left_out(arguments, saved, "env", "task", "workers", "init", "recipe", "hold_out", "seed")
        | {name: arguments[name] or saved.get(name, False) for name in ("compile", "tensorboard")}
        | {
            "env_args": saved.get("env_args", {}) | dict(arguments["env_args"] or {}),
            "demos": next(readings(arguments["demos"], saved)),
            "device": arguments["device"] if is_chosen else device_as_before(saved["device"], ALONE),
            "options": dotted(options) | arguments["options"],
        }
    )


def left_out(arguments: Mapping[str, Any], saved: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: saved.get(name) for name in names if arguments[name] is None}


def named_by_user(arguments: Mapping[str, Any]) -> list[Any]:
    return [arguments["algorithm"], arguments["env"], *arguments["options"].values()]
