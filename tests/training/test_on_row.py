import numpy as np
import pytest

import offline_rl
from offline_rl import OfflineRLError, Run
from offline_rl.training import side_by_side
from tests.envs import Counter
from tests.learners import tiny
from tests.runs.test_resume import DEMOS, assert_same_run

TASK = {"demos": DEMOS, "steps": 6, "options": {"model.fcnet_hiddens": [4], "report_interval": 2}}


@pytest.mark.parametrize(("answer", "rows"), [(None, 3), (0, 3), (True, 3), (False, 1), (np.False_, 1)])
def test_only_false_ends_a_run(answer, rows):
    seen = []
    run = offline_rl.train("bc", out="run", on_row=lambda row: seen.append(row) or answer, **TASK)
    assert seen == run.metrics() and len(seen) == rows


def test_a_run_that_was_ended_or_left_by_an_exception_is_whole():
    def prune(row):
        raise LookupError("pruned")

    offline_rl.train("bc", out="run", on_row=lambda row: False, **TASK).load_policy()
    with pytest.raises(LookupError, match="pruned"):
        offline_rl.train("bc", out="run", resume=True, on_row=prune, steps=6)
    assert Run("run").checkpoints() == [2, 4]
    assert_same_run(offline_rl.train("bc", out="run", resume=True, steps=6), offline_rl.train("bc", out="all", **TASK))


def test_it_ends_a_run_with_workers():
    options = tiny("ppo", report_interval=16)
    run = offline_rl.train("ppo", env=Counter, steps=640, out="run", workers=1, options=options, on_row=lambda _: False)
    assert len(run.metrics()) == 1


def test_of_several_runs_it_ends_only_one(monkeypatch):
    monkeypatch.setattr(side_by_side, "usable_cores", lambda: 1)
    group = offline_rl.train("bc", out="group", seeds=[0, 1], on_row=lambda row: row["seed"] == 1, **TASK)
    assert [run.checkpoints() for run in group.runs] == [[2], [2, 4, 6]]


def test_anything_but_a_function_is_refused():
    with pytest.raises(OfflineRLError, match="on_row takes a function"):
        offline_rl.train("bc", out="run", on_row=[print], **TASK)
