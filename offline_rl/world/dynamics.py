"""What follows an action: a least-squares fit of the change in the observation, plus an ensemble of networks."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from offline_rl.world.networks import Ensemble, Linear, minimize
from offline_rl.world.transitions import MOST_INPUTS, Transitions

WINDOWS = (1, 2, 4, 8, 16, 32)


class Window(NamedTuple):
    length: int
    """Observations, the present one included."""
    with_actions: bool
    """Whether the actions between them count too, as where a control takes effect after a delay."""


def choose_window(data: Transitions) -> Window:
    """The one that predicts held-out steps best, with a small price on its length."""
    if not data.goes_on.any():
        return Window(1, False)
    sensors, controls = data.obs.shape[1], data.actions.shape[1]
    longest = min(max(MOST_INPUTS // (sensors + controls), 1), max(int(data.ages.max()), 1))
    lengths = [length for length in WINDOWS if length <= longest]
    parts = data.steps(data.goes_on, most=20_000), data.steps(data.goes_on, held_out=True, most=5000)

    def examples(window: Window) -> list[Tensor]:
        return [x for part in parts for x in (_inputs(data, part, window), data.changes(part) / data.change_spread)]

    def score(errors: Tensor) -> Tensor:
        """Each sensor counts by its relative error, down to a floor at which it is as good as known."""
        return (errors.abs().mean(-2) + 0.03).log().mean(-1)

    scores = []
    for with_actions in (False, True):
        x, y, held_x, held_y = examples(Window(lengths[-1], with_actions))
        scores.append(float(score(Linear(x, y, 1e-4)(held_x) - held_y)))
    with_actions = scores[1] < scores[0] - 0.02

    # One small network for each length, which sees only that much of the longest window.
    x, y, held_x, held_y = examples(Window(lengths[-1], with_actions))
    hidden = (lengths[-1] - torch.tensor(lengths, device=data.device)) * (sensors + controls * with_actions)
    masks = (torch.arange(x.shape[1], device=data.device) < x.shape[1] - hidden[:, None])[:, None]
    linear = Linear(x[:5000] * masks, y[:5000], 1e-4)
    residuals = y - x @ linear.weight - linear.bias
    scale = residuals.std(1, keepdim=True, correction=0) + 1e-3
    networks = Ensemble(len(lengths), [x.shape[1], 48, 48, sensors]).to(data.device)

    def loss(rows: Tensor) -> Tensor:
        return functional.smooth_l1_loss(networks(x[rows] * masks), residuals[:, rows] / scale, beta=0.3)

    minimize(loss, networks.parameters(), data.draw(parts[0], min(len(x) // 8 + 20, 700), 128), 3e-3)
    with torch.no_grad():
        errors = score(linear(held_x) + scale * networks(held_x * masks) - held_y).tolist()
    length = min(zip((error + 0.002 * doublings for doublings, error in enumerate(errors)), lengths))[1]
    return Window(length, with_actions and length > 1)


class Dynamics:
    def __init__(self, data: Transitions, window: Window, members: int, updates: int) -> None:
        self.data, self.window = data, window
        steps = data.steps(data.goes_on if data.goes_on.any() else True)
        x, y = _inputs(data, steps, window), data.changes(steps)
        some = data.draw(steps, 20_000)
        self.linear = Linear(x[some], y[some])
        y = y - self.linear(x)
        self.scale = y.std(0, correction=0) + 1e-9
        y = y / self.scale
        self.networks = Ensemble(members, [x.shape[1], 96, 96, 2 * y.shape[1]]).to(data.device)

        def loss(rows: Tensor) -> Tensor:
            """The Gaussian likelihood, weighted by the deviation (Seitzer et al. 2022), so that hard steps count."""
            mean, deviation = self._predicted(x[rows])
            return (deviation.detach() * (((y[rows] - mean) / deviation).square() / 2 + deviation.log())).mean()

        updates = min(updates, len(steps) // 8 + 20) if data.goes_on.any() else 1  # more would overfit few steps
        minimize(loss, self.networks.parameters(), data.draw(steps, updates, members, 160), 3e-3)
        self.networks.requires_grad_(False)
        # Rollouts redraw the logs' own residuals, so that jumps, skew and correlations stay as they were.
        mean, deviation = self._predicted(x[some[:4000]].expand(members, -1, -1))
        residuals = (y[some[:4000]] - mean) / deviation
        self.residuals = (residuals - residuals.mean(1, keepdim=True)).flatten(0, 1)
        seen = torch.cat([data.obs, data.new_obs])
        # A sensor that the logs show resting on a bound stops there. Any other may go on, and so leave them.
        least, most = seen.amin(0), seen.amax(0)
        margins = [
            3 * data.obs_spread * ((seen == bound).sum(0) < max(len(seen) // 1000, 6)) for bound in (least, most)
        ]
        self.low, self.high = least - margins[0], most + margins[1]
        self.is_whole = (seen == seen.round()).all(0) & (most > least)
        self._rounds = bool(self.is_whole.any())

    def noise(self, *shape: int) -> Tensor:
        return self.residuals[torch.randint(len(self.residuals), shape).to(self.data.device)]

    def __call__(self, obs: Tensor, state: Tensor, actions: Tensor, noise: Tensor) -> Tensor:
        """The next observations `[members, rows, sensors]`."""
        x = torch.cat([self.data.scaled_actions(actions), state], -1)
        mean, deviation = self._predicted(x)
        # The gradient through the deviation is mostly the noise itself, and would hide a small gain.
        new_obs = torch.addcmul(obs + self.linear(x), self.scale, torch.addcmul(mean, deviation.detach(), noise))
        if self._rounds:
            new_obs = new_obs + self.is_whole * (new_obs.round() - new_obs).detach()
        return (self.data.angles.wrapped(new_obs) if self.data.angles else new_obs).clamp(self.low, self.high)

    def shifted(self, lags: Tensor, obs: Tensor, actions: Tensor, new_obs: Tensor) -> Tensor:
        """The lags one step later."""
        if self.window.length == 1:
            return lags
        newest = [self.data.difference(new_obs, obs) / self.data.change_spread]
        newest += [self.data.scaled_actions(actions)] if self.window.with_actions else []
        return torch.cat([*newest, lags[..., : -sum(part.shape[-1] for part in newest)]], -1)

    def _predicted(self, x: Tensor) -> tuple[Tensor, Tensor]:
        mean, width = self.networks(x).chunk(2, -1)
        return mean, functional.softplus(width) + 0.005


def _inputs(data: Transitions, steps: Tensor, window: Window) -> Tensor:
    return torch.cat([data.scaled_actions(data.actions[steps]), data.states(steps, *window)], -1)
