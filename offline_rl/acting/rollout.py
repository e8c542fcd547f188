"""A policy at work in a vector environment."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from offline_rl.acting.policy import Actor, Agent, Memory, Policy
from offline_rl.acting.vector_env import Step, VectorEnv
from offline_rl.core import spaces
from offline_rl.core.batch import Batch, Tree, leaves, tree_map
from offline_rl.core.environments import environment_failure
from offline_rl.core.errors import DataError, OfflineRLError, located, warn
from offline_rl.data.writing.recorder import one_row

STEP_LIMIT = 100_000


class Rollout:
    """Where each copy's episode stands. `active` marks those whose next step is a real transition."""

    def __init__(self, envs: VectorEnv, policy: Policy | None, seeds: Sequence[int]) -> None:
        with environment_failure():
            self.envs, self.obs = envs, envs.reset(seeds)
        count = len(leaves(self.obs)[0])
        self.active, self.memory = np.arange(count) < len(seeds), Memory(policy, envs.action_space, count)
        self.returns, self.steps = np.zeros(count), 0

    def advance(self, actions: Tree, state: Sequence[np.ndarray]) -> Step:
        """Take the `actions`. `state` is the policy's after it chose."""
        with environment_failure():
            step = self.envs.step(actions, self.active)
        self.obs, self.steps = step.new_obs, self.steps + 1
        self.returns += step.rewards
        self.memory.advance(state, actions, step.rewards)
        return step


class Episodes(Rollout):
    """One episode from each seed, side by side. An actor that is no `Agent` takes one seed at a time.

    Copies that have ended keep their rows, so that the policy sees one shape.
    """

    def __init__(self, envs: VectorEnv, actor: Actor, seeds: Sequence[int]) -> None:
        super().__init__(envs, actor.policy if isinstance(actor, Agent) else None, seeds)
        self.actor, self.are_over = actor, False
        self.lengths, self.last_infos = [0] * len(seeds), [dict[str, Any]()] * len(seeds)
        self._seen = spaces.space_tree(actor.input_space) if isinstance(actor, Agent) else None
        if hasattr(actor, "reset") and not isinstance(actor, Agent):  # whose memory is kept here
            actor.reset()

    def __iter__(self) -> Iterator[Step]:
        while not self.are_over:
            yield self.advance(*self.choose())

    def choose(self) -> tuple[Tree, Sequence[np.ndarray]]:
        """The actor's actions, and its next state."""
        actor, memory = self.actor, self.memory
        try:
            if isinstance(actor, Agent):  # which may see only some entries of the observation
                obs = tree_map(lambda leaf, column: column.astype(leaf.dtype), self._seen, self.obs)
                actions, state, _ = actor.policy.compute_actions(Batch(memory.previous, obs=obs), memory.state, False)
                return spaces.clip(actor.action_space, actions), state
            action = actor(self.envs.single_obs(0))
        except OfflineRLError:
            raise
        except Exception as error:
            raise OfflineRLError(f"The policy failed with {located(error)}") from error
        try:
            return one_row(self.envs.action_space, action, "the action"), ()
        except DataError as error:
            raise OfflineRLError(f"The policy's answer does not fit the environment: {error}") from None

    def advance(self, actions: Tree, state: Sequence[np.ndarray]) -> Step:
        step = super().advance(actions, state)
        ended = step.terminateds | step.truncateds
        if self.steps >= STEP_LIMIT and not self.envs.has_time_limit and (endless := self.active & ~ended).any():
            warn(f"An episode was cut off after {STEP_LIMIT:,} steps. Give the environment a TimeLimit.")
            step, ended = step._replace(truncateds=step.truncateds | endless), self.active
        if np.count_nonzero(ended):
            for i in np.flatnonzero(ended).tolist():
                self.lengths[i], self.last_infos[i] = self.steps, step.infos[i]
            self.active = self.active & ~ended
            self.are_over = not self.active.any()
        return step
