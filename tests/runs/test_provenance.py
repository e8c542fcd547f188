"""A run is scored in the environment that it came from, and its policy sees inputs as it did in training."""

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import wrappers
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Tuple

import offline_rl
from offline_rl import OfflineRLError
from offline_rl.exporting import NO_ACTION
from tests.envs import Spaces
from tests.learners import tiny


def clone_of(env, steps=40):
    with offline_rl.RecordExperience(env, "a.parquet") as recorded:
        recorded.reset(seed=0)
        recorded.action_space.seed(0)
        for _ in range(steps):
            if any(recorded.step(recorded.action_space.sample())[2:4]):
                recorded.reset()
    return offline_rl.train("bc", demos=offline_rl.stream("a.parquet", assume="as-is"), steps=1, out="run")


def test_keywords_and_the_time_limit_reach_the_clone():
    env = gymnasium.make("FrozenLake-v1", desc=["SFF", "FFG"], map_name=None, is_slippery=False, render_mode="ansi")
    made = clone_of(wrappers.RecordEpisodeStatistics(wrappers.TimeLimit(env, 7))).environment()()
    assert made.spec.max_episode_steps == 7
    assert made.spec.kwargs == {"desc": ["SFF", "FFG"], "map_name": None, "is_slippery": False}


@pytest.mark.parametrize(
    ("wrap", "word"),
    [(lambda env: wrappers.ClipReward(env, -1, 0), "ClipReward"), (lambda env: env.unwrapped, "unwrapped")],
)
def test_a_clone_of_a_wrapped_environment_is_scored_only_where_it_is_told_to(wrap, word):
    run = clone_of(wrap(gymnasium.make("Pendulum-v1")))
    with pytest.raises(OfflineRLError, match=f"{word}.*--env"):
        offline_rl.evaluate(run)
    assert offline_rl.evaluate(run, "Pendulum-v1", episodes=1).lengths == [200]


def test_the_wrappers_of_an_id_are_its_own(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec(
        "Swing-v0", lambda steps=9: wrappers.TimeLimit(gymnasium.make("Pendulum-v1").unwrapped, steps)
    )
    monkeypatch.setitem(gymnasium.registry, "Swing-v0", spec)
    run = clone_of(gymnasium.make("Swing-v0", steps=4))
    assert [offline_rl.evaluate(run, env, episodes=1).lengths for env in (None, "tests.envs:Swing-v0")] == [[4], [4]]


def test_an_offline_learner_is_scored_under_the_keywords_of_its_logs():
    offline_rl.record("Pendulum-v1", episodes=2, out="a.parquet", env_args={"max_episode_steps": 3, "g": 2.5})
    given = {"demos": "a.parquet", "steps": 1, "options": {"evaluation_duration": 1}}
    run = offline_rl.train("bc", env="Pendulum-v1", env_args={"g": 1.5}, out="run", **given)
    assert run.metrics()[-1]["evaluation/length_mean"] == 3 and run.settings["env_args"]["g"] == 1.5


@pytest.mark.parametrize("wrapper", [wrappers.NormalizeObservation, wrappers.NormalizeReward])
def test_running_statistics_are_refused_unless_frozen(wrapper):
    env = wrapper(gymnasium.make("CartPole-v1"))
    for use in (
        lambda: offline_rl.Recorder("a.jsonl", env),
        lambda: offline_rl.Trainer("ppo", env=lambda: env, steps=1, out="run"),
    ):
        with pytest.raises(OfflineRLError, match=wrapper.__name__):
            use()
    env.update_running_mean = False
    assert offline_rl.record(lambda: env, episodes=1, out="a.jsonl")["episodes"] == 1


def test_the_step_on_which_autoreset_only_resets_is_not_recorded():
    env = wrappers.Autoreset(gymnasium.make("CartPole-v1", max_episode_steps=3))
    with pytest.raises(OfflineRLError, match="Autoreset"):
        offline_rl.Recorder("a.jsonl", env)
    with offline_rl.RecordExperience(env, "a.jsonl") as recorded:
        recorded.reset(seed=0)
        for _ in range(11):
            recorded.step(1)
    found = offline_rl.load("a.jsonl")
    assert found.lengths.tolist() == [3, 3, 3] and found["rewards"].all() and abs(found["obs"][::3]).max() <= 0.05


def untrained(obs_space, action_space, **options):
    return offline_rl.train(
        "ppo", env=lambda: Spaces(obs_space, action_space), steps=1, out="run", options=tiny("ppo", **options)
    )


def exported(run, name):
    """A function that runs the file, and the size of its state."""
    inputs = {each["name"]: each["shape"] for each in offline_rl.export(run, name)["inputs"]}
    if name.endswith(".onnx"):
        session = onnxruntime.InferenceSession(name)
        return lambda *given: session.run(None, dict(zip(inputs, map(np.float32, given)))), inputs["state"][1]
    module = torch.export.load(name).module()
    return lambda *given: [x.numpy() for x in module(*(torch.tensor(np.float32(x)) for x in given))], inputs["state"][1]


@pytest.mark.parametrize("name", ["a.onnx", "a.pt2"])
def test_an_export_gives_no_action_for_a_row_that_the_policy_refuses(name):
    seen = Dict(camera=Box(0, 255, (16, 16, 3), np.uint8), mode=Discrete(3), x=Box(-1, 1, (2,)))
    run = untrained(seen, Tuple([Box(-1, 1, (2,)), Discrete(3, start=-1), MultiBinary(2)]), **{"model.use_lstm": True})
    camera, mode, x = np.full((7, 16, 16, 3), 40.0), np.float32([1, 1, 1, 1, 1, 3, 0.5]), np.zeros((7, 2))
    camera[1], x[2, 0], x[3, 1] = 0, np.nan, -np.inf
    camera[4] /= 255
    act, state_size = exported(run, name)
    floats, *whole, after = act(camera, mode, x, np.zeros((7, state_size)))
    refusals = [False, False, True, True, True, True, True]
    assert np.isnan(floats).all(1).tolist() == (after == 0).all(1).tolist() == refusals
    assert all((each.reshape(7, -1) == NO_ACTION).all(1).tolist() == refusals for each in whole)
    policy = run.load_policy()
    for row, is_refused in enumerate(refusals):
        obs = {"camera": camera[row : row + 1], "mode": mode[row : row + 1], "x": x[row : row + 1]}
        if is_refused:
            with pytest.raises(OfflineRLError, match=r"obs\.(camera|mode|x)"):
                policy.predict(obs)
        else:
            np.testing.assert_allclose(policy.predict(obs)[0][0], floats[row], atol=1e-5)


def test_bytes_are_refused_by_a_policy_of_fractions():
    policy = untrained(Box(0, 1, (16, 16, 3)), Discrete(2)).load_policy()
    assert policy(np.full((16, 16, 3), 0.5)) in (0, 1)
    with pytest.raises(OfflineRLError, match="divide it by 255"):
        policy(np.full((16, 16, 3), 128, np.uint8))
