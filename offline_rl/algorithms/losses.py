"""The mathematics, as pure functions of tensors. Each gives one value per step, of which algorithms take the mean.

`q` has the critics on its first axis.
"""

import torch
from torch import Tensor
from torch.nn import functional

# Policy gradients


def clipped_surrogate(ratio: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """Schulman et al. 2017, eq. 7. To be maximised."""
    return torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)


def sampled_kl(ratio: Tensor, log_ratio: Tensor) -> Tensor:
    """KL(old || new) from the actions that the old policy took: unbiased, and never negative."""
    return ratio - 1 - log_ratio


def advantage_weights(scaled_advantages: Tensor, max_weight: float) -> Tensor:
    """How much a step is worth cloning (Peng et al. 2019, eq. 10)."""
    return scaled_advantages.exp().clamp(max=max_weight)


# Action values


def td_target(rewards: Tensor, discounts: Tensor, next_values: Tensor) -> Tensor:
    """`discounts` is 0 after a termination, and gamma^k where the rewards span k steps."""
    return rewards + discounts * next_values


def summed_discounts(discounts: Tensor, gamma: float, n_step: int) -> Tensor:
    """`gamma + ... + gamma^k` where `discounts` is gamma^k, and 0 where that is 0."""
    return n_step * discounts if gamma == 1 else (discounts > 0) * gamma * (1 - discounts) / (1 - gamma)


def td_loss(td_errors: Tensor, huber_threshold: float | None = None) -> Tensor:
    """Half the squared error, which turns linear beyond a threshold if there is one. Summed over the critics."""
    if huber_threshold is None:
        return (0.5 * td_errors.square()).sum(0)
    return functional.huber_loss(td_errors, torch.zeros_like(td_errors), "none", huber_threshold).sum(0)


def dueling_values(value: Tensor, advantages: Tensor, legal: Tensor) -> Tensor:
    """Wang et al. 2016, eq. 9, with the mean taken over the legal actions. One value per step and action."""
    advantages = advantages * legal
    return value[..., None] + advantages - advantages.sum(-1, keepdim=True) / legal.sum(-1, keepdim=True).clamp(min=1)


def smoothing_noise(normal: Tensor, std: float, limit: float) -> Tensor:
    """Fujimoto et al. 2018, eq. 14."""
    return (std * normal).clamp(-limit, limit)


def expectile_loss(errors: Tensor, expectile: float) -> Tensor:
    """Kostrikov et al. 2022, eq. 5."""
    return (expectile - (errors < 0).float()).abs() * errors.square()


def soft_maximum(values: Tensor, temperature: float, axis: int, log_densities: Tensor | float = 0.0) -> Tensor:
    """Over all actions, or over actions drawn with these densities (Kumar et al. 2020, appendix F)."""
    return temperature * (values / temperature - log_densities).logsumexp(axis)


# Distances and penalties


def action_distance(first: Tensor, second: Tensor, half_range: Tensor) -> Tensor:
    """The mean square difference of actions scaled to [-1, 1]."""
    return ((first - second) / half_range).square().mean(-1)


def proximal_loss(gains: Tensor, moves: Tensor, radius: Tensor) -> Tensor:
    """Least where a move is `radius` times the slope of its gain."""
    return -gains + moves.square().sum(-1) / (2 * radius)


def l2_penalty(weights: list[Tensor]) -> Tensor:
    """One value in all."""
    return 0.5 * torch.stack([weight.square().sum() for weight in weights]).sum()
