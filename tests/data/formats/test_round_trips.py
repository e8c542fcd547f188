import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from hypothesis import given

import offline_rl
from offline_rl import DataError, Dataset
from offline_rl.core.batch import as_column, object_column
from offline_rl.data.schema import objects
from tests.data import strategies
from tests.envs import Spaces
from tests.helpers import assert_same, assert_same_dataset, cli_json, columns, small_dataset


@given(strategies.datasets())
def test_any_dataset_survives_both_formats_bit_for_bit(drawn):
    dataset, given_columns = drawn
    assert_same(dict(dataset.batch), as_column(given_columns))
    with tempfile.TemporaryDirectory() as folder:
        lines, table = Path(folder, "a.jsonl"), Path(folder, "b.parquet")
        dataset.save(lines)
        offline_rl.convert(lines, table)
        for path in (lines, table):
            assert_same_dataset(offline_rl.load(path), dataset)


@given(strategies.datasets())
def test_any_dataset_survives_arrow_and_pandas(drawn):
    dataset, _ = drawn
    assert_same_dataset(Dataset.from_arrow(dataset.to_arrow()), dataset)
    assert_same_dataset(Dataset.from_pandas(dataset.to_pandas()), dataset)


@given(strategies.values)
def test_any_value_survives_as_strict_json(value):
    text = objects.dumps(value)
    json.loads(text, parse_constant=pytest.fail)
    assert_same(objects.loads(text), value)


def test_the_float_that_rounds_twice_survives():
    rewards = np.array([0x15AE43FD, 0x95AE43FD, 1, 0x80000000, 0x7F7FFFFF], np.uint32).view(np.float32)
    small_dataset(rewards=rewards).save("a.jsonl")
    assert_same(offline_rl.load("a.jsonl")["rewards"], rewards)


def test_json_lines_are_plain_sample_batches_with_one_episode_each():
    small_dataset(infos=[{"hit": np.bool_(True)}] * 5).save("a.jsonl")
    first, second = map(json.loads, Path("a.jsonl").read_text().splitlines())
    assert set(first) == {"type", "infos", *columns()}
    assert (first["type"], first["obs"], second["t"]) == ("SampleBatch", [[0], [1], [2]], [0, 1])
    assert first["infos"][0]["offline_rl"]["format_version"] == 1 and first["infos"][1]["hit"] is True


def test_parquet_is_one_typed_row_per_step_for_plain_pandas():
    space = Dict(frames=Box(0, 255, (2, 4, 3), np.uint8), pair=Tuple([Discrete(2), Box(0, 1, (2,))]))
    offline_rl.record(lambda: Spaces(space, Discrete(2)), episodes=2, out="a.parquet")
    frame, dataset = pd.read_parquet("a.parquet"), offline_rl.load("a.parquet")
    assert len(frame) == 10 and (frame.dtypes["terminateds"], frame.dtypes["actions"]) == (bool, np.int64)
    assert_same(np.stack([np.stack(rows) for rows in frame["obs"][3]["frames"]]), dataset["obs"]["frames"][3])
    assert frame["obs"][3]["pair"]["0"] == dataset["obs"]["pair"][0][3]


def test_dict_actions_that_hold_matrices_convert_both_ways_and_train():
    actions = Dict(grid=Box(-1, 1, (2, 3), np.float64), mode=Discrete(3))
    offline_rl.record(lambda: Spaces(Box(0, 1, (2,)), actions), episodes=3, out="a.jsonl")
    cli_json("convert", "a.jsonl", "b.parquet")
    cli_json("convert", "b.parquet", "c.jsonl")
    assert Path("c.jsonl").read_bytes() == Path("a.jsonl").read_bytes()
    for name in ("b.parquet", "c.jsonl"):
        cli_json("train", "bc", "--demos", name, "--steps", 2, "--out", f"run-{name}")
        assert offline_rl.load_policy(f"run-{name}")(np.zeros(2))["grid"].shape == (2, 3)


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_stacked_frames_keep_their_bytes_and_axes(name):
    frames = np.random.default_rng(0).integers(256, size=(5, 2, 64, 64), dtype=np.uint8)
    small_dataset(obs=frames, new_obs=frames).save(name)
    assert_same(offline_rl.load(name)["obs"], frames)


def test_spaces_come_from_the_data_or_from_an_environment():
    dataset = small_dataset(actions=np.array([[0, -1], [2, 0], [1, 1], [0, 0], [0, 0]]))
    assert dataset.observation_space == Box(-np.inf, np.inf, (1,))
    assert dataset.action_space == MultiDiscrete([3, 3], start=[0, -1])
    small_dataset(actions=np.linspace(-1, 0.5, 5)[:, None]).save("a.parquet")
    assert offline_rl.load("a.parquet").action_space == Box(-1, 0.5, (1,), np.float64)
    fitted = offline_rl.load("a.parquet", env="tests.envs:Counter")
    assert (fitted.action_space, fitted["actions"].dtype) == (Box(-2, 2, (1,)), np.float32)
    with pytest.raises(DataError, match=r"a.parquet.*does not fit CartPole-v1: obs has shape \(1,\)"):
        offline_rl.load("a.parquet", env="CartPole-v1")


@pytest.mark.parametrize("name", ["all.parquet", "all.jsonl"])
def test_columns_that_appear_or_change_later_are_kept(name, monkeypatch):
    monkeypatch.setattr("offline_rl.data.formats.parquet._ROW_GROUP_BYTES", 1)
    parts = [
        small_dataset([2], score=[1, 2]),
        small_dataset([1], score=[0.5], note=["hi"]),
        small_dataset([1], score=["n/a"]),
    ]
    offline_rl.merge(parts, name)
    merged = offline_rl.load(name)
    assert merged["score"].tolist() == [1, 2, 0.5, "n/a"]
    assert_same(merged["note"], object_column([None, None, "hi", None]))


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_newer_format_version_is_refused(name, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("offline_rl.data.schema.header.FORMAT_VERSION", 99)
        small_dataset().save(name)
    with pytest.raises(DataError, match=r"format version 99\. Upgrade"):
        offline_rl.load(name)
