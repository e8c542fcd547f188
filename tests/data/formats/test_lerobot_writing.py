import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import offline_rl
from offline_rl import DataError, Dataset, OfflineRLWarning
from offline_rl.data.formats import lerobot_statistics, lerobot_tables, lerobot_videos
from offline_rl.data.writing.saving import write
from tests.data.formats.test_lerobot import LENGTHS, STATE, TOP, WRIST, describe, numbers_of, write_named, write_set
from tests.helpers import assert_same, cli_json, refused

IDS = np.repeat(range(3), LENGTHS)
LAST = np.append(np.diff(IDS) > 0, True)


def steps(obs=STATE, **columns):
    return Dataset.from_arrays({"obs": obs, "actions": -STATE, "eps_id": IDS} | columns)


def back(*datasets, **options):
    write(datasets, "out", file_format="lerobot", **{"fps": 10} | options)
    return offline_rl.load("out")


def meta(name):
    return json.loads(Path(f"out/meta/{name}.json").read_text())


def test_a_set_comes_back_with_its_names_rate_robot_and_frames():
    write_named("arm", {"motors": ["pan", "lift"]}, [0, 1], (TOP, WRIST), robot_type="so101")
    cli_json("convert", "arm", "arm.parquet")
    cli_json("convert", "arm.parquet", "out", "--format", "lerobot", "--task", "stack the cups")
    info, dataset = meta("info"), offline_rl.load("out")
    assert (info["codebase_version"], info["fps"], info["robot_type"]) == ("v3.0", 10, "so101")
    assert (info["total_episodes"], info["total_frames"], info["total_tasks"]) == (3, 16, 1)
    assert info["features"]["action"] == {"dtype": "float32", "shape": [2], "names": ["pan", "lift"]}
    assert info["features"]["observation.state"]["names"] == ["pan", "lift"]
    assert not [name for name in info["features"] if name.startswith(("next", "interv"))]
    assert_same(dataset["obs"]["state"], STATE)
    assert numbers_of(dataset["obs"]["images"]["wrist"]) == list(range(16))
    assert set(dataset["task"]) == {"stack the cups"} and dataset.lengths.tolist() == LENGTHS
    assert pd.read_parquet("out/meta/tasks.parquet").index.tolist() == ["stack the cups"]


def test_unusual_features_keep_their_names():
    write_set(2, ("wrist_image",), index=range(16), effort=list(STATE), intervention=IDS == 1, **{"next.success": LAST})
    path = Path("set/data/chunk-000/file-000.parquet")
    pd.read_parquet(path).rename(columns={"observation.state": "state", "action": "actions"}).to_parquet(path)
    effort = {"dtype": "float32", "shape": [2], "names": ["pan", "lift"]}
    describe(features={"wrist_image": {"dtype": "video", "shape": [64, 64, 3]}, "effort": effort})
    assert_same(offline_rl.load("set")["intervened"], IDS == 1)
    offline_rl.convert("set", "out", file_format="lerobot")
    assert meta("info")["features"].keys() == {*pd.read_parquet(path), "wrist_image", "task_index"}
    assert meta("info")["features"]["effort"] == effort


def test_outcomes_tasks_and_other_columns():
    tasks, notes = np.array(["left", "right", "left"], object)[IDS], np.array(list("abcdefghijklmnop"), object)
    ends = {"terminateds": LAST & (IDS == 0), "truncateds": LAST & (IDS > 0)}
    extras = {"rewards": STATE[:, 0], "task": tasks, "note": notes, "intervened": IDS == 2, "force": STATE[:, :1]}
    dataset = back(steps(**ends, **extras, timestamp=STATE[:, 1]))
    for name, column in (ends | extras | {"source_timestamp": STATE[:, 1]}).items():
        assert_same(dataset[name], column, name)
    episodes = pd.read_parquet("out/meta/episodes")
    assert [list(own) for own in episodes["tasks"]] == [["left"], ["right"], ["left"]]
    assert episodes["dataset_to_index"].tolist() == [4, 11, 16]
    assert_same(pd.read_parquet("out/data")["next.done"].to_numpy(), LAST)


def test_episodes_without_end_flags_stay_valid_alone_and_beside_others():
    back(steps())
    assert "next.done" not in meta("info")["features"] and offline_rl.validate("out")["valid"]
    both = back(steps(), steps(STATE + 1, terminateds=LAST), overwrite=True)
    assert_same(both["truncateds"], np.append(LAST, IDS < 0))
    assert_same(both["terminateds"], np.append(IDS < 0, LAST))
    assert offline_rl.validate("out")["valid"]


def test_only_a_flag_may_be_missing_from_some_episodes():
    with pytest.warns(OfflineRLWarning, match="'grip', which only some episodes have"):
        dataset = back(steps(grip=IDS), steps(np.float64(STATE) + 1e-9, intervened=IDS == 1))
    assert "grip" not in dataset and "task" not in dataset
    assert_same(dataset["intervened"], np.append(IDS < 0, IDS == 1))
    assert_same(dataset["obs"][16:], np.float64(STATE) + 1e-9)


def test_statistics_are_those_of_all_steps():
    colours = np.uint8(np.arange(16)[:, None] * [1, 5, 10])
    back(steps({"state": STATE, "images": {"top": np.tile(colours[:, None, None], (1, 8, 8, 1))}}))
    state, camera = meta("stats")["observation.state"], meta("stats")[TOP]
    expected = {"mean": STATE.mean(0), "std": STATE.std(0), "max": STATE.max(0), "q10": np.quantile(STATE, 0.1, 0)}
    assert all(np.allclose(state[name], value) for name, value in expected.items()) and state["count"] == [16]
    assert np.allclose(camera["mean"], colours.mean(0)[:, None, None] / 255, atol=0.003)
    assert np.allclose(pd.read_parquet("out/meta/episodes")["stats/action/min"][1], -STATE[10])


def test_quantiles_come_from_a_bounded_sample(monkeypatch):
    monkeypatch.setattr(lerobot_statistics, "_MOST_NUMBERS", 2000)
    statistics = lerobot_statistics.Statistics()
    for episode in np.arange(50_000).reshape(100, -1):
        statistics.add(episode, len(episode))
    assert statistics.held <= 2000 and statistics.of_dataset()["q50"] == pytest.approx([25_000], rel=0.1)


@pytest.mark.parametrize(("shape", "error"), [((9, 12, 3), 0), ((67, 70, 3), 0), ((72, 96, 3), 4), ((16, 16, 1), 0)])
def test_pictures_of_any_size_over_several_files(shape, error, monkeypatch):
    monkeypatch.setattr(lerobot_videos, "VIDEO_MEGABYTES", -1)
    monkeypatch.setattr(lerobot_tables, "MEGABYTES", -1)
    pictures = np.random.default_rng(0).integers(256, size=(16, *((1, 1, 3) if error else shape)), dtype=np.uint8)
    pictures = np.broadcast_to(pictures, (16, *shape))
    dataset = back(steps(pictures), fps=29.97)
    assert dataset.header.rate == 29.97 and np.abs(dataset["obs"] - pictures.astype(int)).max() <= error
    assert len(list(Path("out").rglob("*.mp4"))) == len(list(Path("out/data").rglob("*.parquet"))) == 3


def test_depths_and_other_grids_are_exact():
    random = np.random.default_rng(0)
    obs = {"depth": np.float32(random.integers(20_000, size=(16, 8, 8, 1))), "map": random.random((16, 32, 32))}
    dataset = steps(obs)
    dataset.metadata["depth_in_millimetres"] = True
    assert_same(back(dataset)["obs"], obs)
    assert meta("info")["features"]["observation.depth"]["info"] == {"is_depth_map": True, "depth_unit": "mm"}


@pytest.mark.parametrize(("env", "fps"), [("Pendulum-v1", 20), ("CartPole-v1", 50)])
def test_a_recording_has_the_rate_of_its_environment(env, fps):
    offline_rl.record(env, "random", episodes=2, out="demos.parquet")
    with pytest.warns(OfflineRLWarning, match="no final observations, so 2 are left out"):
        offline_rl.convert("demos.parquet", "out", file_format="lerobot")
    before, after = offline_rl.load("demos.parquet"), offline_rl.load("out")
    assert (meta("info")["fps"], after.env_id, after.action_space) == (fps, env, before.action_space)
    for name in ("obs", "actions", "rewards", "terminateds", "truncateds"):
        assert_same(after[name], before[name], name)


def test_the_rate_is_never_made_up():
    steps().save("log.parquet")
    assert "--fps" in refused("convert", "log.parquet", "out", "--format", "lerobot")
    assert not Path("out").exists()
    write_set(2, ())
    assert "contradicts" in refused("convert", "set", "out", "--format", "lerobot", "--fps", 30)
    offline_rl.convert("set", "out", file_format="lerobot", time="timestamp", every="200ms")
    assert meta("info")["fps"] == 5


def test_no_episode_spans_a_gap():
    t = np.append(np.arange(10), np.arange(20, 26))
    with pytest.warns(OfflineRLWarning, match="each of the 1 "):
        dataset = back(steps(eps_id=IDS * 0, t=t, terminateds=t == 25))
    assert dataset.lengths.tolist() == [10, 6] and dataset["truncateds"][9]


def test_only_a_folder_that_is_still_as_we_wrote_it_is_replaced():
    back(steps(np.zeros((16, 8, 8, 3), np.uint8)))
    assert_same(back(steps(), overwrite=True)["obs"], STATE)
    describe("out", robot_type="changed by another tool")
    with pytest.raises(DataError, match="holds other things"):
        back(steps(), overwrite=True)
    assert offline_rl.load("out").steps == 16
