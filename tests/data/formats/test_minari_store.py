import types

import pytest

import offline_rl
from offline_rl import DataError
from tests.helpers import assert_same, cli_json, refused

pytest.importorskip("h5py")
pytestmark = pytest.mark.filterwarnings("ignore::offline_rl.OfflineRLWarning")


class MinariDataset:
    """With the members of Minari's class that are used."""

    def __init__(self, episodes):
        self.episode_indices = episodes
        self.storage = types.SimpleNamespace(data_path="store/cartpole/mine-v0/data", total_episodes=3)


@pytest.fixture
def stored(monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", "store")
    offline_rl.record("CartPole-v1", "random", episodes=3, out="demos.parquet")
    offline_rl.convert("demos.parquet", "store/cartpole/mine-v0", file_format="minari")
    return offline_rl.load("demos.parquet")


def test_an_id_is_looked_up_unless_it_is_a_path(stored):
    assert cli_json("inspect", "cartpole/mine-v0")["steps"] == stored.steps
    assert "minari download cartpole/yours-v2" in refused("inspect", "cartpole/yours-v2")
    offline_rl.convert(stored.select([0]), "cartpole/mine-v0", file_format="minari")
    assert offline_rl.load("cartpole/mine-v0").episodes == 1


def test_a_dataset_object_gives_its_own_episodes(stored):
    assert offline_rl.load([MinariDataset(range(3)), "demos.parquet"]).episodes == 6
    assert_same(offline_rl.load(MinariDataset([2, 0]))["obs"], stored.select([2, 0])["obs"])
    assert offline_rl.inspect(MinariDataset([1]), env="CartPole-v1")["steps"] == stored.lengths[1]
    assert offline_rl.merge([MinariDataset([1]), MinariDataset([0, 2])], "all.parquet")["steps"] == stored.steps
    with pytest.raises(DataError, match="concatenate"):
        offline_rl.load([MinariDataset([1]), "demos.parquet"])
