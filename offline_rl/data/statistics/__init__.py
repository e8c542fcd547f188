"""Figures and fingerprints of episodes, gathered a chunk at a time."""
