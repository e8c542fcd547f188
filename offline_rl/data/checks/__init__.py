"""The list of checks that reading makes. `Reading.refuse` raises one, unless `--assume as-is` is given."""

from offline_rl.data.checks import formats, layouts, tables
from offline_rl.data.checks.check import Check

CHECKS = [each for topic in (layouts, tables, formats) for each in vars(topic).values() if isinstance(each, Check)]
