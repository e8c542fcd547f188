"""A policy at work in a vector environment."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from offline_rl.acting.controllers import Predictor
from offline_rl.acting.policy import Actor, Agent, Memory, Policy
from offline_rl.acting.vector_env import VectorEnv
from offline_rl.core import arrays, spaces
from offline_rl.core.batch import Batch, Tree, concatenate, leaves, tree_map
from offline_rl.core.environments import environment_failure
from offline_rl.core.errors import DataError, OfflineRLError, located, warn
from offline_rl.core.tasks import without_task
from offline_rl.core.vectorized import Step
from offline_rl.data.writing.recorder import one_row

STEP_LIMIT = 100_000


class Rollout:
    """Where each copy's episode stands. `active` marks those whose next step is a real transition."""

    def __init__(self, envs: VectorEnv, policy: Policy | None, seeds: Sequence[int]) -> None:
        with environment_failure():
            self.envs, self.obs = envs, envs.reset(seeds)
        count = len(column := leaves(self.obs)[0])
        self.active, self.memory = np.ones(count, bool), Memory(policy, envs.action_space, count, column)
        self.returns, self.steps = np.zeros(count), 0

    def advance(self, actions: Tree, state: Sequence[np.ndarray]) -> Step:
        """Take the `actions`. `state` is the policy's after it chose."""
        try:
            step = self.envs.step(actions, self.active)
        except Exception:
            with environment_failure():  # entered only now, as it would slow every step down
                raise
        self.obs, self.steps = step.new_obs, self.steps + 1
        self.returns += step.rewards
        self.memory.advance(state, actions, step.rewards)
        return step


class Episodes(Rollout):
    """One episode from each seed, side by side. A plain callable is asked about each copy in turn.

    Copies that have ended keep their rows, so that the policy sees one shape.
    """

    def __init__(self, envs: VectorEnv, actor: Actor, seeds: Sequence[int]) -> None:
        super().__init__(envs, actor.policy if isinstance(actor, Agent) else None, seeds)
        self.actor, self.are_over = actor, False
        self.lengths = np.zeros(len(self.active), np.int64)
        self._seen = spaces.space_tree(actor.input_space) if isinstance(actor, Agent) else None
        self._answers: list[Any] = [None] * len(seeds)
        if hasattr(actor, "reset") and not isinstance(actor, Agent):  # whose memory is kept here
            with policy_failure():
                actor.reset()

    def __iter__(self) -> Iterator[Step]:
        while not self.are_over:
            yield self.advance(*self.choose())

    def choose(self) -> tuple[Tree, Sequence[np.ndarray]]:
        """The actor's actions, and its next state."""
        actor, memory, envs = self.actor, self.memory, self.envs
        try:
            if isinstance(actor, Agent):  # which may see only some entries of the observation
                obs = tree_map(lambda leaf, column: arrays.copied(column, leaf.dtype), self._seen, self.obs)
                actions, state, _ = actor.policy.compute_actions(Batch(memory.previous, obs=obs), memory.state, False)
                return spaces.clip(actor.action_space, actions), state
            if isinstance(actor, Predictor) and (copies := len(self.active)) > 1:
                actions = actor(tree_map(np.copy, without_task(self.obs)), copies)
                return spaces.conform(envs.action_space, actions, "the model's action"), ()
            for copy in self.active.nonzero()[0].tolist():
                self._answers[copy] = _as_row(envs, actor(envs.single_obs(copy)))
            return concatenate(self._answers), ()
        except Exception:
            with policy_failure():
                raise

    def advance(self, actions: Tree, state: Sequence[np.ndarray]) -> Step:
        step = super().advance(actions, state)
        ended = step.terminateds | step.truncateds
        if self.steps >= STEP_LIMIT and not self.envs.has_time_limit and (endless := self.active & ~ended).any():
            warn(f"An episode was cut off after {STEP_LIMIT:,} steps. Give the environment a TimeLimit.")
            step, ended = step._replace(truncateds=step.truncateds | endless), self.active
        if np.count_nonzero(ended):
            self.lengths[ended] = self.steps
            self.active = self.active & ~ended
            self.are_over = not self.active.any()
        return step


def _as_row(envs: VectorEnv, action: Any) -> Tree:
    try:
        return one_row(envs.action_space, action, "the action")
    except DataError as error:
        raise OfflineRLError(f"The policy's answer does not fit the environment: {error}") from None


@contextlib.contextmanager
def policy_failure() -> Iterator[None]:
    """Report an error in a user's policy as a message that names its place."""
    try:
        yield
    except OfflineRLError:
        raise
    except Exception as error:
        raise OfflineRLError(f"The policy failed with {located(error)}") from error
