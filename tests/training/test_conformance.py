"""Every algorithm over every kind of space, with and without demonstrations and memory: train, save, load, act."""

import functools
import shutil
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import offline_rl
from offline_rl import OfflineRLError, Simplex
from offline_rl.algorithms import ALGORITHMS
from offline_rl.algorithms.config import OnlineConfig
from offline_rl.core import spaces
from tests.envs import Masked, Spaces
from tests.helpers import ROOT
from tests.learners import can_remember, tiny

METRICS_PAGE = (ROOT / "docs/metrics.md").read_text()
VECTOR, IMAGE = Box(-1, 1, (3,)), Box(0, 255, (8, 9, 3), np.uint8)
NESTED = Dict(picture=IMAGE, more=Tuple([Discrete(3, start=1), Dict(x=Box(-1, 1, (2, 2), np.float64))]))
SPACES = {
    "vector-discrete": (VECTOR, Discrete(3, start=-1)),
    "discrete-multidiscrete": (Discrete(4, start=2), MultiDiscrete([2, 3], start=[1, 0])),
    "multidiscrete-multibinary": (MultiDiscrete([2, 3]), MultiBinary(3)),
    "image-box": (IMAGE, Box(100, 300, (2,))),
    "multibinary-unbounded": (MultiBinary(4), Box(-np.inf, np.inf, (1,), np.float64)),
    "nested-simplex": (NESTED, Simplex(3)),
    "scalar-nested": (Box(0, 1, ()), Dict(move=Box(-1, 1, (2, 2)), pick=Tuple([Discrete(2), Box(0, 9, (1,), int)]))),
}
MEMORY = {"model.use_lstm": True, "model.lstm_cell_size": 4, "model.max_seq_len": 3, "model.lstm_use_prev_action": True}
CASES = [
    pytest.param(name, pair, demos, id=f"{name}-{label}{'-demos' * demos}")
    for name, algorithm in ALGORITHMS.items()
    for label, pair in SPACES.items()
    for demos in (False, True)
    if algorithm.supports(pair[1]) and (demos or issubclass(algorithm.Config, OnlineConfig))
    if name != "world" or not spaces.has_pictures(pair[0])
]


@pytest.mark.parametrize("memory", [{}, MEMORY], ids=["plain", "memory"])
@pytest.mark.parametrize(("name", "pair", "with_demos"), CASES)
def test_trains_saves_loads_and_acts(name, pair, with_demos, memory):
    if memory and not can_remember(name):
        memory = {"model.history" if name == "world" else "model.chunks.history": 3}
    env, demos = functools.partial(Spaces, *pair), "demos.parquet" if with_demos else None
    if demos:
        offline_rl.record(env, episodes=3, out=demos)
    online = issubclass(ALGORITHMS[name].Config, OnlineConfig)
    trainer = offline_rl.Trainer(
        name, env=env, demos=demos, steps=16 if online else 3, out="run", workers=0, options=tiny(name, **memory)
    )
    last = list(trainer)[-1]
    assert last["updates"] > 0 and all(np.isfinite(value) for value in last.values())
    assert [key for key in last if f"`{key}`" not in METRICS_PAGE] == []

    shutil.move("run", "moved")
    Path("demos.parquet").unlink(missing_ok=True)
    policy, played = offline_rl.load_policy("moved"), []
    for _ in range(2):
        policy.reset()
        pair[0].seed(0)
        played.append([policy(pair[0].sample()) for _ in range(4)])
    assert all(pair[1].contains(action) for action in played[0])
    assert str(played[0]) == str(played[1])


def test_an_unsupported_pair_is_refused_with_the_algorithms_that_would_work():
    with pytest.raises(OfflineRLError, match=r"ddpg cannot choose actions from Discrete\(2\).*ppo, a3c, dqn, bc"):
        offline_rl.Trainer("ddpg", env="CartPole-v1", steps=10, out="run")


@pytest.mark.parametrize("name", [name for name, kind in ALGORITHMS.items() if kind.supports(Masked.action_space)])
def test_illegal_actions_are_never_taken(name):
    """The environment raises on one."""
    offline_rl.record(Masked, episodes=4, out="demos.jsonl")
    run = offline_rl.train(name, env=Masked, demos="demos.jsonl", steps=32, out="run", workers=0, options=tiny(name))
    assert all(abs(value) < 1e4 for value in run.metrics()[-1].values())
    assert offline_rl.record(Masked, run, noise=0.5, episodes=10, out="more.jsonl")["steps"] == 50


def test_demonstrations_that_break_their_own_mask_are_refused():
    offline_rl.record(Masked, episodes=2, out="demos.jsonl")
    demos = offline_rl.load("demos.jsonl")
    demos = demos.with_columns(actions=demos["obs"]["action_mask"].argmin(1) + 1)
    with pytest.raises(OfflineRLError, match="10 actions that their 'action_mask' forbids"):
        offline_rl.train("bc", demos=demos, steps=1, out="run")


def test_a_mask_in_the_info_can_be_moved_into_the_observation():
    import gymnasium

    taxi = next(name for name in gymnasium.registry if name.startswith("Taxi"))
    offline_rl.record(lambda: offline_rl.MaskFromInfo(gymnasium.make(taxi)), episodes=1, out="taxi.parquet")
    steps = offline_rl.load("taxi.parquet")
    assert steps["obs"]["action_mask"][np.arange(steps.steps), steps["actions"]].all()
