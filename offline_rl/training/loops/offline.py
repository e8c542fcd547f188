"""The loop of the learners that need no environment: one update per step, on recorded data."""

import logging
from typing import Any

import torch

from offline_rl.algorithms.bc import BC, BCConfig
from offline_rl.core.errors import warn
from offline_rl.core.seeding import derive_seed
from offline_rl.data.demos import Demos
from offline_rl.data.tools.reshaping import best_episodes
from offline_rl.readers.reader import Reader
from offline_rl.training.loops.base import LearnerLoop
from offline_rl.training.plan import Plan
from offline_rl.training.preparation import prepare_learner, prepare_model

log = logging.getLogger(__name__)


class OfflineLoop(LearnerLoop):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        demos, held_out = plan.task.demos, None
        assert demos is not None
        if isinstance(self.config, BCConfig):
            demos, held_out = _episodes_to_clone(demos, self.config, plan.seed)
        self.learner = prepare_learner(plan, prepare_model(plan, demos))
        self.reader = self._reader(demos, self.config.train_batch_size)
        self.validation_reader = None if held_out is None else self._reader(held_out, 2048)

    def _reader(self, demos: Demos, batch_size: int) -> Reader:
        algorithm = self.learner.algorithm
        columns = algorithm.columns + ("rewards",) * algorithm.model.is_recurrent
        return Reader(
            demos,
            batch_size,
            seed=derive_seed(self.plan.seed, "reader"),
            device=self.plan.device,
            shape=algorithm.batch_shape(),
            columns=None if self.learner.is_custom else columns,
            infos=self.learner.is_custom,
            prepare=algorithm.prepare if algorithm.prepares else None,
        )

    def iterate(self) -> None:
        self.latest = self.learner.advance(self.steps)
        self.averages.add(self.learner.update(self.reader.next()).metrics)
        self.steps += 1

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"reader": self.reader.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.reader.load_state_dict(state["reader"])

    @torch.no_grad()
    def report(self) -> dict[str, float]:
        metrics, bc = super().report(), self.learner.algorithm
        if self.validation_reader and isinstance(bc, BC):
            total, weight = (sum(map(float, x)) for x in zip(*map(bc.weighted_losses, self.validation_reader.sweep())))
            metrics |= {"validation_loss": total / weight} if weight else {}
        return metrics


def _episodes_to_clone(demos: Demos, config: BCConfig, seed: int) -> tuple[Demos, Demos | None]:
    """Those to train on, and those to validate on."""
    if config.best_fraction < 1:
        demos = demos.select(best_episodes(demos.returns, config.best_fraction))
        log.info("Cloning the best %d episodes, whose mean return is %.4g.", demos.episodes, demos.return_mean)
    if not config.validation_fraction:
        return demos, None
    if demos.episodes == 1:
        warn("One episode leaves none to validate on, so there is no validation loss.")
        return demos, None
    demos, held_out = demos.split(config.validation_fraction, seed=derive_seed(seed, "validation"))
    log.info("Training on %d episodes, and validating on %d others.", demos.episodes, held_out.episodes)
    return demos, held_out
