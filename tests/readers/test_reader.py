import gc
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

import offline_rl
from offline_rl import Dataset, Reader
from offline_rl.algorithms import ALGORITHMS
from offline_rl.data.demos.spool import Spool
from offline_rl.readers.steps import BatchShape
from tests.helpers import columns, small_dataset
from tests.learners import sample_task, tiny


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
    assert next(Reader(dataset).sweep()).count == 5
    (batch,) = Reader(dataset, shape=BatchShape(n_step=3, gamma=0.5)).sweep()
    assert batch["t"].tolist() == [0, 1, 0, 1]  # the terminal step needs no successor; the truncated one does
    assert batch["discounts"].tolist() == [0, 0, 0.25, 0.5]
    assert np.array_equal(batch["new_obs"][2:].ravel(), [104, 104])


def streamed(lengths, **options):
    small_dataset(lengths).save("large.parquet", overwrite=True)
    reader = Reader(offline_rl.stream("large.parquet", limits={"memory_bytes": 30_000}), seed=0, **options)
    assert isinstance(reader.demos, Spool)
    return reader


def test_data_over_the_memory_limit_is_mixed_from_all_over_and_drawn_evenly():
    reader = streamed([500] * 8, batch_size=100)
    drawn = np.stack([reader.next()["eps_id"] for _ in range(400)])
    assert min(len(set(batch)) for batch in drawn) >= 6  # though a pool is smaller than two episodes
    np.testing.assert_allclose(np.bincount(drawn.ravel()) / drawn.size, 1 / 8, atol=0.02)
    assert torch.cat([batch["rewards"] for batch in reader.sweep()]).tolist() == list(range(4000))


def test_streamed_sequences_come_from_whole_episodes():
    reader = streamed([30] * 100, shape=BatchShape(seq_len=30))
    assert all((reader.next()["t"] == torch.arange(30)).all() for _ in range(30))


def test_a_reader_carries_on_from_its_saved_position():
    first, second = streamed([50] * 40), streamed([50] * 40)
    for _ in range(9):
        first.next()
    second.load_state_dict(first.state_dict())
    assert all(torch.equal(first.next()["obs"], second.next()["obs"]) for _ in range(9))


@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_algorithm_trains_on_streamed_data_and_leaves_no_file(name, monkeypatch):
    Path("scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(Path("scratch").resolve()))
    demos = offline_rl.stream(sample_task(name)["demos"], limits={"memory_bytes": 20_000})
    run = offline_rl.train(name, env=sample_task(name)["env"], demos=demos, steps=16, out="run", options=tiny(name))
    assert run.settings["demos_return_mean"] == pytest.approx(offline_rl.load(demos.paths).return_mean)
    gc.collect()
    assert not list(Path("scratch").glob("*.spool"))
