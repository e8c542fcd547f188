"""The one interface through which collecting, recording and evaluating step environments."""

import contextlib
from collections.abc import Sequence
from typing import Any, Protocol

import gymnasium
import numpy as np
from gymnasium.spaces import Space

from offline_rl.core import spaces
from offline_rl.core.batch import Tree, take
from offline_rl.core.environments import Environment, EnvLike, make_env
from offline_rl.core.errors import OfflineRLError
from offline_rl.core.tasks import without_task
from offline_rl.core.vectorized import FirstCopy, Step

_NO_INFO: dict[str, Any] = {}


class VectorEnv(Protocol):
    """Copies of an environment that step together. The spaces are those of one copy, and arrays are never reused."""

    num_envs: int
    observation_space: Space
    action_space: Space
    has_time_limit: bool

    def reset(self, seeds: Sequence[int]) -> Tree:
        """Start an episode from each seed, and give their observations. Copies beyond the seeds are left out."""

    def step(self, actions: Tree, active: np.ndarray) -> Step:
        """A copy that is not `active` need not move. Its row has a reward of 0 and neither flag."""

    def restart(self, ended: np.ndarray) -> Tree | None:
        """Begin the next episode of the copies that have `ended`, and give all copies' observations.

        None means that they spend their next step on resetting, as in Gymnasium's next-step mode.
        """

    def single_obs(self, copy: int) -> Any:
        """A copy's observation to act on, as a plain environment gives it, and so without the task."""

    def close(self) -> None: ...


class Copies:
    """Plain environments, stepped in turn. Gymnasium's `SyncVectorEnv` is slower, and cannot leave a copy out."""

    def __init__(self, envs: Sequence[gymnasium.Env]) -> None:
        self.envs, self.num_envs, first = envs, len(envs), envs[0]
        self.observation_space, self.action_space = first.observation_space, first.action_space
        self.has_time_limit = first.spec is not None and first.spec.max_episode_steps is not None
        self._obs: Sequence[Any] = ()

    def reset(self, seeds: Sequence[int]) -> Tree:
        return self._stacked([env.reset(seed=seed)[0] for env, seed in zip(self.envs, seeds)])

    def step(self, actions: Tree, active: np.ndarray) -> Step:
        count, is_flat = len(active), isinstance(actions, np.ndarray)
        obs, infos = list(self._obs), [_NO_INFO] * count
        rewards, terminateds, truncateds = np.zeros(count), np.zeros(count, bool), np.zeros(count, bool)
        for i, is_active in enumerate(active.tolist()):
            if is_active:
                action = actions[i] if is_flat else take(actions, i)
                obs[i], reward, terminated, truncated, infos[i] = self.envs[i].step(action)
                rewards[i] = float(reward)
                if terminated or truncated:
                    terminateds[i], truncateds[i] = bool(terminated), bool(truncated)
        return Step(self._stacked(obs), rewards, terminateds, truncateds, infos)

    def restart(self, ended: np.ndarray) -> Tree:
        copies = zip(self.envs, self._obs, ended.tolist())
        return self._stacked([env.reset()[0] if has_ended else obs for env, obs, has_ended in copies])

    def single_obs(self, copy: int) -> Any:
        return without_task(self._obs[copy])

    def close(self) -> None:
        for env in self.envs:
            env.close()

    def _stacked(self, obs: Sequence[Any]) -> Tree:
        self._obs = obs
        try:
            return spaces.stack(self.observation_space, obs)
        except (ValueError, LookupError, TypeError) as error:
            raise OfflineRLError(
                f"The environment gave an observation that does not fit its space {self.observation_space}: {error}"
            ) from None


def make_vector_env(env: EnvLike, count: int = 1, first: gymnasium.Env | None = None) -> VectorEnv:
    """Make the copies of an environment.

    Args:
        env: An id or a function. One that gives a vector environment has as many copies as that has.
        count: How many copies otherwise.
        first: What `make_env(env)` gave, if the caller has made it already, to look at it or to wrap it. A vector
            environment in a plain wrapper plays one episode at a time.

    Returns:
        The copies, which the caller closes.
    """
    if first is None:
        first = make_env(env.with_copies(count) if isinstance(env, Environment) else env)
    if isinstance(first.unwrapped, FirstCopy):
        return first.copies if isinstance(first, FirstCopy) else Copies([first])
    with contextlib.ExitStack() as on_failure:
        envs = [on_failure.enter_context(first), *(on_failure.enter_context(make_env(env)) for _ in range(count - 1))]
        on_failure.pop_all()
    return Copies(envs)
