"""The checks that reading makes. `Reading.refuse` raises one, unless `--assume as-is` is given."""
