import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import offline_rl
from offline_rl import OfflineRLWarning
from tests.helpers import assert_same, refused

FRAMES = np.random.default_rng(0).integers(256, size=(6, 9, 12, 3), dtype=np.uint8)
STEPS = {"action": np.linspace(0.1, 0.9, 6), "episode": np.zeros(6, int)}


def encoded(pictures, kind):
    def one(picture):
        Image.fromarray(picture).save(file := io.BytesIO(), kind, lossless=True)
        return file.getvalue()

    return [one(picture) for picture in pictures]


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP", "BMP"])
@pytest.mark.parametrize("cell", [bytes, list, lambda data: {"bytes": data, "path": None}])
def test_in_a_table(kind, cell):
    cells = [cell(data) for data in encoded(FRAMES, kind)]
    column = pa.array(cells, pa.list_(pa.uint8()) if cell is list else None)
    pq.write_table(pa.table(STEPS | {"obs": column}), "a.parquet")
    assert_same(offline_rl.load("a.parquet", limits={"memory_bytes": 3000})["obs"], FRAMES)


@pytest.mark.parametrize("group", ["", "data/demo_0/"])
@pytest.mark.parametrize("storage", ["padded", "ragged", "strings"])
def test_in_hdf5(storage, group):
    h5py, files = pytest.importorskip("h5py"), encoded(FRAMES, "PNG")
    with h5py.File("a.hdf5", "w") as file:
        file.update({group + name: column for name, column in (STEPS | {"obs/qpos": np.eye(6)}).items()})
        if storage == "ragged":
            top = file.create_dataset(f"{group}obs/top", 6, h5py.vlen_dtype(np.uint8))
            for row, data in enumerate(files):
                top[row] = np.frombuffer(data, np.uint8)
        else:
            strings = np.array(files, "S900")
            file[f"{group}obs/top"] = strings if storage == "strings" else strings.view(np.uint8).reshape(6, -1)
    assert_same(offline_rl.load("a.hdf5")["obs"]["top"], FRAMES)


def test_depth_keeps_its_bits_and_sizes_must_agree():
    depths = np.uint16(FRAMES[..., 0]) + 1000
    pq.write_table(pa.table(STEPS | {"obs": encoded(depths, "PNG")}), "a.parquet")
    assert_same(offline_rl.load("a.parquet")["obs"], depths)
    pq.write_table(pa.table(STEPS | {"obs": encoded([*FRAMES[:5], FRAMES[5, :8]], "JPEG")}), "a.parquet")
    assert "the pictures of obs change" in refused("inspect", "a.parquet")


def test_a_calibration_in_each_episode_is_left_out():
    with pytest.importorskip("h5py").File("a.hdf5", "w") as file:
        arrays = {"obs/top": FRAMES, "actions": STEPS["action"], "camera/lens": np.eye(3), "camera/gain": np.ones(6)}
        file.update({f"data/demo_0/{name}": array for name, array in arrays.items()})
    with pytest.warns(OfflineRLWarning, match="camera/lens does not have a row per step"):
        assert list(offline_rl.load("a.hdf5")["camera"]) == ["gain"]
