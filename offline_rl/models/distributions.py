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
    """`log_prob`, `entropy` and `kl` give one number per step, summed over the action's dimensions."""

    @property
    def inputs(self) -> Tensor:
        """Its parameters as one vector per step, from which `with_inputs` rebuilds it."""
        raise NotImplementedError

    def with_inputs(self, inputs: Tensor) -> Self:
        raise NotImplementedError

    def sample(self) -> Tree:
        raise NotImplementedError

    def mode(self) -> Tree:
        """The action to take when not exploring."""
        raise NotImplementedError

    def log_prob(self, actions: Tree) -> Tensor:
        raise NotImplementedError

    def sample_with_log_prob(self) -> tuple[Tree, Tensor]:
        return (actions := self.sample()), self.log_prob(actions)

    def entropy(self) -> Tensor:
        raise NotImplementedError

    def kl(self, other: Self) -> Tensor:
        """KL(self || other)."""
        raise NotImplementedError

    def imitation_loss(self, actions: Tree) -> Tensor:
        """How unlike the policy each action is: its negative log-likelihood, where there is a likelihood."""
        return -self.log_prob(actions)

    def with_fixed_spread(self) -> Self:
        """The same distribution, through which gradients do not reach a Gaussian's deviation."""
        return self


def _total(values: Tensor, rank: int) -> Tensor:
    """Sum over the last `rank` axes."""
    return values.sum(tuple(range(-rank, 0))) if rank else values


def _vectors(values: Tensor, rank: int) -> Tensor:
    return values.flatten(-rank) if rank else values.unsqueeze(-1)


class Categorical(Distribution):
    """Independent choices: logits `[..., *action shape, n]` for the values `start` to `start + n - 1`."""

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
    """Independent normals. Samples are not clipped here: their likelihood needs them whole."""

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
    """A Gaussian passed through tanh and scaled to the bounds (Haarnoja et al. 2018, appendix C).

    Demonstrated actions often lie on a bound, where it has no density, so it is cloned by the error of its mode.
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
    """Gaussians `[..., components, dimensions]` with their logits. Entropy and KL are upper bounds."""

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
    """One action and no likelihood, so imitation is the mean squared error in the networks' units."""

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
    """Independent Beta distributions, scaled from [0, 1] to `[low, high]`."""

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
    """Independent distributions for the leaves of a Dict or Tuple space."""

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
