import numpy as np
import pytest

import offline_rl
from tests.helpers import small_dataset


@pytest.mark.filterwarnings("ignore::offline_rl.OfflineRLWarning")
@pytest.mark.parametrize("file_format", ["csv", "npz", "hdf5", "minari", "lerobot"])
def test_takeovers_and_tasks_survive_where_only_a_later_file_has_them(file_format):
    plain = small_dataset()
    plain.header = plain.header.with_facts({"rate": 10})
    takeovers = np.arange(5) % 2 == 1
    supervised = plain.with_columns(intervened=takeovers, task=np.full(5, "wave", object))
    for number, sources in enumerate(([plain, supervised], plain.concatenate([plain, supervised]))):
        offline_rl.merge(sources, f"all-v{number}", file_format=file_format)
        merged = offline_rl.load(f"all-v{number}")
        assert [flag or False for flag in merged["intervened"]] == [False] * 5 + takeovers.tolist()
        assert [task or None for task in merged["task"]] == [None] * 5 + ["wave"] * 5
