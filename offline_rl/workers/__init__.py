"""Objects that live in other processes, on this machine or on a Ray cluster, and are replaced when they fail."""
