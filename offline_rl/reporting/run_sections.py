"""Sections about runs: one for each environment, in which runs that differ only in their seed form a group."""

import itertools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np

from offline_rl.acting.evaluation import difference_interval, mean_interval
from offline_rl.core import private
from offline_rl.core.errors import OfflineRLError
from offline_rl.core.options import dotted
from offline_rl.core.tasks import tasks_of
from offline_rl.data.loading import Source
from offline_rl.reporting import charts
from offline_rl.reporting.improvement_section import improvement_section
from offline_rl.reporting.policy_sections import policy_section
from offline_rl.reporting.sections import Gallery, Picture, Section, Table, short_names, shown
from offline_rl.runs.run import OF_TASKS, Run
from offline_rl.runs.sweep import Sweep, is_sweep, written

_LEARNING = {
    "evaluation/return_mean": "Evaluated return",
    "evaluation/success_rate": "Success rate",
    "fqe": "Value estimated from the logs",
    "episode_reward_mean": "Return while training",
    "imitation_weight": "Imitation weight",
}
_MOST_POLICIES, _MOST_IN_A_LABEL = 4, 3
_RETURNS = ("evaluation/return_mean", "episode_reward_mean")


class _Group:
    def __init__(self, runs: list[Run], colour: str, names: dict[str, str]) -> None:
        self.runs, self.colour, self.metrics = runs, colour, [run.metrics() for run in runs]
        self.names = [names[str(run.path)] for run in runs]
        folders = {str(Path(name).parent) for name in self.names if re.fullmatch(r"seed-\d+", Path(name).name)}
        is_one_folder = len(runs) > 1 and len(folders) == 1 and folders != {"."}
        self.label = folders.pop() if is_one_folder else ", ".join(self.names)
        self.demos_return = runs[0].settings.get("demos_return_mean")

    def curve(self, key: str) -> charts.Curve | None:
        seeds = [[(row["steps"], row[key]) for row in rows if row.get(key) is not None] for rows in self.metrics]
        level = self.demos_return if key in _RETURNS else None
        return charts.Curve(self.colour, [np.array(x, float) for x in seeds if x], level) if any(seeds) else None


def run_sections(paths: Sequence[Path], datasets: Sequence[Source]) -> list[Section]:
    names = short_names(paths)
    by_env: dict[str, dict[str, list[Run]]] = {}
    sweeps = [Sweep(folder) for folder in dict.fromkeys(map(_above, paths)) if is_sweep(folder)]
    entries = {Path(each["run"]): each for sweep in sweeps for each in sweep.ranking["runs"]}
    places = {folder: place for place, folder in enumerate(entries)}
    for run in map(Run, sorted(paths, key=lambda path: places.get(_combination(path), len(places)))):
        if not run.metrics():
            raise OfflineRLError(f"{run.path} has no metrics yet. Let the run go on for longer.")
        env = run.settings.get("env") or run.settings.get("demos_env_id") or "Runs without an environment"
        recipe = _choices(run) | {"demos": run.settings.get("demos_digest")}  # the same data may lie anywhere
        recipe["init"] = re.sub(r"(^<withheld \w+>)?/seed-\d+$", "", run.settings.get("init", ""))
        by_env.setdefault(env, {}).setdefault(json.dumps(recipe, sort_keys=True, default=str), []).append(run)
    sections = []
    for env, alike in by_env.items():
        groups = [_Group(runs, colour, names) for runs, colour in zip(alike.values(), _colours(len(alike)))]
        _label(groups, entries)
        sections.append(_section(env, groups, [table for x in sweeps if (table := _ranking(x, groups))]))
    firsts = (runs[0] for groups in by_env.values() for runs in groups.values())
    policies = (policy_section(run, names[str(run.path)], datasets) for run in firsts)
    verdicts = (improvement_section(Run(path), names[str(path)], datasets) for path in paths)
    return [*filter(None, verdicts), *sections, *itertools.islice(filter(None, policies), _MOST_POLICIES)]


def _combination(run: Path) -> Path:
    """The folder that a sweep would know a run by."""
    run = run.resolve()
    return run.parent if re.fullmatch(r"seed-\d+", run.name) else run


def _above(run: Path) -> Path:
    return _combination(run).parent


def _colours(count: int) -> Sequence[str]:
    """No two groups share one, however many there are."""
    if count <= len(charts.COLOURS):
        return charts.COLOURS
    return list(map(matplotlib.colors.to_hex, matplotlib.colormaps["turbo"](np.linspace(0.03, 0.97, count))))


def _label(groups: list[_Group], entries: dict[Path, dict[str, Any]]) -> None:
    """A sweep's groups go by their swept options. Others get those that differ after their name, if they are few."""
    choices = [_choices(group.runs[0]) for group in groups]
    differing = _differing(choices)
    swept = [entries.get(_combination(group.runs[0].path), {}).get("options") for group in groups]
    labels = [_assignments(options) if options else "" for options in swept]
    for group, label, own in zip(groups, labels, choices):
        if label and labels.count(label) == 1:
            group.label = label
        elif not label and 0 < len(differing) <= _MOST_IN_A_LABEL:
            group.label += f" ({_assignments({key: own.get(key) for key in differing})})"


def _assignments(options: dict[str, Any]) -> str:
    return ", ".join(f"{key}={_swept(key, value)}" for key, value in options.items())


def _swept(key: str, value: Any) -> str:
    return written(private.without_paths(private.without_secrets(value, key)))


def _ranking(sweep: Sweep, groups: list[_Group]) -> Table | None:
    if not any(_above(run.path) == sweep.path for group in groups for run in group.runs):
        return None
    ranking = sweep.ranking
    rows = [
        [each["rank"], _assignments(each["options"]), each["score"], _span(each["interval"]), each["reason"]]
        for each in ranking["runs"]
    ]
    header = ["Rank", "Options", ranking["ranked_by"] or "Score", "95% interval", "Why it has no rank"]
    width = len(header) - (not any(row[-1] for row in rows))
    return Table(header[:width], [row[:width] for row in rows], f"The ranking of {sweep.path.name}")


def _choices(run: Run) -> dict[str, Any]:
    """All that the user chose, but for the seed."""
    chosen = ("algorithm", "steps", "env_args", "task", "demos", "hold_out", "init", "workers")
    settings = {name: run.settings.get(name) for name in chosen}
    return private.without_paths(private.without_secrets(settings | dotted(run.options)))


def _section(env: str, groups: list[_Group], rankings: list[Table]) -> Section:
    every = {key for group in groups for rows in group.metrics for row in rows for key in row}
    keys = sorted(key for key in every if not key.startswith(OF_TASKS))
    losses = {key: key for key in keys if "loss" in key and key != "clone_loss"}  # that one is a single point
    note = "Lines are means over seeds, and bands span them." * any(len(group.runs) > 1 for group in groups)
    galleries = [
        Gallery("Learning", _pictures(groups, _LEARNING), note),
        Gallery("Losses", _pictures(groups, losses), note),
    ]
    header = ["Run", "Algorithm", "Seed", "Steps", "Best step", "Best return", "Last return", "Demo return", "Seconds"]
    summary = Table(
        header, [_summary(*each) for group in groups for each in zip(group.runs, group.names, group.metrics)]
    )
    legend = {group.label: group.colour for group in groups}
    tables = rankings + ([_over_seeds(groups)] if any(len(group.runs) > 1 for group in groups) else [])
    if by_task := [row for group in groups for each in zip(group.runs, group.names) for row in _task_rows(*each)]:
        header = ["Run", "Task", "Demonstrations", "Best return", "Last return", "Best success", "Last success"]
        tables.append(Table(header, by_task, "By task"))
    return Section(env, summary, galleries, legend, tables + ([_differences(groups)] if len(groups) > 1 else []))


def _task_rows(run: Run, name: str) -> list[list[Any]]:
    """For a policy that is told its task. The best is the checkpoint that `load_policy` takes."""
    shown, rows = run.settings.get("demos_tasks", {}), (run.best()[0], run.metrics()[-1])
    return [
        [name, task, shown.get(task)]
        + [row.get(f"{OF_TASKS}{task}/{measure}") for measure in ("return_mean", "success_rate") for row in rows]
        for task in tasks_of(run.spaces[0])
    ]


def _over_seeds(groups: list[_Group]) -> Table:
    """Each group's last policies, and how they differ from those of the first group."""
    rows = []
    for key in ("evaluation/return_mean", "evaluation/success_rate"):
        last = {group: [run[-1][key] for run in group.metrics if run[-1].get(key) is not None] for group in groups}
        first = next((values for values in last.values() if values), [])
        for group, values in last.items():
            if not values:
                continue
            mean = float(np.mean(values))
            row = [group.label, _LEARNING[key], len(values), mean, _span(mean_interval(values))]
            gap = [mean - float(np.mean(first)), _span(difference_interval(values, first))]
            rows.append(row + ([None, None] if values is first else gap))
    header = ["Runs", "Measure", "Seeds", "Mean", "95% interval", "Ahead of the first by", "95% interval"]
    return Table(header, rows, "The last policies, over seeds")


def _span(interval: tuple[float, float] | None) -> str | None:
    return interval and " to ".join(map(shown, interval))


def _summary(run: Run, name: str, rows: list[dict[str, Any]]) -> list[Any]:
    """The best is the checkpoint that `load_policy` takes, which need not have the highest return."""
    settings, last, best = run.settings, rows[-1], run.best()[0]
    identity = [name, settings["algorithm"], str(settings["seed"]), last["steps"], best["steps"]]
    return [*identity, best.get(_RETURNS[0]), last.get(_RETURNS[0]), settings.get("demos_return_mean"), last["seconds"]]


def _pictures(groups: list[_Group], titles: dict[str, str]) -> list[Picture]:
    pictures = []
    for key, title in titles.items():
        if lines := [line for group in groups if (line := group.curve(key))]:
            levels = " and ".join(dict.fromkeys(shown(line.level) for line in lines if line.level is not None))
            caption = levels and f"The dashed line is the demonstrations' mean return, {levels}."
            pictures.append(Picture(title, charts.curves(lines), caption))
    return pictures


def _differences(groups: list[_Group]) -> Table:
    choices = [_choices(group.runs[0]) for group in groups]
    rows = [[key, *(_written(each.get(key)) for each in choices)] for key in _differing(choices)]
    return Table(["Option", *(group.label for group in groups)], rows, "Options that differ")


def _differing(choices: list[dict[str, Any]]) -> list[str]:
    """An option that only one algorithm has is no difference of choice, so it is left out."""
    return [
        key
        for key in dict.fromkeys(key for each in choices for key in each)
        if len({_written(each[key]) for each in choices if key in each}) > 1 or _is_users_own(key, choices)
    ]


def _is_users_own(key: str, choices: list[dict[str, Any]]) -> bool:
    """Whether runs of one algorithm differ in having it, as with a key of `custom_model_config`."""
    having = {each["algorithm"] for each in choices if key in each}
    return any(key not in each and each["algorithm"] in having for each in choices)


def _written(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
