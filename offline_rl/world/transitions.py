"""Logs as flat tensors, and the inputs that the networks read from them."""

import math

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, Space
from torch import Tensor

from offline_rl.core import spaces
from offline_rl.core.batch import Tree, leaves, named_leaves, with_leaves
from offline_rl.core.errors import OfflineRLError
from offline_rl.core.names import Names
from offline_rl.core.tasks import tasks_of, without_task
from offline_rl.data.dataset import Dataset
from offline_rl.models.angles import Angles
from offline_rl.models.preprocessing import OneHot
from offline_rl.world.networks import spread

MOST_INPUTS = 512
_MOST_STEPS = 150_000
_HELD_OUT_EVERY = 10
_EARLY_SHARE = 0.3


def can_imagine(actions: Space) -> bool:
    is_vector = type(actions) is Box and len(actions.shape) < 2 and actions.dtype.kind == "f"
    return is_vector or isinstance(actions, Discrete)


def obstacle(observations: Space) -> str | None:
    """Why no model of the process can predict these, if none can."""
    if spaces.has_pictures(observations):
        return "A model of the process cannot predict pictures. Leave them out with --map obs=..., or use iql and fqe."
    if (size := spaces.flat_size(observations)) > MOST_INPUTS:
        return f"A model of the process predicts up to {MOST_INPUTS} numbers, and these are {size:,}. Use iql and fqe."
    return None


def entry_names(space: Space, names: Names, column: str) -> list[str]:
    """For the entries that `flat` gives of the column `obs` or `actions`."""
    if tasks := tasks_of(space):
        return entry_names(without_task(space), names, column) + [f"task={task}" for task in tasks]
    own, size = getattr(names, column), spaces.flat_size(space)
    if isinstance(space, Discrete):
        title = own[0] if own else column
        return [f"{title}={label}" for label in names.labels.get(title) or range(space.start, space.start + size)]
    entries = named_leaves(spaces.space_tree(space), column)
    return (
        list(own) if len(own) == size else [f"{path}[{i}]" for path, x in entries for i in range(spaces.flat_size(x))]
    )


def flat(space: Space, column: Tree) -> Tensor:
    """`[rows, numbers]`, with categories as one-hot vectors."""
    parts = []
    for leaf, values in zip(spaces.leaf_spaces(space), map(torch.tensor, leaves(column))):
        parts.append(OneHot(leaf)(values) if spaces.is_categorical(leaf) else values.float().reshape(len(values), -1))
    return torch.cat(parts, 1)


def structured(space: Space, vectors: Tensor) -> Tree:
    """The inverse of `flat`."""
    parts, members = [], spaces.leaf_spaces(space)
    pieces = vectors.split([spaces.flat_size(leaf) for leaf in members], 1) if members[1:] else [vectors]
    for leaf, piece in zip(members, pieces):
        if spaces.is_categorical(leaf):
            components = zip(piece.split(spaces.category_counts(leaf).ravel().tolist(), 1), np.ravel(leaf.start))
            piece = torch.stack([one_hot.argmax(1) + int(start) for one_hot, start in components], 1)
        parts.append(piece.reshape(len(vectors), *leaf.shape))
    return with_leaves(spaces.space_tree(space), iter(parts))


class Transitions:
    """Every logged step. A tenth of the episodes, or of the blocks of long ones, is held out of all fitting."""

    def __init__(self, logs: Dataset, gamma: float, device: torch.device) -> None:
        if reason := obstacle(logs.observation_space):
            raise OfflineRLError(reason)
        obs, new_obs = (flat(logs.observation_space, logs[name]) for name in ("obs", "new_obs"))
        self.angles = Angles()
        self.angles.fit(obs.numpy(), logs.offsets)
        self.obs, self.new_obs, self.angles = obs.to(device), new_obs.to(device), self.angles.to(device)
        self.actions = flat(logs.action_space, logs["actions"]).to(device)
        self.rewards = torch.tensor(logs["rewards"], dtype=torch.float32, device=device)
        self.has_choices, self.device = isinstance(logs.action_space, Discrete), device

        ages = np.arange(logs.steps) - np.repeat(logs.offsets[:-1], logs.lengths)
        # Episodes that end together at the greatest length were ended by a clock, and not by their state.
        longest = logs.lengths.max()
        ends = logs["terminateds"] & ~((ages == longest - 1) & (longest > 1) & ((logs.lengths == longest).sum() > 1))
        goes_on = ~logs["terminateds"] & logs.batch.get("has_new_obs", True)
        blocks = np.cumsum(ages % max(logs.steps // 20, 1) == 0)
        is_held_out = np.random.permutation(blocks[-1] + 1)[blocks] % _HELD_OUT_EVERY == 0
        # A policy's value depends most on the steps that follow an episode's start, which long logs have few of.
        earliness = gamma ** (ages / 1.5)
        weights = (1 - _EARLY_SHARE) / logs.steps + _EARLY_SHARE * earliness / earliness.sum()
        left = np.repeat(logs.lengths, logs.lengths) - ages
        self.ages, self.left, self.ends, self.goes_on, self.is_held_out, self.weights, self.firsts = (
            torch.tensor(column, device=device)
            for column in (ages, left, ends, goes_on, is_held_out, weights, logs.offsets[:-1])
        )
        self.obs_mean, self.obs_spread = self.obs.mean(0), spread(self.obs)
        self.action_mean, self.action_spread = self.actions.mean(0), spread(self.actions)
        self.change_spread = spread(self.changes(self.steps(self.goes_on))) if goes_on.any() else self.obs_spread

    def steps(self, among: Tensor | bool = True, held_out: bool = False, most: int = _MOST_STEPS) -> Tensor:
        """The numbers of such steps, shuffled. Where the part that was asked for has none, the other stands in."""
        wanted = (self.is_held_out == held_out) & among
        found = (wanted if wanted.any() else torch.ones_like(wanted) & among).nonzero()[:, 0]
        return found[torch.randperm(len(found))[:most].to(self.device)]

    def draw(self, steps: Tensor, *shape: int) -> Tensor:
        """Positions in `steps`, with early steps preferred."""
        totals = self.weights[steps].cumsum(0).cpu()
        drawn = torch.searchsorted(totals, totals[-1] * torch.rand(math.prod(shape), dtype=torch.float64))
        return drawn.clamp(max=len(steps) - 1).view(shape).to(self.device)

    def sample(self, count: int, held_out: bool = False) -> Tensor:
        steps = self.steps(held_out=held_out)
        return steps[self.draw(steps, count)]

    def earlier(self, steps: Tensor, count: int) -> Tensor:
        """`[..., count]` of each step and those before it. An episode's first step stands in for what preceded it."""
        return steps[..., None] - torch.minimum(torch.arange(count, device=self.device), self.ages[steps][..., None])

    def changes(self, steps: Tensor) -> Tensor:
        return self.difference(self.new_obs[steps], self.obs[steps])

    def difference(self, later: Tensor, earlier: Tensor) -> Tensor:
        """For an angle, the short way round."""
        return self.angles.nearest(later, earlier) - earlier

    def scaled_obs(self, obs: Tensor) -> Tensor:
        scaled = (obs - self.obs_mean) / self.obs_spread
        if not self.angles:
            return scaled
        sines, cosines = self.angles.on_circle(obs)
        return torch.cat([scaled * (self.angles.turn == 0) + sines, cosines], -1)

    def scaled_actions(self, actions: Tensor) -> Tensor:
        return (actions - self.action_mean) / self.action_spread

    def lags(self, steps: Tensor, window: int, with_actions: bool) -> Tensor:
        """The `window - 1` changes that led to each step, the newest first, each perhaps with its action."""
        rows = self.earlier(steps, window)
        obs = self.obs[rows]
        lags = self.difference(obs[..., :-1, :], obs[..., 1:, :]) / self.change_spread
        if with_actions:
            is_real = rows[..., :-1] != rows[..., 1:]
            lags = torch.cat([lags, self.scaled_actions(self.actions[rows[..., 1:]]) * is_real[..., None]], -1)
        return lags.flatten(-2)

    def states(self, steps: Tensor, window: int, with_actions: bool) -> Tensor:
        return torch.cat([self.scaled_obs(self.obs[steps]), self.lags(steps, window, with_actions)], -1)
