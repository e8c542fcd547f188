import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from offline_rl import Dataset

PEAK = """
import re, sys
from offline_rl.cli import main

main(sys.argv[1:], standalone_mode=False)
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Of about 100 and 400 MB in memory, and little on disk."""
    folder = tmp_path_factory.mktemp("large")
    for steps in (25_000, 100_000):
        obs, t = np.zeros((steps, 500), np.float32), np.arange(steps) % 100
        columns = {"obs": obs, "new_obs": obs, "actions": t % 2, "rewards": t * 1.0, "truncateds": t == 99}
        Dataset.from_arrays(columns).save(folder / f"{steps}.parquet")
    return sorted(folder.iterdir(), key=lambda path: int(path.stem))


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs Linux")
@pytest.mark.parametrize(
    "command",
    ["inspect {}", "convert {} out.parquet --overwrite", "train bc --demos {} --steps 2 --out run --overwrite"],
    ids=["inspect", "convert", "train"],
)
def test_peak_memory_stays_level_when_the_data_grows_fourfold(files, command):
    arguments = ([*command.format(path).split(), "--limit", "memory_bytes=8M"] for path in files)
    small, large = (int(subprocess.check_output([sys.executable, "-c", PEAK, *each]).split()[-1]) for each in arguments)
    assert large - small < 100_000  # kilobytes: a third of what was added
