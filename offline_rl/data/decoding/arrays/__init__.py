"""Named arrays: flat, as a replay buffer, or with two leading axes."""
