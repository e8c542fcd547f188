"""Diffusion Policy's stores, written here by the library."""

import json
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import offline_rl
from offline_rl import DataError, OfflineRLWarning
from tests.helpers import EXTERNAL, assert_same, cli_json, needs_external_data, refused

zarr = pytest.importorskip("zarr")
RNG = np.random.default_rng(0)
STATE, ACTION = np.float32(RNG.normal(size=(2, 16, 2)))
FRAMES = RNG.integers(256, size=(16, 12, 12, 3), dtype=np.uint8)


def write_store(version=2, ends=(4, 11, 16), **arrays):
    root = zarr.open_group("a.zarr", mode="w", zarr_format=version)
    root.create_array("meta/episode_ends", data=np.array(ends))
    for name, values in ({"action": ACTION} | arrays).items():
        root.create_array(f"data/{name}", data=values, chunks=(3, *values.shape[1:]))
    return root


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("packing", [None, "zip", "gztar"])
def test_pictures_join_the_state_as_bytes(version, packing):
    write_store(version, state=STATE, img=np.float32(FRAMES), n_contacts=STATE[:, :1])
    path = shutil.make_archive("a.zarr", packing, "a.zarr") if packing else "a.zarr"
    dataset = offline_rl.load(path, limits={"memory_bytes": 30_000})
    assert dataset.lengths.tolist() == [4, 7, 5] and "n_contacts" in dataset
    assert_same(dataset["obs"], {"state": STATE, "img": FRAMES})
    assert_same(dataset["actions"], ACTION)
    assert np.flatnonzero(~dataset["has_new_obs"]).tolist() == [3, 10, 15]


def test_shards_are_read_and_a_clone_trains():
    write_store(3, state=STATE).create_array("data/img", data=FRAMES, chunks=(2, 12, 12, 3), shards=(6, 12, 12, 3))
    assert_same(offline_rl.load("a.zarr")["obs"]["img"], FRAMES)
    assert cli_json("train", "bc", "--demos", "a.zarr", "--steps", 2, "--out", "run")["steps"] == 2


def test_pictures_packed_as_jpeg_2000():
    codecs = pytest.importorskip("imagecodecs.numcodecs")
    codecs.register_codecs(verbose=False)
    packed = codecs.Jpeg2k(reversible=True)
    write_store().create_array("data/img", data=FRAMES, chunks=(1, 12, 12, 3), compressors=packed)
    assert_same(offline_rl.load("a.zarr")["obs"], FRAMES)


def test_several_states_are_told_and_can_be_chosen():
    write_store(pose=STATE, joints=2 * STATE, timestamp=np.arange(16.0), top=FRAMES, wrist=np.float32(FRAMES) / 255)
    with pytest.warns(OfflineRLWarning, match="joints, pose, top, wrist.*--map obs="):
        obs = offline_rl.load("a.zarr")["obs"]
    assert_same(obs, {"joints": 2 * STATE, "pose": STATE, "top": FRAMES, "wrist": np.float32(FRAMES) / 255})
    Path("a.zarr/data/wrist/0.0.0.0").write_bytes(b"never unpacked")
    assert_same(offline_rl.load("a.zarr", columns={"obs": "pose,top"})["obs"], {"pose": STATE, "top": FRAMES})
    assert offline_rl.load("a.zarr", columns={"obs": "pose,joints"})["obs"].shape == (16, 4)


class Touch:
    def __reduce__(self):
        return Path.touch, (Path("ran").resolve(),)


@pytest.mark.parametrize(
    ("version", "change"),
    [
        (2, {"compressor": {"id": "pickle"}}),
        (2, {"compressor": None, "filters": [{"id": "pickle"}]}),
        (3, {"codecs": [{"name": "bytes"}, {"name": "numcodecs.zlib", "configuration": {"id": "pickle"}}]}),
        (3, {"codecs": [{"name": "sharding_indexed", "configuration": {"codecs": [{"name": "numcodecs.pickle"}]}}]}),
    ],
)
def test_a_pickle_codec_is_never_used(version, change):
    write_store(version, state=STATE)
    description = Path("a.zarr/data/state", ".zarray" if version == 2 else "zarr.json")
    description.write_text(json.dumps(json.loads(description.read_text()) | change))
    Path("a.zarr/data/state", "0.0" if version == 2 else "c/0/0").write_bytes(pickle.dumps(Touch()))
    assert "pickle" in refused("inspect", "a.zarr") and not Path("ran").exists()


def test_faults_are_named(monkeypatch):
    write_store(ends=(4, 11), state=STATE)
    with pytest.raises(DataError, match="episode_ends accounts for 11 rows, but there are 16"):
        offline_rl.load("a.zarr")
    write_store(state=STATE)
    Path("a.zarr/data/state/1.0").unlink()
    assert "chunk of data/state at row 3 is missing" in refused("inspect", "a.zarr")
    assert not offline_rl.load("a.zarr", assume="as-is")["obs"][3:6].any()
    Path("a.zarr/data/state/1.0").write_bytes(b"\0" * 40)
    assert "a.zarr: it is damaged" in refused("inspect", "a.zarr")
    monkeypatch.setitem(sys.modules, "zarr", None)
    assert "pip install '.[zarr]'" in refused("inspect", "a.zarr")


@pytest.mark.parametrize("version", [2, 3])
def test_chunks_that_hold_only_zeros_need_not_be_stored_but_others_must(version):
    state, action = np.float32(RNG.normal(size=(2, 100, 2)))
    action[15:47] = 0  # a robot at rest
    arrays = {"state": state, "action": action, "reward": np.float32(np.arange(100) == 99), "cost": state[:, 0]}
    root = zarr.open_group("a.zarr", mode="w", zarr_format=version)
    root.create_array("meta/episode_ends", data=np.array([40, 100]))
    for name, values in (arrays | {"idle": np.zeros(100, bool)}).items():
        root.create_array(f"data/{name}", data=values, chunks=(10, *values.shape[1:]))
    assert len(list(Path("a.zarr/data/reward").rglob("[0-9]"))) == 1
    assert_same(offline_rl.load("a.zarr")["actions"], action)
    assert offline_rl.validate("a.zarr")["valid"]
    Path("a.zarr/data/cost", "9" if version == 2 else "c/9").unlink()
    assert "chunk of data/cost at row 90 is missing" in refused("inspect", "a.zarr")


@needs_external_data
def test_pusht_agrees_with_its_table():
    store, table = (offline_rl.load(EXTERNAL / f"demos/pusht-human.{kind}") for kind in ("zarr.zip", "parquet"))
    assert (store.episodes, store.steps) == (206, 25_650)
    np.testing.assert_allclose(store["actions"][store["has_new_obs"]], table["actions"])
