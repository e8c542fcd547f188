"""Datasets as training takes them: fitted, checked, and in memory or on disk."""
