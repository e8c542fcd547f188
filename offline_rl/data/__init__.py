"""Datasets and their files. Nothing here imports torch."""
