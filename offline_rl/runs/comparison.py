"""Comparing the checkpoints of a run, or of a group of seeds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from offline_rl.acting.evaluation import Evaluation
from offline_rl.core.errors import OfflineRLError
from offline_rl.runs.judging import ActionErrors
from offline_rl.runs.run import Checkpoint, Run

Checkpoints = bool | Literal["all"] | Sequence[Checkpoint]


@dataclass(frozen=True)
class Comparison:
    """The results of several checkpoints on the same episodes, as `evaluate(checkpoints=...)` returns them.

    Example:
        ```python
        comparison = offline_rl.evaluate("run", episodes=2, checkpoints=["best", "last"])
        print(comparison.best, comparison.checkpoints[comparison.best].return_mean)
        ```
    """

    checkpoints: dict[Checkpoint, Evaluation | ActionErrors]
    """Each checkpoint's result, by step count. A group of seeds keeps the keys "best" and "last", which differ by
    run."""

    @property
    def best(self) -> Checkpoint:
        """The checkpoint with the highest success rate and then return, or on logs the lowest `relative_error`.

        Of equally good checkpoints, the later one is chosen.
        """
        return max(reversed(self.checkpoints), key=lambda checkpoint: self.checkpoints[checkpoint].merit)

    def as_dict(self) -> dict[str, Any]:
        """Convert the comparison to what `evaluate --checkpoints --json` prints.

        Returns:
            The figures of the best checkpoint, its name under `checkpoint`, and the figures of all under `checkpoints`.
        """
        rows = {name: {"checkpoint": name, **result.as_dict()} for name, result in self.checkpoints.items()}
        return rows[self.best] | {"checkpoints": list(rows.values())}


def chosen_checkpoints(runs: Sequence[Run], checkpoints: Checkpoints) -> list[Checkpoint]:
    """Check a choice of checkpoints, before any is evaluated.

    Args:
        runs: One run, or those of a group.
        checkpoints: True or "all" for those that every run has, or else a list of "best", "last" and step counts.

    Returns:
        Each once, and for one run as its step count.
    """
    if checkpoints is True or checkpoints == "all":
        for run in runs:
            run.steps_of("last")
        if shared := set.intersection(*(set(run.checkpoints()) for run in runs)):
            return sorted(shared)
        raise OfflineRLError("The runs have no step count in common. Give --checkpoints best,last.")
    if not isinstance(checkpoints, Sequence) or isinstance(checkpoints, str):
        raise OfflineRLError(f'checkpoints must be "all" or a list, such as [1000, "last"], and not {checkpoints!r}.')
    steps = [[run.steps_of(checkpoint) for checkpoint in checkpoints] for run in runs]
    return list(dict.fromkeys(steps[0] if len(runs) == 1 else checkpoints))
