"""Tables and records, with a row per step or per episode."""
