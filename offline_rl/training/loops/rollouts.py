"""Collected steps in the shape that the model trains on."""

import numpy as np

from offline_rl.acting.collector import fragment_ends
from offline_rl.algorithms.base import Algorithm
from offline_rl.core.batch import Batch
from offline_rl.readers.steps import BatchShape, episodic_steps, sequence_starts
from offline_rl.readers.tensors import to_tensors

_MEMORY_COLUMNS = ("mask", "state_in", "prev_actions", "prev_rewards", "is_first")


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
