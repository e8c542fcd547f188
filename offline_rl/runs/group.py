"""Runs that differ only in their seed, as `train --seeds` leaves them in `RUN/seed-N`."""

import os
import re
from pathlib import Path
from typing import Any

from offline_rl.runs.run import Run, is_run


class RunGroup:
    """The folder of one run per seed. `evaluate`, `ope` and `report` take it whole, and all else one of its `runs`."""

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
        """Those that have a folder, whether or not their run has begun."""
        names = [] if is_run(self.path) else [path.name for path in self.path.glob("seed-*/")]
        return sorted(int(name[5:]) for name in names if re.fullmatch("seed-(0|[1-9][0-9]*)", name))

    @property
    def options(self) -> dict[str, Any]:
        """Those that its runs share."""
        return self.runs[0].options

    @property
    def runs(self) -> list[Run]:
        return [Run(folder, self.trust) for folder in map(self.folder, self.seeds) if is_run(folder)]
