"""Stepping environments to gather training batches."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from offline_rl.acting.policy import Policy
from offline_rl.acting.rollout import Rollout
from offline_rl.acting.vector_env import make_vector_env
from offline_rl.core import spaces
from offline_rl.core.batch import Batch, Tree, as_column, leaves, object_column, tree_map
from offline_rl.core.environments import EnvLike, environment_failure
from offline_rl.core.errors import OfflineRLError
from offline_rl.core.pictures import Shrinker
from offline_rl.core.seeding import derive_seed
from offline_rl.data.schema.layout import CORE

RESERVED = frozenset([*CORE, "infos", "prev_actions", "prev_rewards", "is_first", "state_in", "mask", "burn_in"])


class Collector(Rollout):
    """Runs `num_envs` environments with one policy. Episodes carry on from one `collect` to the next.

    Every row is a real transition, and `new_obs` the true final observation. A `reward` of that observation replaces
    the environment's in the batches, though not in `finished`. Pictures are shrunk to `image_size` as they come.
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
    ) -> None:
        envs = make_vector_env(env, num_envs)
        super().__init__(envs, policy, [derive_seed(seed, "env", i) for i in range(envs.num_envs)])
        self.policy, self.keep_infos, self.reward = policy, keep_infos, reward
        self._shrink = Shrinker(image_size, envs.observation_space)
        self.finished: list[tuple[float, int]] = []  # return and length of each episode
        self._ids, self._next_id = first_id + np.arange(envs.num_envs), first_id + envs.num_envs
        self._starts = np.zeros(envs.num_envs, np.int64)  # the step at which each episode began
        self._resetting: np.ndarray | None = None  # the copies whose next step only resets them
        self._extra_names: set[str] | None = None

    def collect(self, steps: int) -> Batch:
        """At least `steps` rows, from stepping all environments equally often, with each one's rows together."""
        rounds, real, count = [], [], 0
        while count < steps:
            real.append(self.active)
            count += len(self.active) if self._resetting is None else int(self.active.sum())
            rounds.append(self._step())

        def by_environment(*columns: Any) -> np.ndarray:
            stacked = np.array(columns)
            return stacked.swapaxes(0, 1).reshape(-1, *stacked.shape[2:])

        batch = tree_map(by_environment, *rounds)
        if count < len(rounds) * self.envs.num_envs:
            batch = batch.rows(by_environment(*real))
        rewards = self.reward(batch["new_obs"], batch["terminateds"]) if self.reward else batch["rewards"]
        batch["rewards"] = rewards.astype(np.float32)
        if not all(np.isfinite(leaf).all() for leaf in leaves((batch["new_obs"], batch["rewards"]))):
            raise OfflineRLError("The environment gave a NaN or infinite observation or reward.")
        return batch

    def take_finished(self) -> list[tuple[float, int]]:
        finished, self.finished = self.finished, []
        return finished

    def close(self) -> None:
        self.envs.close()

    def _step(self) -> Batch:
        row, state_in = Batch(self.memory.previous, obs=self._shrink(self.obs)), self.memory.state
        actions, state, extras = self.policy.compute_actions(row, state_in, True)
        actions, t = self._checked_actions(actions), self.steps - self._starts
        step = self.advance(spaces.clip(self.envs.action_space, actions), state)
        _, row["rewards"], row["terminateds"], row["truncateds"], infos = step
        row["new_obs"] = self.obs = self._shrink(step.new_obs)
        row["actions"], row["eps_id"], row["t"] = actions, self._ids, t
        if self.keep_infos:
            row["infos"] = object_column([copy.deepcopy(info) if info else {} for info in infos])
        if extras or self._extra_names is None or self._extra_names:
            row.update(self._checked_extras(extras))
        if state_in:
            row["state_in"] = state_in
        if self._resetting is not None:
            self.memory.restart(self._resetting)
            self.active, self._resetting = self.active | self._resetting, None
        if np.count_nonzero(ended := step.terminateds | step.truncateds):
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
        self._ids = self._ids.copy()  # earlier rows hold the old one
        for i in ended.nonzero()[0].tolist():
            self.finished.append((float(self.returns[i]), self.steps - int(self._starts[i])))
            self.returns[i], self._starts[i], self._ids[i] = 0, self.steps + (first is None), self._next_id
            self._next_id += 1

    def _checked_actions(self, actions: Any) -> Tree:
        space, count = self.envs.action_space, self.envs.num_envs
        if isinstance(actions, np.ndarray) and actions.shape[1:] == space.shape and len(actions) == count:
            return actions
        try:
            return tree_map(
                lambda leaf, column: np.asarray(column).reshape(count, *leaf.shape), spaces.space_tree(space), actions
            )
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


def fragment_ends(batch: Batch) -> np.ndarray:
    """The rows of a collected batch that the next row does not continue."""
    return np.append(batch["eps_id"][1:] != batch["eps_id"][:-1], True)
