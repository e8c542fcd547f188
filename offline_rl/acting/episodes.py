"""Playing whole episodes, for recording and evaluation."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from offline_rl.acting.policy import Actor, Agent, initial_state
from offline_rl.core import spaces
from offline_rl.core.batch import Batch, take
from offline_rl.core.environments import environment_failure
from offline_rl.core.errors import OfflineRLError, located, warn

STEP_LIMIT = 100_000


class Step(NamedTuple):
    action: Any
    new_obs: Any
    reward: float
    terminated: bool
    truncated: bool
    info: dict[str, Any]


def play(env: gymnasium.Env, actor: Actor, seed: int, alter: Callable[[Any, Any], Any] | None = None) -> Iterator[Step]:
    """The steps of one episode. `alter(obs, action)` may replace each action before it is taken."""
    with environment_failure():
        obs, _ = env.reset(seed=seed)
    if hasattr(actor, "reset"):
        actor.reset()
    action, reward, steps, done = None, None, 0, False
    while not done:
        try:
            action = actor.act(obs, reward, action) if isinstance(actor, Agent) else actor(obs)
        except OfflineRLError:
            raise
        except Exception as error:
            raise OfflineRLError(f"The policy failed with {located(error)}") from error
        if alter:
            action = alter(obs, action)
        with environment_failure():
            obs, raw_reward, terminated, truncated, info = env.step(action)
        reward, steps = float(raw_reward), steps + 1
        truncated = truncated or (not terminated and _is_endless(env, steps))
        done = terminated or truncated
        yield Step(action, obs, reward, bool(terminated), bool(truncated), info)


def play_side_by_side(
    envs: Sequence[gymnasium.Env], agent: Agent, seeds: Sequence[int]
) -> Iterator[tuple[float, int, dict[str, Any]]]:
    """Each episode's return, length and last `info`. Those that have ended keep their rows, so that shapes stay."""
    count, space = len(seeds), agent.action_space
    with environment_failure():
        obs = [env.reset(seed=seed)[0] for env, seed in zip(envs, seeds)]
    state, actions = initial_state(agent.policy, count), spaces.zeros(space, count)
    rewards, returns, lengths, infos = (
        np.zeros(count, np.float32),
        [0.0] * count,
        [0] * count,
        [dict[str, Any]()] * count,
    )
    going = set(range(count))
    while going:
        batch = Batch(obs=spaces.stack(agent.observation_space, obs))
        if state:
            batch.update(prev_actions=actions, prev_rewards=rewards.copy(), is_first=np.array(lengths) == 0)
        chosen, following, _ = agent.policy.compute_actions(batch, state, False)
        state, actions = tuple(following), spaces.clip(space, chosen)
        with environment_failure():
            for i in sorted(going):
                obs[i], reward, terminated, truncated, infos[i] = envs[i].step(take(actions, i))
                rewards[i], returns[i], lengths[i] = reward, returns[i] + float(reward), lengths[i] + 1
                if terminated or truncated or _is_endless(envs[i], lengths[i]):
                    going.remove(i)
    return zip(returns, lengths, infos)


def _is_endless(env: gymnasium.Env, steps: int) -> bool:
    if is_endless := steps >= STEP_LIMIT and (env.spec is None or env.spec.max_episode_steps is None):
        warn(f"An episode was cut off after {STEP_LIMIT:,} steps. Give the environment a TimeLimit.")
    return is_endless
