"""One run, or group of seeds, for each combination of some options' values."""

import dataclasses
import json
import logging
import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from offline_rl.core import files, private
from offline_rl.core.addresses import without_credentials
from offline_rl.core.errors import OfflineRLError, located, warn
from offline_rl.core.options import dotted
from offline_rl.models.model import build_model
from offline_rl.runs.group import RunGroup
from offline_rl.runs.run import RANKING, Run, is_run
from offline_rl.runs.sweep import FORMAT_VERSION, SWEEP, Sweep, check_size, combinations, is_sweep, written
from offline_rl.runs.writer import config_text, remove_run, replace_run
from offline_rl.training.held_out import episode_ids
from offline_rl.training.ranking import Scoring, has_simulator, obstacle, ranked
from offline_rl.training.request import options_by_name
from offline_rl.training.resuming import cluster_to_use
from offline_rl.training.seeds import as_begun, check_jobs, check_several, left_out, named_by_user, seed_jobs
from offline_rl.training.side_by_side import Job, Placement, train_all
from offline_rl.training.trainer import Trainer
from offline_rl.workers.on_ray import stored_address

log = logging.getLogger(__name__)

_SUCCESSOR = ".successor"
"""Holds the sweep that is to replace the one around it, until it has ended."""
_HELD_OUT, _GAMMA = 0.2, 0.99
Values = dict[str, list[Any]]
Jobs = dict[str, list[Job]]
"""By combination, one for each seed."""


def train_sweep(sweep: Mapping[str, Any] | None, seeds: list[int] | None, arguments: dict[str, Any]) -> Sweep:
    """Without `sweep`, it resumes the one in `out` as it is."""
    check_several(seeds, arguments)
    out, values = Path(arguments["out"]).expanduser(), {} if sweep is None else _values(sweep, seeds)
    if not is_sweep(out):
        files.refuse_existing(out, "It is not a sweep, so --resume and --overwrite leave it alone. Remove it")
    if arguments["overwrite"] and arguments["init"] and Path(arguments["init"]).resolve().is_relative_to(out.resolve()):
        raise OfflineRLError("--init names a run of the sweep in --out, which would be lost. Choose another --out.")
    replaces = is_sweep(out) and (arguments["overwrite"] or is_sweep(out / _SUCCESSOR))
    folder = out / _SUCCESSOR if replaces else out
    begun = Sweep(folder, arguments["trust"]) if arguments["resume"] and is_sweep(folder) else None
    named = [*named_by_user(arguments), *(value for own in values.values() for value in own)]
    if begun:
        begun.check_trust(named)
        values, seeds = _extended(begun, values, seeds, arguments)
    elif arguments["env"] is None and arguments["hold_out"] is None:
        arguments = arguments | {"hold_out": _HELD_OUT}
    saved = begun.settings if begun else {}
    cluster = cluster_to_use(arguments["ray"], saved, folder / SWEEP, arguments["trust"])
    where = Placement.of(arguments | left_out(arguments, saved, "workers"), cluster)
    jobs = _jobs(folder, values, seeds, arguments, begun, named)
    settings, scoring, terms = _check(jobs, where)
    settings |= {"seeds": seeds, "ray": stored_address(cluster)}
    settings |= _as_given(arguments, saved)
    description = _description(values, (begun.options if begun else {}) | arguments["options"], settings)

    with files.sole_writer(out), warnings.catch_warnings():
        if terms["gamma"] is not None:  # the ranking uses it
            warnings.filterwarnings("ignore", ".*The option 'fqe_updates' has no effect")
        if arguments["overwrite"] and replaces:
            files.remove(folder)
        private.remember("configs", description)
        files.write_whole(folder / SWEEP, description)
        if replaces:
            log.info("The sweep in %s stays until the new one, in its folder %s, has ended.", out, _SUCCESSOR)
        _train(folder, jobs, where, scoring, terms, _still_valid(begun, scoring, arguments["steps"]))
        if all(job.failure for own in jobs.values() for job in own):
            if replaces and not Sweep(folder).runs:
                files.remove(folder)
            first = next(iter(jobs.values()))[0]
            raise OfflineRLError(f"Every run of the sweep failed. {first.name}: {first.failure}")
        if replaces:
            _take_the_place(Sweep(folder), Sweep(out))
    return Sweep(out, arguments["trust"])


def _values(sweep: Mapping[str, Any], seeds: Sequence[int] | None) -> Values:
    """As lists of plain values, by dotted keys."""
    if not (isinstance(sweep, Mapping) and (given := dotted(sweep))):
        raise OfflineRLError('sweep takes the values to try for each option, such as {"lr": [0.001, 0.01]}.')
    for key, own in given.items():
        if isinstance(own, str) or not isinstance(own, Collection) or not len(own):
            raise OfflineRLError(f"The sweep needs a list of values for '{key}', and not {own!r}.")
        if key in ("seed", "seeds"):
            raise OfflineRLError("The seed is no option. Give several with --seeds 0,1,2.")
    check_size(given, seeds)
    values: Values = {}
    for key, own in given.items():
        plain = (x.tolist() if isinstance(x, np.ndarray | np.generic) else x for x in own)
        values[key] = [x if isinstance(x, Mapping) else options_by_name({key: x})[key] for x in plain]
        if repeated := [x for place, x in enumerate(values[key]) if x in values[key][:place]]:
            raise OfflineRLError(f"--sweep {key} has the value {written(repeated[0])} twice. Give each once.")
    return values


def _extended(
    begun: Sweep, values: Values, seeds: list[int] | None, arguments: dict[str, Any]
) -> tuple[Values, list[int] | None]:
    """The values and the seeds that a sweep had, and any further ones."""
    saved = begun.settings
    if further := [key for key in values if key not in begun.values]:
        raise OfflineRLError(
            f"{begun.path} sweeps {', '.join(begun.values)}. It can take further values of those, but not the further "
            f"option '{further[0]}'. Start a new sweep in another --out."
        )
    if (seeds and "seeds" not in saved) or (arguments["seed"] is not None and "seeds" in saved):
        was = "with" if "seeds" in saved else "without"
        raise OfflineRLError(f"{begun.path} was begun {was} --seeds. Leave that as it was, or choose another --out.")
    if arguments["steps"] < saved["steps"]:
        runs = (run for each in begun.runs for run in RunGroup(each).runs or [Run(each)])
        if (made := max((x for run in runs for x in run.checkpoints()), default=0)) > arguments["steps"]:
            raise OfflineRLError(
                f"A run of {begun.path} has made {made:,} steps, and shorter ones could not compare with it. "
                f"Give --steps {min(made, saved['steps'])} or more."
            )
    values = {key: [*own, *(x for x in values.get(key, ()) if x not in own)] for key, own in begun.values.items()}
    return values, sorted({*saved["seeds"], *(seeds or ())}) if "seeds" in saved else None


def _jobs(
    folder: Path,
    values: Values,
    seeds: list[int] | None,
    arguments: dict[str, Any],
    begun: Sweep | None,
    named: list[Any],
) -> Jobs:
    for key in values:
        for other in (*arguments["options"], *(x for x in values if x != key)):
            if f"{key}.".startswith(f"{other}.") or other.startswith(f"{key}."):
                raise OfflineRLError(f"The option '{key}' is swept, and '{other}' sets it too. Give it in one place.")
    every, jobs = combinations(values, seeds), {}
    has_begun = {name: bool(begun) and (is_run(folder / name) or bool(RunGroup(folder / name).runs)) for name in every}
    is_needed = begun and not all(has_begun.values())
    for_new = as_begun(begun.settings, begun.options, arguments, named) if begun and is_needed else arguments
    for name, swept in every.items():
        own, options = arguments if has_begun[name] else for_new, dotted(swept)
        if has_begun[name]:  # names in the sweep's file must not make those in the run's trusted
            options = {key: x for key, x in options.items() if not (isinstance(x, str) and ":" in x)}
        own = own | {"out": folder / name, "options": own["options"] | options}
        if seeds is None:
            jobs[name] = [Job(name, own | left_out(own, begun.settings if begun else {}, "seed"), swept)]
        else:
            of_seeds = seed_jobs(RunGroup(folder / name, own["trust"]), seeds, own, named)
            jobs[name] = [Job(f"{name}/{job.folder.name}", job.arguments, swept) for job in of_seeds]
    return jobs


def _check(jobs: Jobs, where: Placement) -> tuple[dict[str, Any], Scoring, dict[str, Any]]:
    """Plan every combination. Gives the settings that they share, how to judge them, and what to say of that."""
    configs, held_out, reasons = [], set(), set()
    for own in jobs.values():
        try:
            trainer = check_jobs(own, where)
            _check_model(trainer, own[0].swept)
        except OfflineRLError as error:
            options = " and ".join(
                f"{key}={written(private.without_secrets(x, key))}" for key, x in own[0].swept.items()
            )
            raise type(error)(f"With {options}: {error}") from None
        configs.append(trainer.plan.config)
        held_out.add(() if trainer.held_out is None else tuple(episode_ids(trainer.held_out)))
        reasons.add(obstacle(trainer.plan, trainer.held_out))
    if len(held_out) > 1:
        raise OfflineRLError(
            "The combinations would hold out different episodes, since some see as copies what others do not. Divide "
            "the logs with `offline-rl split`, sweep with --hold-out 0, and rank the runs with `offline-rl ope`."
        )
    for reason in filter(None, reasons):
        warn(f"The runs will have no rank. {reason}")
    gammas = {getattr(config, "gamma", _GAMMA) for config in configs}
    scoring = Scoring(
        episodes=max(config.evaluation_duration for config in configs),
        gamma=gammas.pop() if len(gammas) == 1 else _GAMMA,
        fqe_updates=max(config.fqe_updates for config in configs),
    )
    terms: dict[str, Any] = {"episodes": len(held_out.pop()), "gamma": scoring.gamma}
    if has_simulator(trainer.plan):
        terms = {"episodes": scoring.episodes, "gamma": None}
    shared = ("algorithm", "env", "env_args", "task", "demos_reading", "hold_out", "workers", "compile")
    return {name: trainer.settings.get(name) for name in shared}, scoring, terms


def _check_model(trainer: Trainer, swept: Collection[str]) -> None:
    """Some mistakes in a model's options show only when it is built."""
    if any(key.partition(".")[0] == "model" for key in swept):
        try:
            with warnings.catch_warnings(action="ignore"):
                build_model(*trainer.plan.spaces, trainer.plan.config.model, trainer.plan.names)
        except Exception as error:
            raise OfflineRLError(str(error) if isinstance(error, OfflineRLError) else located(error)) from None


def _as_given(arguments: dict[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that, where the user leaves them out, may be chosen differently for each run."""
    given = {name: arguments[name] for name in ("steps", "seed", "recipe", "tensorboard")}
    given |= {"init": arguments["init"] and str(Path(arguments["init"]).expanduser())}
    given |= {"device": None if arguments["device"] == "auto" else arguments["device"]}
    return {name: value or saved.get(name) for name, value in given.items()}


def _description(values: Values, options: dict[str, Any], settings: dict[str, Any]) -> bytes:
    """The text of sweep.toml. Like a run's config, it holds no secret and no path of this machine."""

    def public(key: str, value: Any) -> Any:
        return private.without_paths(without_credentials(value)) if key == "imitation.examples" else value

    tables = {
        "format_version": FORMAT_VERSION,
        "sweep": {key: [public(key, value) for value in own] for key, own in values.items()},
        "options": {key: public(key, value) for key, value in options.items()},
    }
    return config_text({name: value for name, value in settings.items() if value is not None}, tables).encode()


def _still_valid(begun: Sweep | None, scoring: Scoring, steps: int) -> dict[str, Any]:
    """By job, the results of the runs that have ended and were judged on the same terms."""
    stored = begun.stored_ranking() if begun else {}
    results = stored.get("results", {}) if stored.get("scoring") == dataclasses.asdict(scoring) else {}
    return {name: result for name, result in results.items() if result["steps"] >= steps}


def _train(
    folder: Path, jobs: Jobs, where: Placement, scoring: Scoring, terms: dict[str, Any], known: dict[str, Any]
) -> None:
    """The ranking is written anew as each run ends."""
    every = [job for own in jobs.values() for job in own]
    for job in every:
        if job.name in known and is_run(job.folder) and Run(job.folder).steps_of("last") == known[job.name]["steps"]:
            job.result = known[job.name]

    def write_ranking() -> None:
        def result_of(job: Job) -> dict[str, Any]:
            return job.result or {
                "reason": f"It failed: {_public(job.failure)}" if job.failure else "It has not ended."
            }

        measure, entries = ranked({name: list(map(result_of, own)) for name, own in jobs.items()})
        ranking = {"ranked_by": measure, **terms, "runs": entries, "scoring": dataclasses.asdict(scoring)}
        ranking["results"] = {job.name: job.result for job in every if job.result}
        files.write_whole(folder / RANKING, json.dumps(ranking, indent=1).encode())

    write_ranking()
    for job in train_all([job for job in every if not job.result], where, scoring):
        if job.failure:
            warn(f"{job.name} failed. {job.failure}")
        write_ranking()


def _public(message: str) -> str:
    """Without secrets and this machine's folders. The warning has all of it."""
    return private.without_secrets(re.sub(r"(?<![\w:/])/(?:[^/\s]+/)+", "", message))


def _take_the_place(new: Sweep, old: Sweep) -> None:
    """Files that are no run's stay. Until the new sweep's file goes, resuming does this again."""
    for name in old.combinations:
        for folder in (*map((group := RunGroup(old.path / name)).folder, group.seeds), group.path):
            remove_run(folder)
    for each in new.runs:
        for run in each.runs if isinstance(each, RunGroup) else [each]:
            (place := old.path / run.path.relative_to(new.path)).mkdir(parents=True, exist_ok=True)
            replace_run(place, run.path, {})
    for name in (RANKING, SWEEP):
        files.write_whole(old.path / name, (new.path / name).read_bytes())
    (new.path / SWEEP).unlink()
    files.remove(new.path)
