import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from offline_rl import ModelConfig, OfflineRLError, Simplex
from offline_rl.core import spaces
from offline_rl.core.batch import take
from offline_rl.models.heads import ActionHead
from offline_rl.readers.tensors import to_numpy

WIDE = Box(np.float32([10, -1]), np.float32([30, 0]))
CASES = [
    (Discrete(3, start=5), "gaussian"),
    (MultiDiscrete([2, 4], start=[-1, 3]), "gaussian"),
    (MultiBinary([2, 2]), "gaussian"),
    (WIDE, "gaussian"),
    (Box(-1, 1, ()), "gaussian"),
    (Box(0, 1, (2, 2)), "beta"),
    (WIDE, "beta"),
    (Simplex(3), "gaussian"),
    (Dict(a=WIDE, b=Tuple([Discrete(2), Simplex(2)])), "gaussian"),
]


def head(space, kind="gaussian"):
    torch.manual_seed(0)
    return ActionHead(4, space, ModelConfig(action_distribution=kind, weight_init="xavier"))


@pytest.mark.parametrize(("space", "kind"), CASES, ids=str)
def test_entropy_and_kl_agree_with_samples(space, kind):
    network = head(space, kind)
    first, second = (network(0.3 * torch.randn(4).expand(100, 200, 4)) for _ in range(2))
    actions = first.sample()
    assert first.log_prob(actions).shape == (100, 200)
    assert -first.log_prob(actions).mean().item() == pytest.approx(first.entropy().mean().item(), abs=0.04)
    sampled_kl = (first.log_prob(actions) - second.log_prob(actions)).mean().item()
    assert sampled_kl == pytest.approx(first.kl(second).mean().item(), abs=0.04)
    torch.testing.assert_close(second.with_inputs(first.inputs).log_prob(actions), first.log_prob(actions))
    for chosen in (actions, first.mode()):
        assert space.contains(take(spaces.clip(space, take(to_numpy(chosen), 0)), 0))


@pytest.mark.parametrize("space", [WIDE, Box(-1, 1, ()), Box(0, 1, (2, 2))], ids=str)
def test_a_mixture_is_torchs_mixture_of_normals(space):
    mixture = head(space, "mixture")(torch.randn(7, 4))
    normals = torch.distributions.Normal(mixture.components.mean, mixture.components.log_std.exp())
    choice = torch.distributions.Categorical(logits=mixture.choice.logits)
    expected, actions = (
        torch.distributions.MixtureSameFamily(choice, torch.distributions.Independent(normals, 1)),
        mixture.sample(),
    )
    assert actions.shape == mixture.mode().shape == (7, *space.shape)
    torch.testing.assert_close(
        mixture.with_inputs(mixture.inputs).log_prob(actions), expected.log_prob(actions.view(7, -1))
    )
    assert mixture.kl(mixture).abs().max() < 1e-6 and mixture.entropy().shape == (7,)


def test_gaussian_likelihood_is_in_the_environments_units():
    distribution, actions = head(WIDE)(torch.zeros(1, 4)), torch.tensor([[25.0, -0.2]])
    expected = torch.distributions.Normal(torch.tensor([20, -0.5]), torch.tensor([10, 0.5])).log_prob(actions).sum(-1)
    torch.testing.assert_close(distribution.log_prob(actions), expected)


def test_beta_covers_the_whole_range_and_is_finite_at_its_ends():
    distribution = head(Box(-2, 2, (1,)), "beta")(torch.zeros(2000, 4))
    assert distribution.sample().min() < -1.5 < 1.5 < distribution.sample().max()
    assert (distribution.mode() == 0).all()
    assert all(distribution.log_prob(torch.full((2000, 1), end)).isfinite().all() for end in (-2.0, 2.0))
    with pytest.raises(OfflineRLError, match="needs bounds"):
        head(Box(-np.inf, np.inf, (1,)), "beta")


def test_masked_actions_are_never_chosen_and_everything_stays_finite():
    space = Tuple([MultiDiscrete([2, 3]), WIDE, Discrete(2, start=7)])
    features = torch.randn(500, 4, requires_grad=True)
    distribution = head(space)(features, torch.tensor([0, 1, 1, 0, 1, 1, 0]).expand(500, 7))
    several, _, one = distribution.sample()
    assert [set(column.tolist()) for column in (*several.T, one)] == [{1}, {0, 2}, {7}]
    (
        distribution.entropy() + distribution.kl(distribution) + distribution.log_prob(distribution.mode())
    ).sum().backward()
    assert features.grad.isfinite().all()
