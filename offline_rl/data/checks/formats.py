"""Checks of files against what their format states, and of files against each other."""
