"""The folder of a sweep: what it was asked to do, a run or a group of seeds for each combination, and their ranking."""

import hashlib
import itertools
import json
import math
import os
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from offline_rl.core import files, private
from offline_rl.core.addresses import without_credentials
from offline_rl.core.errors import OfflineRLError
from offline_rl.core.options import read_toml
from offline_rl.runs import trust
from offline_rl.runs.group import RunGroup
from offline_rl.runs.run import RANKING, Run, is_run

SWEEP = "sweep.toml"
FORMAT_VERSION = 1
MOST_RUNS = 1000
_LONGEST_NAME = 100


class Sweep:
    """A folder with one run or group of seeds per combination of options, as `train(sweep=...)` writes it.

    Args:
        path: The folder of the sweep.
        trust: Allow runs that someone else made to import the Python modules that their `config.toml` names.

    Example:
        ```python
        demos = "datasets/cartpole-expert.parquet"
        offline_rl.train("bc", env="CartPole-v1", demos=demos, steps=2000, out="sweep", sweep={"lr": [3e-4, 3e-3]})
        print(offline_rl.Sweep("sweep").best.options["lr"])
        ```
    """

    def __init__(self, path: str | os.PathLike[str], trust: bool = False) -> None:
        files.refuse_uri(path)
        self.path = Path(path).expanduser()
        self.trust: bool = trust or getattr(path, "trust", False)
        if not is_sweep(self.path):
            raise OfflineRLError(f"{self.path} is not a sweep. Give the folder that `train --sweep --out` made.")
        stored = private.with_paths(read_toml(self.path / SWEEP))
        if stored["format_version"] != FORMAT_VERSION:
            version = stored["format_version"]
            raise OfflineRLError(f"{self.path} is a sweep of format version {version}. Upgrade offline-rl to open it.")
        tables: Any = [stored.get(name) for name in ("sweep", "options", "run")]
        if not all(isinstance(x, dict) for x in tables) or not all(isinstance(x, list) for x in tables[0].values()):
            raise OfflineRLError(f"{self.path / SWEEP} is damaged. Copy the sweep again.")
        self.values, self.options, self.settings = tables
        self.combinations = combinations(self.values, self.settings.get("seeds"))

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Sweep({str(self.path)!r})"

    @property
    def ranking(self) -> dict[str, Any]:
        """The ranking, as a dict. `ranked_by` names the measure, and `runs` lists the combinations, the best first.

        Each combination has its folder as `run`, and its `options`, `rank`, `score` and 95% `interval`. One that could
        not be ranked has a `reason`.
        """
        stored = self.stored_ranking()
        entries = [
            {"run": str(self.path / each["run"]), "options": self.combinations[each["run"]]}
            | {key: each.get(key) for key in ("rank", "score", "interval", "reason")}
            for each in stored["runs"]
            if each["run"] in self.combinations
        ]
        return {key: stored.get(key) for key in ("ranked_by", "episodes", "gamma")} | {"runs": entries}

    def stored_ranking(self) -> dict[str, Any]:
        try:
            stored = json.loads((self.path / RANKING).read_bytes())
            return stored | {"runs": [each | {"run": str(each["run"])} for each in stored["runs"]]}
        except FileNotFoundError:
            return {"runs": [{"run": name, "reason": "It has not been judged."} for name in self.combinations]}
        except (ValueError, LookupError, TypeError) as error:
            raise OfflineRLError(f"{self.path / RANKING} is damaged ({error}). Remove it, and resume.") from None

    @property
    def runs(self) -> list[Run | RunGroup]:
        """The run, or the group of seeds, of each combination that has begun, the best first."""
        folders = [Path(each["run"]) for each in self.ranking["runs"]]
        begun = (folder for folder in folders if is_run(folder) or RunGroup(folder).runs)
        return [Run(folder, self.trust) if is_run(folder) else RunGroup(folder, self.trust) for folder in begun]

    @property
    def best(self) -> Run | RunGroup:
        """The run, or the group of seeds, that ranks first."""
        if not (first := self.ranking["runs"][0])["rank"]:
            raise OfflineRLError(f"No run of {self.path} has a rank. {first['reason']}")
        return self.runs[0]

    def check_trust(self, named_by_user: Collection[Any]) -> None:
        """To be called before a run is made of its settings."""
        if not self.trust:
            every = [self.options | each for each in self.combinations.values()]
            keywords = {key: x for key, x in every[0].items() if key.startswith("policy_config")}
            names = [
                name for each in every for name in trust.all_names(self.settings, each | {"policy_config": keywords})
            ]
            trust.require(self.path / SWEEP, names, named_by_user)


def is_sweep(path: Path) -> bool:
    """Other programs have a sweep.toml too."""
    return (path / SWEEP).is_file() and {"format_version", "sweep"} <= read_toml(path / SWEEP).keys()


def check_size(values: Mapping[str, Collection[Any]], seeds: Sequence[int] | None) -> None:
    if (count := math.prod(map(len, values.values())) * len(seeds or [0])) > MOST_RUNS:
        raise OfflineRLError(
            f"The sweep would make {count:,} runs, and the limit is {MOST_RUNS:,}. Give fewer values, or search with "
            "Optuna, as docs/sweeps.md shows."
        )


def combinations(values: Mapping[str, Sequence[Any]], seeds: Sequence[int] | None) -> dict[str, dict[str, Any]]:
    """The options of each, by the name of its folder."""
    check_size(values, seeds)
    every = (dict(zip(values, chosen)) for chosen in itertools.product(*values.values()))
    return {_folder_name(options): options for options in every}


def written(value: Any) -> str:
    """An option's value for people to read."""
    if isinstance(value, str):
        return without_credentials(value)
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), sort_keys=True, default=str)


def _folder_name(options: Mapping[str, Any]) -> str:
    """Such as `lr=0.001,model.fcnet_hiddens=64x64`, which any shell and file system takes as it is.

    A hash tells names apart that had to leave something out, or that differ only in case.
    """
    parts, is_exact = [], True
    for key, value in options.items():
        is_sizes = isinstance(value, list) and all(type(size) is int for size in value)
        text = "x".join(map(str, value)) + "x" * (len(value) == 1) if is_sizes else written(value)
        is_word = isinstance(value, str) and re.fullmatch("(?!true$|false$)[a-z][a-z0-9_]*", value)
        is_exact &= bool(re.fullmatch("[a-z0-9_.]+", key) and (is_word or is_sizes or isinstance(value, int | float)))
        shown = (key, text.rpartition("/")[2])  # a path's folders stay on this machine
        parts.append("=".join(re.sub("[^A-Za-z0-9_.+-]+", "_", part).strip("_.") for part in shown))
    name = ",".join(parts)
    if is_exact and len(name) <= _LONGEST_NAME:
        return name
    exact = json.dumps(
        [written(x) if isinstance(x, str) else [x] for x in options.values()], sort_keys=True, default=str
    )
    return f"{name[:_LONGEST_NAME]}-{hashlib.sha256(exact.encode()).hexdigest()[:8]}"
