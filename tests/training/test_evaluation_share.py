"""Evaluation keeps to its share of a run's steps, whatever the clock says."""

import itertools
import time

import pytest

import offline_rl
from offline_rl.training import evaluating


def evaluated_rows(monkeypatch, stop_at=None, free_calls=10, **options):
    monkeypatch.setattr(evaluating, "_FREE_CALLS", free_calls)
    options |= {
        "train_batch_size": 50,
        "num_envs": 1,
        "num_sgd_iter": 1,
        "evaluation_duration": 5,
        "evaluation_envs": 1,
    }
    given = {
        "env": "Pendulum-v1",
        "env_args": {"max_episode_steps": 10},
        "steps": 1000,
        "out": "run",
        "options": options,
    }
    if stop_at:
        next(row for row in offline_rl.Trainer("ppo", **given) if row["steps"] >= stop_at)
    run = offline_rl.train("ppo", resume=True, **given)
    return [row["steps"] for row in run.metrics() if "evaluation/return_mean" in row]


@pytest.mark.parametrize(("tick", "stop_at"), [(1e-6, None), (100.0, None), (1.0, 550)])
def test_by_default_it_takes_a_fifth_and_ends_the_run(tick, stop_at, monkeypatch):
    monkeypatch.setattr(time, "perf_counter", itertools.count(0, tick).__next__)
    # An evaluation takes 50 steps, and training 1,000: a fifth of all allows for four before the last.
    assert evaluated_rows(monkeypatch, stop_at) == [100, 500, 800, 1000]


@pytest.mark.parametrize("options", [{"evaluation_interval": 100}, {"evaluation_share": 0.0}])
def test_what_was_asked_for_is_never_skipped(options, monkeypatch):
    assert evaluated_rows(monkeypatch, **options) == list(range(100, 1001, 100))


def test_the_free_evaluations_are_spread_over_the_run(monkeypatch):
    assert evaluated_rows(monkeypatch, free_calls=250) == [100, 200, 400, 600, 800, 1000]
