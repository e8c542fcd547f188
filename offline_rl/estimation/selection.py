"""The figure by which `select_by=fqe` ranks a run's checkpoints while it trains."""

from offline_rl.core.errors import warn
from offline_rl.data.dataset import Dataset
from offline_rl.estimation.judge import Judge
from offline_rl.models.model import Model


class FittedValue:
    """A row's `fqe`, as `ope` finds it. A checkpoint that the logs cannot judge gets none, and so is not chosen."""

    def __init__(self, logs: Dataset, gamma: float, updates: int) -> None:
        self.judge, self._has_told = Judge(logs, gamma, updates), False

    def __call__(self, model: Model) -> float | None:
        found = self.judge(model, ["fqe"])["estimates"]["fqe"]
        if found["value"] is None and not self._has_told:
            self._has_told = True
            warn(f"select_by passes over checkpoints that have no fqe. {found['reason'].replace('--gamma', 'gamma')}")
        return found["value"]
