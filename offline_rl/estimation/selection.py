"""The figure by which `select_by=fqe` ranks a run's checkpoints while it trains."""

import torch

from offline_rl.core.errors import warn
from offline_rl.core.seeding import borrowed_globals
from offline_rl.data.dataset import Dataset
from offline_rl.estimation import fitted_q, support
from offline_rl.estimation.endings import endings_of
from offline_rl.estimation.logged import choices
from offline_rl.models.model import Model


class FittedValue:
    """As `ope --checkpoints --deterministic` finds it. Each kind of doubt is told once."""

    def __init__(self, logs: Dataset, gamma: float, updates: int) -> None:
        self.logs, self.endings, self.gamma, self.updates = logs, endings_of(logs), gamma, updates
        self._told: set[str] = set()

    @torch.enable_grad()
    def __call__(self, model: Model) -> float:
        logs, endings = self.logs, self.endings
        with borrowed_globals(0):
            chosen = choices(model, logs, deterministic=True)
        fit = fitted_q.fit(logs, chosen, endings, self.gamma, 0, self.updates, model.is_recurrent, intervals=False)
        doubts = {"fit": fit.notes, "range": support.range_notes(logs, endings, self.gamma, {"fqe": fit.unbounded})}
        for kind, notes in doubts.items():
            if notes and kind not in self._told:
                self._told.add(kind)
                warn(
                    f"select_by: {' '.join(notes).replace('--fqe-updates', 'fqe_updates').replace('--gamma', 'gamma')}"
                )
        return fit.value
