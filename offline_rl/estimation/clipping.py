"""The likelihood of actions as the environment gets them: clipped to the bounds and, in an integer Box, rounded."""

from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Space
from torch import Tensor

from offline_rl.core import spaces
from offline_rl.core.batch import Tree, leaves
from offline_rl.models.distributions import Composite, Distribution, Gaussian, Mixture


def log_likelihood(distribution: Distribution, space: Space, actions: Tree) -> Tensor:
    """A probability where a whole range of draws gives the same action, and a density elsewhere."""
    if isinstance(distribution, Composite):
        parts = zip(distribution.parts, spaces.leaf_spaces(space), leaves(actions))
        return torch.stack([log_likelihood(*part).double() for part in parts]).sum(0)
    if not isinstance(space, Box) or not isinstance(distribution, Gaussian | Mixture):
        return distribution.log_prob(actions)
    steps = actions.shape[: actions.ndim - len(space.shape)]
    if isinstance(distribution, Gaussian):
        mean, log_std = (x.expand_as(actions).reshape(*steps, -1) for x in (distribution.mean, distribution.log_std))
        return _of_normals(mean, log_std, space, actions.reshape(*steps, -1))
    normals = distribution.components
    each = _of_normals(normals.mean, normals.log_std, space, actions.reshape(*steps, 1, -1))
    return (distribution.choice.log_probs + each).logsumexp(-1)


def _of_normals(mean: Tensor, log_std: Tensor, space: Box, actions: Tensor) -> Tensor:
    low, high = (torch.from_numpy(bound.astype(np.float32).ravel()) for bound in (space.low, space.high))
    at_low, at_high, rounded = actions <= low, actions >= high, space.dtype.kind != "f"
    actions, mean, log_std = actions.double(), mean.double(), log_std.double()
    # The range of draws that gives this action, in deviations from the mean.
    start = torch.where(at_low, -torch.inf, (actions - 0.5 * rounded - mean) / log_std.exp())
    end = torch.where(at_high, torch.inf, (actions + 0.5 * rounded - mean) / log_std.exp())
    # Mirrored into the lower tail, where small probabilities keep their precision.
    below, up_to = (torch.special.log_ndtr(x) for x in (torch.minimum(start, -end), torch.minimum(end, -start)))
    log_probability = up_to + torch.log1p(-(below - up_to).exp())
    log_density = Gaussian(mean, log_std, rank=0).log_prob(actions)
    return torch.where(at_low | at_high | rounded, log_probability, log_density).sum(-1)


def is_altered(distribution: Distribution, space: Space, drawn: Tree) -> np.ndarray:
    """For each row of draws, whether clipping changes it in a way that logged densities cannot account for."""
    boxes = spaces.leaf_spaces(space)
    parts = distribution.parts if isinstance(distribution, Composite) else [distribution] * len(boxes)
    altered = np.zeros(len(leaves(drawn)[0]), bool)
    for part, box, column in zip(parts, boxes, leaves(drawn)):
        if _is_continuous(box) or (isinstance(box, Box) and not isinstance(part, Gaussian | Mixture)):
            altered |= ~np.isclose(spaces.clip(box, column), column, 1e-3, 0).reshape(len(column), -1).all(1)
    return altered


def is_on_a_bound(space: Space, actions: Tree) -> np.ndarray:
    """For each row, whether a continuous entry is at a bound, where `action_logp` may or may not be a density."""
    found = np.zeros(len(leaves(actions)[0]), bool)
    for box, column in zip(spaces.leaf_spaces(space), leaves(actions)):
        if _is_continuous(box):
            found |= ((column <= box.low) | (column >= box.high)).reshape(len(column), -1).any(1)
    return found


def _is_continuous(space: Any) -> bool:
    return isinstance(space, Box) and space.dtype.kind == "f"
