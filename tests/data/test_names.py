"""The names of columns, and the labels of text, stay with the data."""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Discrete, MultiDiscrete

import offline_rl
from offline_rl import DataError, Dataset
from offline_rl.core.names import Names
from offline_rl.data.demos import gathering as demos
from offline_rl.data.episode_set import aligned
from tests.helpers import cli_json

LOG = pd.DataFrame(
    {
        "Temp, in [°C]": [20.5, 21.5, 22.5],
        "Mode": ["MAN", "AUTO", "MAN"],
        "Pump": ["on", "off", "on"],
        "Fan": ["low", "high", "high"],
        "Valve": [10.5, 20.5, 30.5],
        "Steam": [1.5, 2.5, 3.5],
        "episode": 0,
        "reward": 1.0,
    }
)
TEMP = "Temp, in [°C]"
COLUMNS = {"obs": [TEMP, "Mode"], "actions": "Pump"}
NAMES = Names((TEMP, "Mode=AUTO", "Mode=MAN"), ("Pump",), {"Mode": ("AUTO", "MAN"), "Pump": ("off", "on")})


def dataset(frame=LOG, **columns):
    return Dataset.from_pandas(frame, columns=COLUMNS | columns)


def test_text_is_one_hot_in_observations_and_discrete_in_actions():
    LOG.to_csv("a.csv", index=False)
    for data in (dataset(), offline_rl.load("a.csv", columns=COLUMNS | {"obs": f"{TEMP},mode"})):
        assert data.names == NAMES == Names.from_json(NAMES.to_json())
        assert data["obs"].tolist() == [[20.5, 0, 1], [21.5, 1, 0], [22.5, 0, 1]]
        assert data["actions"].tolist() == [1, 0, 1] and data.action_space == Discrete(2)
    assert dataset(actions="Pump,Fan").action_space == MultiDiscrete([2, 2])
    with pytest.raises(DataError, match="mix text with the numbers of 'Valve'"):
        dataset(actions="Pump,Valve")


@pytest.mark.filterwarnings("ignore::offline_rl.OfflineRLWarning")
@pytest.mark.parametrize("suffix", ["parquet", "jsonl", "jsonl.gz", "csv", "npz", "hdf5", "minari"])
def test_names_come_through_a_file(suffix):
    dataset().save(f"a.{suffix}")
    again = offline_rl.load(f"a.{suffix}")
    steps = 2 if suffix == "minari" else 3  # it has no place for a step whose final observation is unknown
    assert again.names == NAMES and (again["obs"] == dataset()["obs"][:steps]).all()
    assert again["actions"].tolist() == [1, 0, 1][:steps]
    assert cli_json("inspect", f"a.{suffix}")["names"] == NAMES.to_json()


def test_names_survive_the_methods_and_the_spool():
    data = Dataset.concatenate([dataset()] * 2)
    fitted = data.with_spaces(Box(0, 99, (3,)), Discrete(2))
    spool = demos.gather([data, offline_rl.stream(save(data, "a.parquet"), limits={"memory_bytes": 10})])
    for part in (data.select([0]), *data.split(0.5), fitted, Dataset.from_pandas(data.to_pandas()), spool):
        assert part.names == NAMES
    assert data.with_columns(obs=np.zeros((6, 2))).names.obs == ()


def save(data, name):
    data.save(name)
    return name


@pytest.mark.parametrize("fitted", [False, True])
def test_another_order_and_other_labels_are_aligned(fitted):
    first, second = dataset(), dataset(LOG.assign(Mode="CAS", Pump="half"), obs=["Mode", TEMP])
    if fitted:
        first, second = (data.with_spaces(data.observation_space, data.action_space) for data in (first, second))
    paths = [save(first, "logs/a.parquet"), save(second, "logs/b.jsonl")]
    offline_rl.merge(paths, "merged.parquet")
    offline_rl.merge([first, paths[1]], "mixed.jsonl")
    every = [Dataset.concatenate([first, second]), demos.gather(paths)]
    for both in (*every, *map(offline_rl.load, ("logs", paths, "merged.parquet", "mixed.jsonl"))):
        assert both.names.obs == (TEMP, "Mode=AUTO", "Mode=CAS", "Mode=MAN")
        assert both["obs"][[0, 3]].tolist() == [[20.5, 0, 0, 1], [20.5, 0, 1, 0]]
        assert both["actions"].tolist() == [2, 1, 2, 0, 0, 0] and both.action_space == Discrete(3)
    with pytest.raises(DataError, match="'CAS', which is not among its labels"):
        aligned(second, NAMES)


def test_the_bounds_of_actions_move_with_their_columns():
    data = dataset(actions="Valve,Steam").with_spaces(Box(0, 99, (3,)), Box(0, np.float32([100, 5])))
    swapped = aligned(data, dataset(actions="Steam,Valve").names)
    assert swapped["actions"][0].tolist() == [1.5, 10.5] and swapped.action_space.high.tolist() == [5, 100]


def test_a_label_that_first_occurs_in_a_late_chunk_has_its_code_from_the_start():
    late = pd.concat([LOG.assign(episode=i, Pump="on" if i < 9 else "off") for i in range(10)])
    late.to_parquet("a.parquet", row_group_size=3)
    chunks = list(offline_rl.stream("a.parquet", columns=COLUMNS, limits={"memory_bytes": 100}))
    assert len(chunks) > 2 and all(chunk.names == NAMES and chunk.action_space == Discrete(2) for chunk in chunks)
    assert np.concatenate([chunk["actions"] for chunk in chunks]).tolist() == [1] * 27 + [0] * 3


@pytest.mark.parametrize("source", ["logs", ["logs/a.csv", "logs/b.csv"]])
def test_a_pattern_that_finds_other_columns_is_refused(source):
    def write(name, header):
        Path("logs").mkdir(exist_ok=True)
        Path("logs", name).write_text(f"{header},action,terminated,truncated\n0.5,1.5,0,1,0\n")

    write("a.csv", "joint_hip,joint_knee")
    write("b.csv", "joint_knee,joint_hip")
    with warnings.catch_warnings(action="error"):
        assert offline_rl.load(source, columns={"obs": "joint_*"})["obs"].tolist() == [[0.5, 1.5], [1.5, 0.5]]
    write("b.csv", "joint_ankle,joint_hip")
    with pytest.raises(DataError, match=r"b\.csv.*joint_ankle, joint_hip here, but joint_hip, joint_knee"):
        offline_rl.load(source, columns={"obs": "joint_*"})


def test_steps_without_names_join_by_position():
    plain = Dataset.from_arrays(dataset().to_arrays())
    assert Dataset.concatenate([plain, dataset()]).names == NAMES
