"""How far states and actions lie outside what the logs show. There a model is wrong, however sure its members are."""

import torch
from torch import Tensor
from torch.nn import functional

from offline_rl.world.dynamics import Window
from offline_rl.world.networks import Ensemble, minimize, spread
from offline_rl.world.transitions import Transitions

_INSIDE = 0.98  # the share of held-out steps that count as inside the logs
_TRIED = 0.995  # of their actions, whose rare large moves are what explores
_LEAST_RADIUS = 0.5  # deviations; dense logs of few sensors would otherwise make every gap look wide
_TAIL = 0.0005
_RARE_CHOICE = 0.02


class LoggedStates:
    """A state is an observation beside the mean of the recent ones.

    Where a process has memory, holding a reading that the logs only ever passed through is new too.
    """

    def __init__(self, data: Transitions, window: Window) -> None:
        self.data, self.memory = data, min(2 * window.length - 1, 16)
        logged, held_out = (
            self._described(data.obs[data.earlier(steps, self.memory)].flip(1).transpose(0, 1))[0]
            for steps in (data.sample(16_000), data.sample(4000, held_out=True))
        )
        self.scale = spread(logged)
        self.centres = (logged := logged / self.scale)[:1024]
        for _ in range(2):  # k-means
            sums = self.centres.index_add(0, nearest := self._nearest(logged), logged)
            self.centres = sums / (1 + nearest.bincount(minlength=len(sums)))[:, None]
        self.radius = self._distances(held_out).quantile(_INSIDE).clamp(min=_LEAST_RADIUS)
        some = data.obs[data.steps(most=50_000)]
        self.low, self.high = some.quantile(_TAIL, 0), some.quantile(1 - _TAIL, 0)

    def excess(self, obs: Tensor) -> Tensor:
        """The distance beyond the logs, in their radius, of all but the first `memory - 1` of `[time, ...]`."""
        present = obs[self.memory - 1 :]
        past_the_edge = (present - present.clamp(self.low, self.high)).abs() / (_LEAST_RADIUS * self.data.obs_spread)
        return (self._distances(self._described(obs)) / self.radius - 1).maximum(past_the_edge.amax(-1))

    def _described(self, obs: Tensor) -> Tensor:
        obs = self.data.scaled_obs(obs)
        totals = torch.cat([torch.zeros_like(obs[:1]), obs]).cumsum(0)
        return torch.cat([obs[self.memory - 1 :], (totals[self.memory :] - totals[: -self.memory]) / self.memory], -1)

    def _distances(self, states: Tensor) -> Tensor:
        states = states / self.scale
        nearest = self._nearest(states.detach().flatten(0, -2)).view(states.shape[:-1])
        return ((states - self.centres[nearest]).square().sum(-1) + 1e-9).sqrt()

    def _nearest(self, states: Tensor) -> Tensor:
        sizes = self.centres.square().sum(1)
        return torch.cat([sizes.addmm(part, self.centres.T, alpha=-2).min(1).indices for part in states.split(256)])


class LoggedActions:
    """A clone of the logged policy, and how widely the logs explored around it."""

    def __init__(self, data: Transitions, window: Window, updates: int) -> None:
        self.data, steps = data, data.steps()
        self.low, self.high = data.actions.amin(0), data.actions.amax(0)
        # Past actions are left out: a clone that copies them would pass for one that knows the controller.
        sensors, controls = data.obs.shape[1], data.actions.shape[1]
        x, y = data.states(steps, *window), data.actions[steps]
        is_seen = torch.ones(window.length - 1, sensors + controls * window.with_actions)
        is_seen[:, sensors:] = 0
        self.is_seen = functional.pad(is_seen.flatten(), (x.shape[1] - is_seen.numel(), 0), value=1.0).to(data.device)
        self.network = Ensemble(1, [x.shape[1], 64, 64, controls]).to(data.device)
        batches = data.draw(steps, min(updates, len(steps) // 4 + 50), 256)
        minimize(lambda rows: self.loss(self.usual(x[rows]), y[rows]), self.network.parameters(), batches, 3e-3)
        self.network.requires_grad_(False)

        held_out = data.sample(5000, held_out=True)
        self.fitted = self.usual(data.states(held_out, *window))
        self.residuals = data.actions[held_out] - self.fitted
        self.exploration = (self.residuals / data.action_spread).square().mean(0)
        """For each control, the share of its variance that the states do not explain."""
        self.radius = self.residuals.abs().quantile(_TRIED, 0).clamp(min=0.05 * data.action_spread)

    def usual(self, states: Tensor) -> Tensor:
        """The logged policy's action, or the chance of each of its choices."""
        outputs = self.network((states * self.is_seen).flatten(0, -2)[None]).view(*states.shape[:-1], -1)
        if self.data.has_choices:
            return outputs.softmax(-1)
        return torch.lerp(self.low, self.high, 0.5 + 0.5 * outputs.tanh())

    def loss(self, actions: Tensor, logged: Tensor) -> Tensor:
        """Of a clone. It is robust, so that the clone follows the controller and not its exploration."""
        if self.data.has_choices:
            return -(logged * (actions + 1e-8).log()).sum(-1).mean()
        return functional.smooth_l1_loss(actions / self.data.action_spread, logged / self.data.action_spread, beta=0.1)

    def sample(self, states: Tensor) -> Tensor:
        """Actions as the logged policy might have taken them, exploration included."""
        usual = self.usual(states)
        if self.data.has_choices:
            noise = torch.empty(usual.shape).exponential_().to(usual.device)
            return functional.one_hot((usual / noise).argmax(-1), usual.shape[-1]).float()
        # Exploration differs near a bound, so of a few residuals the one from the most similar action is taken.
        drawn = torch.randint(len(self.residuals), (*usual.shape[:-1], 16)).to(usual.device)
        gaps = ((self.fitted[drawn] - usual[..., None, :]) / self.data.action_spread).square().sum(-1)
        nearest = drawn.gather(-1, gaps.argmin(-1, keepdim=True))[..., 0]
        return (usual + self.residuals[nearest]).clamp(self.low, self.high)

    def departure(self, states: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The distance from the clone, weighted by how little the logs explored, and the distance beyond the logs."""
        usual = self.usual(states)
        if self.data.has_choices:
            surprise = -(usual + 1e-6).log()
            beyond = (_RARE_CHOICE / (usual + 1e-6)).log().relu()
            return (actions * surprise).sum(-1) / (self.exploration.mean() + 1e-3), (actions * beyond).sum(-1)
        moves = actions - usual
        distances = (moves / self.data.action_spread).square() / (self.exploration + 1e-3)
        return distances.mean(-1), (moves.abs() / self.radius - 1).relu().amax(-1)
