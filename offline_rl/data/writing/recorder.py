"""Recording from the user's own loop, or from around an environment."""

import copy
import os
from collections.abc import Mapping
from typing import Any, Self

import gymnasium
import numpy as np
from gymnasium.spaces import Space

from offline_rl.core import spaces
from offline_rl.core.batch import Batch, Tree, concatenate, object_column, tree_map
from offline_rl.core.environments import env_id, layers, provenance, refuse_running_statistics, stored_args
from offline_rl.core.errors import DataError, suggests_keywords
from offline_rl.data.decoding.rows.records import column_of
from offline_rl.data.episode_set import EpisodeSet
from offline_rl.data.schema import layout
from offline_rl.data.schema.header import Header
from offline_rl.data.writing.appending import Appender


class EpisodeBuilder:
    """Copies steps as they come, since environments and callers reuse their arrays."""

    def __init__(self, header: Header) -> None:
        self.header = header
        self.steps: list[dict[str, Any]] = []

    def add(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        new_obs: Any,
        terminated: Any,
        truncated: Any,
        info: Any,
        extras: Mapping[str, Any],
    ) -> None:
        if reserved := sorted(extras.keys() & {*layout.CORE, "infos", "has_new_obs"}):
            raise DataError(f"'{reserved[0]}' is the name of a built-in column. Give the extra another name.")
        self.steps.append(
            {
                "obs": one_row(self.header.observation_space, obs, "the observation"),
                "actions": one_row(self.header.action_space, action, "the action"),
                "rewards": None if reward is None else float(np.asarray(reward).item()),
                "new_obs": one_row(self.header.observation_space, new_obs, "the next observation"),
                "terminateds": bool(terminated),
                "truncateds": bool(truncated),
                "infos": copy.deepcopy(dict(info)) if info else {},
                **(copy.deepcopy(extras) if extras else {}),
            }
        )

    def finish(self, eps_id: int) -> EpisodeSet:
        """The episode so far. One that no flag has ended is marked truncated."""
        steps, self.steps = self.steps, []
        steps[-1]["truncateds"] |= not steps[-1]["terminateds"]
        columns = {name: [step.get(name) for step in steps] for name in {name: 0 for step in steps for name in step}}
        batch = Batch({name: concatenate(columns.pop(name)) for name in ("obs", "actions", "new_obs")})
        batch.update(eps_id=np.full(len(steps), eps_id), t=np.arange(len(steps)))
        infos = columns.pop("infos")
        if None in (rewards := columns["rewards"]):
            if any(reward is not None for reward in rewards):
                raise DataError(
                    "Some steps of the episode have a reward and others None. Give one for all, or for none."
                )
            del columns["rewards"]
        batch.update({name: column_of(values) for name, values in columns.items()})
        if any(infos):
            batch["infos"] = object_column(infos)
        return EpisodeSet(Batch(batch.select(*layout.CORE) | batch), np.array([0, len(steps)]), self.header)


def one_row(space: Any, value: Any, name: str) -> Tree:
    """A copy of one value of a space, as a column of one row."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype == space.dtype and value.shape == space.shape:
        return np.array(value)[None]
    try:
        return spaces.conform(space, tree_map(lambda _, x: np.array(x)[None], spaces.space_tree(space), value), name)
    except (ValueError, TypeError, LookupError):
        raise DataError(f"{name.capitalize()} {value!r} is not a value of {space}.") from None


def _refuse_vector_env(env: Any) -> None:
    if isinstance(env, gymnasium.vector.VectorEnv):
        raise DataError(
            "A recorder follows one episode at a time, and this is a vector environment. Give `record` a function "
            "that makes it, or wrap each of its copies in RecordExperience."
        )


def _resets_itself(env: gymnasium.Env) -> bool:
    return any(isinstance(layer, gymnasium.wrappers.Autoreset) for layer in layers(env))


class Recorder:
    """Writes the steps of your own interaction loop to a dataset.

    Each episode is written as soon as it ends, so a crash of the program loses only the unfinished one. Use the
    recorder as a context manager, or call `close`.

    Args:
        path: A local path that ends in `.jsonl` or `.parquet`, or in `/` for a folder of shards.
        env: The environment, from which the spaces, the id and the keywords are stored. The recorder never steps it.
        observation_space: The space of the observations. It is required without `env`, and overrides that of `env`.
        action_space: The space of the actions. It is required without `env`, and overrides that of `env`.
        metadata: Any further values to store with the dataset.
        append: Whether to add episodes to an existing recording.
        overwrite: Whether to replace an existing recording. It is removed once the first new episode is written.
        file_format: The format, such as `"jsonl"`, if the suffix of `path` does not name it. Shards default to Parquet.
        shard_bytes: The size at which a new shard is started in a folder. The default is 64 MiB.

    Example:
        ```python
        import gymnasium

        env = gymnasium.make("CartPole-v1")
        with offline_rl.Recorder("mine.jsonl", env) as recorder:
            obs, _ = env.reset(seed=0)
            for _ in range(50):
                action = env.action_space.sample()
                new_obs, reward, terminated, truncated, info = env.step(action)
                recorder.add(obs, action, reward, new_obs, terminated, truncated, info)
                obs = env.reset()[0] if terminated or truncated else new_obs
        ```
    """

    @suggests_keywords
    def __init__(
        self,
        path: str | os.PathLike[str],
        env: gymnasium.Env | None = None,
        *,
        observation_space: Space | None = None,
        action_space: Space | None = None,
        metadata: Mapping[str, Any] | None = None,
        append: bool = False,
        overwrite: bool = False,
        file_format: str | None = None,
        shard_bytes: int | None = None,
    ) -> None:
        metadata = dict(metadata or {})
        if isinstance(metadata.get("env_args"), Mapping):
            metadata["env_args"] = stored_args(metadata["env_args"])
        _refuse_vector_env(env)
        if env is not None:
            refuse_running_statistics(env)
            if _resets_itself(env) and not isinstance(env, RecordExperience):
                raise DataError(
                    "The environment is wrapped in Autoreset, whose step after an episode's end only resets. "
                    "Take it off and call reset(), or record with RecordExperience, which leaves those steps out."
                )
            metadata = provenance(env, RecordExperience) | metadata
            observation_space = env.observation_space if observation_space is None else observation_space
            action_space = env.action_space if action_space is None else action_space
        if observation_space is None or action_space is None:
            raise DataError("A Recorder needs an environment, or observation_space and action_space.")
        spaces.space_tree(gymnasium.spaces.Tuple([observation_space, action_space]))
        header = Header(observation_space, action_space, None if env is None else env_id(env), metadata)
        self._episode = EpisodeBuilder(header)
        self._appender: Appender | None = Appender(
            path, header, append=append, overwrite=overwrite, file_format=file_format, shard_bytes=shard_bytes
        )

    def add(
        self,
        obs: Any,
        action: Any,
        reward: float | None,
        new_obs: Any,
        terminated: bool,
        truncated: bool = False,
        info: Mapping[str, Any] | None = None,
        **extras: Any,
    ) -> None:
        """Record one step. The values are copied, so the caller may reuse its arrays.

        Args:
            obs: The observation on which the action was chosen.
            action: The action, in the environment's units.
            reward: The reward. To record without rewards, give None at every step.
            new_obs: The observation that `env.step` returned.
            terminated: Whether the episode reached a terminal state. This ends the episode and writes it.
            truncated: Whether the episode was cut off, as by a time limit. This also ends the episode and writes it.
            info: The step's info dict, which is stored in the column `infos`.
            **extras: Values for further columns, such as `action_logp` or `task`.

        Example:
            ```python
            import gymnasium

            env = gymnasium.make("CartPole-v1")
            with offline_rl.Recorder("steps.jsonl", env) as recorder:
                obs, _ = env.reset(seed=0)
                new_obs, reward, terminated, truncated, info = env.step(1)
                recorder.add(obs, 1, reward, new_obs, terminated, truncated, info, pilot="script")
            ```
        """
        if self._appender is None:
            raise DataError("This Recorder is closed. Open another with append=True.")
        self._episode.add(obs, action, reward, new_obs, terminated, truncated, info, extras)
        if terminated or truncated:
            self.end_episode()

    def end_episode(self) -> None:
        """End the current episode as truncated, and write it. This does nothing if the episode has no steps.

        Example:
            ```python
            import gymnasium

            env = gymnasium.make("CartPole-v1")
            with offline_rl.Recorder("short.jsonl", env) as recorder:
                obs, _ = env.reset(seed=0)
                new_obs, reward, terminated, truncated, info = env.step(1)
                recorder.add(obs, 1, reward, new_obs, terminated, truncated)
                recorder.end_episode()
            ```
        """
        if self._appender and self._episode.steps:
            self._appender.add(self._episode.finish(self._appender.next_id))
            self._appender.next_id += 1

    def discard_episode(self) -> None:
        """Drop the steps of the current episode. An episode that has ended is already written, and stays.

        Example:
            ```python
            import gymnasium

            env = gymnasium.make("CartPole-v1")
            with offline_rl.Recorder("kept.jsonl", env) as recorder:
                obs, _ = env.reset(seed=0)
                new_obs, reward, terminated, truncated, info = env.step(1)
                recorder.add(obs, 1, reward, new_obs, terminated, truncated)
                recorder.discard_episode()
            ```
        """
        self._episode.steps.clear()

    def close(self) -> None:
        """Write any unfinished episode as truncated, and complete the file. Closing again does nothing.

        Example:
            ```python
            import gymnasium

            env = gymnasium.make("CartPole-v1")
            recorder = offline_rl.Recorder("closed.parquet", env)
            obs, _ = env.reset(seed=0)
            new_obs, reward, terminated, truncated, info = env.step(1)
            recorder.add(obs, 1, reward, new_obs, terminated, truncated)
            recorder.close()
            ```
        """
        if appender := self._appender:
            try:
                self.end_episode()
            finally:
                self._appender = None
                appender.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class RecordExperience(gymnasium.Wrapper):
    """A Gymnasium wrapper that records every step to a dataset.

    Calling `reset` in the middle of an episode stores that episode as truncated. Call `close` to complete the file.

    Args:
        env: The environment to wrap.
        path: A local path that ends in `.jsonl` or `.parquet`, or in `/` for a folder of shards.
        **options: The keywords of `Recorder`, such as `append` and `metadata`.

    Example:
        ```python
        import gymnasium

        with offline_rl.RecordExperience(gymnasium.make("CartPole-v1"), "wrapped.parquet") as env:
            env.reset(seed=0)
            for _ in range(5):
                env.step(env.action_space.sample())
        ```
    """

    def __init__(self, env: gymnasium.Env, path: str | os.PathLike[str], **options: Any) -> None:
        _refuse_vector_env(env)
        super().__init__(env)
        self.recorder = Recorder(path, self, **options)
        self._obs: Any = None
        self._resets_itself, self._has_ended = _resets_itself(env), False

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self.recorder.end_episode()
        obs, info = self.env.reset(**kwargs)
        self._obs, self._has_ended = copy.deepcopy(obs), False
        return obs, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        given = copy.deepcopy(action)
        obs, reward, terminated, truncated, info = self.env.step(action)
        if not (self._resets_itself and self._has_ended):  # or else this call only reset it
            self.recorder.add(self._obs, given, float(reward), obs, terminated, truncated, info)
        self._obs, self._has_ended = copy.deepcopy(obs), terminated or truncated
        return obs, reward, terminated, truncated, info

    def close(self) -> None:
        try:
            self.recorder.close()
        finally:
            super().close()
