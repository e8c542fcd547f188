"""Gymnasium's vector environments, whatever their autoreset mode and their kind of arrays."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Dict, Space
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper

from offline_rl.core import arrays, spaces
from offline_rl.core.batch import Tree, leaves, take, tree_map
from offline_rl.core.errors import OfflineRLError
from offline_rl.core.infos import FINAL_OBS, Infos, kept

_OF_MAKE_VEC = ("num_envs", "vectorization_mode", "vector_kwargs", "wrappers", "max_episode_steps")
_STATE_THE_MODE = "Set its metadata['autoreset_mode'] to the gymnasium.vector.AutoresetMode that it follows"


class Step(NamedTuple):
    """One row for each copy. Where an episode has ended, `new_obs` and `infos` are its last ones."""

    new_obs: Tree
    rewards: np.ndarray
    terminateds: np.ndarray
    truncateds: np.ndarray
    infos: Sequence[dict[str, Any]]


class Vectorized:
    """A `gymnasium.vector.VectorEnv` behind the interface of `acting.vector_env.VectorEnv`.

    Args:
        env: Where it states no autoreset mode, a `final_obs` in its info shows same-step. Otherwise it is next-step,
            as for Gymnasium's own wrappers, and each step that should only reset is checked.
        has_time_limit: Whether its episodes are known to end.
    """

    def __init__(self, env: gymnasium.vector.VectorEnv, has_time_limit: bool = False) -> None:
        self.env, self.num_envs, self.has_time_limit = env, env.num_envs, has_time_limit
        self.observation_space: Space = env.single_observation_space
        """It may be narrowed to some entries of a Dict."""
        self.action_space: Space = env.single_action_space
        self.keeps_tensors = False
        """Whether observations that come as tensors stay on their device. Rewards and flags always come to the host."""
        stated = getattr(env, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        try:
            self._mode = stated and AutoresetMode(stated)
        except ValueError:
            raise OfflineRLError(f"The environment has the autoreset mode {stated!r}. {_STATE_THE_MODE}.") from None
        self._mask_key = _mask_key(self.observation_space, self.action_space)

    @property
    def device(self) -> Any:
        """That of its tensors, or None if it gives none. It is known after a reset."""
        return self._example.device if arrays.is_tensor(self._example) else None

    def reset(self, seeds: Sequence[Any], options: dict[str, Any] | None = None) -> Tree:
        """All copies start, from the first of the `seeds`, and the first `len(seeds)` of them are in use."""
        self._count, self._structure = len(seeds), spaces.space_tree(self.observation_space)
        self._resetting, self._has_restarted = np.zeros(self.num_envs, bool), False
        self._latest, infos = self.env.reset(seed=seeds[0], **{"options": options} if options else {})
        if not isinstance(infos, Mapping):
            raise OfflineRLError("The vector environment's info must be a dict of arrays. Take DictInfoToList off.")
        self._example = leaves(tree_map(lambda _, column: column, self._structure, self._latest))[0]
        self._obs, self.first_infos = self._taken(self._latest), Infos(infos, self._resetting, self._count)
        return self._obs

    def step(self, actions: Tree, active: np.ndarray) -> Step:
        self._latest, *outcome, columns = self.env.step(self._for_all_copies(actions, active))
        rewards, terminateds, truncateds = map(self._per_copy, outcome, (float, bool, bool))
        ended = terminateds | truncateds
        if self._mode is None:
            self._find_mode(rewards, ended, columns)
        self._obs = new_obs = self._taken(self._latest)
        infos: Sequence[dict[str, Any]] = Infos(columns, ended, count := self._count)
        self._has_restarted = self._mode in (AutoresetMode.SAME_STEP, AutoresetMode.DISABLED)
        if self._has_restarted and ended.any():
            if self._mode is AutoresetMode.SAME_STEP:
                new_obs = self._with_final_obs(new_obs, columns, ended[:count])
            else:
                infos = kept(infos)
                self._latest, _ = self.env.reset(options={"reset_mask": arrays.like(ended.copy(), self._example)})
                self._obs = tree_map(lambda *x: arrays.where(ended[:count], *x), self._taken(self._latest), new_obs)
        rewards = np.where(active, rewards[:count], 0)
        return Step(new_obs, rewards, terminateds[:count] & active, truncateds[:count] & active, infos)

    def restart(self, ended: np.ndarray) -> Tree | None:
        return self._obs if self._has_restarted else None

    def single_obs(self, copy: int) -> Any:
        return tree_map(lambda column: np.array(arrays.on_host(column[copy]))[()], self._obs)

    def close(self) -> None:
        self.env.close()

    def _find_mode(self, rewards: np.ndarray, ended: np.ndarray, infos: Mapping[str, Any]) -> None:
        if ended.any() and any(key in infos for key in FINAL_OBS):
            self._mode = AutoresetMode.SAME_STEP
        elif (rewards[self._resetting] != 0).any() or (ended & self._resetting).any():
            raise OfflineRLError(
                "The vector environment states no autoreset mode, so the step after an episode's end should only reset "
                f"that copy, with no reward and no flag. Here it does more. {_STATE_THE_MODE}."
            )
        self._resetting = ended

    def _taken(self, obs: Any) -> Tree:
        """A copy of the rows in use, in the structure and the dtypes of the space."""

        def taken(leaf: Any, column: Any) -> Any:
            column = column if self.keeps_tensors else arrays.on_host(column)
            if len(column) != self.num_envs:
                raise ValueError(f"it has {len(column)} rows for {self.num_envs} copies")
            return arrays.copied(column.reshape(self.num_envs, *leaf.shape)[: self._count], leaf.dtype)

        try:
            return tree_map(taken, self._structure, obs)
        except (ValueError, LookupError, TypeError, RuntimeError) as error:
            raise OfflineRLError(
                f"The environment gave observations that do not fit its space {self.observation_space}: {error}"
            ) from None

    def _per_copy(self, values: Any, dtype: type) -> np.ndarray:
        column: np.ndarray = np.array(arrays.on_host(values), dtype).ravel()
        if column.size != self.num_envs:
            raise OfflineRLError(f"The environment gave {column.size} rewards or flags for its {self.num_envs} copies.")
        return column

    def _with_final_obs(self, obs: Tree, infos: Mapping[str, Any], ended: np.ndarray) -> Tree:
        if (final := next((infos[key] for key in FINAL_OBS if key in infos), None)) is None:
            raise OfflineRLError(
                "The vector environment resets in the step that ends an episode, and its info has no 'final_obs', so "
                "the episode's last observation is lost. Add that, or use next-step autoreset."
            )
        if not (isinstance(final, list) or getattr(final, "dtype", None) == np.dtype(object)):
            return tree_map(lambda *x: arrays.where(ended, *x), self._taken(final), obs)
        if not len(rows := np.flatnonzero(ended)):
            return obs

        def written(column: Any, *singles: Any) -> Any:  # Gymnasium's own give one object per copy
            parts = [arrays.like(single, column).reshape(1, *column.shape[1:]) for single in singles]
            column, index = arrays.copied(column), arrays.like(rows, column)
            column[index] = arrays.joined(parts).to(column) if arrays.is_tensor(column) else arrays.joined(parts)
            return column

        return tree_map(written, obs, *map(final.__getitem__, rows.tolist()))

    def _for_all_copies(self, actions: Tree, active: np.ndarray) -> Tree:
        """Copies that are not in use move too. They repeat the others' actions, or take their first legal one."""
        if self._count < self.num_envs:
            actions = take(actions, np.arange(self.num_envs) % self._count)
        if self._mask_key and np.count_nonzero(active) < self.num_envs:
            legal = spaces.unflatten(self.action_space, arrays.on_host(self._latest[self._mask_key]), one_hot=True)
            is_idle = np.pad(~active, (0, self.num_envs - self._count), constant_values=True)
            actions = tree_map(lambda *x: arrays.where(is_idle, *x), spaces.clip(self.action_space, legal), actions)
        return tree_map(lambda column: arrays.like(arrays.copied(column), self._example), actions)


def _mask_key(observation_space: Space, action_space: Space) -> str | None:
    """An entry that may mark the legal actions. It steers only copies whose steps do not count."""
    if not (isinstance(observation_space, Dict) and all(map(spaces.is_categorical, spaces.leaf_spaces(action_space)))):
        return None
    shape = (spaces.flat_size(action_space),)
    return next((key for key, x in observation_space.items() if "mask" in key and x.shape == shape), None)


class FirstCopy(gymnasium.Env):
    """A vector environment as a plain one, for whatever looks at it or plays one episode at a time.

    The other copies move along and are ignored. `copies` steps them all.
    """

    def __init__(self, env: gymnasium.vector.VectorEnv) -> None:
        self.wrappers: list[Any] = []
        """The vector wrappers, the outermost first."""
        self._base = env
        while isinstance(self._base, VectorWrapper):
            self.wrappers.append(self._base)
            self._base = self._base.env
        self.plain: gymnasium.Env | None = None
        """One of the environments that Gymnasium's `SyncVectorEnv` or `AsyncVectorEnv` is made of."""
        if isinstance(self._base, SyncVectorEnv | AsyncVectorEnv):
            self.plain = self._base.envs[0] if isinstance(self._base, SyncVectorEnv) else self._base.env_fns[0]()
        self.spec = self.plain.spec if self.plain else _spec_of_one(self._base.spec)
        self.copies = Vectorized(env, has_time_limit=bool(self.spec and self.spec.max_episode_steps))
        self.observation_space, self.action_space = self.copies.observation_space, self.copies.action_space
        self.metadata, self.render_mode = env.metadata, env.render_mode

    def __getattr__(self, name: str) -> Any:
        """The methods of a goal environment."""
        if name in ("compute_reward", "compute_terminated"):
            for layer in (*self.wrappers, self._base):
                if hasattr(layer, name):
                    return getattr(layer, name)
            if self.plain:
                return self.plain.get_wrapper_attr(name)
        raise AttributeError(name)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        return take(self.copies.reset([seed], options), 0), kept(self.copies.first_infos)[0]

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        actions = spaces.stack(self.action_space, [action])
        obs, rewards, terminateds, truncateds, infos = self.copies.step(actions, np.ones(1, bool))
        return take(obs, 0), float(rewards[0]), bool(terminateds[0]), bool(truncateds[0]), kept(infos)[0]

    def render(self) -> Any:
        if self.plain and isinstance(self._base, SyncVectorEnv):
            return self.plain.render()
        frames = self.copies.env.render()
        return None if frames is None else arrays.on_host(frames[0])

    def close(self) -> None:
        self.copies.close()
        if self.plain and isinstance(self._base, AsyncVectorEnv):
            self.plain.close()


def _spec_of_one(spec: Any) -> EnvSpec | None:
    """Without what `make_vec` adds. Other libraries have a `spec` of their own kind."""
    if not isinstance(spec, EnvSpec):
        return None
    kwargs = {key: x for key, x in spec.kwargs.items() if key not in _OF_MAKE_VEC}
    limit = spec.kwargs.get("max_episode_steps", spec.max_episode_steps)
    return dataclasses.replace(spec, kwargs=kwargs, max_episode_steps=limit)
