import numpy as np
import pytest
import torch

from offline_rl import Dataset, Reader
from offline_rl.readers.steps import BatchShape
from tests.helpers import columns, small_dataset


def test_steps_are_equally_likely_whatever_the_size_of_their_file():
    small_dataset([2], source=["small"] * 2).save("small.jsonl")
    small_dataset([10, 8], source=["large"] * 18).save("large.parquet")
    batch = Reader(["small.jsonl", "large.parquet"], 10_000, seed=0).next()
    assert batch.count == 10_000
    assert (batch["source"] == "small").mean() == pytest.approx(0.1, abs=0.01)


def test_batches_are_seeded_fresh_and_on_the_device():
    first, again, other = (Reader(small_dataset(), 32, seed=seed) for seed in (1, 1, 2))
    drawn = first.next()["obs"]
    assert torch.equal(drawn, again.next()["obs"])
    assert not torch.equal(drawn, other.next()["obs"]) and not torch.equal(drawn, first.next()["obs"])
    assert Reader(small_dataset(), device="meta").next()["obs"].is_meta


def test_sequences_stay_in_their_episode_and_cover_each_step_once():
    (batch,) = Reader(small_dataset([5, 2]), shape=BatchShape(seq_len=3, burn_in=2)).sweep()
    real = batch["mask"] > 0
    assert batch["mask"].tolist() == [[1, 1, 1], [1, 1, 0], [1, 1, 0]]
    assert batch["rewards"][real].tolist() == [0, 1, 2, 3, 4, 5, 6]
    assert batch["is_first"][real].tolist() == [1, 0, 0, 0, 0, 1, 0]
    assert batch["prev_rewards"][real & ~batch["is_first"]].tolist() == [0, 1, 2, 3, 5]
    assert batch["burn_in"]["mask"].tolist() == [[0, 0], [1, 1], [0, 0]]
    assert batch["burn_in"]["rewards"][1].tolist() == [1, 2]


def test_windows_are_discounted_by_their_own_length_and_time_limits_bootstrap():
    (batch,) = Reader(small_dataset([2, 3]), shape=BatchShape(n_step=3, gamma=0.5)).sweep()
    assert batch["rewards"].tolist() == [0.5, 1, 4.5, 5, 4]
    assert batch["discounts"].tolist() == [0, 0, 0.125, 0.25, 0.5]
    assert batch["new_obs"].ravel().tolist() == [2, 2, 105, 105, 105]


def test_a_step_without_a_next_observation_is_cloned_but_never_bootstrapped():
    steps = columns([2, 3])
    del steps["new_obs"]
    dataset = Dataset.from_arrays(steps)
    assert Reader(dataset).sweep()[0].count == 5
    (batch,) = Reader(dataset, shape=BatchShape(n_step=3, gamma=0.5)).sweep()
    assert batch["t"].tolist() == [0, 1, 0, 1]  # the terminal step needs no successor; the truncated one does
    assert batch["discounts"].tolist() == [0, 0, 0.25, 0.5]
    assert np.array_equal(batch["new_obs"][2:].ravel(), [104, 104])
