import copy

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from torch import nn

from offline_rl import Simplex
from offline_rl.learning.learner import Learner
from offline_rl.models.targets import Targets
from tests.learners import VECTOR, batch_for, flat, make_algorithm


def gradients(options, batch=None):
    ddpg = make_algorithm("ddpg", options)
    return Learner(ddpg, 1000).gradients(batch or batch_for(ddpg))[0], ddpg


def test_the_actor_and_the_targets_move_on_every_second_update_from_the_first():
    td3 = make_algorithm("td3")
    learner, batch, moved = Learner(td3, 1000), batch_for(td3), []
    networks = (td3.model, td3.critic, td3.targets)
    for _ in range(3):
        before = [flat(network.parameters()) for network in networks]
        learner.update(batch)
        moved.append([(flat(network.parameters()) != old).any() for network, old in zip(networks, before)])
    assert moved == [[True, True, True], [False, True, False], [True, True, True]]
    assert [adam.eps for adam in learner.adams.values()] == [1e-7, 1e-7]


def test_a_resting_actor_costs_no_pass():
    td3 = make_algorithm("td3")
    learner, batch = Learner(td3, 1000), batch_for(td3)
    assert ["actor_loss" in learner.update(batch).metrics for _ in range(2)] == [True, False]


def test_each_loss_moves_only_its_own_network_from_the_same_parameters():
    found, ddpg = gradients({})
    losses = ddpg.losses(batch_for(ddpg)).losses
    for name, group in ddpg.parameter_groups().items():
        np.testing.assert_allclose(
            found[name], flat(torch.autograd.grad(losses[name], group.parameters, retain_graph=True)), atol=1e-7
        )
    assert all(parameter.grad is None for parameter in ddpg.parameters())


def test_l2_pulls_on_weights_and_not_on_biases():
    (plain, _), (regularised, ddpg) = gradients({}), gradients({"l2_reg": 0.5})
    names = {parameter: name for name, parameter in ddpg.named_parameters()}
    for name, group in ddpg.parameter_groups().items():
        expected = flat(0.5 * parameter * ("bias" not in names[parameter]) for parameter in group.parameters)
        np.testing.assert_allclose(regularised[name] - plain[name], expected, atol=1e-6)


def test_a_shared_encoder_is_trained_by_the_critic_alone():
    ddpg = make_algorithm("ddpg", {"use_state_preprocessor": True, "actor_hiddens": [4]})
    learner, encoder = Learner(ddpg, 1000), ddpg.model.actor.encoder
    assert ddpg.critic.tower.encoder is encoder
    assert ddpg.targets["critic"].tower.encoder is ddpg.targets["model"].actor.encoder is not encoder
    found, before = learner.gradients(batch_for(ddpg))[0], flat(encoder.parameters())
    learner.apply({"policy": found["policy"]})
    assert (flat(encoder.parameters()) == before).all()
    learner.apply({"value": found["value"]})
    assert (flat(encoder.parameters()) != before).any()


def test_targets_start_as_copies_and_follow_at_tau():
    ddpg = make_algorithm("ddpg", {"tau": 0.25})
    start = flat(ddpg.critic.parameters())
    assert (flat(ddpg.targets["critic"].parameters()) == start).all()
    for parameter in ddpg.critic.parameters():
        parameter.data += 1
    for tau, expected in ((0.0, 0), (None, 0.25), (1.0, 1)):
        ddpg.update_target(tau)
        np.testing.assert_allclose(flat(ddpg.targets["critic"].parameters()), start + expected, atol=1e-6)


def test_integer_buffers_are_copied_not_averaged():
    network = nn.BatchNorm1d(2)
    targets = Targets(network=network)
    network.num_batches_tracked += 7
    targets.follow(0.01)
    assert targets["network"].num_batches_tracked == 7


def test_set_weights_syncs_the_targets_exactly():
    ddpg = make_algorithm("ddpg")
    ddpg.set_weights({"critic.critics.output.bias": torch.full((1, 1, 1), 3.0)})
    assert ddpg.targets["critic"].critics.output.bias == 3


def test_saved_state_restores_real_targets_optimizers_and_counters():
    first, second = (Learner(make_algorithm("td3", {"smooth_target_policy": False}), 1000) for _ in range(2))
    batch = batch_for(first.algorithm)
    for _ in range(3):
        first.update(batch)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    for learner in (first, second, first, second):
        learner.update(batch)
    assert (flat(first.algorithm.parameters()) == flat(second.algorithm.parameters())).all()


def target_actions(td3):
    seen = []
    td3.targets["critic"].register_forward_pre_hook(lambda _, arguments: seen.append(arguments[1]))
    td3.losses(batch_for(td3))
    return seen[0]


def test_smoothing_noise_scales_with_the_action_range_and_is_clipped():
    td3 = make_algorithm("td3", {"target_noise": 1e6, "target_noise_clip": 0.5}, VECTOR, Box(100, 300, (1,)))
    nn.init.zeros_(td3.targets["model"].head.parts[0].mean.weight)
    assert set(target_actions(td3).ravel().tolist()) == {150, 250}


def test_on_a_simplex_the_action_is_the_dirichlet_mean_and_targets_stay_on_it():
    td3 = make_algorithm("td3", {}, VECTOR, Simplex(3))
    distribution = td3.model(batch_for(td3)).distribution
    torch.testing.assert_close(distribution.mode(), torch.distributions.Dirichlet(distribution.concentration).mean)
    torch.testing.assert_close(target_actions(td3).sum(-1), torch.ones(60))


def test_gradients_are_clipped_per_optimizer():
    ddpg = make_algorithm("ddpg", {"grad_clip": 1e-4})
    learner = Learner(ddpg, 1000)
    learner.update(batch_for(ddpg))
    assert [float(adam.mean.norm()) / 0.1 for adam in learner.adams.values()] == pytest.approx([1e-4, 1e-4], rel=1e-3)


def test_a_recurrent_target_is_the_value_that_the_critic_gives_n_steps_on():
    """With targets equal to the networks and rewards of 0, y(t) is gamma^k * Q(s(t + k), pi(s(t + k)))."""
    options = {"model.use_lstm": True, "model.lstm_use_prev_action": True, "model.lstm_use_prev_reward": True}
    ddpg = make_algorithm("ddpg", options | {"n_step": 2})
    batch = batch_for(ddpg)
    batch["rewards"] = torch.zeros_like(batch["rewards"])
    with torch.no_grad():
        on_policy = ddpg.critic(ddpg.critic.features(batch), ddpg.model(batch).distribution.mode())[0]
    torch.testing.assert_close(ddpg._target(batch)[:, :3], 0.81 * on_policy[:, 2:5])
