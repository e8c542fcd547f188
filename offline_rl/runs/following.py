"""Taking a policy through logged episodes, and measuring how far its actions are from the logged ones."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box, Dict, Space, Tuple

from offline_rl.acting.model_policy import ModelPolicy
from offline_rl.acting.policy import Agent, Memory
from offline_rl.core import spaces
from offline_rl.core.batch import Batch, Tree, leaves, named_leaves, take
from offline_rl.core.errors import DataError
from offline_rl.core.pictures import Shrinker
from offline_rl.core.tasks import number_of, tasks_of, without_task
from offline_rl.data.dataset import Dataset
from offline_rl.data.demos.gathering import Demos, gather, pools, unbroken
from offline_rl.data.demos.tasks import told
from offline_rl.data.loading import Sources, listed, source_names, with_defaults
from offline_rl.data.statistics import duplicates
from offline_rl.models.angles import convention_of
from offline_rl.models.config import ModelConfig
from offline_rl.runs.fingerprints import TRAINED_ON, fingerprints
from offline_rl.runs.run import Checkpoint, Run

_NUMBERS_AT_ONCE, _MOST_ROWS = 2**21, 4096
_NEVER = 2**62


class Visit(NamedTuple):
    """One step of several episodes: what the policy was given, and what it answered."""

    rows: np.ndarray
    batch: Batch
    state: Sequence[np.ndarray]
    actions: Tree


def read_logs(run: Run, demos: Sources) -> Demos:
    """Read logs as the run read its own, and without the task in their observations.

    Args:
        run: The run whose names and spaces they have to fit.
        demos: The logs. A path that the run trained on keeps the options that it was read with.

    Returns:
        The logs, on disk if they are too large for memory.
    """
    saved = {tuple(each["paths"]): each for each in run.settings.get("demos_reading", ())}
    sources = []
    for source in listed(demos):
        options = saved.get(tuple(source_names(source)), {})
        sources.append(
            with_defaults(source, {key: options[key] for key in options.keys() - {"paths", "env", "env_args"}})
        )
    config, (seen, actions) = ModelConfig.build(run.options.get("model", {})), run.spaces
    has_true_bounds = bool(run.settings.get("env") or run.settings.get("demos_env_id"))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Training leaves out")  # and so does judging: a spike is no policy's error
        return gather(
            sources,
            (without_task(seen), actions if has_true_bounds else _unbounded(actions)),
            config.kept_keys,
            run.names,
            shrinker=None if run.has_custom_policy else Shrinker(config.image_size),
            checks_units=has_true_bounds,
            removes_spikes=config.remove_spikes and not run.has_custom_policy,
        )


def _unbounded(space: Space) -> Space:
    """Bounds that are only the extremes of the training data must not clip other logs."""
    if isinstance(space, Dict):
        return Dict({key: _unbounded(member) for key, member in space.items()})
    if isinstance(space, Tuple):
        return Tuple([_unbounded(member) for member in space])
    return (
        Box(-np.inf, np.inf, space.shape, space.dtype.type) if type(space) is Box and space.dtype.kind == "f" else space
    )


def episodes_for(run: Run, logs: Demos, task: str | None = None) -> Iterator[Dataset]:
    """Give the logs as the run's policy takes them, a part at a time.

    Args:
        run: The run.
        logs: What `read_logs` gave.
        task: The task of logs that name none.

    Yields:
        Whole episodes, in order, with the task in their observations if the policy is told it.
    """
    if task is not None:
        number_of(task, run.known_tasks)
    for pool in pools(logs, whole_episodes=True):
        if task is not None and "task" not in pool:
            pool = pool.with_columns(task=[task] * pool.steps)
        yield told(pool, tasks_of(run.spaces[0]))


def was_trained_on(run: Run, episodes: Dataset) -> np.ndarray | None:
    """Recognise a run's training episodes.

    Args:
        run: The run.
        episodes: Whole episodes, in its spaces.

    Returns:
        A mask over them. None where that cannot be told: the run has no record, or the episodes have so few states that
        new ones would often equal old ones.
    """
    if not {"demos", "init"} & run.settings.keys():
        return np.zeros(episodes.episodes, bool)
    if (known := run.sample().get(TRAINED_ON)) is None or duplicates.has_few_states(episodes):
        return None
    return np.isin(fingerprints(episodes, run.spaces[1]), known)


def untraced_policy(run: Run, checkpoint: Checkpoint) -> Agent:
    """Load a policy for a few large batches, which would not repay tracing it."""
    if run.has_custom_policy:
        return run.load_policy(checkpoint)
    return ModelPolicy(run.load_model(checkpoint), patience=_NEVER).agent()


def follow(agent: Agent, episodes: Dataset) -> Iterator[Visit]:
    """Show a policy every logged observation in order, and tell it that the logged actions were taken.

    Its memory, history and plans run on as they would in the environment, and start anew at a gap in `t`.

    Args:
        agent: The policy.
        episodes: Whole episodes, in its spaces. Many are followed side by side.

    Yields:
        Each call of the policy. Every step is in exactly one.
    """
    if agent.needs_reward and "rewards" not in episodes:
        raise DataError("The policy reads the previous reward, and the data has none. Use --map rewards=COLUMN.")
    rewards = episodes.batch.get("rewards", np.zeros(episodes.steps))
    offsets = unbroken(episodes).offsets if agent.has_memory else np.arange(episodes.steps + 1)
    longest_first = np.argsort(-np.diff(offsets), kind="stable")
    count = np.clip(_NUMBERS_AT_ONCE // spaces.flat_size(episodes.observation_space), 1, _MOST_ROWS)
    for group in np.split(longest_first, range(count, len(longest_first), count)):
        rows, ends, memory = offsets[group], offsets[group + 1], Memory(agent.policy, agent.action_space, len(group))
        while len(rows):
            batch = Batch(memory.previous, obs=take(episodes["obs"], rows))
            actions, state, _ = agent.policy.compute_actions(batch, memory.state, False)
            yield Visit(rows, batch, memory.state, spaces.clip(agent.action_space, actions))
            going = slice(np.count_nonzero(rows + 1 < ends))
            rows, ends = rows[going], ends[going]
            memory.advance(take(tuple(state), going), take(episodes["actions"], rows), rewards[rows])
            rows = rows + 1


def flat(actions: Tree) -> np.ndarray:
    """A column of actions as `[steps, entries]`."""
    return np.concatenate([np.reshape(leaf, (len(leaf), -1)) for leaf in leaves(actions)], axis=1, dtype=float)


class ActionEntries(NamedTuple):
    """What it takes to compare `flat` actions."""

    names: list[str]
    is_discrete: np.ndarray
    turns: np.ndarray
    """The full turn of each entry that is an angle, and 0 for the others."""

    @classmethod
    def of(cls, agent: Agent, logged: np.ndarray, offsets: np.ndarray) -> "ActionEntries":
        """An entry is an angle if the policy learned it as one, or if it wraps around in the `logged` episodes."""
        parts = list(named_leaves(spaces.space_tree(agent.action_space), "actions"))
        entries = [(path, place, leaf) for path, leaf in parts for place in np.ndindex(leaf.shape)]
        names = list(agent.names.actions) or [f"{path}{list(place) or ''}" for path, place, _ in entries]
        is_discrete = np.array([not isinstance(leaf, Box) for *_, leaf in entries])
        turns = np.array([convention_of(values, offsets)[1] for values in logged.T])
        if isinstance(agent.policy, ModelPolicy):
            learned: Any = zip(agent.policy.model.action_angles, parts)
            own = np.concatenate([np.ravel(x.turn if x else np.zeros(leaf.shape)) for x, (_, leaf) in learned])
            turns = np.where(own > 0, own, turns)
        return cls(names, is_discrete, turns * ~is_discrete)

    def differences(self, actions: np.ndarray, others: np.ndarray) -> np.ndarray:
        """`actions - others`, the short way round for angles."""
        return actions - others - self.turns * np.round((actions - others) / np.maximum(self.turns, 1))

    def errors(self, actions: np.ndarray, others: np.ndarray) -> np.ndarray:
        """The distance in each entry's units, or for a discrete entry 1 where they differ."""
        return np.where(self.is_discrete, actions != others, np.abs(self.differences(actions, others)))
