"""The loop for rollouts: collect a batch, then pass over it several times."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from offline_rl.acting.collector import fragment_ends
from offline_rl.algorithms.base import Algorithm
from offline_rl.algorithms.on_policy import OnPolicy
from offline_rl.core.batch import Batch, unstacked
from offline_rl.core.seeding import derive_seed
from offline_rl.readers.steps import BatchShape, episodic_steps, sequence_starts
from offline_rl.readers.tensors import gather, to_tensors
from offline_rl.training.loops.base import OnlineLoop
from offline_rl.training.plan import Plan

_MEMORY_COLUMNS = ("mask", "state_in", "prev_actions", "prev_rewards", "is_first")


class OnPolicyLoop(OnlineLoop):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.rng = np.random.default_rng(derive_seed(plan.seed, "minibatches"))
        self.start_collecting()

    def iterate(self) -> None:
        algorithm, updates = self.learner.algorithm, []
        self.advance_schedules()
        collected = self.collect(self.config.train_batch_size)
        if is_first := not self.steps:  # so that no update is made on raw observations
            self.track_observations(collected)
        for minibatch in self._minibatches(training_batch(algorithm, collected), collected.count):
            updates.append(metrics := self.learner.update(minibatch).metrics)
            self.averages.add(metrics)
            if isinstance(algorithm, OnPolicy) and algorithm.ends_round(metrics):
                break
        if isinstance(algorithm, OnPolicy):
            self.latest |= algorithm.after_round(self.steps, updates)
        if not is_first:  # only now, so that the updates began with the policy that acted
            self.track_observations(collected)
        self.steps += collected.count

    def _minibatches(self, batch: Batch, steps: int) -> Iterator[Batch]:
        """Shuffled minibatches of one size. The rows that are left over differ from pass to pass."""
        if not batch:
            return
        size = int(np.clip(self.config.sgd_minibatch_size * batch.count // steps, 1, batch.count))
        for _ in range(self.config.num_sgd_iter):
            rows = self.rng.permutation(batch.count)[: batch.count // size * size].reshape(-1, size)
            yield from unstacked(gather(batch, rows, self.model.device))

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"rng": self.rng.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.rng.bit_generator.state = state["rng"]


def training_batch(algorithm: Algorithm, collected: Batch) -> Batch:
    """Steps on the model's device; for a recurrent model, padded sequences that start from the recorded state."""
    model, batch = algorithm.model, algorithm.postprocess(collected)
    if not batch:
        return batch
    starts = np.flatnonzero(np.roll(fragment_ends(batch), 1))
    if not model.reads_whole_batch:
        batch = batch.select(*algorithm.columns, *_MEMORY_COLUMNS)
    if not model.is_recurrent:
        return to_tensors(batch, model.device)
    seq_len = min(model.config.max_seq_len, int(np.diff(starts, append=batch.count).max()))
    steps = episodic_steps(batch, starts, model.device)
    return steps.batch(sequence_starts(starts, batch.count, seq_len), BatchShape(seq_len))
