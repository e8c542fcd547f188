"""Whole runs, recordings and evaluations in Gymnasium's vector environments."""

import functools

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import offline_rl
from examples.beta_policy import BetaPPO
from examples.torch_cartpole import TorchCartPole
from offline_rl import OfflineRLError
from offline_rl.acting.collector import Collector
from offline_rl.algorithms import ALGORITHMS
from offline_rl.data.schema.layout import CORE
from offline_rl.readers.replay import ReplayBuffer
from offline_rl.readers.steps import BatchShape
from tests.acting.test_vector_env import EVERY_KIND, LENGTHS, Counting, InTorch, counters
from tests.envs import Masked, Spaces
from tests.goal_envs import Tolled
from tests.helpers import ROOT, cli_json
from tests.learners import VECTOR, continuous_if_possible, tiny
from tests.training import test_tasks
from tests.training.test_conformance import MEMORY, NESTED

ONLINE = [name for name, kind in ALGORITHMS.items() if kind.source.is_online]
EVERY_MODE = pytest.mark.parametrize("mode", AutoresetMode)
DEMOS = ROOT / "datasets/cartpole-expert.parquet"


def vectorized(plain, mode=AutoresetMode.NEXT_STEP, copies=3):
    return functools.partial(SyncVectorEnv, [plain] * copies, autoreset_mode=mode)


def poles(copies=8, **keywords):
    return gymnasium.make_vec("CartPole-v1", copies, **keywords)


def small(name, **options):
    """The function decides the number of copies."""
    return {key: x for key, x in tiny(name, **options).items() if key != "num_envs"}


@EVERY_MODE
@pytest.mark.parametrize("name", ONLINE)
def test_every_online_learner_trains_with_demonstrations_and_memory_and_resumes(name, mode):
    seen = NESTED if mode is AutoresetMode.SAME_STEP else VECTOR
    env = vectorized(functools.partial(Spaces, seen, continuous_if_possible(name)), mode)
    offline_rl.record(env, episodes=4, out="demos.parquet")
    options = small(name, **MEMORY, **{"imitation.clone_updates": 2})
    for steps in (24, 60):
        arguments = {"env": env, "demos": "demos.parquet", "workers": 0, "options": options, "resume": True}
        last = (run := offline_rl.train(name, steps=steps, out="run", **arguments)).metrics()[-1]
    assert run.options["num_envs"] == 3 and 60 <= last["steps"] < 63 and last["updates"] > 0
    assert last["episode_len_mean"] == last["evaluation/length_mean"] == 5 and np.isfinite(list(last.values())).all()


@EVERY_KIND
def test_replay_holds_real_steps_and_links_those_of_an_episode(make):
    collector = Collector(make, Counting(), 3, seed=0)
    replay = ReplayBuffer(40, BatchShape(n_step=2, gamma=0.99), seed=0, device=torch.device("cpu"))
    for _ in range(10):
        replay.add(collector.collect(5).select(*CORE))
    batch = replay.batch(np.arange(len(replay)), np.ones(len(replay)))
    obs, new_obs = (batch[name][:, 0].numpy() for name in ("obs", "new_obs"))
    np.testing.assert_allclose(batch["rewards"], np.where(new_obs - obs == 2, 1.99, 1), rtol=1e-6)
    assert set(new_obs - obs) == {1, 2} and new_obs.max() == max(LENGTHS)


def test_an_id_gives_its_own_vector_environment_to_training_evaluating_and_exporting():
    where = ["--env", "CartPole-v1", "--env-arg", "max_episode_steps=7", "--steps", 512, "--out", "run"]
    last = cli_json("train", "ppo", *where, "--set", "vector_env=true", "--set", "num_envs=32")["last"]
    assert last["episode_len_mean"] == last["episode_reward_mean"] == 7
    assert offline_rl.evaluate("run", episodes=40).lengths == [7] * 40
    assert offline_rl.evaluate("run", episodes=1, video="run.gif").lengths == [7]
    offline_rl.export("run", "policy.onnx")


@pytest.mark.filterwarnings("ignore:The run ends well below")
def test_a_run_in_a_plain_environment_goes_on_in_a_vector_one_and_back():
    offline_rl.train("bc", demos=DEMOS, env=poles, steps=2, out="clone", options=tiny("bc"))
    offline_rl.train("ppo", env=poles, init="clone", steps=32, out="vector", options=small("ppo"))
    run = offline_rl.train("ppo", env="CartPole-v1", init="vector", steps=32, out="plain", options=tiny("ppo"))
    assert run.options["num_envs"] == 2


@pytest.mark.parametrize("name", ["ppo", "a3c"])
def test_each_worker_has_a_vector_environment(name):
    run = offline_rl.train(name, env=f"{__name__}:poles", steps=400, workers=1, out="run", options=small(name))
    assert run.metrics()[-1]["episode_reward_mean"] == run.metrics()[-1]["episode_len_mean"]


def test_a_user_written_policy_and_a_sweep_train_in_one():
    options = {"train_batch_size": 32, "evaluation_duration": 3}
    run = offline_rl.train(BetaPPO, env=lambda: InTorch(counters()), steps=64, out="own", options=options)
    assert run.metrics()[-1]["evaluation/return_mean"] == pytest.approx(np.mean(LENGTHS))
    options = small("ppo", vector_env=True)
    sweep = offline_rl.train("ppo", env="CartPole-v1", steps=32, out="s", options=options, sweep={"num_envs": [2, 4]})
    assert sorted(run.options["num_envs"] for run in sweep.runs) == [2, 4]


@EVERY_MODE
def test_hindsight_uses_the_reward_of_the_copies(mode):
    options = small("td3", num_steps_sampled_before_learning_starts=12)
    run = offline_rl.train("td3", env=vectorized(Tolled, mode), steps=48, out="run", options=options)
    assert run.settings["recipe"] == "goals" and run.metrics()[-1]["updates"] > 0


def test_a_policy_with_tasks_is_evaluated_and_recorded_in_one_and_cannot_learn_there():
    env, clone = vectorized(test_tasks.Errands), test_tasks.train()
    assert offline_rl.evaluate(clone, env, episodes=3).tasks == list(test_tasks.GOALS)
    offline_rl.record(env, clone, episodes=2, task="go west", out="west.parquet")
    assert set(offline_rl.load("west.parquet")["task"]) == {"go west"}
    with pytest.raises(OfflineRLError, match="Train in the plain environment"):
        offline_rl.train("ppo", env=env, init=clone, steps=16, out="online")


@EVERY_KIND
def test_a_recording_has_whole_episodes_with_their_final_observations(make):
    assert offline_rl.record(make, episodes=5, out="demos.parquet")["steps"] == 15
    data = offline_rl.load("demos.parquet")
    assert data.lengths.tolist() == [2, 3, 5, 2, 3] and data["truncateds"].sum() == 5
    assert (data["obs"][:, 0] == data["t"]).all() and (data["new_obs"][:, 0] == data["t"] + 1).all()
    assert [info["t"] for info in data["infos"]] == (data["t"] + 1).tolist()
    np.testing.assert_allclose(data["action_logp"], np.log(1 / 4), rtol=1e-6)


def test_a_recording_takes_legal_actions_and_knows_how_likely_they_were():
    offline_rl.record(vectorized(Masked, copies=8), episodes=16, out="random.parquet")
    np.testing.assert_allclose(offline_rl.load("random.parquet")["action_logp"], np.log(1 / 2), rtol=1e-6)
    offline_rl.record(poles, "expert", noise=0.2, episodes=8, env_args={"max_episode_steps": 200}, out="noisy.parquet")
    data = offline_rl.load("noisy.parquet")
    assert np.isclose(np.exp(data["action_logp"]), 0.1).mean() == pytest.approx(0.1, abs=0.03)
    assert data.env_id == "CartPole-v1" and data.header.metadata["env_args"] == {"max_episode_steps": 200}


def test_gymnasiums_copies_are_evaluated_as_the_plain_environment_is():
    def lean(obs):
        return int(obs[2] > 0)

    synchronous = functools.partial(poles, 3, vectorization_mode="sync")
    assert offline_rl.evaluate(lean, synchronous, episodes=7) == offline_rl.evaluate(lean, "CartPole-v1", episodes=7)


def explained(name, copies, steps=1_000_000, **options):
    options |= {"vector_env": True, "num_envs": copies}
    found = offline_rl.train(name, env="CartPole-v1", steps=steps, options=options, explain=True)["options"]
    return {key: row["value"] for key, row in found.items()}


def test_batches_follow_the_number_of_copies_and_what_is_set():
    expected = {"train_batch_size": 8192, "sgd_minibatch_size": 1024, "num_sgd_iter": 4}
    assert "train_batch_size" not in explained("ppo", 16)
    assert explained("ppo", 256).items() >= expected.items()
    assert explained("ppo", 256, train_batch_size=4096)["sgd_minibatch_size"] == 512
    assert explained("dqn", 256)["rollout_fragment_length"] == 1


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (poles, {"num_envs": 4}, "gives a vector environment of 8 copies"),
        (Masked, {"vector_env": True}, "a function that gives a plain one"),
        ("CartPole-v1", {"vector_env": True, "num_envs": "many"}, "num_envs"),
        (TorchCartPole(), {}, "not an instance"),
    ],
)
def test_mistakes_are_refused(env, options, message):
    with pytest.raises(OfflineRLError, match=message):
        offline_rl.train("ppo", env=env, steps=16, out="run", options=options)


def test_a_recorder_of_single_steps_refuses_one():
    for start in (lambda: offline_rl.Recorder("a.jsonl", poles()), lambda: offline_rl.RecordExperience(poles(), "a/")):
        with pytest.raises(OfflineRLError, match="this is a vector environment"):
            start()


def test_the_function_decides_the_copies_for_evaluating_too():
    with pytest.warns(offline_rl.OfflineRLWarning, match="'evaluation_envs' has no effect"):
        offline_rl.train("ppo", env=poles, steps=16, options={"evaluation_envs": 2}, explain=True)
