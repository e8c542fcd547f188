"""What the evaluated policy would have done at each logged step."""

from dataclasses import dataclass

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete

from offline_rl.core import spaces
from offline_rl.core.batch import Batch, Tree, concatenate, leaves, take, tree_map
from offline_rl.data.dataset import Dataset
from offline_rl.estimation import clipping
from offline_rl.models.distributions import Categorical
from offline_rl.models.model import Model
from offline_rl.readers.tensors import to_numpy, to_tensors

_SAMPLES = 4


@dataclass(frozen=True)
class Choices:
    """Rows are the steps of each episode, followed by one for its final observation."""

    obs: Tree
    log_probs: np.ndarray | None
    """Of the logged actions, one per step. None for a deterministic choice among continuous actions."""
    probabilities: np.ndarray | None
    """`[rows, n]`, for Discrete actions."""
    samples: Tree
    """`[rows, samples, ...]` otherwise."""
    clipped: np.ndarray | None
    """With `samples`, the share of each row's that had to be clipped."""
    rows: np.ndarray
    """Each step's row. What follows it is in the next."""


@torch.no_grad()
def choices(model: Model, logs: Dataset, deterministic: bool) -> Choices:
    parts = [_of_episode(model, episode, deterministic) for episode in logs]
    joined = concatenate(parts)
    rows = np.arange(logs.steps) + np.repeat(np.arange(logs.episodes), logs.lengths)
    log_probs = joined["log_probs"][rows] if "log_probs" in joined else None
    return Choices(
        joined["obs"], log_probs, joined.get("probabilities"), joined.get("samples"), joined.get("clipped"), rows
    )


def _of_episode(model: Model, episode: Batch, deterministic: bool) -> Batch:
    """One pass over the whole episode, so that a policy with memory has it."""
    last, count = episode.count - 1, episode.count + 1
    obs = concatenate([episode["obs"], take(episode["new_obs"], [last])])
    previous, current = np.maximum(np.arange(count) - 1, 0), np.minimum(np.arange(count), last)
    inputs = Batch(obs=obs, actions=take(episode["actions"], current), mask=np.ones(count, np.float32))
    inputs.update(prev_actions=take(episode["actions"], previous), prev_rewards=episode["rewards"][previous])
    if model.config.chunks.length:  # judged as if it planned anew at every step
        past = np.maximum(np.arange(count)[:, None] - np.arange(1, model.config.chunks.history), 0)
        planned = to_numpy(model.distribution(to_tensors(Batch(obs=obs, past_obs=take(obs, past)))).mode())
        return Batch(obs=obs, samples=spaces.clip(model.action_space, planned)[:, None])
    inputs = to_tensors(take(Batch(inputs, is_first=np.arange(count) == 0), None))
    distribution, space = model.distribution(inputs), model.action_space

    found = {}
    if not deterministic:
        found["log_probs"] = clipping.log_likelihood(distribution, space, inputs["actions"])
    elif not any(isinstance(leaf, Box) for leaf in spaces.leaf_spaces(space)):
        pairs = zip(leaves(distribution.mode()), leaves(inputs["actions"]))
        found["log_probs"] = torch.cat([(a == b).reshape(1, count, -1) for a, b in pairs], -1).all(-1).float().log()
    if isinstance(space, Discrete) and isinstance(distribution, Categorical):
        chosen = torch.nn.functional.one_hot(distribution.logits.argmax(-1), int(space.n)).float()
        found["probabilities"] = chosen if deterministic else distribution.log_probs.exp()
        return Batch(take(to_numpy(found), 0), obs=obs)
    draws = [distribution.mode()] if deterministic else [distribution.sample() for _ in range(_SAMPLES)]
    drawn = [take(to_numpy(x), 0) for x in draws]
    samples = tree_map(lambda *each: np.stack(each, 1), *[spaces.clip(space, x) for x in drawn])
    clipped = np.mean([clipping.is_altered(distribution, space, x) for x in drawn], axis=0)
    return Batch(take(to_numpy(found), 0), obs=obs, samples=samples, clipped=clipped)
