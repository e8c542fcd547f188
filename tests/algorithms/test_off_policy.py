"""What sac and dqn learn where the answer is known, and the trust region that they and td3 are steadied by."""

import functools

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import offline_rl
from offline_rl import Batch, OfflineRLWarning
from offline_rl.algorithms.losses import dueling_values
from offline_rl.learning.learner import Learner
from tests.envs import Spaces
from tests.learners import CHOICE, TORQUE, VECTOR, batch_for, make_algorithm, tiny


class Bandit(gymnasium.Env):
    observation_space = Box(0, 1, (1,))

    def __init__(self, action_space, reward_of):
        self.action_space, self.reward_of = action_space, reward_of

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), float(self.reward_of(action)), True, False, {}


QUICK = {"report_interval": 200, "evaluation_interval": 0, "train_batch_size": 32, "model.fcnet_hiddens": [8]}


def test_dqn_learns_the_values_of_a_bandit():
    env = functools.partial(Bandit, Discrete(3, start=1), {1: 1, 2: 5, 3: 2}.get)
    options = QUICK | {"lr": 0.05, "reward_scale": 0.1, "exploration_config.final_epsilon": 1.0}
    run = offline_rl.train("dqn", env=env, steps=800, out="run", options=options)
    output = run.load_model("last")(Batch(obs=torch.zeros(1, 1)))
    values = dueling_values(output.value, 0.1 * output.distribution.logits, torch.ones(1, 3))
    assert values[0].tolist() == pytest.approx([0.1, 0.5, 0.2], abs=0.02) and run.load_policy()([0]) == 2


def test_illegal_actions_do_not_count_in_the_dueling_mean():
    values = dueling_values(torch.tensor([1.0]), torch.tensor([[2.0, -1e7, 4.0]]), torch.tensor([[True, False, True]]))
    assert values[0, [0, 2]].tolist() == [0, 2]


def test_sac_finds_the_best_action_and_holds_its_entropy_near_the_target():
    env = functools.partial(Bandit, Box(10, 30, (1,)), lambda action: -abs(action[0] - 24) / 2)
    options = QUICK | {"critic_hiddens": [32], "actor_lr": 0.01, "critic_lr": 0.02, "entropy_lr": 0.03}
    run = offline_rl.train("sac", env=env, steps=600, out="run", options=options)
    assert run.load_policy()([0])[0] == pytest.approx(24, abs=1)
    assert run.metrics()[-1]["entropy"] == pytest.approx(-1, abs=0.3)


def test_a_squashed_density_is_that_of_its_samples():
    sac = make_algorithm("sac", {}, VECTOR, Box(10, 30, (1,)))
    distribution = sac.model.distribution(Batch(obs=torch.zeros(4000, 3)))
    actions, log_probs = distribution.sample_with_log_prob()
    torch.testing.assert_close(distribution.log_prob(actions), log_probs, atol=0.05, rtol=0)
    density = distribution.log_prob(torch.linspace(10, 30, 4000)[:, None]).exp().detach()
    assert float(20 * density.mean()) == pytest.approx(1, abs=0.01)
    assert float(20 * density[:1000].sum() / 4000) == pytest.approx(float((actions < 15).float().mean()), abs=0.03)


@pytest.mark.parametrize("name", ["td3", "sac"])
@pytest.mark.parametrize("slope", [1e-3, 1e3])
def test_however_steep_the_critic_the_actor_settles_at_the_trust_radius(name, slope):
    options = {"trust_radius": 0.5, "action_spread": [0.1, 0.2], "critic_hiddens": [], "critic_lr": 1e-12}
    options |= {"actor_lr": 0.01, "policy_delay": 1} | (
        {"backup_entropy": False, "initial_alpha": 1e-6} if name == "sac" else {}
    )
    algorithm = make_algorithm(name, options, VECTOR, TORQUE)
    algorithm.critic.critics.output.weight.data.fill_(slope)
    learner, batch = Learner(algorithm, 1000), batch_for(algorithm)
    distances = [learner.update(batch).metrics["anchor_distance"] for _ in range(50)]
    assert distances[0] == 0 and 0.25 < np.mean(distances[-10:]) < 0.6


@pytest.mark.parametrize(("name", "space"), [("sac", TORQUE), ("dqn", CHOICE)])
def test_prioritised_replay_cloning_init_and_resuming_work_together(name, space, caplog):
    env = functools.partial(Spaces, VECTOR, space)
    offline_rl.record(env, episodes=4, out="demos.jsonl")
    options = tiny(name, **{"replay_buffer_config.prioritized_replay_alpha": 0.6})
    offline_rl.train(name, env=env, demos="demos.jsonl", steps=16, out="first", options=options)
    first = offline_rl.train(name, steps=32, out="first", resume=True)
    with caplog.at_level("INFO"):
        second = offline_rl.train(name, env=env, init=first, steps=8, out="second", options=options)
    assert "the policy and the critic" in caplog.text
    assert second.load_policy(0)(np.ones(3)) == pytest.approx(first.load_policy()(np.ones(3)))


class Misleading(offline_rl.Model):
    def custom_loss(self, losses, batch):
        return losses | {"policy": self.distribution(batch).mode().mean()}


def test_a_run_that_ends_below_its_clone_says_which_checkpoint_to_use():
    env = functools.partial(Bandit, Box(0, 1, (1,)), lambda action: action[0])
    offline_rl.record(env, lambda obs: [0.9], episodes=4, out="demos.jsonl")
    options = tiny("td3", actor_lr=0.5, **{"model.custom_model": Misleading})
    with pytest.warns(OfflineRLWarning, match=r"ends well below .* Use checkpoint 0"):
        offline_rl.train("td3", env=env, demos="demos.jsonl", steps=32, out="run", options=options)
