"""The run folder: its config, checkpoints and metrics, and the policies that come out of it."""
