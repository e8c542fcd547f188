"""What is learned does not depend on the units of rewards and inputs."""

import gymnasium
import numpy as np
import pytest

import offline_rl
from offline_rl import Dataset, OfflineRLWarning
from tests.envs import Counter
from tests.learners import tiny


def logs(input_unit=1.0, reward_unit=1.0, offset=0.0):
    rng = np.random.default_rng(0)
    obs, actions = rng.normal(size=(2, 200, 2))
    columns = {"obs": offset + input_unit * obs, "actions": actions.clip(-1, 1), "eps_id": np.arange(200) // 10}
    rewards = (obs * actions).sum(1)
    return Dataset.from_arrays(columns | {"rewards": reward_unit * rewards / np.abs(rewards).mean()})


@pytest.mark.parametrize("name", ["marwil", "td3bc", "iql", "cql"])
def test_other_units_give_the_same_policy(name):
    def actions(inputs, rewards, offset):
        options = {"train_batch_size": 32, "report_interval": 20}
        run = offline_rl.train(
            name, demos=logs(inputs, rewards, offset), steps=20, out="run", options=options, overwrite=True
        )
        return [run.load_policy()(offset + inputs * np.array(x)) for x in ([1, -1], [0.5, 1])]

    usual = actions(1, 1, 0)
    np.testing.assert_allclose(actions(1e4, 1e6, 1e7), usual, atol=0.02)
    np.testing.assert_allclose(actions(1e-6, 1e-6, 0), usual, atol=0.1)


def test_an_offset_that_float32_cannot_hold_is_pointed_out():
    with pytest.warns(OfflineRLWarning, match=r"Input 0 varies by 0.* Subtract"):
        offline_rl.train("bc", demos=logs(0.1, offset=1e7), steps=1, out="run")


def test_huge_rewards_from_an_environment_are_pointed_out():
    def env():
        return gymnasium.wrappers.TransformReward(Counter(), lambda reward: 1e6 * reward)

    with pytest.warns(OfflineRLWarning, match="reward_scale"):
        offline_rl.train("td3", env=env, steps=4, out="run", options=tiny("td3"))
