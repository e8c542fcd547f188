"""Distributions over actions, in the environment's units, for batches of any leading shape.

They are leaner than `torch.distributions`, whose checks and broadcasts cost as much as a small network.
"""

import math
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from offline_rl.core.batch import Tree, leaves, with_leaves
from offline_rl.models.angles import Angles
from offline_rl.models.preprocessing import ActionScale

_EDGE = 1e-6  # Beta and Dirichlet densities can be infinite at the very edge


class Distribution:
    """The base class of distributions over actions, in the environment's units. A `ModelOutput` holds one.

    It has one distribution for each step of a batch, `[B]` or `[B, T]`. `log_prob`, `entropy` and `kl` return one
    number per step, summed over the action's dimensions. To be trained by imitation, a subclass needs only `mode` and
    `imitation_loss`.

    Example:
        ```python
        import torch

        model = offline_rl.Run("run").load_model()
        distribution = model.distribution(offline_rl.Batch(obs=torch.zeros(8, 4)))
        assert distribution.log_prob(distribution.sample()).shape == (8,)
        ```
    """

    @property
    def inputs(self) -> Tensor:
        """The parameters as one vector per step, from which `with_inputs` rebuilds the distribution."""
        raise NotImplementedError

    def with_inputs(self, inputs: Tensor) -> Self:
        """Make a distribution of the same kind and shape with other parameters.

        Args:
            inputs: One vector per step, laid out as the property `inputs` is.

        Returns:
            The new distribution.
        """
        raise NotImplementedError

    def sample(self) -> Tree:
        """Draw actions at random.

        Returns:
            One action per step.
        """
        raise NotImplementedError

    def mode(self) -> Tree:
        """Give the deterministic actions, which the policy takes when it is not exploring.

        Returns:
            One action per step.
        """
        raise NotImplementedError

    def log_prob(self, actions: Tree) -> Tensor:
        """Compute the log probability, or the log density, of actions.

        Args:
            actions: One action per step.

        Returns:
            One number per step.
        """
        raise NotImplementedError

    def sample_with_log_prob(self) -> tuple[Tree, Tensor]:
        """Draw actions at random, together with their log probabilities.

        Returns:
            One action per step, and the log probability of each.
        """
        return (actions := self.sample()), self.log_prob(actions)

    def entropy(self) -> Tensor:
        """Compute the entropy, in nats.

        Returns:
            One number per step.
        """
        raise NotImplementedError

    def kl(self, other: Self) -> Tensor:
        """Compute the KL divergence KL(self || other), in nats.

        Args:
            other: A distribution of the same kind and shape.

        Returns:
            One number per step.
        """
        raise NotImplementedError

    def imitation_loss(self, actions: Tree) -> Tensor:
        """Compute the behaviour cloning loss of demonstrated actions.

        Args:
            actions: One action per step.

        Returns:
            One loss per step: the negative log-likelihood, or a squared error for a kind that has no usable likelihood.
        """
        return -self.log_prob(actions)

    def with_fixed_spread(self) -> Self:
        """Stop gradients from reaching a Gaussian's standard deviation.

        Returns:
            A distribution with the same probabilities.
        """
        return self


def _total(values: Tensor, rank: int) -> Tensor:
    """Sum over the last `rank` axes."""
    return values.sum(tuple(range(-rank, 0))) if rank else values


def _vectors(values: Tensor, rank: int) -> Tensor:
    return values.flatten(-rank) if rank else values.unsqueeze(-1)


class Categorical(Distribution):
    """Independent categorical distributions, for Discrete, MultiDiscrete and MultiBinary actions.

    Args:
        logits: Unnormalised log probabilities, `[..., *action shape, n]`.
        rank: The number of axes of one action: 0 for Discrete, and 1 for a MultiDiscrete vector.
        start: The action that the first logit stands for. The default is 0.

    Example:
        ```python
        import torch
        from offline_rl.models.distributions import Categorical

        assert Categorical(torch.tensor([[0.0, 2.0, 1.0]])).mode().tolist() == [1]
        ```
    """

    def __init__(self, logits: Tensor, rank: int = 0, start: Tensor | None = None) -> None:
        self.logits, self.rank, self.start = logits, rank, start
        self.log_probs = logits.log_softmax(-1)

    @property
    def inputs(self) -> Tensor:
        return self.logits.flatten(-self.rank - 1)

    def with_inputs(self, inputs: Tensor) -> Self:
        return type(self)(inputs.view_as(self.logits), self.rank, self.start)

    def sample(self) -> Tensor:
        gumbel = -torch.empty_like(self.logits).exponential_().clamp(min=1e-30).log()
        return self._value((self.logits + gumbel).argmax(-1))

    def mode(self) -> Tensor:
        return self._value(self.logits.argmax(-1))

    def _value(self, index: Tensor) -> Tensor:
        return index if self.start is None else index + self.start

    def index(self, actions: Tensor) -> Tensor:
        """Actions as positions on the last axis of the logits."""
        return (actions.long() if self.start is None else actions.long() - self.start).unsqueeze(-1)

    def log_prob(self, actions: Tensor) -> Tensor:
        return _total(self.log_probs.gather(-1, self.index(actions)), self.rank + 1)

    def entropy(self) -> Tensor:
        return -_total(self.log_probs.exp() * self.log_probs, self.rank + 1)

    def kl(self, other: Self) -> Tensor:
        return _total(self.log_probs.exp() * (self.log_probs - other.log_probs), self.rank + 1)


class Gaussian(Distribution):
    """Independent normal distributions, for Box actions. Samples are not clipped, so that their likelihood is exact.

    Args:
        mean: The means, `[..., *action shape]`.
        log_std: The logarithms of the standard deviations, in a shape that broadcasts to that of `mean`.
        rank: The number of axes of one action.

    Example:
        ```python
        import torch
        from offline_rl.models.distributions import Gaussian

        assert Gaussian(torch.zeros(8, 2), log_std=torch.zeros(2)).sample().shape == (8, 2)
        ```
    """

    def __init__(self, mean: Tensor, log_std: Tensor, rank: int = 1) -> None:
        self.mean, self.log_std, self.rank = mean, log_std, rank

    @property
    def inputs(self) -> Tensor:
        return torch.cat([_vectors(x.expand_as(self.mean), self.rank) for x in (self.mean, self.log_std)], -1)

    def with_inputs(self, inputs: Tensor) -> Self:
        mean, log_std = (half.reshape_as(self.mean) for half in inputs.chunk(2, -1))
        return type(self)(mean, log_std, self.rank)

    def sample(self) -> Tensor:
        return self.mean + self.log_std.exp() * torch.randn_like(self.mean)

    def mode(self) -> Tensor:
        return self.mean

    def log_prob(self, actions: Tensor) -> Tensor:
        z = (actions - self.mean) * (-self.log_std).exp()
        return _total(-0.5 * z.square() - (self.log_std + 0.5 * math.log(2 * math.pi)), self.rank)

    def entropy(self) -> Tensor:
        return _total((self.log_std + 0.5 * math.log(2 * math.pi * math.e)).expand_as(self.mean), self.rank)

    def kl(self, other: Self) -> Tensor:
        spread = (2 * self.log_std).exp() + (self.mean - other.mean).square()
        return _total(other.log_std - self.log_std + 0.5 * spread * (-2 * other.log_std).exp() - 0.5, self.rank)

    def with_fixed_spread(self) -> Self:
        return type(self)(self.mean, self.log_std.detach(), self.rank)


class Squashed(Distribution):
    """A Gaussian passed through tanh and scaled to the action bounds (Haarnoja et al. 2018, appendix C).

    Demonstrated actions often lie on a bound, where this distribution has no density. So its imitation loss is the
    squared error of its mode.

    Args:
        inner: The Gaussian before tanh.
        scale: The map to the action bounds, as `ActionScale(action_space, normalize=True)`.

    Example:
        ```python
        import torch
        from gymnasium.spaces import Box
        from offline_rl.models.distributions import ActionScale, Gaussian, Squashed

        scale = ActionScale(Box(-2.0, 2.0, (1,)), normalize=True)
        assert Squashed(Gaussian(torch.zeros(8, 1), torch.zeros(1)), scale).sample().abs().max() <= 2
        ```
    """

    def __init__(self, inner: Gaussian, scale: ActionScale) -> None:
        self.inner, self.scale = inner, scale

    def sample(self) -> Tensor:
        return self.scale.squash(self.inner.sample())

    def mode(self) -> Tensor:
        return self.scale.squash(self.inner.mean)

    def sample_with_log_prob(self) -> tuple[Tensor, Tensor]:
        drawn = self.inner.sample()
        return self.scale.squash(drawn), self._log_prob_from(drawn)

    def log_prob(self, actions: Tensor) -> Tensor:
        middle = (self.scale.low + self.scale.high) / 2
        return self._log_prob_from(((actions - middle) / self.scale.half_range).clamp(_EDGE - 1, 1 - _EDGE).atanh())

    def _log_prob_from(self, drawn: Tensor) -> Tensor:
        log_slopes = 2 * (math.log(2) - drawn - functional.softplus(-2 * drawn)) + self.scale.half_range.log()
        return self.inner.log_prob(drawn) - _total(log_slopes, self.inner.rank)

    def entropy(self) -> Tensor:
        """Estimated from one draw."""
        return -self.sample_with_log_prob()[1]

    def imitation_loss(self, actions: Tensor) -> Tensor:
        return Deterministic(self.mode(), self.scale).imitation_loss(actions)


class Mixture(Distribution):
    """A mixture of Gaussians, for Box actions. `entropy` and `kl` return upper bounds.

    Args:
        logits: The components' unnormalised log weights, `[..., components]`.
        means: Their means, `[..., components, dimensions]`.
        log_stds: The logarithms of their standard deviations, shaped like `means`.
        shape: The shape of one action.

    Example:
        ```python
        import torch
        from offline_rl.models.distributions import Mixture

        means = torch.tensor([[[-1.0], [1.0]]])
        assert Mixture(torch.tensor([[0.0, 1.0]]), means, torch.zeros_like(means), shape=(1,)).mode() == 1
        ```
    """

    def __init__(self, logits: Tensor, means: Tensor, log_stds: Tensor, shape: tuple[int, ...]) -> None:
        self.choice, self.components, self.shape = Categorical(logits), Gaussian(means, log_stds), shape

    @property
    def inputs(self) -> Tensor:
        return torch.cat([self.choice.logits.unsqueeze(-1), self.components.inputs], -1).flatten(-2)

    def with_inputs(self, inputs: Tensor) -> Self:
        rows = inputs.unflatten(-1, (self.choice.logits.shape[-1], -1))
        means, log_stds = rows[..., 1:].chunk(2, -1)
        return type(self)(rows[..., 0], means, log_stds, self.shape)

    def _of(self, index: Tensor, vectors: Tensor) -> Tensor:
        chosen = vectors.gather(-2, index[..., None, None].expand(*index.shape, 1, vectors.shape[-1]))
        return chosen.reshape((*index.shape, *self.shape))

    def sample(self) -> Tensor:
        return self._of(self.choice.sample(), self.components.sample())

    def mode(self) -> Tensor:
        """The mean of the likeliest component. The overall mean may lie between the right answers."""
        return self._of(self.choice.mode(), self.components.mean)

    def log_prob(self, actions: Tensor) -> Tensor:
        each = self.components.log_prob(_vectors(actions, len(self.shape)).unsqueeze(-2))
        return (self.choice.log_probs + each).logsumexp(-1)

    def entropy(self) -> Tensor:
        return self.choice.entropy() + (self.choice.log_probs.exp() * self.components.entropy()).sum(-1)

    def kl(self, other: Self) -> Tensor:
        within = self.choice.log_probs.exp() * self.components.kl(other.components)
        return self.choice.kl(other.choice) + within.sum(-1)


class Deterministic(Distribution):
    """One fixed action per step. It has no likelihood, so its imitation loss is the mean squared error.

    Args:
        action: The actions, in the environment's units.
        scale: The map between those units and [-1, 1], in which the error is measured.

    Example:
        ```python
        import torch
        from gymnasium.spaces import Box
        from offline_rl.models.distributions import ActionScale, Deterministic

        scale = ActionScale(Box(-2.0, 2.0, (1,)), normalize=True)
        assert Deterministic(torch.zeros(1, 1), scale).imitation_loss(torch.tensor([[2.0]])) == 1
        ```
    """

    def __init__(self, action: Tensor, scale: ActionScale) -> None:
        self.action, self.scale = action, scale

    def sample(self) -> Tensor:
        return self.action

    def mode(self) -> Tensor:
        return self.action

    def imitation_loss(self, actions: Tensor) -> Tensor:
        errors = ((self.action - actions) / self.scale.radius).square()
        return _vectors(errors, self.scale.radius.ndim).mean(-1)


class Beta(Distribution):
    """Independent Beta distributions, scaled from [0, 1] to the action bounds. `mode` returns the mean.

    Args:
        alpha: The first concentration parameters, `[..., *action shape]`.
        beta: The second concentration parameters, in the same shape.
        low: The lower bounds, shaped like one action.
        high: The upper bounds, shaped like one action.

    Example:
        ```python
        import torch
        from offline_rl.models.distributions import Beta

        assert Beta(torch.tensor([[3.0]]), torch.tensor([[1.0]]), torch.zeros(1), torch.tensor([4.0])).mode() == 3
        ```
    """

    def __init__(self, alpha: Tensor, beta: Tensor, low: Tensor, high: Tensor) -> None:
        self.unit = torch.distributions.Beta(alpha, beta, validate_args=False)
        self.alpha, self.beta, self.low, self.high, self.rank = alpha, beta, low, high, low.ndim

    @property
    def inputs(self) -> Tensor:
        return torch.cat([_vectors(self.alpha, self.rank), _vectors(self.beta, self.rank)], -1)

    def with_inputs(self, inputs: Tensor) -> Self:
        alpha, beta = (half.reshape_as(self.alpha) for half in inputs.chunk(2, -1))
        return type(self)(alpha, beta, self.low, self.high)

    def sample(self) -> Tensor:
        return torch.lerp(self.low, self.high, self.unit.sample())

    def mode(self) -> Tensor:
        """The mean, which unlike the mode exists for all parameters."""
        return self.low + (self.high - self.low) * self.alpha / (self.alpha + self.beta)

    def log_prob(self, actions: Tensor) -> Tensor:
        width = self.high - self.low
        unit_actions = ((actions - self.low) / width).clamp(_EDGE, 1 - _EDGE)
        return _total(self.unit.log_prob(unit_actions) - width.log(), self.rank)

    def entropy(self) -> Tensor:
        return _total(self.unit.entropy() + (self.high - self.low).log(), self.rank)

    def kl(self, other: Self) -> Tensor:
        return _total(torch.distributions.kl_divergence(self.unit, other.unit), self.rank)


class Dirichlet(Distribution):
    """A Dirichlet distribution, for `Simplex` actions. `mode` returns the mean.

    Args:
        concentration: The positive concentration parameters, `[..., n]`.

    Example:
        ```python
        import torch
        from offline_rl.models.distributions import Dirichlet

        assert Dirichlet(torch.tensor([[1.0, 3.0]])).mode().tolist() == [[0.25, 0.75]]
        ```
    """

    def __init__(self, concentration: Tensor) -> None:
        self.concentration = concentration
        self.dirichlet = torch.distributions.Dirichlet(concentration, validate_args=False)

    @property
    def inputs(self) -> Tensor:
        return self.concentration

    def with_inputs(self, inputs: Tensor) -> Self:
        return type(self)(inputs)

    def sample(self) -> Tensor:
        return self.dirichlet.sample()

    def mode(self) -> Tensor:
        """The mean."""
        return self.concentration / self.concentration.sum(-1, keepdim=True)

    def log_prob(self, actions: Tensor) -> Tensor:
        return self.dirichlet.log_prob(functional.normalize(actions.clamp(min=_EDGE), p=1, dim=-1))

    def entropy(self) -> Tensor:
        return self.dirichlet.entropy()

    def kl(self, other: Self) -> Tensor:
        return torch.distributions.kl_divergence(self.dirichlet, other.dirichlet)


class Wrapped(Distribution):
    """A distribution over the networks' angles, as one over logged angles. `angles` has a member for each leaf."""

    def __init__(self, inner: Distribution, angles: Sequence[Angles], bearings: Tensor | None) -> None:
        self.inner, self.angles, self.bearings = inner, angles, bearings

    def _inward(self, actions: Tree) -> Tree:
        return with_leaves(actions, (own(x, self.bearings) for own, x in zip(self.angles, leaves(actions))))

    def _outward(self, actions: Tree) -> Tree:
        return with_leaves(actions, (own.inverse(x, self.bearings) for own, x in zip(self.angles, leaves(actions))))

    @property
    def inputs(self) -> Tensor:
        return self.inner.inputs

    def with_inputs(self, inputs: Tensor) -> Self:
        return type(self)(self.inner.with_inputs(inputs), self.angles, self.bearings)

    def sample(self) -> Tree:
        return self._outward(self.inner.sample())

    def mode(self) -> Tree:
        return self._outward(self.inner.mode())

    def log_prob(self, actions: Tree) -> Tensor:
        return self.inner.log_prob(self._inward(actions))

    def sample_with_log_prob(self) -> tuple[Tree, Tensor]:
        actions, log_prob = self.inner.sample_with_log_prob()
        return self._outward(actions), log_prob

    def entropy(self) -> Tensor:
        return self.inner.entropy()

    def kl(self, other: Self) -> Tensor:
        return self.inner.kl(other.inner)

    def imitation_loss(self, actions: Tree) -> Tensor:
        return self.inner.imitation_loss(self._inward(actions))

    def with_fixed_spread(self) -> Self:
        return type(self)(self.inner.with_fixed_spread(), self.angles, self.bearings)


class Composite(Distribution):
    """Independent distributions for the parts of a Dict or Tuple action space.

    Args:
        parts: One distribution per part, with a Dict's keys in alphabetical order.
        structure: Any dict or tuple that is nested like one action. Its values are not used.

    Example:
        ```python
        import torch
        from offline_rl.models.distributions import Categorical, Composite, Gaussian

        parts = [Gaussian(torch.zeros(8, 3), torch.zeros(3)), Categorical(torch.zeros(8, 2))]
        assert Composite(parts, {"arm": None, "gripper": None}).sample()["arm"].shape == (8, 3)
        ```
    """

    def __init__(self, parts: list[Distribution], structure: Tree) -> None:
        self.parts, self.structure = parts, structure

    @property
    def inputs(self) -> Tensor:
        return torch.cat([part.inputs for part in self.parts], -1)

    def with_inputs(self, inputs: Tensor) -> Self:
        pieces = inputs.split([part.inputs.shape[-1] for part in self.parts], -1)
        return type(self)([part.with_inputs(x.contiguous()) for part, x in zip(self.parts, pieces)], self.structure)

    def sample(self) -> Tree:
        return with_leaves(self.structure, (part.sample() for part in self.parts))

    def mode(self) -> Tree:
        return with_leaves(self.structure, (part.mode() for part in self.parts))

    def log_prob(self, actions: Tree) -> Tensor:
        return torch.stack([part.log_prob(x) for part, x in zip(self.parts, leaves(actions))]).sum(0)

    def entropy(self) -> Tensor:
        return torch.stack([part.entropy() for part in self.parts]).sum(0)

    def kl(self, other: Self) -> Tensor:
        return torch.stack([mine.kl(theirs) for mine, theirs in zip(self.parts, other.parts)]).sum(0)

    def imitation_loss(self, actions: Tree) -> Tensor:
        return torch.stack([part.imitation_loss(x) for part, x in zip(self.parts, leaves(actions))]).sum(0)

    def with_fixed_spread(self) -> Self:
        return type(self)([part.with_fixed_spread() for part in self.parts], self.structure)
