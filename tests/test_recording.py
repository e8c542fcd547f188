import math
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import offline_rl
from offline_rl import DataError, OfflineRLError, Recorder, RecordExperience
from tests.envs import Counter
from tests.helpers import assert_same_dataset, cli_json, refused

BOTH_FORMATS = pytest.mark.parametrize("out", ["a.jsonl", "a.parquet"])


@pytest.mark.parametrize(
    ("env", "least"),
    [
        ("CartPole-v1", 500),
        ("MountainCar-v0", -120),
        ("MountainCarContinuous-v0", 93),
        ("Acrobot-v1", -100),
        ("Pendulum-v1", -220),
    ],
)
def test_experts_solve_their_tasks_and_noise_spoils_them(env, least):
    assert offline_rl.record(env, "expert", episodes=10, out="a.parquet")["return_mean"] >= least
    assert offline_rl.record(env, "expert", episodes=3, noise=0.9, out="b.parquet")["return_mean"] < least


@BOTH_FORMATS
@pytest.mark.parametrize("terminates", [False, True])
def test_time_limits_and_terminations_stay_apart_with_the_true_final_observation(out, terminates):
    offline_rl.record(lambda: Counter(3, terminates), episodes=2, out=out)
    dataset = offline_rl.load(out)
    assert dataset["obs"].ravel().tolist() == [0, 1, 2] * 2 and dataset["new_obs"].ravel().tolist() == [1, 2, 3] * 2
    assert dataset["terminateds"].tolist() == [False, False, terminates] * 2
    assert dataset["truncateds"].tolist() == [False, False, not terminates] * 2
    assert dataset["infos"][2] == {"t": 3.0}
    assert [path.name for path in Path().iterdir()] == [out]


@BOTH_FORMATS
def test_appending_and_workers_give_the_episodes_of_one_plain_recording(out):
    arguments = {"env": "CartPole-v1", "policy": "expert", "noise": 0.8, "seed": 3}
    offline_rl.record(**arguments, episodes=5, out=f"whole-{out}")
    offline_rl.record(**arguments, episodes=2, out=out, append=True)
    offline_rl.record(**arguments, episodes=3, out=out, append=True, workers=2)
    assert_same_dataset(offline_rl.load(out), offline_rl.load(f"whole-{out}"))
    assert offline_rl.validate(out)["valid"]
    with pytest.raises(DataError, match="recorded in CartPole-v1, not Acrobot-v1"):
        offline_rl.record("Acrobot-v1", episodes=1, out=out, append=True)


class Alternating:
    def reset(self):
        self.calls = 0

    def __call__(self, obs):
        self.calls += 1
        return self.calls % 2


def test_a_callable_is_named_by_module_may_keep_state_and_has_no_known_probability():
    Path("mine.py").write_text("def left(obs):\n    print('chatter')\n    return 0\n")
    cli_json("record", "CartPole-v1", "--policy", "mine:left", "--episodes", 1, "--out", "a.jsonl")
    assert not offline_rl.load("a.jsonl")["actions"].any()
    offline_rl.record("CartPole-v1", f"{__name__}:Alternating", episodes=3, out="b.jsonl")
    dataset = offline_rl.load("b.jsonl")
    assert (dataset["actions"] == (dataset["t"] + 1) % 2).all() and "action_logp" not in dataset


def test_probabilities_are_stored_where_they_are_known():
    def logps(env, policy, noise):
        offline_rl.record(env, policy, noise=noise, episodes=1, out="a.jsonl", overwrite=True)
        return sorted(set(offline_rl.load("a.jsonl").batch.get("action_logp", [])))

    assert logps("MountainCar-v0", "expert", 0.3) == pytest.approx([math.log(0.1), math.log(0.8)])
    assert logps("Pendulum-v1", "random", 0) == pytest.approx([math.log(1 / 4)])
    assert logps("Pendulum-v1", "expert", 0.3) == []


@BOTH_FORMATS
def test_a_few_lines_in_the_users_own_loop_make_a_file_that_validates_and_trains(out):
    env = gymnasium.make("CartPole-v1")
    with Recorder(out, env, metadata={"pilot": "script"}) as recorder:
        obs, _ = env.reset(seed=0)
        for step in range(25):
            new_obs, reward, terminated, truncated, info = env.step(1)
            recorder.add(obs, 1, reward, new_obs, terminated, truncated, info, key=f"k{step}")
            obs = env.reset()[0] if terminated or truncated else new_obs
    dataset = offline_rl.load(out)
    assert (dataset.steps, dataset["key"][-1], dataset.metadata) == (25, "k24", {"pilot": "script"})
    assert dataset["truncateds"].tolist() == [False] * 24 + [True]
    assert cli_json("validate", out)["valid"]
    assert cli_json("train", "bc", "--demos", out, "--steps", 2, "--out", "run")["best_by"] == "validation_loss"


def test_the_wrapper_records_what_passes_through_it():
    with RecordExperience(Counter(3), "a.parquet") as env:
        for steps in (3, 1):
            env.reset()
            for _ in range(steps):
                env.step([0.5])
    dataset = offline_rl.load("a.parquet")
    assert (dataset.lengths.tolist(), dataset["obs"].ravel().tolist()) == ([3, 1], [0, 1, 2, 0])


def test_rewards_may_be_missing_and_wrong_values_are_refused_without_losing_the_episode():
    with Recorder("a.jsonl", gymnasium.make("CartPole-v1")) as recorder:
        recorder.add(np.zeros(4), 0, None, np.zeros(4), False)
        with pytest.raises(DataError, match="shape"):
            recorder.add(np.zeros(3), 0, None, np.zeros(4), False)
        with pytest.raises(DataError, match=r"holds 0\.5"):
            recorder.add(np.zeros(4), 0.5, None, np.zeros(4), False)
    assert "rewards" not in offline_rl.load("a.jsonl")


@BOTH_FORMATS
def test_an_existing_file_outlasts_a_refusal_and_an_overwrite_that_fails_at_once(out):
    offline_rl.record(Counter, episodes=1, out=out)
    before = Path(out).read_bytes()
    assert "--overwrite" in refused("record", "CartPole-v1", "--out", out)
    with pytest.raises(OfflineRLError, match="The policy failed with ZeroDivisionError"):
        offline_rl.record(Counter, lambda obs: 1 / 0, episodes=1, out=out, overwrite=True)
    assert Path(out).read_bytes() == before
