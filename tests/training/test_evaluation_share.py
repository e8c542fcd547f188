"""Evaluation keeps to its share of a run's time, on a clock that only environments move."""

import time

import gymnasium
import pytest

import offline_rl

CLOCK = [0.0]


def slow_pendulum():
    def tick(obs):
        CLOCK[0] += 1
        return obs

    env = gymnasium.make("Pendulum-v1", max_episode_steps=10)
    return gymnasium.wrappers.TransformObservation(env, tick, env.observation_space)


def evaluated_rows(monkeypatch, **options):
    monkeypatch.setattr(time, "perf_counter", lambda: CLOCK[0])
    options |= {"train_batch_size": 50, "num_envs": 1, "num_sgd_iter": 1, "evaluation_duration": 5}
    run = offline_rl.train("ppo", env=slow_pendulum, steps=1000, out="run", options=options)
    return [row["steps"] for row in run.metrics() if "evaluation/return_mean" in row]


def test_by_default_it_takes_under_a_fifth_and_ends_the_run(monkeypatch):
    # An evaluation takes 55 ticks, and training 1,100: there is time for five.
    assert evaluated_rows(monkeypatch) == [100, 500, 800, 1000]


@pytest.mark.parametrize("options", [{"evaluation_interval": 100}, {"evaluation_share": 0.0}])
def test_what_was_asked_for_is_never_skipped(options, monkeypatch):
    assert evaluated_rows(monkeypatch, **options) == list(range(100, 1001, 100))
