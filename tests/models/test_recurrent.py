import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple

from examples.gru import GRU
from offline_rl import Batch, Model, ModelConfig, OfflineRLError
from offline_rl.acting.model_policy import ModelPolicy
from offline_rl.algorithms import ALGORITHMS
from offline_rl.core.batch import tree_map
from offline_rl.learning.learner import Learner
from offline_rl.models.recurrent import LSTM, PreviousStep
from tests.learners import CHOICE, TORQUE, VECTOR, batch_for, can_remember, demos_for, make_algorithm

MEMORY = {"use_lstm": True, "lstm_cell_size": 5, "lstm_use_prev_action": True, "lstm_use_prev_reward": True}


@pytest.mark.parametrize("make", [lambda: LSTM(3, 5), lambda: LSTM(3, 5, time_major=True), lambda: GRU(3, 5)])
@pytest.mark.parametrize("as_lengths", [np.array, torch.tensor])
def test_the_final_state_is_that_of_the_last_real_step(make, as_lengths):
    torch.manual_seed(0)
    network, inputs = make(), torch.randn(2, 4, 3)
    state = tuple(torch.stack([part, part]) for part in network.initial_state())
    outputs, final = network(inputs.flatten(0, 1), state, as_lengths([4, 2]))
    fused, _ = network(inputs.flatten(0, 1), state, as_lengths([4, 2]), stop_at_padding=False)
    _, alone = network(inputs[1, :2], tuple(part[:1] for part in state), as_lengths([2]))
    assert outputs.shape == (8, 5)
    torch.testing.assert_close(outputs[:6], fused[:6])
    torch.testing.assert_close([part[1] for part in final], [part[0] for part in alone])


@pytest.mark.parametrize("name", list(filter(can_remember, ALGORITHMS)))
def test_other_numbers_in_the_padding_change_no_loss_gradient_or_metric(name):
    algorithm = make_algorithm(
        name, {f"model.{key}": value for key, value in MEMORY.items()} | {"model.max_seq_len": 3}
    )
    batch, learner = batch_for(algorithm), Learner(algorithm, 1000)
    padding = batch["mask"] == 0
    assert padding.any()

    def scrambled(leaf):
        is_steps = torch.is_tensor(leaf) and leaf.is_floating_point() and leaf.shape[:2] == padding.shape
        return leaf.masked_fill(padding.view(*padding.shape, *[1] * (leaf.ndim - 2)), -300.0) if is_steps else leaf

    results = []
    for version in (batch, Batch(batch, **tree_map(scrambled, batch.without("mask", "state_in", "burn_in")))):
        torch.manual_seed(0)
        gradients, metrics, _ = learner.gradients(version)
        results.append((gradients, metrics))
    torch.testing.assert_close(*results)


def test_acting_step_by_step_matches_one_pass_over_an_episode_longer_than_a_sequence():
    torch.manual_seed(0)
    model = Model(VECTOR, TORQUE, ModelConfig(**MEMORY, max_seq_len=4)).eval()
    obs, rewards, agent = torch.randn(30, 3), torch.randn(30), ModelPolicy(model).agent()
    for _ in range(2):
        agent.reset()
        actions = torch.tensor(np.array([agent(o.numpy(), float(r)) for o, r in zip(obs, rewards)]))
        episode = Batch(obs=obs, prev_actions=actions.roll(1, 0), prev_rewards=rewards, is_first=torch.arange(30) == 0)
        sequence = tree_map(lambda x: x[None], Batch(episode, mask=torch.ones(30)))
        torch.testing.assert_close(model(sequence).distribution.mode()[0].clamp(-2, 2), actions)
    with pytest.raises(OfflineRLError, match=r"policy\(obs, reward\)"):
        agent(obs[0].numpy())


def test_burn_in_rebuilds_the_state_without_gradient():
    torch.manual_seed(0)
    cut, whole = (Model(VECTOR, CHOICE, ModelConfig(**MEMORY, max_seq_len=length, burn_in=3)) for length in (3, 5))
    whole.load_state_dict(cut.state_dict())
    demos = demos_for(cut).with_columns(state_in_0=np.ones((20, 9), np.float32))  # another network's, and unused
    (pieces,), (episodes,) = cut.make_reader(demos).sweep(), whole.make_reader(demos).sweep()
    pieces["burn_in"]["obs"].requires_grad_()
    values = cut(pieces).value
    torch.testing.assert_close(values[pieces["mask"] > 0], whole(episodes).value.ravel())
    assert torch.autograd.grad(values.sum(), pieces["burn_in"]["obs"], allow_unused=True) == (None,)


def test_previous_actions_are_encoded_leaf_by_leaf_and_absent_at_the_start():
    space = Dict(a=Tuple([Discrete(3, start=5), Box(0, 4, (2,))]), b=MultiDiscrete([2, 3]))
    previous = PreviousStep(space, ModelConfig(**MEMORY))
    actions = {"a": (torch.tensor([5, 5]), torch.tensor([[4.0, 1]] * 2)), "b": torch.tensor([[1, 2]] * 2)}
    batch = Batch(prev_actions=actions, prev_rewards=torch.tensor([7.0, 7]), is_first=torch.tensor([False, True]))
    expected = [[1, 0, 0, 1, -0.5, 0, 1, 0, 0, 1, 7], [0] * 11]
    assert previous(batch, 2).tolist() == expected
    assert previous(Batch(batch, prev_actions=torch.tensor([[5.0, 4, 1, 1, 2]] * 2)), 2).tolist() == expected


@pytest.mark.parametrize(("shared", "parts"), [(True, 2), (False, 4)])
def test_the_value_has_its_own_memory_unless_it_is_shared(shared, parts):
    model = Model(VECTOR, CHOICE, ModelConfig(**MEMORY, vf_share_layers=shared, fcnet_hiddens=[]))
    assert [part.tolist() for part in model.initial_state()] == [[0] * 5] * parts
    assert model.actor.memory.lstm.input_size == 3 + 3 + 1
