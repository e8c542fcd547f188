"""Policies, and running them in environments: collecting, recording and evaluating."""
