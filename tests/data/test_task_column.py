"""The column `task` comes back from every format by its text."""

import json

import numpy as np
import pytest

import offline_rl
from offline_rl import Dataset

pytestmark = pytest.mark.filterwarnings("ignore")

TEXTS = ["open the drawer", 'öffne "die", Tür\r\n和门', "=close it", "=close it"]
OUTPUTS = {
    "all.jsonl": None,
    "all.parquet": None,
    "all.csv": None,
    "all.npz": None,
    "all.hdf5": None,
    "all-v0": "minari",
}


def episodes(texts, start=0):
    steps = 3 * len(texts)
    path = np.float32(start + np.arange(steps + 1))[:, None] * np.float32([1, 2])
    columns = {"obs": path[:-1], "new_obs": path[1:], "actions": path[:-1] / 100, "rewards": np.ones(steps)}
    columns["terminateds"] = np.arange(steps) % 3 == 2
    return Dataset.from_arrays(columns | ({"task": [x for x in texts for _ in range(3)]} if any(texts) else {}))


def tasks_in(path):
    data = offline_rl.load(path)
    return [text or None for text in data["task"][data.first_rows]]


@pytest.mark.parametrize("out", OUTPUTS)
@pytest.mark.parametrize("parts", [[TEXTS], [TEXTS, [None]], [[None, None], TEXTS, [None], ["wave"]]])
def test_tasks_survive_merging_into_every_format(out, parts):
    for number, texts in enumerate(parts):
        episodes(texts, 100 * number).save(f"{number}.parquet")
    offline_rl.merge([f"{number}.parquet" for number in range(len(parts))], out, file_format=OUTPUTS[out])
    assert tasks_in(out) == [text for texts in parts for text in texts]


@pytest.mark.parametrize("out", OUTPUTS)
def test_data_without_tasks_gains_no_column(out):
    offline_rl.merge([episodes([None]), episodes([None], 100)], out, file_format=OUTPUTS[out])
    assert "task" not in offline_rl.load(out)


def test_split_and_filter_keep_each_episodes_task():
    episodes(TEXTS).save("all.npz")
    offline_rl.split("all.npz", "one.csv", "two.hdf5", fraction=0.5)
    offline_rl.filter_episodes("all.npz", "long.jsonl", min_length=2)
    assert sorted(tasks_in("one.csv") + tasks_in("two.hdf5")) == sorted(TEXTS) == sorted(tasks_in("long.jsonl"))


def test_libero_files_give_their_instruction():
    h5py = pytest.importorskip("h5py")
    for name, instruction in (("a", "turn on the stove"), ("b", ['"open ', 'the drawer"'])):
        with h5py.File(f"{name}_demo.hdf5", "w") as file:
            data = file.create_group("data")
            data.attrs["problem_info"] = json.dumps({"problem_name": "kitchen", "language_instruction": instruction})
            data.attrs["env_args"] = json.dumps({"type": 1, "env_name": "Kitchen"})
            for demo in ("demo_0", "demo_1"):
                for key in ("obs/joint_states", "obs/ee_pos", "actions", "states", "robot_states"):
                    data[f"{demo}/{key}"] = np.random.default_rng(0).normal(size=(4, 3))
                data[f"{demo}/rewards"] = data[f"{demo}/dones"] = np.uint8([0, 0, 0, 1])
    assert tasks_in("*_demo.hdf5") == 2 * ["turn on the stove"] + 2 * ["open the drawer"]
