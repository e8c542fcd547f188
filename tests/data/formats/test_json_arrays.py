"""The fast parser of long lines gives what the plain one does."""

import json

import numpy as np
import pytest

json_arrays = pytest.importorskip("offline_rl.data.decoding.rows.json_arrays")

STATES = [[i + 0.5, -i / 4] for i in range(13)]
OTHERS = [[7.25, float(i)] for i in range(12)]
LINE = {"obs": STATES[:-1], "rewards": [0.5] * 12, "new_obs": STATES[1:], "terminateds": [False] * 11 + [True]}
CHANGES = {
    "chained": {},
    "not chained": {"new_obs": OTHERS},
    "a row short": {"new_obs": STATES[1:-1]},
    "a row over": {"new_obs": [*STATES[1:], [1.5, 2.5]]},
    "a ragged last row": {"new_obs": [*STATES[1:-1], [1.5]]},
    "a ragged row in both": {"obs": [*STATES[:11], [1.5]], "new_obs": [*STATES[1:11], [1.5], [2.5, 3.5]]},
    "a null at the end": {"new_obs": [*STATES[1:-1], [1.5, None]]},
    "a long whole number at the end": {"new_obs": [*STATES[1:-1], [1.5, 2**60 + 1]]},
    "matrices": {"obs": [[x, x] for x in STATES[:-1]], "new_obs": [[x, x] for x in STATES[1:]]},
    "obs in the infos": {"infos": [{"obs": STATES[:-1], "n": 1}], "obs": OTHERS},
    "new_obs in an extra": {"new_obs": OTHERS, "extra": {"new_obs": STATES[1:]}},
    "numbers for flags": {"terminateds": [0] * 11 + [1]},
    "text among flags": {"terminateds": [False] * 11 + ["true"]},
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_line_reads_as_with_the_plain_parser(change):
    record = {"type": "SampleBatch", "infos": []} | LINE | change
    found = json_arrays.LineParser()(json.dumps(record, separators=(",", ":")).encode())
    assert {key: x.tolist() if isinstance(x, np.ndarray) else x for key, x in found.items()} == record
