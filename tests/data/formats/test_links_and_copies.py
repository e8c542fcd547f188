"""HDF5 files with links or a user block, and Zarr stores that were copied in part."""

from pathlib import Path

import numpy as np
import pytest

import offline_rl
from tests.helpers import refused


def arrays(steps):
    numbers = np.random.default_rng(steps).normal(size=(steps, 5))
    ends = np.arange(steps) == steps - 1
    return {"observations": numbers[:, :2], "actions": numbers[:, 2:4], "rewards": numbers[:, 4], "terminals": ends}


@pytest.mark.parametrize("user_block", [None, 512, 4096])
def test_an_hdf5_episode_is_read_once_whatever_links_to_it(user_block):
    h5py = pytest.importorskip("h5py")
    with h5py.File("a.h5", "w", userblock_size=user_block) as file:
        file.update({f"episode_{steps}/{name}": x for steps in (3, 4) for name, x in arrays(steps).items()})
        file["best"] = h5py.SoftLink("/episode_4")
    assert offline_rl.load("a.h5").lengths.tolist() == [3, 4]
    with h5py.File("a.h5", "a") as file:
        del file["episode_4"]
    assert "best is a link to /episode_4, which does not exist" in refused("inspect", "a.h5")


@pytest.mark.parametrize(("version", "description"), [(2, ".zarray"), (3, "zarr.json")])
def test_a_zarr_array_without_its_description_is_missed(version, description):
    group = pytest.importorskip("zarr").open_group("a.zarr", mode="w", zarr_format=version)
    for name, array in (arrays(6) | {"extras/7": np.arange(6)}).items():
        group.create_array(name, data=array)
    assert offline_rl.load("a.zarr")["rewards"] == pytest.approx(arrays(6)["rewards"])
    Path("a.zarr/rewards", description).unlink()
    assert "rewards has chunks, but no" in refused("inspect", "a.zarr")
