"""Playing one episode at a time, for recording and evaluation."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import gymnasium

from offline_rl.acting.policy import Actor, Agent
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
    has_limit = env.spec is not None and env.spec.max_episode_steps is not None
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
        if steps >= STEP_LIMIT and not (has_limit or terminated or truncated):
            warn(f"An episode was cut off after {STEP_LIMIT:,} steps. Give the environment a TimeLimit.")
            truncated = True
        done = terminated or truncated
        yield Step(action, obs, reward, bool(terminated), bool(truncated), info)
