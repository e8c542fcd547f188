import numpy as np
import pytest
import torch

from offline_rl import Batch
from offline_rl.core.batch import leaves
from offline_rl.readers import tensors
from offline_rl.readers.priorities import Priorities
from offline_rl.readers.replay import ReplayBuffer
from offline_rl.readers.steps import BatchShape
from tests.helpers import columns


def buffer(capacity, shape=None, **options):
    return ReplayBuffer(capacity, shape or BatchShape(n_step=1), seed=0, device=torch.device("cpu"), **options)


def test_windows_follow_interleaved_episodes_across_additions_and_the_wrap():
    replay, steps = buffer(6, BatchShape(n_step=2, gamma=0.5)), Batch(columns([4, 4]))
    for t in range(4):
        replay.add(steps.rows(np.array([t, 4 + t])))
    batch, _ = replay.sample(200)
    found = {(float(o), float(r), float(d)) for o, r, d in zip(batch["obs"], batch["rewards"], batch["discounts"])}
    assert found == {(1, 2, 0.25), (2, 3.5, 0), (3, 3, 0), (105, 8, 0.25), (106, 9.5, 0.25), (107, 7, 0.5)}


def test_a_sequence_whose_past_is_overwritten_gets_no_burn_in():
    replay = buffer(5, BatchShape(seq_len=2, burn_in=2, n_step=1))
    for t in range(6):
        replay.add(Batch(columns([6])).rows(slice(t, t + 1)))
    batch, _ = replay.sample(50)
    assert set(zip(batch["obs"][:, 0, 0].tolist(), batch["burn_in"]["mask"].sum(1).tolist())) == {(2, 0), (4, 2)}


@pytest.mark.parametrize("shape", [BatchShape(), BatchShape(n_step=2), BatchShape(seq_len=2, burn_in=1, n_step=2)])
@pytest.mark.parametrize(("spare", "home"), [(10**6, "meta"), (10, "cpu")])
def test_steps_too_large_for_the_device_stay_on_the_host_and_their_batches_go_over(shape, spare, home, monkeypatch):
    monkeypatch.setattr(tensors, "spare_bytes", lambda device: spare)
    replay = ReplayBuffer(8, shape, seed=0, device=torch.device("meta"))
    replay.add(Batch(columns([6])))
    assert {leaf.device.type for leaf in leaves(replay.steps.columns)} == {home}
    assert all(leaf.is_meta for leaf in leaves(replay.sample(4)[0]))


def test_priorities_set_probabilities_and_weights_and_new_rows_get_the_greatest():
    replay, steps = buffer(10, alpha=0.5, beta=0.4, eps=1e-9), Batch(columns([4]))
    replay.add(steps.rows(slice(3)))
    replay.update_priorities(np.arange(3), torch.tensor([1.0, -4, 16]))
    replay.add(steps.rows(slice(3, 4)))
    batch, rows = replay.sample(40_000)
    np.testing.assert_allclose(np.bincount(rows) / 40_000, np.array([1, 2, 4, 4]) / 11, atol=0.01)
    np.testing.assert_allclose(batch["weights"], np.array([1, 2, 4, 4])[rows] ** -0.4, rtol=1e-6)
    lone, (row,) = replay.sample(1)  # the greatest weight is the buffer's, not the batch's
    assert lone["weights"].item() == pytest.approx([1, 2, 4, 4][row] ** -0.4)


@pytest.mark.parametrize("capacity", [1, 16, 17, 257, 5000])
def test_the_tree_draws_only_what_has_weight(capacity):
    priorities, rows = Priorities(capacity), np.unique([0, capacity // 2, capacity - 1])
    priorities[rows] = np.full(len(rows), 0.3)
    assert set(priorities.sample(300, np.random.default_rng(0))) == set(rows)
    assert priorities.least == 0.3
