"""Joining, splitting and exporting make nothing up."""

import dataclasses

import numpy as np
import pandas as pd
import pytest

import offline_rl
from offline_rl import DataError, OfflineRLWarning
from offline_rl.core.batch import Batch
from offline_rl.core.names import Names
from offline_rl.data.checks.agreement import Agreement
from tests.helpers import assert_same, small_dataset

RNG = np.random.default_rng(0)


def write_arrays(path, obs, **more):
    rows = np.arange(len(obs))
    np.savez(path, obs=obs, actions=RNG.normal(size=(len(obs), 1)), episode=rows // 10, **more)


@pytest.mark.parametrize(("means", "scales"), [([20, 1000, 0], [1, 5, 1]), ([0, 0, 0], [1, 300, 1])])
def test_entries_without_names_must_not_contradict_the_names(means, scales):
    named, unnamed = RNG.normal(means, scales, (2, 60, 3))
    table = pd.DataFrame(named, columns=["obs:temp", "obs:pressure", "obs:flow"])
    table.assign(action=RNG.normal(size=60), episode=np.arange(60) // 10).to_csv("a.csv", index=False)
    write_arrays("b.npz", unnamed)
    assert offline_rl.load(["a.csv", "b.npz"]).names.obs == ("temp", "pressure", "flow")
    write_arrays("b.npz", unnamed[:, [1, 2, 0]])
    for paths in (["a.csv", "b.npz"], ["b.npz", "a.csv"]):
        for sources in (paths, [offline_rl.load(path) for path in paths]):
            with pytest.raises(DataError, match=r"have no names.*like 'pressure' and unlike 'temp'"):
                offline_rl.merge(sources, "all.parquet")
        streams = [offline_rl.stream(path, assume="as-is") for path in paths]
        assert offline_rl.merge(streams, "as-is.parquet", overwrite=True)["steps"] == 120


def test_sound_data_agrees_although_it_drifts_and_has_heavy_tails():
    for seed in range(300):
        rng, agreement = np.random.default_rng(seed), Agreement()
        size = rng.integers(2, 15)
        names = Names(tuple(map(str, range(size))))
        scales, means = 10 ** rng.uniform(-2, 2, size), rng.normal(size=size) * 10 ** rng.uniform(-2, 3, size)
        for own in (names, Names()):
            noise = rng.standard_t(2, (rng.integers(8, 200), size)) * rng.uniform(0.3, 3, size)
            batch = Batch(obs=means + scales * (rng.normal(size=size) + noise), actions=noise[:, 0])
            assert not list(agreement.conflicts(batch, None, own, names, "a")), seed


def test_what_only_a_later_part_states_is_kept(monkeypatch):
    monkeypatch.setattr("offline_rl.data.formats.parquet._ROW_GROUP_BYTES", 1)
    later = small_dataset()
    later.header = dataclasses.replace(later.header, names=Names(("temp",)), rate=5)
    offline_rl.merge([small_dataset(), later], "a.parquet")
    header = offline_rl.load("a.parquet").header
    assert (header.names.obs, header.rate) == (("temp",), 5)


@pytest.mark.parametrize(("out", "file_format"), [("a.jsonl", None), ("set-v0", "minari")])
def test_a_copy_leaves_out_the_passwords_of_its_source(out, file_format):
    source = small_dataset()
    made = {"env_id": "CartPole-v1", "metadata": {"env_args": {"password": "hunter2", "size": 3}}}
    source.header = dataclasses.replace(source.header, **made)
    offline_rl.convert(source, out, file_format=file_format)
    args = offline_rl.load(out).metadata["env_args"]
    assert args["size"] == 3 and "hunter2" not in str(args)


def test_copies_of_an_episode_stay_in_one_part_of_a_split():
    write_arrays("a.npz", RNG.normal(size=(200, 2)))
    offline_rl.convert("a.npz", "a.jsonl")
    offline_rl.split(["a.npz", "a.jsonl"], "train.parquet", "test.parquet", fraction=0.25)
    train, test = (offline_rl.load(f"{name}.parquet") for name in ("train", "test"))
    assert (train.episodes, test.episodes) == (30, 10) and not np.isin(test["obs"], train["obs"]).any()


@pytest.mark.parametrize(("states", "varies"), [(2, True), (3, False), (500, True)])
def test_decisions_that_are_equal_by_chance_are_no_copies(states, varies):
    rng = np.random.default_rng(0)
    state, (actions, rewards) = rng.integers(states, size=600), rng.integers(2, size=(2, 600)) * varies
    steps = {"obs": rng.random((states, 2))[state], "actions": actions, "rewards": rewards, "eps_id": range(600)}
    offline_rl.Dataset.from_arrays(steps | {"terminateds": np.ones(600, bool)}).save("offers.parquet")
    assert "duplicate" not in offline_rl.validate("offers.parquet")["counts"]
    offline_rl.split("offers.parquet", "train.parquet", "test.parquet", fraction=0.5)
    for part in (*offline_rl.load("offers.parquet").split(0.5), offline_rl.load("test.parquet")):
        assert part.episodes == 300 and abs(part.return_mean - rewards.mean()) < 0.06


def test_copies_are_known_though_all_episodes_have_one_first_state():
    obs = np.random.default_rng(0).random((20, 3, 2))
    obs[:, 0] = 0.5
    steps = {"obs": obs.reshape(60, 2), "actions": np.arange(60) % 2, "eps_id": np.arange(60) // 3}
    offline_rl.merge([offline_rl.Dataset.from_arrays(steps)] * 2, "twice.parquet")
    assert offline_rl.validate("twice.parquet")["counts"]["duplicate"] == 20


def test_minari_gets_no_made_up_final_observation():
    pytest.importorskip("h5py")
    obs, rows = RNG.normal(size=(20, 2)), np.arange(20)
    write_arrays("a.npz", obs, rewards=np.float64(rows), timeouts=rows == 9, terminals=rows == 19)
    with pytest.warns(OfflineRLWarning, match="last row of 1 episodes"):
        offline_rl.convert("a.npz", "set-v0", file_format="minari")
    back, kept = offline_rl.load("set-v0"), np.delete(rows, 9)
    assert_same((back["rewards"], back["new_obs"][:-1]), (np.float64(kept), obs[kept[:-1] + 1]))
    assert [np.flatnonzero(x).tolist() for x in (back["truncateds"], ~back["has_new_obs"])] == [[8], [18]]
    with pytest.raises(DataError, match="t=0 does not lead to the next"):
        offline_rl.convert(small_dataset(new_obs=np.full((5, 1), 9, np.float32)), "other-v0", file_format="minari")


@pytest.mark.filterwarnings("ignore:.*cannot hold spaces")
@pytest.mark.parametrize("name", ["a.npz", "a.csv"])
def test_an_unknown_next_observation_stays_unknown_in_a_later_part(name):
    offline_rl.merge([small_dataset(), small_dataset(has_new_obs=np.arange(5) < 4)], name)
    assert np.flatnonzero(~offline_rl.load(name)["has_new_obs"]).tolist() == [9]
