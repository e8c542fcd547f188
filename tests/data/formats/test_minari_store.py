import pytest

import offline_rl
from tests.helpers import cli_json, refused

pytest.importorskip("h5py")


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
