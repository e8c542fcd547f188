"""A step's reward, and whether the step ends its episode."""

import contextlib
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from offline_rl.core.errors import DataError
from offline_rl.core.names import Names
from offline_rl.data.schema.formula import Formula
from offline_rl.world.dynamics import Window
from offline_rl.world.networks import Ensemble, Linear, minimize, spread
from offline_rl.world.transitions import Transitions

Reward = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Of observations, actions and next observations."""

# What a reward may depend on, the simplest first. An input that it does not need is one more for a policy to exploit.
_PARTS = ("obs", "new_obs", "actions", "change")
_EXPLANATIONS = (("new_obs",), ("obs",), ("new_obs", "actions"), ("obs", "actions"), ("change", "actions"), _PARTS)


def reward_of(data: Transitions, formula: str | None, names: Names) -> Reward:
    """Of steps that do not end their episode: the formula, if it gives the logged rewards, and otherwise a fit."""
    if not formula or not (exact := _from_formula(data, Formula(formula), names)):
        return LearnedReward(data)
    if Formula(formula).is_continuous:
        return exact
    learned = LearnedReward(data)  # a comparison has no slope, so a fit lends its own

    def reward(*step: Tensor) -> Tensor:
        smooth = learned(*step)
        return smooth + (exact(*step) - smooth).detach()

    return reward


def _from_formula(data: Transitions, formula: Formula, names: Names) -> Reward | None:
    def reward(obs: Tensor, actions: Tensor, new_obs: Tensor) -> Tensor:
        columns = dict(zip(names.obs, obs.unbind(-1)))
        columns |= {} if data.has_choices else dict(zip(names.actions, actions.unbind(-1)))
        return formula.evaluate(columns, torch).float()

    with contextlib.suppress(KeyError, DataError):  # it reads a column that the model does not predict
        errors = reward(data.obs, data.actions, data.new_obs) - data.rewards
        if errors.abs().mean() < 0.01 * data.rewards.std():
            return reward
    return None


class LearnedReward:
    """From the fewest inputs that explain it: by least squares where that is exact, and otherwise with a network."""

    def __init__(self, data: Transitions) -> None:
        self.data, self.low, self.high = data, data.rewards.min(), data.rewards.max()
        among = data.goes_on if data.goes_on.any() else True
        steps, held_out = data.steps(among, most=50_000), data.steps(among, held_out=True, most=5000)
        self.mean, self.scale = data.rewards[steps].mean(), spread(data.rewards[steps])
        parts, held_parts = (self._parts(data.obs[i], data.actions[i], data.new_obs[i]) for i in (steps, held_out))
        y, held_y = (((data.rewards[i] - self.mean) / self.scale)[:, None] for i in (steps, held_out))
        masks = [
            torch.cat([torch.full_like(part[0], name in used) for name, part in zip(_PARTS, parts)])
            for used in _EXPLANATIONS
        ]
        # Whitening brings out small differences between inputs, such as a reading less its set point.
        whitening = torch.stack([_whitening(torch.cat(parts, 1) * mask) * mask[:, None] for mask in masks])
        x, held_x = torch.cat(parts, 1) @ whitening, torch.cat(held_parts, 1) @ whitening
        self.linear = Linear(x[:, :10_000], y[:10_000], 1e-7)
        y, held_y = y - self.linear(x), held_y - self.linear(held_x)
        self.network = None
        if data.goes_on.any() and held_y.square().mean((1, 2)).min() > 1e-4:
            self.network = network = Ensemble(len(masks), [x.shape[-1], 48, 48, 1], functional.relu).to(data.device)
            batches = data.draw(steps, min(len(steps) // 8 + 20, 1500), 192)
            minimize(
                lambda rows: (network(x[:, rows]) - y[:, rows]).square().mean(), network.parameters(), batches, 1e-2
            )
            held_y = held_y - network(held_x).detach()
        chosen = _simplest(held_y[..., 0].square(), 2e-3 if self.network else 1e-4)
        self.whitening, x, y = whitening[chosen], x[chosen, None], y[chosen]
        self.linear.weight, self.linear.bias = self.linear.weight[chosen], self.linear.bias[chosen]
        if self.network:
            network.keep(chosen)
            batches = data.draw(steps, len(batches), 384)
            minimize(lambda rows: (network(x[:, rows]) - y[rows]).square().mean(), network.parameters(), batches, 5e-3)
            network.requires_grad_(False)

    def __call__(self, obs: Tensor, actions: Tensor, new_obs: Tensor) -> Tensor:
        x = torch.cat(self._parts(obs, actions, new_obs), -1).flatten(0, -2) @ self.whitening
        y = self.linear(x) + self.network(x[None])[0] if self.network else self.linear(x)
        return (self.mean + self.scale * y.view(obs.shape[:-1])).clamp(self.low, self.high)

    def _parts(self, obs: Tensor, actions: Tensor, new_obs: Tensor) -> list[Tensor]:
        data = self.data
        change = data.difference(new_obs, obs) / data.change_spread
        return [data.scaled_obs(obs), data.scaled_obs(new_obs), data.scaled_actions(actions), change]


def _whitening(x: Tensor) -> Tensor:
    variances, axes = torch.linalg.eigh(x.T @ x / len(x))
    return axes / (variances.clamp(min=0) + 3e-3).sqrt()


def _simplest(errors: Tensor, tolerance: float) -> int:
    """The first row whose errors exceed those of the best by no more than chance and the tolerance."""
    excess = errors - errors[errors.mean(1).argmin()]
    allowed = tolerance + 2 * excess.std(1, correction=0) / excess.shape[1] ** 0.5
    return int((excess.mean(1) <= allowed).nonzero()[0])


class Endings:
    """The chance that a step is its episode's last, and its reward if it is."""

    def __init__(self, data: Transitions, window: Window, members: int, updates: int) -> None:
        self.data, steps = data, data.steps()
        x = torch.cat([data.scaled_actions(data.actions[steps]), data.states(steps, *window)], -1)
        ends, paid = data.ends[steps].float(), data.rewards[data.ends]
        self.mean, self.scale, self.low, self.high = paid.mean(), spread(paid), paid.min(), paid.max()
        self.usual_logit = ends.mean().logit(1e-6)
        y = (data.rewards[steps] - self.mean) / self.scale
        self.networks = Ensemble(members, [x.shape[1], 64, 64, 2]).to(data.device)

        def loss(rows: Tensor) -> Tensor:
            logits, rewards = self.networks(x[rows]).unbind(-1)
            errors = (ends[rows] * (rewards - y[rows]).square()).sum() / ends[rows].sum().clamp(min=1)
            rarity = ends.mean().clamp(min=1e-3)
            return errors + functional.binary_cross_entropy_with_logits(self.usual_logit + logits, ends[rows]) / rarity

        batches = data.draw(steps, min(updates // 2, len(steps) // 8 + 20), members, 192)
        minimize(loss, self.networks.parameters(), batches, 3e-3)
        self.networks.requires_grad_(False)

    def __call__(self, states: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """For `[time, members, rows, ...]`."""
        x = torch.cat([self.data.scaled_actions(actions), states], -1).transpose(0, 1)
        logits, rewards = self.networks(x.flatten(1, 2)).view(*x.shape[:-1], 2).transpose(0, 1).unbind(-1)
        return (self.usual_logit + logits).sigmoid(), (self.mean + self.scale * rewards).clamp(self.low, self.high)
