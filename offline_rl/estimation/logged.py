"""What the evaluated policy would have done at each logged step."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Self

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, Space

from offline_rl.acting.answers import Answers
from offline_rl.acting.model_policy import ModelPolicy
from offline_rl.acting.policy import Actor, Agent, initial_state
from offline_rl.acting.rollout import policy_failure
from offline_rl.core import spaces
from offline_rl.core.batch import Batch, Tree, concatenate, leaves, take, tree_map
from offline_rl.core.errors import DataError, OfflineRLError
from offline_rl.core.pictures import Shrinker
from offline_rl.core.tasks import tasks_of, without_task
from offline_rl.data.dataset import Dataset
from offline_rl.data.writing.recorder import one_row
from offline_rl.estimation import clipping
from offline_rl.models.distributions import Categorical, Distribution
from offline_rl.models.model import Model
from offline_rl.models.preprocessing import Preprocessor
from offline_rl.readers.tensors import to_numpy, to_tensors

_SAMPLES = 4
_MOST_PIXELS, _THUMBNAIL = 2**15, (18, 24)  # the estimators' networks take every pixel of every step as an input
_NUMBERS_AT_ONCE = 2**19

State = tuple[np.ndarray, ...]


@dataclass(frozen=True)
class Choices:
    """Rows are the logged steps, and then each episode's final observation. Without `samples`, it is the logs' own."""

    obs: Tree
    following: np.ndarray
    """For each step, the row of its next observation."""
    samples: Tree = None
    """`[rows, samples, ...]` of the policy's actions."""
    probabilities: np.ndarray | None = None
    """`[rows, n]`, for Discrete actions."""
    log_probs: np.ndarray | None = None
    """Of the logged actions, one per step. None for a deterministic choice among continuous actions."""
    clipped: np.ndarray | None = None
    """The share of each row's samples that had to be clipped."""
    memory: np.ndarray | None = None
    """`[rows, numbers]` of what the policy remembers. With the observation, it makes the state."""

    @classmethod
    def of_logs(cls, logs: Dataset) -> Self:
        last, following = logs.offsets[1:] - 1, np.arange(logs.steps) + 1
        following[last] = logs.steps + np.arange(logs.episodes)
        return cls(concatenate([logs["obs"], take(logs["new_obs"], last)]), following)


@torch.no_grad()
def choices(policy: Model | Actor, logs: Dataset, stochastic: bool = False) -> Choices:
    """A run's deployed actions, or with `stochastic` its distribution. A callable's answers are taken as they come."""
    whole = Choices.of_logs(logs)
    rows = Choices(seen_by(policy, whole.obs), whole.following)
    if isinstance(policy, Model) and stochastic and _has_distribution(policy):
        found = _in_order(_drawing(policy), initial_state(ModelPolicy(policy), 1), logs, rows)
    elif isinstance(policy, Model | Agent):
        deployed = ModelPolicy(policy) if isinstance(policy, Model) else policy.policy

        def act(batch: Batch, state: State) -> tuple[Batch, State]:
            actions, after, _ = deployed.compute_actions(batch.without("actions"), state, False)
            return Batch(drawn=actions), tuple(after)

        found = _in_order(act, initial_state(deployed, 1), logs, rows)
    else:
        found = _of_callable(policy, logs, rows)
    if "drawn" in found:
        found.update(_of_single_answers(found.pop("drawn"), logs))
    if "log_probs" in found:
        found["log_probs"] = found["log_probs"][: logs.steps]
    return Choices(whole.obs, rows.following, **found)


def seen_by(policy: Model | Actor, obs: Tree) -> Tree:
    """Logged observations, without their task unless the policy is told it."""
    space = policy.observation_space if isinstance(policy, Model) else getattr(policy, "input_space", None)
    return obs if tasks_of(space) else without_task(obs)


def vectors(space: Space, column: Tree, reference: Tree) -> torch.Tensor:
    """Flat, with boxes standardised by the `reference` values."""
    if spaces.has_pictures(space) and spaces.flat_size(space) > _MOST_PIXELS:
        shrink = Shrinker(_THUMBNAIL, space)
        space, column, reference = shrink.space(space), shrink(column), shrink(reference)
    preprocess = Preprocessor(space)
    preprocess.update(reference)
    return torch.cat([leaf.reshape(len(leaf), -1) for leaf in leaves(preprocess(to_tensors(column)))], 1)


def has_boxes(space: Space) -> bool:
    return any(isinstance(leaf, Box) for leaf in spaces.leaf_spaces(space))


def _has_distribution(model: Model) -> bool:
    is_deterministic = has_boxes(model.action_space) and model.config.action_distribution == "deterministic"
    return not (is_deterministic or model.config.chunks.length)


def _in_order(act: Callable[[Batch, State], tuple[Batch, State]], first: State, logs: Dataset, rows: Choices) -> Batch:
    """All rows at once for a policy without memory, and otherwise all episodes side by side, a step at a time."""
    count, size = logs.steps + logs.episodes, _NUMBERS_AT_ONCE // max(spaces.flat_size(logs.observation_space), 256) + 1

    def batch_at(at: np.ndarray) -> Batch:
        return Batch(obs=take(rows.obs, at), actions=take(logs["actions"], np.minimum(at, logs.steps - 1)))

    if not first:
        return concatenate([act(batch_at(at), ())[0] for at in np.split(np.arange(count), range(size, count, size))])
    found, order = [], []
    for at in np.split(logs.offsets[:-1], range(size, logs.episodes, size)):
        state = tuple(np.repeat(part, len(at), axis=0) for part in first)
        before = Batch(prev_actions=spaces.zeros(logs.action_space, len(at)), is_first=np.ones(len(at), bool))
        before["prev_rewards"] = np.zeros(len(at), np.float32)
        while len(at):
            answers, state = act(Batch(batch_at(at), **before), state)
            remembered = [
                part.reshape(len(at), -1) for part in state if part[0].size <= _MOST_PIXELS
            ]  # no past pictures
            found.append(Batch(answers, memory=np.hstack([np.zeros((len(at), 0), np.float32), *remembered])))
            order.append(at)
            state, at = tuple(part[at < logs.steps] for part in state), at[at < logs.steps]
            before = Batch(prev_actions=take(logs["actions"], at), prev_rewards=logs["rewards"][at])
            before["is_first"], at = np.zeros(len(at), bool), rows.following[at]
    return take(concatenate(found), np.argsort(np.concatenate(order)))


def _drawing(model: Model) -> Callable[[Batch, State], tuple[Batch, State]]:
    space = model.action_space

    def act(batch: Batch, state: State) -> tuple[Batch, State]:
        inputs, memory = to_tensors((batch, state), model.device)
        distribution: Distribution
        distribution, _, memory, _ = model(inputs, memory) if state else (model.distribution(inputs), None, (), None)
        drawn = [to_numpy(distribution.sample()) for _ in range(_SAMPLES)]
        found = Batch(
            samples=tree_map(lambda *each: np.stack(each, 1), *[spaces.clip(space, x) for x in drawn]),
            clipped=np.mean([clipping.is_altered(distribution, space, x) for x in drawn], axis=0),
            log_probs=to_numpy(clipping.log_likelihood(distribution, space, inputs["actions"])),
        )
        if isinstance(space, Discrete) and isinstance(distribution, Categorical):
            found["probabilities"] = to_numpy(distribution.log_probs.exp())
        return found, tuple(to_numpy(memory))

    return act


def _of_single_answers(drawn: Tree, logs: Dataset) -> Batch:
    """One answer is a fair draw, even from a callable that explores."""
    space = logs.action_space
    pairs = list(zip(spaces.leaf_spaces(space), leaves(drawn)))
    for leaf, column in pairs:
        if (wrong := ~np.isfinite(column) if isinstance(leaf, Box) else spaces.outside(leaf, column)).any():
            raise OfflineRLError(
                f"The policy answers {column[wrong][0]}, which is not among the logs' actions, {leaf}."
            )
    found = Batch(samples=take(spaces.clip(space, drawn), (slice(None), None)))
    found["clipped"] = np.any([spaces.outside(leaf, column) for leaf, column in pairs], axis=0)
    if not has_boxes(space):
        same = [(a[: logs.steps] == b).reshape(logs.steps, -1) for a, b in zip(leaves(drawn), leaves(logs["actions"]))]
        found["log_probs"] = np.where(np.hstack(same).all(1), 0, -np.inf)
    if isinstance(space, Discrete):
        found["probabilities"] = drawn[:, None] == space.start + np.arange(space.n)
    return found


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


def asking(actor: Actor, logs: Dataset) -> Callable[[Tree], Tree]:
    """From one observation to a column of one action, both in the logs' codes."""
    words, sources = Answers(logs.action_space, logs.names), logs.names.obs_sources

    def ask(obs: Tree) -> Tree:
        with policy_failure():
            answer = words.coded(actor(_NamedVector.of(obs, sources) if sources and obs.ndim else obs))
        return _as_action(answer, logs)

    return ask


def _of_callable(actor: Actor, logs: Dataset, rows: Choices) -> Batch:
    """One call per observation, in their order. Nothing follows a terminal one, so that is not shown."""
    given = tree_map(np.copy, rows.obs)  # a callable may change its argument
    ask, reset, order = asking(actor, logs), getattr(actor, "reset", None), np.arange(logs.steps)
    order = np.insert(order, logs.offsets[1:], logs.steps + np.arange(logs.episodes))
    is_terminal = np.append(np.zeros(logs.steps, bool), logs["terminateds"][logs.offsets[1:] - 1])
    answers, previous = [], logs.steps
    for row in order.tolist():
        if reset and previous >= logs.steps:
            with policy_failure():
                reset()
        if not is_terminal[row]:
            action = ask(take(given, row))
        answers.append(action)
        previous = row
    found = Batch(drawn=take(concatenate(answers), np.argsort(order)))
    # All that shows of its memory, such as a controller's integral, is its answer.
    if reset and getattr(actor, "has_memory", True):
        found["memory"] = np.hstack([leaf.reshape(len(order), -1) for leaf in leaves(found["drawn"])])
    return found


def _as_action(answer: object, logs: Dataset) -> Tree:
    try:
        return one_row(logs.action_space, answer, "the action")
    except DataError as error:
        raise OfflineRLError(f"The policy's answer does not fit the logs: {error}") from None
