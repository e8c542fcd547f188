"""Stepping environments to gather training batches."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from offline_rl.acting.policy import Policy, initial_state
from offline_rl.core import spaces
from offline_rl.core.batch import Batch, Tree, as_column, leaves, object_column, take, tree_map
from offline_rl.core.environments import EnvLike, environment_failure, make_env
from offline_rl.core.errors import OfflineRLError
from offline_rl.core.seeding import derive_seed

RESERVED = frozenset(
    [
        "obs",
        "actions",
        "rewards",
        "new_obs",
        "terminateds",
        "truncateds",
        "eps_id",
        "t",
        "infos",
        "prev_actions",
        "prev_rewards",
        "is_first",
        "state_in",
        "mask",
        "burn_in",
    ]
)


class Collector:
    """Runs `num_envs` environments with one policy. Episodes carry on from one `collect` to the next.

    It resets environments itself, so every row is a real transition and `new_obs` the true final observation. A
    `reward` of that observation replaces the environment's in the batches, though not in `finished`.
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
    ) -> None:
        self.envs = [make_env(env) for _ in range(num_envs)]
        self.observation_space, self.action_space = self.envs[0].observation_space, self.envs[0].action_space
        self.policy, self.keep_infos, self.reward = policy, keep_infos, reward
        self.finished: list[tuple[float, int]] = []  # return and length of each episode
        with environment_failure():
            first = [env.reset(seed=derive_seed(seed, "env", i))[0] for i, env in enumerate(self.envs)]
            self._obs = spaces.stack(self.observation_space, first)
        self._initial_state = self._state = initial_state(policy, num_envs)
        self._previous = Batch(
            prev_actions=spaces.zeros(self.action_space, num_envs),
            prev_rewards=np.zeros(num_envs, np.float32),
            is_first=np.ones(num_envs, bool),
        )
        self._ids, self._next_id = list(range(first_id, first_id + num_envs)), first_id + num_envs
        self._lengths, self._returns = [0] * num_envs, [0.0] * num_envs
        self._extra_names: set[str] | None = None

    def collect(self, steps: int) -> Batch:
        """At least `steps` rows, equally many from each environment, with each environment's rows together."""
        rounds = [self._step() for _ in range(-(-steps // len(self.envs)))]

        def by_environment(*columns: Any) -> np.ndarray:
            stacked = np.array(columns)
            return stacked.swapaxes(0, 1).reshape(-1, *stacked.shape[2:])

        batch = tree_map(by_environment, *rounds)
        rewards = self.reward(batch["new_obs"], batch["terminateds"]) if self.reward else batch["rewards"]
        batch["rewards"] = rewards.astype(np.float32)
        if not all(np.isfinite(leaf).all() for leaf in leaves((batch["new_obs"], batch["rewards"]))):
            raise OfflineRLError("The environment gave a NaN or infinite observation or reward.")
        return batch

    def take_finished(self) -> list[tuple[float, int]]:
        finished, self.finished = self.finished, []
        return finished

    def close(self) -> None:
        for env in self.envs:
            env.close()

    def _step(self) -> Batch:
        row = Batch(self._previous, obs=self._obs) if self._state else Batch(obs=self._obs)
        actions, state, extras = self.policy.compute_actions(row, self._state, True)
        actions = self._checked_actions(actions)
        clipped = spaces.clip(self.action_space, actions)
        with environment_failure():
            results = [env.step(take(clipped, i)) for i, env in enumerate(self.envs)]
            new_obs, rewards, terminateds, truncateds, infos = (list(column) for column in zip(*results))
            self._obs = row["new_obs"] = spaces.stack(self.observation_space, new_obs)
        rewards = [float(reward) for reward in rewards]
        row.update(actions=actions, rewards=rewards, eps_id=self._ids.copy(), t=self._lengths.copy())
        row.update(terminateds=list(map(bool, terminateds)), truncateds=list(map(bool, truncateds)))
        if self.keep_infos:
            row["infos"] = object_column([copy.deepcopy(info) if info else {} for info in infos])
        if extras or self._extra_names is None or self._extra_names:
            row.update(self._checked_extras(extras))

        ended = []
        for i, reward in enumerate(rewards):
            self._returns[i] += reward
            self._lengths[i] += 1
            if terminateds[i] or truncateds[i]:
                ended.append(i)
        if self._state:
            row["state_in"], self._state = self._state, tuple(np.array(part) for part in state)
            self._previous = Batch(
                prev_actions=tree_map(np.copy, clipped),
                prev_rewards=np.array(rewards, np.float32),
                is_first=np.zeros(len(rewards), bool),
            )
        if ended:
            self._restart(ended)
        return row

    def _restart(self, ended: list[int]) -> None:
        with environment_failure():
            first = spaces.stack(self.observation_space, [self.envs[i].reset()[0] for i in ended])
        self._obs = tree_map(np.copy, self._obs)
        tree_map(lambda column, rows: column.__setitem__(ended, rows), self._obs, first)
        for part, initial in zip(self._state, self._initial_state):
            part[ended] = initial[ended]
        if self._state:
            for column in leaves(self._previous):
                column[ended] = 0
            self._previous["is_first"][ended] = True
        for i in ended:
            self.finished.append((self._returns[i], self._lengths[i]))
            self._returns[i], self._lengths[i], self._ids[i] = 0.0, 0, self._next_id
            self._next_id += 1

    def _checked_actions(self, actions: Any) -> Tree:
        space, count = self.action_space, len(self.envs)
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
            if any(leaf.shape[:1] != (len(self.envs),) for leaf in leaves(column)):
                raise OfflineRLError(f"The extra '{name}' must have {len(self.envs)} rows, one per environment.")
        return columns


def fragment_ends(batch: Batch) -> np.ndarray:
    """The rows of a collected batch that the next row does not continue."""
    return np.append(batch["eps_id"][1:] != batch["eps_id"][:-1], True)
