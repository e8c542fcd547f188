"""Callables and models with Stable-Baselines3's `predict`, as teachers and baselines."""

import zipfile

import gymnasium
import numpy as np
import pytest

import offline_rl
from offline_rl import OfflineRLError
from tests.acting.test_vector_env import counters
from tests.envs import Counter, Masked
from tests.helpers import cli, cli_json


class Counting:
    """A recurrent model for one observation at a time. Its action is a quarter of the steps that it has seen."""

    def predict(self, observation, state=None, episode_start=None, deterministic=False):
        assert deterministic and episode_start.tolist() == [state is None]
        return np.float32([(state or 0) / 4]), (state or 0) + 1


class CountingInBatches:
    __module__ = "stable_baselines3.common.base_class"

    def __init__(self):
        self.calls = 0

    def predict(self, observation, state=None, episode_start=None, deterministic=False):
        self.calls += 1
        state = np.where(episode_start[:, None], 0, state or 0).astype(np.float32)
        return (state / 4).reshape(observation.shape), (state + 1).tolist()


class Controller:
    def reset(self):
        self.steps = -1

    def __call__(self, obs):
        self.steps += 1
        return np.float32([self.steps / 4])


class Leaning:
    def predict(self, observation, state=None, episode_start=None, deterministic=False):
        return np.array(int(observation[2] + observation[3] > 0)), None


LEANING = Leaning()


@pytest.mark.parametrize("env", [Counter, counters])
@pytest.mark.parametrize("kind", [Counting, CountingInBatches, Controller])
def test_each_episode_has_its_own_memory(kind, env):
    offline_rl.record(env, kind(), episodes=5, out="demos.parquet")
    data = offline_rl.load("demos.parquet")
    assert data.episodes == 5 and (data["actions"][:, 0] == data["t"] / 4).all()


def test_a_model_is_asked_once_for_all_copies():
    assert offline_rl.evaluate(model := CountingInBatches(), counters, episodes=3).lengths == [2, 3, 5]
    assert model.calls == 5


def test_a_model_is_recorded_evaluated_and_judged_as_the_function_that_it_computes():
    def lean(obs):
        return int(obs[2] + obs[3] > 0)

    offline_rl.record("CartPole-v1", LEANING, noise=0.5, episodes=30, out="logs.parquet")
    assert set(np.exp(offline_rl.load("logs.parquet")["action_logp"], dtype=float).round(3)) == {0.25, 0.75}
    named = cli_json("evaluate", f"{__name__}:LEANING", "--env", "CartPole-v1", "--episodes", 2)
    assert named["returns"] == offline_rl.evaluate(lean, "CartPole-v1", episodes=2).returns
    ours, theirs = (offline_rl.ope(x, "logs.parquet", estimators=["wis"])["runs"][0] for x in (LEANING, lean))
    assert ours | {"run": None} == theirs | {"run": None}


def test_a_model_that_takes_masks_gets_the_observations():
    class Highest:
        def predict(self, observation, state=None, episode_start=None, deterministic=False, action_masks=None):
            return 1 + np.flatnonzero(action_masks)[-1], None

    assert offline_rl.evaluate(Highest(), Masked, episodes=3).return_mean >= 10
    with pytest.raises(OfflineRLError, match="no entry 'action_mask'"):
        offline_rl.evaluate(Highest(), "CartPole-v1")


def test_a_saved_model_is_not_unpickled():
    with zipfile.ZipFile("model.zip", "w") as archive:
        archive.writestr("_stable_baselines3_version", "2.7.0")
    recording = ["record", "CartPole-v1", "--episodes", 1, "--out", "a.jsonl", "--policy"]
    for command in (recording, ["evaluate", "--env", "CartPole-v1"]):
        result = cli(*command, "model.zip")
        assert result.exit_code and "teacher:model" in result.output


class Regressor:
    def predict(self, rows):
        return np.zeros(len(rows))


@pytest.mark.parametrize(
    ("policy", "keywords", "message"),
    [
        (LEANING, {}, "Name one with --env"),
        (LEANING, {"demos": "logs.parquet"}, "use ope"),
        (Regressor(), {"env": "CartPole-v1"}, "must give the action and a state"),
    ],
)
def test_mistakes_are_refused(policy, keywords, message):
    with pytest.raises(OfflineRLError, match=message):
        offline_rl.evaluate(policy, **keywords)


def test_a_real_model_acts_as_in_its_own_loop():
    contrib = pytest.importorskip("sb3_contrib")
    model = contrib.RecurrentPPO("MlpLstmPolicy", "Pendulum-v1", policy_kwargs={"lstm_hidden_size": 8}, seed=0)
    for env in ("Pendulum-v1", lambda **x: gymnasium.make_vec("Pendulum-v1", 2, **x)):
        offline_rl.record(env, model, episodes=3, env_args={"max_episode_steps": 9}, out="a.parquet", overwrite=True)
        data, state = offline_rl.load("a.parquet"), None
        for obs, taken, t in zip(data["obs"], data["actions"], data["t"]):
            action, state = model.predict(obs, state, np.array([t == 0]), deterministic=True)
            np.testing.assert_allclose(taken, action, rtol=1e-4, atol=1e-8)
