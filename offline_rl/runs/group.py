"""Runs that differ only in their seed, as `train --seeds` leaves them in `RUN/seed-N`."""

import os
import re
from pathlib import Path
from typing import Any

from offline_rl.runs.run import Run, is_run


class RunGroup:
    """A folder with one run per seed, as `train(seeds=...)` writes it.

    `evaluate`, `ope` and `report` accept the whole group. Other functions take one of its `runs`.

    Args:
        path: The folder that holds the runs `seed-N`.
        trust: Allow runs that someone else made to import the Python modules that their `config.toml` names.

    Example:
        ```python
        offline_rl.train("bc", demos="datasets/cartpole-expert.parquet", steps=2000, out="group", seeds=[0, 1])
        for run in offline_rl.RunGroup("group").runs:
            print(run.path, run.metrics()[-1]["validation_loss"])
        ```
    """

    def __init__(self, path: str | os.PathLike[str], trust: bool = False) -> None:
        self.path = Path(path).expanduser()
        self.trust: bool = trust or getattr(path, "trust", False)

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"RunGroup({str(self.path)!r})"

    def folder(self, seed: int) -> Path:
        return self.path / f"seed-{seed}"

    @property
    def seeds(self) -> list[int]:
        """The seeds that have a folder, in rising order, whether or not their run has begun."""
        names = [] if is_run(self.path) else [path.name for path in self.path.glob("seed-*/")]
        return sorted(int(name[5:]) for name in names if re.fullmatch("seed-(0|[1-9][0-9]*)", name))

    @property
    def options(self) -> dict[str, Any]:
        """The options that the runs share, as nested dicts."""
        return self.runs[0].options

    @property
    def runs(self) -> list[Run]:
        """The runs that have begun, in the order of their seeds."""
        return [Run(folder, self.trust) for folder in map(self.folder, self.seeds) if is_run(folder)]
