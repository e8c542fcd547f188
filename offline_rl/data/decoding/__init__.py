"""The parts that formats share, from a `Source` of bytes to `Fragment`s of rows."""
