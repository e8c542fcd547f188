import json
from pathlib import Path

import numpy as np
import pytest

import offline_rl
from offline_rl import Dataset, OfflineRLError
from offline_rl.estimation.judge import Judge
from offline_rl.improving import entry, verdict
from offline_rl.improving.candidates import in_pieces
from tests import plants
from tests.helpers import cli_json, refused

pytestmark = pytest.mark.usefixtures("short_candidates")


def test_a_gain_is_shown_and_true_where_the_logs_explore():
    logs = plants.logs()
    logs.save("logs.parquet")
    found = cli_json("improve", "--demos", "logs.parquet", "--out", "run", "--gamma", 0.9)
    truth = plants.value(plants.deployed(offline_rl.load_policy("run")), 0.9) - found["logged_value"]
    assert found["verdict"] == "better" and 0 < found["gain_interval"][0] <= truth <= found["gain_interval"][1]
    assert [each["name"] for each in found["candidates"]] == [
        "clone",
        "world-near",
        "world-middle",
        "world-far",
        "td3bc",
    ]

    stored = b"".join(path.read_bytes() for path in Path("run").rglob("*") if path.is_file())
    assert not any(pair.tobytes() in stored for pair in logs["obs"].reshape(-1, 2))
    assert str(Path.cwd()).encode() not in stored
    offline_rl.report("run", "page.html")
    page = Path("page.html").read_text()
    for part in ("Better than the logs", "world-far", "Predictions for held-out episode", "leaves the range"):
        assert part in page
    assert "Give `report` the logs too" not in page


def test_logs_without_exploration_give_the_clone_and_name_the_control():
    found = offline_rl.improve(plants.logs(noise=0.0), "run", gamma=0.9)
    assert (found["verdict"], found["chosen"]) == ("not shown", "clone")
    assert found["needs"][0].startswith("More exploration of actions[0]")
    assert offline_rl.load_policy("run")(np.float32([0.3])) == pytest.approx([-0.06], abs=0.02)


@pytest.mark.parametrize(("lift", "expected"), [(0.3, "better"), (0.0, "not shown")])
def test_offers(lift, expected):
    found = offline_rl.improve(plants.offers(lift=lift), "run")
    assert found["verdict"] == expected and bool(found["needs"]) == (not lift)
    assert offline_rl.load_policy("run").predict(np.array([0, 1])).tolist() == [0, int(lift > 0)]


def test_stopped_work_goes_on_to_the_same_result_and_an_old_one_stays_until_then(monkeypatch):
    logs = plants.offers(600)
    whole = offline_rl.improve(logs, "run", seed=3)
    before = Path("run/improvement.json").read_bytes()
    with pytest.raises(OfflineRLError, match="--resume"):
        offline_rl.improve(logs, "run")

    def stopping(algorithm, **arguments):
        if algorithm == "iql":
            raise KeyboardInterrupt
        return offline_rl.train(algorithm, **arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(entry, "train", stopping)
        offline_rl.improve(logs, "run", seed=3, overwrite=True)
    assert Path("run/improvement.json").read_bytes() == before
    for other, words in (({"demos": logs, "seed": 4}, "--seed 3"), ({"demos": plants.offers(500)}, "other logs")):
        with pytest.raises(OfflineRLError, match=words):
            offline_rl.improve(out="run", resume=True, **other)
    assert offline_rl.improve(logs, "run", resume=True) == whole == offline_rl.improve(logs, "run", resume=True)


def test_too_few_episodes_give_the_clone():
    found = offline_rl.improve(plants.offers(8), "run")
    assert (found["verdict"], found["gain"], len(found["candidates"])) == ("not shown", None, 1)
    assert "More episodes" in found["needs"][-1] and json.dumps(found)


def test_mistakes_are_refused_and_lose_nothing():
    logs = plants.offers(50)
    Dataset(logs.batch.without("rewards"), logs.offsets).save("bare.parquet")
    assert "--reward" in refused("improve", "--demos", "bare.parquet", "--out", "run") and not Path("run").exists()
    logs.save("logs.parquet")
    Path("mine/candidates").mkdir(parents=True)
    Path("mine/candidates/alice").mkdir()
    assert "left alone" in refused("improve", "--demos", "logs.parquet", "--out", "mine", "--overwrite")
    assert Path("mine/candidates/alice").exists()


def test_one_long_episode_is_divided_without_losing_a_step():
    steps = np.float32(np.arange(1000))[:, None]
    logs = Dataset.from_arrays({"obs": steps, "actions": steps, "rewards": steps[:, 0], "eps_id": np.zeros(1000, int)})
    pieces = in_pieces(logs, 0.9)
    assert pieces.lengths.tolist() == [50] * 20 and pieces["truncateds"].sum() == 19


def test_the_choice_allows_for_the_number_of_candidates():
    judges = (Judge(plants.offers(), 1.0, comparisons=count) for count in (1, 5))
    one, five = (np.ptp(judge(lambda obs: 1)["estimates"]["fqe"]["gain_interval"]) for judge in judges)
    assert five / one == pytest.approx(2.5758 / 1.96, abs=1e-3)
    entries = [{"gain_interval": each} for each in (None, [-1, 9], [1, 2], [0.5, 5])]
    assert verdict.choose(entries) is entries[2] and verdict.choose(entries[:2]) is None
