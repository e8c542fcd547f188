"""Collected steps in the shape that the model trains on."""

import numpy as np

from offline_rl.acting.collector import fragment_ends
from offline_rl.batch import Batch
from offline_rl.models.model import Model
from offline_rl.readers.steps import BatchShape, episodic_steps, sequence_starts
from offline_rl.readers.tensors import to_tensors


def training_batch(batch: Batch, model: Model) -> Batch:
    """Steps on the model's device; for a recurrent model, padded sequences that start from the recorded state."""
    if not model.is_recurrent:
        return to_tensors(batch, model.device)
    starts = np.flatnonzero(np.roll(fragment_ends(batch), 1))
    seq_len = min(model.config.max_seq_len, int(np.diff(starts, append=batch.count).max()))
    steps = episodic_steps(batch, starts, model.device)
    return steps.batch(sequence_starts(starts, batch.count, seq_len), BatchShape(seq_len))
