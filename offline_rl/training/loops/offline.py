"""The loop of the learners that need no environment: one update per step, on recorded data."""

import logging

import torch

from offline_rl.data.demos import Demos
from offline_rl.errors import warn
from offline_rl.seeding import derive_seed
from offline_rl.training.loops.base import LearnerLoop
from offline_rl.training.plan import Plan
from offline_rl.training.preparation import prepare_learner, prepare_model

log = logging.getLogger(__name__)


class OfflineLoop(LearnerLoop):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        demos = plan.task.demos
        held_out: Demos | None = None
        assert demos is not None
        if fraction := self.config.validation_fraction:
            if demos.episodes > 1:
                demos, held_out = demos.split(fraction, seed=derive_seed(plan.seed, "validation"))
                log.info("Training on %d episodes, and validating on %d others.", demos.episodes, held_out.episodes)
            else:
                warn("One episode leaves none to validate on, so there is no validation loss.")
        model = prepare_model(plan, demos)
        self.learner = prepare_learner(plan, model)
        self.reader = model.make_reader(demos, self.config.train_batch_size, derive_seed(plan.seed, "reader"))
        self.validation_reader = None if held_out is None else model.make_reader(held_out, 2048, seed=0)

    def iterate(self) -> None:
        self.latest = self.learner.advance(self.steps)
        self.averages.add(self.learner.update(self.reader.next()).metrics)
        self.steps += 1

    @torch.no_grad()
    def report(self) -> dict[str, float]:
        metrics = super().report()
        if self.validation_reader:
            total = steps = 0.0
            for batch in self.validation_reader.sweep():
                losses = self.learner.algorithm.model.distribution(batch).imitation_loss(batch["actions"])
                total, steps = (total + float(batch.sum(losses)), steps + float(batch.sum(torch.ones_like(losses))))
            metrics["validation_loss"] = total / steps
        return metrics
