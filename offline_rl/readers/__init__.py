"""Where training batches come from: demonstrations and replay, as tensors on the learner's device."""
