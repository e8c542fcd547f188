"""From algorithms to runs: optimizers, training loops, workers and the run folder."""
