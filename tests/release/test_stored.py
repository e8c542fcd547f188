"""What users stored with a release opens whole in every later one. The samples are never written again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import offline_rl
from offline_rl.core.batch import take
from offline_rl.readers.demonstrations import Demonstrations
from tests.helpers import assert_same, assert_same_dataset, cli_json, columns

V1 = Path(__file__).parent / "v1"
V2, V3 = V1.with_name("v2"), V1.with_name("v3")
EXPECTED = json.loads((V1 / "expected.json").read_text())
pytestmark = pytest.mark.filterwarnings("ignore::offline_rl.OfflineRLWarning")


def rich():
    """What the lossless samples hold."""
    steps = columns(note=["a", "=b", "", "é", "c"], infos=[{"at": np.float32([t, 1])} for t in range(5)])
    for name in ("obs", "new_obs"):
        steps[name] = {"x": steps[name], "mode": np.arange(5) % 2 + 1}
    space = Dict(x=Box(-np.inf, 200, (1,)), mode=Discrete(2, start=1))
    return offline_rl.Dataset.from_arrays(steps, space, Discrete(2), env_id="Sample-v0", metadata={"by": "a script"})


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.jsonl.zst", "a.parquet", "shards", "interrupted.parquet"])
def test_lossless_formats(name):
    assert_same_dataset(offline_rl.load(V1 / name), rich())


@pytest.mark.parametrize("name", ["a.csv", "a.npz", "a.hdf5", "minari"])
def test_other_formats(name):
    found = offline_rl.load(V1 / name)
    assert_same({key: found[key].tolist() for key in columns()}, {key: x.tolist() for key, x in columns().items()})


def frames(t):
    return {"top": np.uint8(np.arange(192).reshape(8, 8, 3) + t), "stack": np.uint8(np.indices((3, 8, 8)).sum(0) + t)}


@pytest.mark.parametrize("path", [V1 / "pictures.parquet", V2 / "pictures.parquet", V2 / "interrupted.parquet"])
def test_pictures_open_and_take_more(path):
    for file in path.parent.glob(f"{path.name}*"):
        shutil.copy(file, file.name)
    stored = offline_rl.load(path.name)
    both = {"observation_space": stored.observation_space, "action_space": stored.action_space}
    with offline_rl.Recorder(path.name, append=True, **both) as recorder:
        recorder.add(frames(5), 0, 1.0, frames(6), True)
    for dataset, lengths in ((stored, [3, 2]), (offline_rl.load(path.name), [3, 2, 1])):
        assert dataset.lengths.tolist() == lengths
        for t in range(dataset.steps):
            assert_same(take(dataset.batch.select("obs", "new_obs"), t), {"obs": frames(t), "new_obs": frames(t + 1)})


@pytest.mark.parametrize("name", EXPECTED)
def test_a_run_acts_as_it_did_reports_and_resumes(name):
    policy = offline_rl.load_policy(shutil.copytree(V1 / name, "run"))
    actions = [policy(np.float32([0.6, 0.8, speed])) for speed in range(3)]
    np.testing.assert_allclose(actions, EXPECTED[name], atol=1e-5)
    assert cli_json("report", "run", "--out", "a.html")["runs"] == 1
    algorithm = offline_rl.Run("run").settings["algorithm"]
    resumed = cli_json("train", algorithm, "--demos", V1 / "demos.parquet", "--steps", 32, "--out", "run", "--resume")
    assert resumed["steps"] == 32


def test_an_old_run_resumes_on_files_that_reading_has_come_to_refuse(monkeypatch):
    read = Demonstrations.read

    def strictly(sources, **others):
        if not all("as-is" in source.options.assume for source in sources):
            raise offline_rl.DataError("It has two readings.")
        return read(sources, **others)

    shutil.copytree(V2 / "run-flow", "run")
    monkeypatch.setattr(Demonstrations, "read", strictly)
    assert cli_json("train", "flow", "--demos", V1 / "demos.parquet", "--steps", 17, "--out", "run", "--resume")
    assert offline_rl.Run("run").settings["format_version"] == 2


def test_a_run_from_a_gpu_and_from_before_an_option_existed_goes_on():
    config = Path(shutil.copytree(V1 / "run-td3", "run"), "config.toml")
    text = config.read_text().replace('device = "cpu"', 'device = "cuda"').replace("use_huber = false\n", "")
    assert "cuda" in text and "use_huber" not in text
    config.write_text(text)
    assert cli_json("evaluate", "run", "--episodes", 1)["episodes"] == 1
    assert cli_json("train", "td3", "--demos", V1 / "demos.parquet", "--steps", 24, "--out", "run", "--resume")


@pytest.mark.parametrize(("name", "expected"), json.loads((V2 / "expected.json").read_text()).items())
def test_a_run_of_version_2_acts_as_it_did_and_resumes(name, expected):
    policy = offline_rl.load_policy(shutil.copytree(V2 / name, "run"))
    np.testing.assert_allclose([policy(np.float32([0.6, 0.8, speed])) for speed in range(3)], expected, atol=1e-5)
    algorithm = name.removeprefix("run-")
    resumed = cli_json("train", algorithm, "--demos", V1 / "demos.parquet", "--steps", 32, "--out", "run", "--resume")
    assert resumed["steps"] == 32


@pytest.mark.parametrize(("name", "expected"), json.loads((V3 / "expected.json").read_text()).items())
def test_a_run_of_version_3_acts_as_it_did_and_reports(name, expected):
    policy = offline_rl.load_policy(shutil.copytree(V3 / name, "run"))
    np.testing.assert_allclose([policy(np.float32([0.6, 0.8, speed])) for speed in range(3)], expected, atol=1e-5)
    assert cli_json("report", "run", "--out", "a.html")["runs"] == 1
    if (algorithm := name.removeprefix("run-")) == "improve":
        assert "Not shown to be better" in Path("a.html").read_text()
    else:
        resumed = cli_json(
            "train", algorithm, "--demos", V1 / "demos.parquet", "--steps", 32, "--out", "run", "--resume"
        )
        assert resumed["steps"] == 32


def test_a_dataset_keeps_its_formula():
    assert offline_rl.load(V3 / "formula.parquet").metadata["reward_formula"] == "-abs(level)"
