"""`improve`: hold episodes out, train the candidates on the rest, judge them, and keep one as an ordinary run."""

import json
import logging
import os
import shutil
from pathlib import Path
from typing import Any

from offline_rl.core import files, imports, private, spaces
from offline_rl.core.errors import DataError, OfflineRLError, suggests_keywords
from offline_rl.core.names import Names
from offline_rl.core.progress import rounded
from offline_rl.core.seeding import derive_seed
from offline_rl.data.dataset import Dataset
from offline_rl.data.demos.gathering import Demos, pools, unbroken
from offline_rl.data.demos.tasks import split_keeping_tasks
from offline_rl.data.loading import Sources
from offline_rl.estimation.estimate import Unsupported, withheld
from offline_rl.estimation.judge import Judge
from offline_rl.improving import verdict
from offline_rl.improving.candidates import Candidate, contest_for, in_pieces
from offline_rl.improving.evidence import evidence
from offline_rl.readers.demonstrations import Demonstrations
from offline_rl.runs.run import IMPROVEMENT, Run
from offline_rl.runs.writer import is_ours, move_in, replace_run
from offline_rl.training.entry import train
from offline_rl.world.process import reusing_processes

log = logging.getLogger(__name__)

_CANDIDATES, _SETTINGS = "candidates", "improve.json"
_FEWEST_TO_JUDGE, _FQE_UPDATES = 10, 2000


@suggests_keywords
def improve(
    demos: Sources,
    out: str | os.PathLike[str],
    *,
    gamma: float | None = None,
    seed: int | None = None,
    device: str = "auto",
    resume: bool = False,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Train several policies on logs, and keep the best one that held-out episodes show to be better than the logs.

    No environment is used. If no candidate is shown to be better, the result is a behaviour clone of the logs.

    Args:
        demos: Logs with rewards: a path, a `Dataset` or a stream, or a list of them. Use `stream` to give reading
            options.
        out: The run folder to write, which `load_policy`, `evaluate` and `export` take.
        gamma: The discount factor. The default is 0.99, or with `resume` the value that the run began with.
        seed: The seed of everything random. The default is 0, or with `resume` the value that the run began with.
        device: Where to train: `"auto"`, `"cpu"` or `"cuda"`.
        resume: Whether to continue an interrupted call from its last checkpoint.
        overwrite: Whether to replace an earlier result in `out`. Its policy stays until the new one is ready.

    Returns:
        The dict that `offline-rl improve --json` prints. `verdict` is `"better"` or `"not shown"`, and `chosen` names
        the candidate in `out`. `gain` is its estimated discounted return minus that of the logs, `logged_value`, and
        `gain_interval` is the 95% interval of the gain. `candidates` has the same figures for every candidate. If no
        gain is shown, `needs` says what further data would help.

    Example:
        ```python
        offline_rl.record("FrozenLake-v1", "random", episodes=40, out="logs.parquet")
        result = offline_rl.improve("logs.parquet", out="run")
        print(result["verdict"], result["needs"])
        ```
    """
    imports.refuse_while_importing("improve")
    files.refuse_uri(out)
    if not 0 <= (gamma or 0) <= 1 or (seed or 0) < 0:
        raise OfflineRLError("--gamma must lie within 0 and 1, and --seed be at least 0.")
    folder = Path(out).expanduser().resolve()
    _check_out(folder, resume, overwrite)
    read = Demonstrations.read(demos, None, None, [], Names(), needs_rewards=True, removes_spikes=True)
    logs = _checked(read.data)
    with files.sole_writer(folder):
        _check_out(folder, resume, overwrite)
        settings = _settings(folder, {"gamma": gamma, "seed": seed, "logs": read.digest}, resume)
        if not settings.get("is_finished"):
            source = {"demos_reading": private.without_secrets(read.reading), "demos_steps": logs.steps}
            found = _contest(logs, folder / _CANDIDATES, settings["gamma"], settings["seed"], device)
            stored = json.dumps(found | private.without_paths(source), default=str).encode()
            replace_run(folder, folder / _CANDIDATES / found["chosen"], {IMPROVEMENT: stored})
            files.write_whole(folder / _CANDIDATES / _SETTINGS, json.dumps(settings | {"is_finished": True}).encode())
    result = Run(folder).improvement
    return {"run": os.fspath(out)} | {key: result[key] for key in result if not key.startswith(("demos_", "evidence"))}


def _checked(found: Demos) -> Dataset:
    if "rewards" not in found:
        raise DataError("improve needs rewards. Name them with --map rewards=COLUMN, or give a formula with --reward.")
    if spaces.has_pictures(found.observation_space):
        raise DataError(
            "improve cannot judge policies that see pictures. Choose other columns with --map obs=..., or clone the "
            "logs with `train flow`."
        )
    return found if isinstance(found, Dataset) else Dataset.concatenate(list(pools(found, whole_episodes=True)))


def _contest(logs: Dataset, folder: Path, gamma: float, seed: int, device: str) -> dict[str, Any]:
    logs = in_pieces(unbroken(logs), gamma)
    contest, seen, held_out = contest_for(logs, gamma), logs, None
    if logs.episodes >= _FEWEST_TO_JUDGE:
        seen, held_out = split_keeping_tasks(logs, contest.held_out, derive_seed(seed, "held out"))
    if held_out:
        log.info("Training on %d episodes, and judging on %d others.", seen.episodes, held_out.episodes)
    candidates = contest.candidates if held_out else contest.candidates[:1]
    runs: dict[str, Run] = {}
    with reusing_processes():
        for number, each in enumerate(candidates, 1):
            log.info("Training %s, candidate %d of %d.", each.name, number, len(candidates))
            options = (
                each.options | {"report_interval": max(each.steps // 4, 1)} | _window_of(runs.get(each.init or ""))
            )
            arguments: dict[str, Any] = {"demos": seen, "steps": each.steps, "seed": seed, "device": device}
            start = {"init": runs[each.init]} if each.init else {}
            out = folder / each.name
            runs[each.name] = train(each.algorithm, out=out, options=options, resume=out.exists(), **arguments, **start)

    judge = Judge(held_out, gamma, _FQE_UPDATES, derive_seed(seed, "judge"), len(candidates)) if held_out else None
    entries = [_judged(each, runs[each.name], judge, contest.estimators) for each in candidates]
    shown = verdict.choose(entries)
    chosen = shown or entries[0]
    simulator = judge.simulator if judge and "world" in contest.estimators else None
    try:
        seen_in_model = evidence(simulator, runs[chosen["name"]].load_model()) if simulator else None
    except Unsupported:
        seen_in_model = None
    return {
        "verdict": "better" if shown else "not shown",
        "chosen": chosen["name"],
        "gain": chosen["gain"],
        "gain_interval": chosen["gain_interval"],
        "logged_value": judge.logged.value if judge and judge.logged else None,
        "gamma": gamma,
        "episodes": logs.episodes,
        "held_out_episodes": held_out.episodes if held_out else 0,
        "candidates": entries,
        "needs": [] if shown else verdict.needs(entries, logs, simulator.process if simulator else None),
        "evidence": seen_in_model,
    }


def _window_of(run: Run | None) -> dict[str, Any]:
    """So that it is chosen, and the process is fitted, only once."""
    return {key: run.options[key] for key in ("window", "window_has_actions")} if run else {}


def _judged(candidate: Candidate, run: Run, judge: Judge | None, estimators: tuple[str, ...]) -> dict[str, Any]:
    name, found = None, withheld(f"It takes {_FEWEST_TO_JUDGE} episodes to hold some out.")
    if judge:
        log.info("Judging %s.", candidate.name)
        estimates = judge(run.load_model(), estimators, strict=False)["estimates"]
        name = next((name for name in estimates if estimates[name]["value"] is not None), estimators[-1])
        found = estimates[name]
    if interval := found["gain_interval"]:
        log.info("It gains %s, from %s to %s.", *map(rounded, (found["gain"], *interval)))
    entry = {"name": candidate.name, "algorithm": candidate.algorithm, "estimator": name, "value": found["value"]}
    return entry | {"gain": found["gain"], "gain_interval": interval, "reason": found["reason"]}


def _check_out(folder: Path, resume: bool, overwrite: bool) -> None:
    if resume and overwrite:
        raise OfflineRLError("--resume keeps the work so far and --overwrite replaces it. Give only one.")
    work = folder / _CANDIDATES
    is_begun = (work / _SETTINGS).exists() or (work.is_dir() and not any(work.glob("[!.]*")))
    if not (resume or overwrite):
        files.refuse_existing(folder, "Use --resume to continue it or --overwrite to replace it")
    elif not is_begun and (work.exists() or not is_ours(folder) or (resume and any(folder.iterdir()))):
        files.refuse_existing(folder, "improve did not make it, so it is left alone. Choose another --out")


def _settings(folder: Path, given: dict[str, Any], resume: bool) -> dict[str, Any]:
    """Those that the work began with, if it goes on. An earlier result stays until there is a new one."""
    path, given = folder / _CANDIDATES / _SETTINGS, {key: value for key, value in given.items() if value is not None}
    if resume and path.exists():
        move_in(folder)
        saved = json.loads(path.read_bytes())
        for key in (key for key in given if given[key] != saved[key]):
            what = "other logs" if key == "logs" else f"--{key} {saved[key]}"
            raise OfflineRLError(f"{folder} was begun with {what}. Give the same, or start anew with --overwrite.")
        return saved
    for old in path.parent.glob("*/"):
        shutil.rmtree(old)
    path.parent.mkdir(parents=True, exist_ok=True)
    files.write_whole(path, json.dumps(settings := {"gamma": 0.99, "seed": 0} | given).encode())
    return settings
