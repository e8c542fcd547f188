"""Stepping environments to gather training batches."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from offline_rl.acting.policy import Policy
from offline_rl.acting.rollout import Rollout
from offline_rl.acting.vector_env import make_vector_env
from offline_rl.core import arrays, spaces
from offline_rl.core.batch import Batch, Tree, as_column, leaves, object_column, tree_map
from offline_rl.core.environments import EnvLike, environment_failure
from offline_rl.core.errors import OfflineRLError
from offline_rl.core.infos import kept
from offline_rl.core.pictures import Shrinker
from offline_rl.core.seeding import derive_seed
from offline_rl.core.vectorized import Vectorized
from offline_rl.data.schema.layout import CORE

RESERVED = frozenset([*CORE, "infos", "prev_actions", "prev_rewards", "is_first", "state_in", "mask", "burn_in"])


class Collector(Rollout):
    """Runs `num_envs` environments with one policy. Episodes carry on from one `collect` to the next.

    Every row is a real transition, and `new_obs` the true final observation. A `reward` of that observation replaces
    the environment's in the batches, though not in `finished`. Pictures are shrunk to `image_size` as they come.
    With `keeps_tensors`, a vector environment's observations stay on their device, with the actions and the state.
    """

    def __init__(
        self,
        env: EnvLike,
        policy: Policy,
        num_envs: int,
        seed: int,
        *,
        first_id: int = 0,
        keep_infos: bool = True,
        reward: Callable[[Tree, np.ndarray], np.ndarray] | None = None,
        image_size: Sequence[int] = (),
        keeps_tensors: bool = False,
    ) -> None:
        envs = make_vector_env(env, num_envs)
        if isinstance(envs, Vectorized):  # which takes one seed
            envs.keeps_tensors, seeds = keeps_tensors, [derive_seed(seed, "env", 0)] * envs.num_envs
        else:
            seeds = [derive_seed(seed, "env", i) for i in range(envs.num_envs)]
        super().__init__(envs, policy, seeds)
        self.policy, self.keep_infos, self.reward = policy, keep_infos, reward
        self._shrink = Shrinker(image_size, envs.observation_space)
        self.finished: list[tuple[float, int]] = []  # return and length of each episode
        self._ids, self._next_id = first_id + np.arange(envs.num_envs), first_id + envs.num_envs
        self._starts = np.zeros(envs.num_envs, np.int64)  # the step at which each episode began
        self._resetting: np.ndarray | None = None  # the copies whose next step only resets them
        self._extra_names: set[str] | None = None

    def collect(self, steps: int) -> Batch:
        """At least `steps` rows, from stepping all environments equally often, with each one's rows together."""
        rounds, real, count, copies = [], [], 0, self.envs.num_envs
        while count < steps:
            real.append(self.active)
            count += copies if self._resetting is None else int(np.count_nonzero(self.active))
            rounds.append(self._step())
        order = None
        if copies > 1 or count < len(rounds):
            order = np.arange(len(rounds) * copies).reshape(-1, copies).T[np.array(real).T]
        inputs, actions, outcomes, infos, ids, starts, extras = zip(*rounds)
        column = functools.partial(_column, order)
        batch = Batch(tree_map(column, *inputs), actions=tree_map(column, *actions), eps_id=column(*ids))
        batch["new_obs"], rewards, batch["terminateds"], batch["truncateds"] = tree_map(column, *outcomes)
        batch["t"] = column(np.arange(self.steps - len(rounds), self.steps).repeat(copies)) - column(*starts)
        if self.keep_infos:
            batch["infos"] = column(object_column([info for of_step in infos for info in of_step]))
        batch.update(tree_map(column, *extras))
        rewards = self.reward(batch["new_obs"], batch["terminateds"]) if self.reward else rewards
        batch["rewards"] = rewards.astype(np.float32)
        if not all(map(arrays.is_finite, leaves((batch["new_obs"], batch["rewards"])))):
            raise OfflineRLError("The environment gave a NaN or infinite observation or reward.")
        return batch

    def take_finished(self) -> list[tuple[float, int]]:
        finished, self.finished = self.finished, []
        return finished

    def close(self) -> None:
        self.envs.close()

    def _step(self) -> tuple[Any, ...]:
        inputs, state_in = Batch(self.memory.previous, obs=self._shrink(self.obs)), self.memory.state
        actions, state, extras = self.policy.compute_actions(inputs, state_in, True)
        actions = self._checked_actions(actions)
        new_obs, rewards, terminateds, truncateds, infos = self.advance(
            spaces.clip(self.envs.action_space, actions), state
        )
        self.obs = self._shrink(new_obs)
        extras = self._checked_extras(extras) if extras or self._extra_names is None or self._extra_names else {}
        if state_in:
            extras["state_in"] = state_in
        outcome, infos = (self.obs, rewards, terminateds, truncateds), kept(infos) if self.keep_infos else ()
        row = inputs, actions, outcome, infos, self._ids, self._starts, extras
        if self._resetting is not None:
            self.memory.restart(self._resetting)
            self.active, self._resetting = self.active | self._resetting, None
        if np.count_nonzero(ended := terminateds | truncateds):
            self._restart(ended)
        return row

    def _restart(self, ended: np.ndarray) -> None:
        with environment_failure():
            first = self.envs.restart(ended)
        if first is None:
            self.active, self._resetting = ~ended, ended
        else:
            self.obs = first
            self.memory.restart(ended)
        rows = ended.nonzero()[0]
        self.finished += zip(self.returns[rows].tolist(), (self.steps - self._starts[rows]).tolist())
        self._ids, self._starts = self._ids.copy(), self._starts.copy()  # earlier rows hold the old ones
        self.returns[rows], self._starts[rows] = 0, self.steps + (first is None)
        self._ids[rows] = np.arange(self._next_id, self._next_id + len(rows))
        self._next_id += len(rows)

    def _checked_actions(self, actions: Any) -> Tree:
        space, count = self.envs.action_space, self.envs.num_envs
        if isinstance(actions, np.ndarray) and actions.shape[1:] == space.shape and len(actions) == count:
            return actions
        try:
            beside, structure = leaves(self.obs)[0], spaces.space_tree(space)
            return tree_map(lambda leaf, x: arrays.like(x, beside).reshape(count, *leaf.shape), structure, actions)
        except (ValueError, KeyError, TypeError, IndexError) as error:
            raise OfflineRLError(f"compute_actions must give {count} actions of {space}: {error}") from None

    def _checked_extras(self, extras: Mapping[str, Any]) -> dict[str, Tree]:
        if self._extra_names is None:
            self._extra_names = set(extras)
            if clash := sorted(self._extra_names & RESERVED):
                raise OfflineRLError(f"compute_actions returned the extra '{clash[0]}', a reserved name. Rename it.")
        if changed := sorted(self._extra_names ^ set(extras)):
            raise OfflineRLError(f"compute_actions returned '{changed[0]}' on some steps only. Return it on all.")
        columns = {name: tree_map(np.copy, as_column(values)) for name, values in extras.items()}
        for name, column in columns.items():
            if any(leaf.shape[:1] != (self.envs.num_envs,) for leaf in leaves(column)):
                raise OfflineRLError(f"The extra '{name}' must have {self.envs.num_envs} rows, one per environment.")
        return columns


def _column(order: np.ndarray | None, *parts: Any) -> Any:
    """The rows of all steps, or those that `order` lists."""
    whole = arrays.joined(parts)
    if order is None:
        return whole
    return whole[arrays.like(order, whole)] if arrays.is_tensor(whole) else whole.take(order, 0)


def fragment_ends(batch: Batch) -> np.ndarray:
    """The rows of a collected batch that the next row does not continue."""
    return np.append(batch["eps_id"][1:] != batch["eps_id"][:-1], True)
