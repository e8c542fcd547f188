"""The terms of the built-in losses, as pure functions of tensors.

Most functions return one value per step. Reduce those with `batch.mean`, which leaves out padding.
"""

import torch
from torch import Tensor
from torch.nn import functional

# Policy gradients


def clipped_surrogate(ratio: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """Compute PPO's clipped objective (Schulman et al. 2017, eq. 7).

    Args:
        ratio: Each action's probability under the new policy, divided by that under the old.
        advantages: Each action's advantage.
        clip: The ratio is clipped to `[1 - clip, 1 + clip]`.

    Returns:
        The objective of each step. Negate it to get a loss.

    Example:
        ```python
        import torch
        from offline_rl.algorithms.losses import clipped_surrogate

        assert clipped_surrogate(torch.tensor(2.0), torch.tensor(1.0), clip=0.25) == 1.25
        ```
    """
    return torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)


def sampled_kl(ratio: Tensor, log_ratio: Tensor) -> Tensor:
    """Estimate KL(old || new) from the actions that the old policy took. The estimate is unbiased and never negative.

    Args:
        ratio: Each action's probability under the new policy, divided by that under the old.
        log_ratio: The logarithm of `ratio`.

    Returns:
        The estimate for each step.

    Example:
        ```python
        import torch
        from offline_rl.algorithms.losses import sampled_kl

        assert sampled_kl(torch.tensor(1.0), torch.tensor(0.0)) == 0
        ```
    """
    return ratio - 1 - log_ratio


def advantage_weights(scaled_advantages: Tensor, max_weight: float) -> Tensor:
    """Compute the weights of advantage-weighted regression (Peng et al. 2019, eq. 10).

    Args:
        scaled_advantages: The advantages, multiplied by the inverse temperature.
        max_weight: The upper limit of a weight.

    Returns:
        `min(exp(scaled_advantages), max_weight)` for each step.

    Example:
        ```python
        import torch
        from offline_rl.algorithms.losses import advantage_weights

        assert advantage_weights(torch.tensor([0.0, 10.0]), max_weight=20).tolist() == [1, 20]
        ```
    """
    return scaled_advantages.exp().clamp(max=max_weight)


# Action values


def td_target(rewards: Tensor, discounts: Tensor, next_values: Tensor) -> Tensor:
    """Compute the temporal-difference target of a Q-value.

    Args:
        rewards: Each step's reward, or its discounted sum of n rewards.
        discounts: The batch's column `discounts`: gamma^k where the rewards span k steps, and 0 after a termination.
        next_values: The value of the state that follows those rewards.

    Returns:
        `rewards + discounts * next_values`.

    Example:
        ```python
        import torch
        from offline_rl.algorithms.losses import td_target

        assert td_target(torch.ones(2), torch.tensor([0.5, 0.0]), torch.tensor([4.0, 4.0])).tolist() == [3, 1]
        ```
    """
    return rewards + discounts * next_values


def summed_discounts(discounts: Tensor, gamma: float, n_step: int) -> Tensor:
    """Sum the discounts of all the steps that an n-step target spans.

    Args:
        discounts: The batch's column `discounts`: gamma^k where the rewards span k steps, and 0 after a termination.
        gamma: The discount factor.
        n_step: The number of steps to assume if `gamma` is 1, where `discounts` does not show k.

    Returns:
        `gamma + ... + gamma^k` for each step, or 0 after a termination.

    Example:
        ```python
        import torch
        from offline_rl.algorithms.losses import summed_discounts

        assert summed_discounts(torch.tensor(0.25), gamma=0.5, n_step=2) == 0.75
        ```
    """
    return n_step * discounts if gamma == 1 else (discounts > 0) * gamma * (1 - discounts) / (1 - gamma)


def td_loss(td_errors: Tensor, huber_threshold: float | None = None) -> Tensor:
    """Compute the critics' loss from their TD errors.

    Args:
        td_errors: The errors as `[critics, B]`, or `[critics, B, T]` for sequences.
        huber_threshold: The error beyond which the loss is linear instead of quadratic. None keeps it quadratic.

    Returns:
        Half the squared error, or the Huber loss, of each step, summed over the critics.

    Example:
        ```python
        import torch
        from offline_rl.algorithms.losses import td_loss

        assert td_loss(torch.tensor([[1.0, 2.0], [1.0, 0.0]])).tolist() == [1, 2]
        ```
    """
    if huber_threshold is None:
        return (0.5 * td_errors.square()).sum(0)
    return functional.huber_loss(td_errors, torch.zeros_like(td_errors), "none", huber_threshold).sum(0)


def dueling_values(value: Tensor, advantages: Tensor, legal: Tensor) -> Tensor:
    """Combine a state's value and its actions' advantages into Q-values (Wang et al. 2016, eq. 9).

    Args:
        value: Each state's value, `[B]`.
        advantages: Each action's advantage, `[B, actions]`.
        legal: Which actions are legal, `[B, actions]`. The mean advantage of these is subtracted.

    Returns:
        The Q-values, `[B, actions]`.

    Example:
        ```python
        import torch
        from offline_rl.algorithms.losses import dueling_values

        q = dueling_values(torch.tensor([5.0]), torch.tensor([[0.0, 2.0]]), torch.tensor([[True, True]]))
        assert q.tolist() == [[4, 6]]
        ```
    """
    advantages = advantages * legal
    return value[..., None] + advantages - advantages.sum(-1, keepdim=True) / legal.sum(-1, keepdim=True).clamp(min=1)


def smoothing_noise(normal: Tensor, std: float, limit: float) -> Tensor:
    """Compute the noise of TD3's target policy smoothing (Fujimoto et al. 2018, eq. 14).

    Args:
        normal: Draws from a standard normal distribution, shaped like the actions.
        std: The standard deviation of the noise.
        limit: The largest absolute value of the noise.

    Returns:
        The clipped noise, shaped like `normal`.

    Example:
        ```python
        import torch
        from offline_rl.algorithms.losses import smoothing_noise

        assert smoothing_noise(torch.randn(256, 2), std=0.2, limit=0.5).abs().max() <= 0.5
        ```
    """
    return (std * normal).clamp(-limit, limit)


def expectile_loss(errors: Tensor, expectile: float) -> Tensor:
    """Compute the asymmetric squared error of expectile regression (Kostrikov et al. 2022, eq. 5).

    Args:
        errors: The targets minus the predictions.
        expectile: The weight of a positive error. A negative one has weight `1 - expectile`.

    Returns:
        The loss of each step.

    Example:
        ```python
        import torch
        from offline_rl.algorithms.losses import expectile_loss

        assert expectile_loss(torch.tensor([1.0, -1.0]), expectile=0.75).tolist() == [0.75, 0.25]
        ```
    """
    return (expectile - (errors < 0).float()).abs() * errors.square()


def soft_maximum(values: Tensor, temperature: float, axis: int, log_densities: Tensor | float = 0.0) -> Tensor:
    """Compute the log-sum-exp of Q-values in CQL's penalty (Kumar et al. 2020, appendix F).

    Args:
        values: The Q-values of all actions, or of sampled ones.
        temperature: Lower values bring the result closer to the maximum.
        axis: The axis of `values` that runs over the actions.
        log_densities: For sampled actions, the log density with which each was drawn.

    Returns:
        `temperature * logsumexp(values / temperature - log_densities)` over that axis.

    Example:
        ```python
        import torch
        from offline_rl.algorithms.losses import soft_maximum

        assert 3 < soft_maximum(torch.tensor([1.0, 3.0]), temperature=1.0, axis=-1) < 3.2
        ```
    """
    return temperature * (values / temperature - log_densities).logsumexp(axis)


# Distances and penalties


def action_distance(first: Tensor, second: Tensor, half_range: Tensor) -> Tensor:
    """Compute the mean squared difference of two actions that are scaled to [-1, 1].

    Args:
        first: Actions in the environment's units, `[B, dimensions]`.
        second: Other actions of the same shape.
        half_range: Half the range of each action dimension.

    Returns:
        The distance for each step.

    Example:
        ```python
        import torch
        from offline_rl.algorithms.losses import action_distance

        assert action_distance(torch.tensor([[2.0]]), torch.tensor([[0.0]]), half_range=torch.tensor([2.0])) == 1
        ```
    """
    return ((first - second) / half_range).square().mean(-1)


def proximal_loss(gains: Tensor, moves: Tensor, radius: Tensor) -> Tensor:
    """Compute the loss of a trust region, which is lowest where a move is `radius` times the gradient of its gain.

    Args:
        gains: The value to maximise at each step.
        moves: Each action minus the reference policy's action, `[B, dimensions]`.
        radius: The radius of the trust region, in the units of `moves`.

    Returns:
        `-gains + |moves|^2 / (2 * radius)` for each step.

    Example:
        ```python
        import torch
        from offline_rl.algorithms.losses import proximal_loss

        assert proximal_loss(torch.tensor([1.0]), torch.tensor([[1.0, 0.0]]), radius=torch.tensor(1.0)) == -0.5
        ```
    """
    return -gains + moves.square().sum(-1) / (2 * radius)


def l2_penalty(weights: list[Tensor]) -> Tensor:
    """Compute the L2 penalty on weights.

    Args:
        weights: The tensors to penalise.

    Returns:
        Half the sum of all their squared entries, as one scalar.

    Example:
        ```python
        import torch
        from offline_rl.algorithms.losses import l2_penalty

        assert l2_penalty([torch.ones(2, 3)]) == 3
        ```
    """
    return 0.5 * torch.stack([weight.square().sum() for weight in weights]).sum()
