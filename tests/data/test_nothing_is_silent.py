"""What could be misread gets a word, and what is optional changes no value."""

import sys

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import offline_rl
from offline_rl import OfflineRLWarning, RecordExperience
from tests.envs import Spaces
from tests.helpers import assert_same_dataset


@pytest.mark.parametrize("workers", [0, 1])
def test_recording_warns_once_of_rewards_that_are_not_finite(workers):
    def broken():
        return gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), lambda _: float("nan"))

    with pytest.warns(OfflineRLWarning, match="rewards is not finite.*episode 0, at t=0") as caught:
        assert offline_rl.record(broken, episodes=3, out="a.parquet", workers=workers)["episodes"] == 3
    assert len(caught) == 1


def test_the_wrapper_warns_of_observations_that_are_not_finite():
    env = gymnasium.wrappers.TransformObservation(gymnasium.make("CartPole-v1"), lambda obs: obs + np.inf, None)
    with pytest.warns(OfflineRLWarning, match="obs is not finite"), RecordExperience(env, "a.jsonl") as recorded:
        recorded.reset(seed=0)
        recorded.step(0)


def test_json_lines_read_the_same_without_pysimdjson(monkeypatch):
    space = Dict(camera=Box(0, 255, (2, 3), np.uint8), joints=Box(-1, 1, (3,)), time=Box(0, 1, (1,), np.float64))
    for out in ("a.jsonl", "a.parquet"):
        offline_rl.record(lambda: Spaces(space, Discrete(3), length=12), episodes=2, out=out)
    usual = offline_rl.load("a.jsonl")
    monkeypatch.setitem(sys.modules, "simdjson", None)
    monkeypatch.delitem(sys.modules, "offline_rl.data.decoding.rows.json_arrays", raising=False)
    assert_same_dataset(offline_rl.load("a.jsonl"), usual)
    assert "offline_rl.data.decoding.rows.json_arrays" not in sys.modules
    assert (usual["obs"]["joints"] == offline_rl.load("a.parquet")["obs"]["joints"]).all()
