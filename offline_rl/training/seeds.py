"""One run per seed, side by side as far as the cores allow."""

import functools
import logging
import warnings
from collections.abc import Callable
from typing import Any

from offline_rl.algorithms import ALGORITHMS, trainable_named
from offline_rl.core import files
from offline_rl.core.errors import OfflineRLError, OfflineRLWarning, located, warn
from offline_rl.core.options import dotted
from offline_rl.core.progress import is_watched, show_row
from offline_rl.learning.replicas import Replicas
from offline_rl.readers.demonstrations import readings
from offline_rl.runs.group import RunGroup
from offline_rl.runs.run import Run, is_run
from offline_rl.training.hardware import usable_cores
from offline_rl.training.trainer import Trainer
from offline_rl.workers.pool import WorkerPool

log = logging.getLogger(__name__)


def train_seeds(train_one: Callable[[dict[str, Any]], Run], seeds: list[int], arguments: dict[str, Any]) -> RunGroup:
    group = RunGroup(arguments["out"], arguments["trust"])
    _check(group, seeds, arguments)
    if arguments["resume"] and group.runs and not all(is_run(group.folder(seed)) for seed in seeds):
        arguments = arguments | _as_begun(group.runs[0], arguments)
    starts = RunGroup(arguments["init"] or group.path)
    arguments["trust"] |= starts.trust
    jobs: list[dict[str, Any]] = [
        arguments
        | {"seed": seed, "out": group.folder(seed)}
        | ({"init": starts.folder(seed)} if arguments["init"] and seed in starts.seeds else {})
        for seed in seeds
    ]
    with warnings.catch_warnings(action="ignore"):
        Trainer(**jobs[0])  # a mistake is found before anything is written
    for seed in seeds:
        group.folder(seed).mkdir(parents=True, exist_ok=True)  # so that --resume knows of those that never began

    kind, workers = trainable_named(arguments["algorithm"]), arguments["workers"]
    cores_each = 1 if arguments["ray"] else max(kind.source.usual_workers if workers is None else workers, 1)
    if (at_once := min(len(seeds), usable_cores() // cores_each)) > 1:
        _side_by_side(jobs, at_once)
    else:
        for job in jobs:
            log.info("Seed %d.", job["seed"])
            train_one(job)
    return group


def _check(group: RunGroup, seeds: list[int], arguments: dict[str, Any]) -> None:
    files.refuse_uri(arguments["out"])
    if arguments["seed"] is not None:
        raise OfflineRLError("--seed makes one run and --seeds several. Give only one of them.")
    if not seeds or len(set(seeds)) < len(seeds) or min(seeds) < 0:
        raise OfflineRLError("--seeds takes different numbers of 0 or more, such as 0,1,2.")
    if Replicas.from_environment().size > 1:
        raise OfflineRLError("torchrun shares one run among processes, so it cannot take --seeds. Start one for each.")
    if is_run(group.path):
        raise OfflineRLError(f"{group.path} is a single run, and cannot hold a group of seeds. Choose another --out.")
    if not (arguments["resume"] or arguments["overwrite"]):
        files.refuse_existing(group.path, "Use --resume to continue it or --overwrite to replace it")
    if arguments["overwrite"] and (others := sorted(set(group.seeds) - set(seeds))):
        raise OfflineRLError(f"{group.path} also holds the seeds {others}, which would mix with the new. Remove them.")


def _as_begun(first: Run, arguments: dict[str, Any]) -> dict[str, Any]:
    """What a resuming call leaves out, for the seeds that have no folder of their own to take it from."""
    saved = first.settings
    first.check_trust(named_by_user=[arguments["algorithm"], arguments["env"], *arguments["options"].values()])
    demos = next(readings(None, saved)) if arguments["demos"] is None else arguments["demos"]
    init = saved.get("init", "").removesuffix(f"/{first.path.name}") or None  # a group's member stands for the group
    left_out = {"env": saved.get("env"), "workers": saved["workers"], "init": init, "recipe": saved.get("recipe")}
    options = dotted(first.options) | arguments["options"]
    return {key: value for key, value in left_out.items() if arguments[key] is None} | {
        "env_args": saved.get("env_args", {}) | dict(arguments["env_args"] or {}),
        "demos": demos,
        "options": options,
    }


def _side_by_side(jobs: list[dict[str, Any]], at_once: int) -> None:
    name, progress = jobs[0]["algorithm"], jobs[0]["progress"]
    is_shown = log.isEnabledFor(logging.INFO) or (progress is None and is_watched())
    factory = functools.partial(_Runner, {name: ALGORITHMS[name]} if name in ALGORITHMS else {}, is_shown)
    names = [name, jobs[0]["env"], *(x for x in jobs[0]["options"].values() if isinstance(x, str))]
    waiting, failures = [job | {"progress": None} for job in reversed(jobs)], []
    with WorkerPool(factory, at_once, names) as pool:
        for worker in range(at_once):
            pool.submit(worker, "train", waiting.pop())
        for _ in jobs:
            worker, (said, failure) = pool.next_result()
            if waiting:
                pool.submit(worker, "train", waiting.pop())
            for message in said:
                warn(message)
            failures += [failure] * bool(failure)
            if progress:
                progress(jobs[0]["steps"])
    if failures:
        raise OfflineRLError(" ".join(failures))


class _Runner:
    def __init__(self, registered: dict[str, Any], is_shown: bool, number: int) -> None:
        ALGORITHMS.update(registered)
        self.is_shown = is_shown

    def train(self, job: dict[str, Any]) -> tuple[list[str], str | None]:
        """The warnings, and any failure. One seed's failure does not stop the others."""
        failure = None
        with warnings.catch_warnings(record=True, category=OfflineRLWarning, action="always") as said:
            try:
                for row in Trainer(**job):
                    if self.is_shown:
                        show_row(row, f"seed {job['seed']}   ")
            except Exception as error:
                failure = f"Seed {job['seed']}: {error if isinstance(error, OfflineRLError) else located(error)}"
        return [str(each.message) for each in said or () if each.category is OfflineRLWarning], failure

    def close(self) -> None:
        pass
