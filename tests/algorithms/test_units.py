"""What is learned does not depend on the units of rewards and inputs."""

import functools
import itertools

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

import offline_rl
from offline_rl import Batch, Dataset
from offline_rl.core.returns import typical_size
from tests.learners import batch_for, make_algorithm, tiny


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


def in_units(name, inputs=1.0, offset=0.0, rewards=1.0, from_step=0):
    """Ten steps of a classic task, whose rewards begin late."""
    env = gymnasium.make("CartPole-v1" if name == "dqn" else "Pendulum-v1", max_episode_steps=10)
    space, steps = Box(-np.inf, np.inf, env.observation_space.shape), itertools.count()
    env = gymnasium.wrappers.TransformObservation(env, lambda obs: np.float32(offset + inputs * obs), space)
    return gymnasium.wrappers.TransformReward(env, lambda reward: rewards * reward * (next(steps) >= from_step))


@pytest.mark.parametrize("name", ["ppo", "a3c", "ddpg", "td3", "sac", "dqn"])
@pytest.mark.parametrize("from_step", [0, 10])
def test_online_learners_come_to_the_same_policy_in_other_units(name, from_step):
    def outputs(inputs, offset, rewards):
        env = functools.partial(in_units, name, inputs, offset, rewards, from_step)
        options = tiny(name)
        run = offline_rl.train(name, env=env, steps=48, out="run", workers=0, options=options, overwrite=True)
        obs = offset + inputs * 0.1 * torch.eye(*run.spaces[0].shape)
        distribution = run.load_model("last").distribution(Batch(obs=obs))
        return (distribution.logits if name == "dqn" else distribution.mode()).detach()

    usual = outputs(1e2, 0, 1)
    inputs = (1e2, 0) if name == "sac" else (1e3, 5e3)  # its first actions, before any statistics, would differ
    torch.testing.assert_close(outputs(*inputs, 1e6), usual, atol=0.02, rtol=0.05)
    torch.testing.assert_close(outputs(1e2, 0, 1e-3), usual, atol=0.02, rtol=0.05)


@pytest.mark.parametrize("name", ["td3", "sac", "dqn"])
def test_learned_values_keep_their_worth_when_larger_rewards_appear(name):
    algorithm = make_algorithm(name)
    batch = batch_for(algorithm)

    def worth():
        return algorithm.model.critic_values(batch) / algorithm.reward_normalizer.scale

    with torch.no_grad():
        algorithm.rescale_values(algorithm.reward_normalizer.update(np.float32([0, 2, 2])))
    before = worth()
    with torch.no_grad():
        algorithm.rescale_values(algorithm.reward_normalizer.update(np.float32([0, 50, 50])))
    assert 50 * float(algorithm.reward_normalizer.scale) == pytest.approx(0.1 if name == "dqn" else 1.0)
    torch.testing.assert_close(worth(), before, atol=1e-4, rtol=1e-3)


def test_the_scale_of_rewards_survives_resuming_and_comes_along_with_the_critic():
    task = {"env": functools.partial(in_units, "td3", rewards=1e6), "options": tiny("td3")}
    scale = offline_rl.train("td3", steps=16, out="run", **task).weights("last")["reward_normalizer"]["scale"]
    resumed = offline_rl.train("td3", steps=18, out="run", resume=True, **task)
    carried = offline_rl.train("td3", steps=2, init=resumed, out="next", **task)
    assert 1e-8 < scale < 1e-5
    assert resumed.weights("last")["reward_normalizer"]["scale"] == scale
    assert carried.weights(0)["reward_normalizer"]["scale"] == scale


def test_the_typical_reward_heeds_rare_ones_but_neither_glitches_nor_dust():
    rare = 7.0 * (np.arange(2000) % 100 == 0)
    assert typical_size(rare) == 7
    assert typical_size(rare + 1e-9) == pytest.approx(7, rel=1e-3)
    assert typical_size(np.append(np.full(2000, -3.0), 1e9)) == 3


def test_a_target_of_several_steps_counts_the_entropy_of_each():
    def bonus(**options):
        sac = make_algorithm("sac", {"gamma": 0.5, "n_step": 3} | options)
        batch = batch_for(sac)
        batch["discounts"] = torch.tensor([0.125, 0.5, 0]).repeat(batch.count // 3)
        targets = [(torch.manual_seed(0), sac._target(batch, torch.tensor(alpha)))[1] for alpha in (0.0, 1.0)]
        return (targets[1] - targets[0])[:3]

    expected = bonus(n_step_entropy=False) * torch.tensor([(0.5 + 0.25 + 0.125) / 0.125, 1, 0])
    torch.testing.assert_close(bonus(), expected)


def test_every_row_has_the_loss_of_a_delayed_actor():
    options = tiny("td3bc", policy_delay=7, report_interval=14, evaluation_interval=0)
    del options["evaluation_duration"]
    assert all(
        "actor_loss" in row
        for row in offline_rl.train("td3bc", demos=logs(), steps=140, out="run", options=options).metrics()
    )


@pytest.mark.parametrize(("rewarded", "scale"), [(50, 0.1 / (1 - 0.99**50)), (1, 200 / (10 + 19.9))])
def test_no_logged_return_is_scaled_past_a_hundred_typical_rewards(rewarded, scale):
    t = np.arange(2000)
    rewards = np.where(t % 200 >= 200 - rewarded, 10, -0.1)
    logs = offline_rl.Dataset.from_arrays(
        {"obs": t[:, None] / 2000, "actions": np.sin(t)[:, None], "rewards": rewards, "eps_id": t // 200}
        | {"terminateds": t % 200 == 199}
    )
    run = offline_rl.train("td3bc", demos=logs, steps=1, out="run")
    assert run.options["reward_scale"] == pytest.approx(scale, rel=0.01)
