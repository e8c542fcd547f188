import functools
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box

import offline_rl
from examples.beta_policy import BetaPPO
from examples.gru import GRU
from offline_rl import Model
from offline_rl.algorithms import ALGORITHMS
from offline_rl.core import spaces
from offline_rl.core.batch import leaves
from tests.envs import Counter, Masked, Spaces
from tests.goal_envs import Point
from tests.helpers import cli_json, refused
from tests.learners import tiny
from tests.training.test_conformance import MEMORY, NESTED, SPACES

SHIFTED = Box(40, 90, (3,)), Box(np.float32([-3, 1]), np.float32([5, 2]))


class StartsAwake(GRU):
    def initial_state(self):
        return [torch.ones(self.gru.hidden_size)]


class OwnForward(Model):
    def forward(self, batch, state=None):
        return super().forward(offline_rl.Batch(batch, obs=batch["obs"].flip(-1)), state)


CASES = {
    **{name: (name, SHIFTED, {}) for name in ALGORITHMS if name != "dqn"},
    "dqn": ("dqn", (Masked.observation_space, Masked.action_space), {}),
    **{label: ("ppo", pair, {}) for label, pair in SPACES.items()},
    "masked": ("cql", (Masked.observation_space, Masked.action_space), {}),
    "mixture": ("bc", SHIFTED, {"model.action_distribution": "mixture"}),
    "beta": ("ppo", SHIFTED, {"model.action_distribution": "beta"}),
    "lstm": ("td3", SHIFTED, MEMORY | {"model.lstm_use_prev_reward": True}),
    "nested-lstm": ("ppo", (NESTED, SPACES["scalar-nested"][1]), MEMORY),
    "flow-nested": ("flow", (NESTED, Box(-1, 1, (2, 2))), {"model.chunks.executed": 3, "model.chunks.history": 3}),
    "relative-goal": ("td3", (Point.observation_space, Point.action_space), {"model.relative_goal": True}),
    "own-memory": ("bc", SHIFTED, {"model.custom_model": StartsAwake}),
    "own-forward": ("bc", SHIFTED, MEMORY | {"model.custom_model": OwnForward}),
}


def trained(name, pair, options):
    """With weights large enough that actions differ from step to step, and reach their bounds."""
    env = Masked if pair[0] is Masked.observation_space else functools.partial(Spaces, *pair)
    offline_rl.record(env, episodes=3, out="demos.parquet")
    rates = {"actor_lr" if "actor_lr" in ALGORITHMS[name].Config.dotted_keys() else "lr": 0.03}
    options = tiny(name, **options, **rates)
    offline_rl.train(name, env=env, demos="demos.parquet", steps=16, out="first", workers=0, options=options)
    Path("demos.parquet").unlink()
    return shutil.move("first", "run")


def runner(path, names):
    if path.endswith(".onnx"):
        session = onnxruntime.InferenceSession(path)
        assert [each.name for each in session.get_inputs()] == names
        return lambda inputs: session.run(None, dict(zip(names, inputs)))
    module = torch.export.load(path).module()
    return lambda inputs: [x.numpy() for x in leaves(module(*map(torch.from_numpy, inputs)))]


@pytest.mark.parametrize(
    ("case", "out"), [*((case, "a.onnx") for case in CASES), *((case, "a.pt2") for case in ("iql", "nested-lstm"))]
)
def test_an_export_agrees_with_load_policy_over_an_episode_at_any_batch_size(case, out):
    name, (observation_space, action_space), options = CASES[case]
    described = cli_json("export", trained(name, (observation_space, action_space), options), "--out", out)
    names, shapes = ([each[key] for each in described["inputs"]] for key in ("name", "shape"))
    run = runner(out, names)
    observation_space.seed(0)
    for rows in (1, 3):
        policies = [offline_rl.load_policy("run") for _ in range(rows)]
        state = [np.zeros((rows, shapes[names.index("state")][1]), np.float32)] if "state" in names else []
        for step in range(4):
            obs, reward = [observation_space.sample() for _ in range(rows)], np.full(rows, step + 1, np.float32)
            inputs = [x.astype(np.float32) for x in leaves(spaces.stack(observation_space, obs))]
            outputs = run(inputs + state + [reward] * ("prev_reward" in names))
            state = outputs[-1:] if state else []
            expected = leaves(spaces.stack(action_space, [act(x, step + 1) for act, x in zip(policies, obs)]))
            for ours, theirs in zip(outputs, expected):
                assert ours.shape == theirs.shape and ours.dtype.kind == ("f" if theirs.dtype.kind == "f" else "i")
                np.testing.assert_allclose(ours, theirs, atol=1e-5, rtol=2e-7)  # float32 is coarser than that at 100


class Branches(torch.nn.Module):
    def __init__(self, observation_space):
        super().__init__()

    def forward(self, obs):
        return obs if obs.sum() > 0 else -obs


def test_what_cannot_be_exported_is_said():
    offline_rl.train("ppo", env=Counter, steps=16, out="run", options=tiny("ppo", **{"model.custom_model": Branches}))
    offline_rl.train(BetaPPO, env=Counter, steps=16, out="own")
    assert "must not branch on values" in refused("export", "run", "--out", "a.pt2")
    assert "user-written policy" in refused("export", "own", "--out", "a.pt2")
    assert "End its name in .onnx" in refused("export", "run", "--out", "a.pkl")
    assert not list(Path().glob("*a.p*"))
    Path("a.onnx").write_text("precious")
    assert "--overwrite" in refused("export", "run", "--out", "a.onnx")
