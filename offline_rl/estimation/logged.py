"""What the evaluated policy would have done at each logged step."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Self

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, Space

from offline_rl.acting.answers import Answers
from offline_rl.acting.policy import Actor, Agent
from offline_rl.core import spaces
from offline_rl.core.batch import Batch, Tree, concatenate, leaves, take, tree_map
from offline_rl.core.errors import DataError, OfflineRLError, located
from offline_rl.data.dataset import Dataset
from offline_rl.data.writing.recorder import one_row
from offline_rl.estimation import clipping
from offline_rl.models.distributions import Categorical
from offline_rl.models.model import Model
from offline_rl.models.preprocessing import Preprocessor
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
def choices(policy: Model | Actor, logs: Dataset, deterministic: bool) -> Choices:
    if isinstance(policy, Model):
        joined = concatenate([_of_model(policy, episode, deterministic) for episode in logs])
    else:
        joined = concatenate([_of_actor(policy, episode, logs) for episode in logs])
    rows = np.arange(logs.steps) + np.repeat(np.arange(logs.episodes), logs.lengths)
    log_probs = joined["log_probs"][rows] if "log_probs" in joined else None
    return Choices(
        joined["obs"], log_probs, joined.get("probabilities"), joined.get("samples"), joined.get("clipped"), rows
    )


def vectors(space: Space, column: Tree, reference: Tree) -> torch.Tensor:
    """Flat, with boxes standardised by the `reference` values."""
    preprocess = Preprocessor(space)
    preprocess.update(reference)
    return torch.cat([leaf.reshape(len(leaf), -1) for leaf in leaves(preprocess(to_tensors(column)))], 1)


def _observations(episode: Batch) -> Tree:
    return concatenate([episode["obs"], take(episode["new_obs"], [episode.count - 1])])


class _NamedVector(np.ndarray):
    """An observation that a controller may index by position, or by the name of a column."""

    by_name: Mapping[str, Any] = MappingProxyType({})

    @classmethod
    def of(cls, vector: np.ndarray, sources: list[tuple[str, str | None]]) -> Self:
        named = vector.view(cls)
        named.by_name = {column: label or x for (column, label), x in zip(sources, vector) if x or not label}
        return named

    def __getitem__(self, key: Any) -> Any:
        return self.by_name[key] if isinstance(key, str) else self.view(np.ndarray)[key]


def _of_actor(actor: Actor, episode: Batch, logs: Dataset) -> Batch:
    """One call per observation, in their order. One answer is a fair draw even from a callable that explores."""
    obs, space, answers = _observations(episode), logs.action_space, []
    given = tree_map(np.copy, obs)  # a callable may change its argument
    words, sources = Answers(space, logs.names), logs.names.obs_sources
    try:
        if hasattr(actor, "reset"):
            actor.reset()
        for row in range(episode.count + 1):
            if isinstance(actor, Agent):
                before = (episode["rewards"][row - 1], take(episode["actions"], row - 1)) if row else ()
                answer = actor.act(take(given, row), *before)
            else:
                seen = take(given, row)
                answer = words.coded(actor(_NamedVector.of(seen, sources) if sources and seen.ndim else seen))
            answers.append(_as_action(answer, logs))
    except OfflineRLError:
        raise
    except Exception as error:
        raise OfflineRLError(f"The policy failed with {located(error)}") from error

    drawn, found = concatenate(answers), Batch(obs=obs)
    pairs = list(zip(spaces.leaf_spaces(space), leaves(drawn)))
    for leaf, column in pairs:
        if (wrong := ~np.isfinite(column) if isinstance(leaf, Box) else spaces.outside(leaf, column)).any():
            raise OfflineRLError(
                f"The policy answers {column[wrong][0]}, which is not among the logs' actions, {leaf}."
            )
    if not any(isinstance(leaf, Box) for leaf, _ in pairs):
        logged = take(episode["actions"], np.minimum(np.arange(episode.count + 1), episode.count - 1))
        same = np.hstack([(a == b).reshape(len(a), -1) for a, b in zip(leaves(drawn), leaves(logged))]).all(1)
        found["log_probs"] = np.where(same, 0, -np.inf)
    if isinstance(space, Discrete):
        return Batch(found, probabilities=(drawn[:, None] == space.start + np.arange(space.n)).astype(np.float32))
    clipped = np.any([spaces.outside(leaf, column) for leaf, column in pairs], axis=0)
    return Batch(found, samples=take(spaces.clip(space, drawn), (slice(None), None)), clipped=clipped)


def _as_action(answer: object, logs: Dataset) -> Tree:
    try:
        return one_row(logs.action_space, answer, "the action")
    except DataError as error:
        raise OfflineRLError(f"The policy's answer does not fit the logs: {error}") from None


def _of_model(model: Model, episode: Batch, deterministic: bool) -> Batch:
    """One pass over the whole episode, so that a policy with memory has it."""
    last, count = episode.count - 1, episode.count + 1
    obs = _observations(episode)
    previous, current = np.maximum(np.arange(count) - 1, 0), np.minimum(np.arange(count), last)
    inputs = Batch(obs=obs, actions=take(episode["actions"], current), mask=np.ones(count, np.float32))
    inputs.update(prev_actions=take(episode["actions"], previous), prev_rewards=episode["rewards"][previous])
    if model.config.chunks.length:  # judged as if it planned anew at every step
        past = np.maximum(np.arange(count)[:, None] - np.arange(1, model.config.chunks.history), 0)
        windows = to_tensors(Batch(obs=obs, past_obs=take(obs, past)), model.device)
        planned = to_numpy(model.distribution(windows).mode())
        return Batch(obs=obs, samples=spaces.clip(model.action_space, planned)[:, None])
    inputs = to_tensors(take(Batch(inputs, is_first=np.arange(count) == 0), None), model.device)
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
