import numpy as np
import pytest
import torch

import offline_rl
from examples.mirroring import mirror
from offline_rl import Batch, BatchShape, OfflineRLError, Reader
from offline_rl.algorithms import TD3
from offline_rl.core.batch import named_leaves
from offline_rl.readers.replay import ReplayBuffer
from tests.helpers import columns, small_dataset
from tests.learners import sample_task

SHAPES = [
    BatchShape(),
    BatchShape(n_step=3, gamma=0.5),
    BatchShape(seq_len=3),
    BatchShape(seq_len=2, burn_in=2, n_step=2, gamma=0.5),
    BatchShape(history=3, chunk=4),
    BatchShape(n_step=2, gamma=0.5, history=2, chunk=3),
]


def replay_of(lengths, shape, transform, capacity=100, device="cpu"):
    replay = ReplayBuffer(capacity, shape, seed=0, device=torch.device(device), transform=transform)
    replay.add(Batch(columns(lengths)))
    return replay


def assert_same(found, expected):
    for sequences in (x for batch in (found, expected) for x in (batch, batch.get("burn_in", {})) if "is_first" in x):
        for name in ("prev_actions", "prev_rewards"):  # models ignore these at the start of an episode
            sequences[name] = sequences[name] * ~sequences["is_first"]
    found, expected = dict(named_leaves(found)), dict(named_leaves(expected))
    assert found.keys() == expected.keys()
    for name, leaf in expected.items():
        np.testing.assert_array_equal(found[name], leaf, err_msg=name)


@pytest.mark.parametrize("shape", SHAPES)
def test_transforming_windows_equals_transforming_the_stored_steps(shape):
    def changed(steps):
        return {name: 2 * steps[name] + 1 for name in ("obs", "new_obs", "rewards")}

    def transform(window):
        return Batch(window.steps, **changed(window.steps))

    data = small_dataset([7, 1, 5])
    whole = Reader(data.with_columns(**changed(data)), 60, seed=0, shape=shape)
    windows = Reader(data, 60, seed=0, shape=shape, transform=transform)
    for _ in range(2):
        assert_same(windows.next(), whole.next())
    assert_same(next(windows.sweep()), next(whole.sweep()))


def test_a_new_termination_ends_the_sum_and_a_removed_one_lets_the_value_follow():
    def ends_at_two(window):
        window.steps["terminateds"] = window.steps["new_obs"][..., 0] == 2
        window.steps["rewards"] = np.ones(window.steps["mask"].shape)
        return window.steps

    batch = replay_of([4], BatchShape(n_step=3, gamma=0.5), ends_at_two).batch(np.arange(4), np.ones(4))
    assert batch["rewards"].tolist() == [1.5, 1, 1.5, 1]
    assert batch["discounts"].tolist() == [0, 0, 0.25, 0.5]
    assert batch["new_obs"][:, 0].tolist() == [2, 2, 4, 4]


def test_later_steps_are_found_in_interleaved_episodes_that_grow_and_are_written_over():
    def looks_ahead(window):
        now, left = window.steps["obs"][:, window.start, 0], window.steps_left()
        offsets = window.rng.integers(left + 1)
        assert (now % 100 - 20 * (now >= 100) + torch.tensor(left) == t).all()
        assert window.ahead(offsets)["obs"][:, 0].tolist() == (now + torch.tensor(offsets)).tolist()
        assert window.ahead(99)["obs"][:, 0].tolist() == (now + torch.tensor(left)).tolist()
        return window.steps

    replay = ReplayBuffer(7, BatchShape(n_step=2), seed=0, device=torch.device("cpu"), transform=looks_ahead)
    steps = Batch(columns([20, 20]))
    for t in range(20):
        replay.add(steps.rows(np.array([t, 20 + t])))
        if t % 7 < 3:
            assert replay.sample(3)[0].count == 3


def test_random_transforms_resume_and_a_sweep_leaves_them_alone():
    def noisy(window):
        return Batch(window.steps, rewards=window.rng.random(window.steps["mask"].shape))

    first, second = (Reader(small_dataset([5, 5]), 4, seed=seed, transform=noisy) for seed in (0, 1))
    first.next()
    second.load_state_dict(first.state_dict())
    assert_same(next(first.sweep()), next(first.sweep()))
    assert_same(first.next(), second.next())


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda window: None, "must return the window's steps"),
        (lambda window: Batch(window.steps, rewards=window.steps["rewards"][:, 0]), r"'rewards' the shape \[4\]"),
        (lambda window: window.ahead(-1), "0 or more"),
    ],
)
def test_a_faulty_transform_is_named(transform, message):
    with pytest.raises(OfflineRLError, match=message):
        Reader(small_dataset([5]), 4, transform=transform).next()


def test_the_example_mirrors_whole_windows():
    shape, demos = BatchShape(n_step=3, gamma=0.5), sample_task("td3")["demos"]
    plain, mirrored = (Reader(demos, 50, seed=0, shape=shape, transform=x).next() for x in (None, mirror))
    signs = (mirrored["obs"][:, 2:] / plain["obs"][:, 2:]).round()
    assert set(signs.flatten().tolist()) == {-1, 1}
    plain["actions"] *= signs
    plain["obs"][:, 1:] *= signs
    plain["new_obs"][:, 1:] *= signs
    assert_same(mirrored, plain)


@pytest.mark.parametrize("memory", [{}, {"model.use_lstm": True, "model.max_seq_len": 4}], ids=["steps", "sequences"])
def test_an_algorithm_s_transform_reaches_replayed_and_demonstrated_rows(memory):
    seen = []

    class Marking(TD3):
        def batch_transform(self):
            return lambda window: Batch(window.steps, marked=2 * window.steps["mask"])

        def losses(self, batch, wanted=()):
            seen.append(batch.mean(batch["marked"]).item())
            return super().losses(batch, wanted)

    options = {"demo_fraction": 0.5, "train_batch_size": 16, "num_steps_sampled_before_learning_starts": 10} | memory
    offline_rl.train(Marking, **sample_task("td3"), steps=16, out="run", recipe="none", options=options)
    assert set(seen) == {2}
