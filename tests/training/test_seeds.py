import shutil
from pathlib import Path

import numpy as np
import pytest

import offline_rl
from offline_rl import OfflineRLError, Run
from offline_rl.acting.evaluation import difference_interval
from offline_rl.training import side_by_side
from tests.helpers import cli_json, refused
from tests.runs.test_resume import DEMOS, assert_same_run

SMALL = {"model.fcnet_hiddens": [4], "report_interval": 2, "evaluation_interval": 2, "evaluation_duration": 1}


class Own(offline_rl.Model):
    pass


@pytest.mark.parametrize("cores", [1, 2])
def test_each_seed_is_the_run_that_it_would_be_alone_and_all_resume(cores, monkeypatch):
    monkeypatch.setattr(side_by_side, "usable_cores", lambda: cores)
    task = {"env": "Pendulum-v1", "demos": DEMOS, "options": SMALL | {"model.custom_model": Own}}
    group = offline_rl.train("bc", steps=2, out="group", seeds=[0, 5, 7], **task)
    shutil.rmtree(group.folder(7))
    group.folder(7).mkdir()  # as if it had not begun
    assert [run["steps"] for run in cli_json("train", "bc", "--steps", 4, "--out", "group", "--resume")["runs"]] == [
        4
    ] * 3
    for seed in (5, 7):
        assert_same_run(Run(f"group/seed-{seed}"), offline_rl.train("bc", steps=4, out=f"{seed}", seed=seed, **task))


def test_a_group_is_judged_over_its_seeds_and_compared_with_another(monkeypatch):
    monkeypatch.setattr(side_by_side, "usable_cores", lambda: 1)
    task = {"env": "Pendulum-v1", "demos": DEMOS, "steps": 2, "seeds": [0, 1, 2], "options": SMALL}
    offline_rl.train("bc", out="a", **task)
    assert offline_rl.train("marwil", out="b", init="a", **task).runs[2].settings["init"] == "a/seed-2"
    result = cli_json("evaluate", "a", "--episodes", 2)
    means = [run["return_mean"] for run in result["runs"]]
    margin = 4.3027 * np.std(means, ddof=1) / 3**0.5
    assert result["return_interval"] == pytest.approx([np.mean(means) - margin, np.mean(means) + margin], rel=1e-4)
    assert (result["episodes"], result["return_mean"]) == (6, pytest.approx(np.mean(means)))
    assert cli_json("report", "a", "b", "--out", "page.html")["runs"] == 6
    assert "Ahead of the first by" in Path("page.html").read_text()
    assert "such as a/seed-0" in refused("export", "a", "--out", "a.pt2")
    with pytest.raises(OfflineRLError, match=r"also holds the seeds \[2\]"):
        offline_rl.train("bc", out="a", overwrite=True, **task | {"seeds": [0, 1]})


def test_welchs_interval():
    assert difference_interval([4, 6], [0, 2]) == pytest.approx((4 - 4.3027 * 2**0.5, 4 + 4.3027 * 2**0.5), abs=1e-3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--seeds 0,0", "different"),
        ("--seeds a", "whole numbers"),
        ("--seeds 1 --seed 1", "only one"),
        ("--seeds 1 --set x=1", "Unknown"),
    ],
)
def test_a_mistake_writes_nothing(flags, message):
    assert message in refused("train", "bc", "--demos", DEMOS, "--steps", 1, "--out", "run", *flags.split())
    assert not Path("run").exists()
