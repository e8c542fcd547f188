"""Checks of the cells, labels and times of tables."""
