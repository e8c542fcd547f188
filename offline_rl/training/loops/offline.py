"""The loop of the learners that need no environment: one update per step, on recorded data."""

from typing import Any

import torch

from offline_rl.core.seeding import derive_seed
from offline_rl.data.demos.gathering import Demos
from offline_rl.estimation.selection import FittedValue
from offline_rl.readers.demonstrations import sample
from offline_rl.readers.reader import Reader
from offline_rl.training.loops.base import LearnerLoop
from offline_rl.training.plan import Plan
from offline_rl.training.preparation import prepare_learner, prepare_model, reader_for


class OfflineLoop(LearnerLoop):
    saved = (*LearnerLoop.saved, "reader")

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        demos, held_out = plan.task.demos, None
        if hasattr(plan.kind, "episodes_to_learn"):
            demos, held_out = plan.kind.episodes_to_learn(self.config, demos, plan.seed)
        assert demos is not None
        self.trained_on = demos
        self.learner = prepare_learner(plan, prepare_model(plan, demos), demos)
        self.reader = self._reader(demos, self.config.train_batch_size)
        self.validation_reader = None if held_out is None else self._reader(held_out, 8 * self.config.train_batch_size)
        self.judge = None
        if self.config.select_by == "fqe" and plan.replicas.leads and plan.task.demos is not None:
            gamma = getattr(self.config, "gamma", 0.99)
            self.judge = FittedValue(sample(plan.task.demos), gamma, self.config.fqe_updates)

    def _reader(self, demos: Demos, batch_size: int) -> Reader:
        algorithm = self.learner.algorithm
        further = (*demos.columns, "infos") if algorithm.model.reads_whole_batch else ()
        reader = reader_for(algorithm, demos, batch_size, derive_seed(self.plan.seed, "reader"), further)
        reader.relabel(self.hindsight)
        return reader

    def iterate(self) -> None:
        self.latest = self.learner.advance(self.steps)
        self.averages.add(self.learner.update(self.reader.next()).metrics)
        self.steps += 1

    @torch.no_grad()
    def report(self) -> dict[str, float]:
        algorithm: Any = self.learner.algorithm
        held_out = self.validation_reader
        metrics = super().report() | (algorithm.validate(held_out.sweep()) if held_out else {})
        value = self.judge(self.acting_model) if self.judge else None
        return metrics | ({} if value is None else {"fqe": value})
