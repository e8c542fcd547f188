"""What it takes to act."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import gymnasium
import numpy as np
from gymnasium.spaces import Discrete, Space

from offline_rl.acting.answers import Answers
from offline_rl.acting.inputs import Inputs, is_pandas
from offline_rl.core import spaces
from offline_rl.core.batch import Batch, Tree, concatenate, leaves, take
from offline_rl.core.errors import OfflineRLError
from offline_rl.core.names import Names

_NUMBERS_AT_ONCE = 2**22

Actor = Callable[[Any], Any]
"""From one raw observation to one action. If it has a `reset()`, that is called before each episode."""


class Policy(Protocol):
    """Chooses actions for several environments at once.

    To be trained by `train`, a policy also has `learn_on_batch(batch) -> metrics`, `get_weights()` and
    `set_weights(weights)`, and its class is called with the observation space and the action space. One with
    memory also has `initial_state()`, a list of arrays without a batch axis.
    """

    def compute_actions(
        self, batch: Batch, state: Sequence[np.ndarray], explore: bool
    ) -> tuple[Tree, Sequence[np.ndarray], Mapping[str, Any]]:
        """Actions in the environment's units, the next state, and extras, each with one row per environment.

        `batch["obs"]` holds raw observations. A policy with state also gets `prev_actions`, `prev_rewards`
        and `is_first`. Every extra becomes a column of the batches that it learns from.
        """


class TrainablePolicy(Policy, Protocol):
    """A policy whose weights can be saved, and sent to workers."""

    def get_weights(self) -> Any: ...

    def set_weights(self, weights: Any) -> None: ...


def initial_state(policy: Policy, count: int) -> tuple[np.ndarray, ...]:
    parts = policy.initial_state() if hasattr(policy, "initial_state") else ()
    return tuple(np.repeat(np.asarray(part)[None], count, axis=0) for part in parts)


class Agent:
    """A policy in one environment: `reset()` starts an episode, and `agent(obs)` gives the deterministic action.

    A model that reads the previous reward needs it too, as `agent(obs, reward)`. One that reads the previous
    action assumes that its own was taken, unless it is told `agent(obs, reward, action)`.

    Where the data had `names`, `obs` may be a mapping or a pandas row by them, and text is given and answered as text.
    """

    def __init__(
        self,
        policy: Policy,
        observation_space: Space,
        action_space: Space,
        needs_reward: bool = False,
        inputs: Inputs | None = None,
    ) -> None:
        self.policy, self.needs_reward = policy, needs_reward
        self.observation_space, self.action_space = observation_space, action_space
        self._inputs = inputs or Inputs(observation_space, Names())
        self.names = self._inputs.names
        self._answers = Answers(action_space, self.names)
        self.reset()

    def for_env(self, env: gymnasium.Env) -> "Agent":
        """The same policy, answering in the codes, dtypes and bounds of an environment that it fits."""
        own = self.observation_space
        seen = spaces.narrowed(env.observation_space, spaces.entry_paths(own))
        spaces.check_fit("The policy", (own, self.action_space), (seen, env.action_space))
        inputs = Inputs(seen, Names(), allows_nan=self._inputs.allows_nan)
        return Agent(self.policy, seen, env.action_space, self.needs_reward, inputs)

    @property
    def has_memory(self) -> bool:
        return bool(self._state)

    def reset(self) -> None:
        self._state = initial_state(self.policy, 1)
        self._actions: Tree = None

    def __call__(self, obs: Any, reward: float | None = None, action: Any = None) -> Any:
        actions = self._step(self._inputs.one(obs), reward, None if action is None else self._answers.coded(action))
        return take(self._answers.labelled(actions), 0)

    def act(self, obs: Any, reward: float | None = None, action: Any = None) -> Any:
        """The same for an environment, whose observations are taken on trust and whose actions are codes."""
        try:
            column = spaces.stack(self.observation_space, [obs])
        except (ValueError, KeyError, IndexError, TypeError) as error:
            raise OfflineRLError(f"The policy takes one observation of {self.observation_space}: {error}") from None
        return take(self._step(column, reward, action), 0)

    def predict(self, table: Any) -> Any:
        """Actions for many unrelated observations: an array for an array, and a DataFrame for a DataFrame.

        A policy with memory or chunks takes each row for the first step of an episode. Its own episode is unaffected.
        """
        actions = self.first_actions(self._inputs.many(table))
        if is_pandas(table, "DataFrame"):
            return self._answers.frame(actions, table.index)
        return self._answers.labelled(actions)

    def probabilities(self, obs: Any, reward: float | None = None, action: Any = None) -> np.ndarray:
        """The chance of each Discrete action under the distribution whose likeliest one `agent(obs)` takes.

        It takes the same arguments, and leaves the episode where it is.
        """
        if not isinstance(self.action_space, Discrete):
            raise OfflineRLError(f"Only Discrete actions have probabilities, and these are {self.action_space}.")
        if not hasattr(self.policy, "probabilities"):
            raise OfflineRLError("A user-written policy needs a method probabilities(batch, state) for this.")
        batch = Batch(obs=self._inputs.one(obs))
        if self._state:
            batch.update(self._previous_step(reward, None if action is None else self._answers.coded(action)))
        return self.policy.probabilities(batch, self._state)[0]

    def first_actions(self, obs: Tree) -> Tree:
        """For a column of observations of its space."""
        parts = [spaces.zeros(self.action_space, 0)]
        size = max(1, _NUMBERS_AT_ONCE // max(spaces.flat_size(self.observation_space), 1024))
        for start in range(0, len(leaves(obs)[0]), size):
            batch = Batch(obs=take(obs, slice(start, start + size)))
            count = batch.count
            if self._state:
                batch.update(prev_actions=spaces.zeros(self.action_space, count), is_first=np.ones(count, bool))
                batch.update(prev_rewards=np.zeros(count, np.float32))
            actions, _, _ = self.policy.compute_actions(batch, initial_state(self.policy, count), False)
            parts.append(spaces.clip(self.action_space, actions))
        return concatenate(parts)

    def _step(self, obs: Tree, reward: float | None, action: Any) -> Tree:
        batch = Batch(obs=obs)
        if self._state:
            batch.update(self._previous_step(reward, action))
        actions, state, _ = self.policy.compute_actions(batch, self._state, False)
        self._state, self._actions = tuple(state), spaces.clip(self.action_space, actions)
        return self._actions

    def _previous_step(self, reward: float | None, action: Any) -> Batch:
        first = self._actions is None
        if self.needs_reward and reward is None and not first:
            raise OfflineRLError("This policy reads the previous reward. Call it as policy(obs, reward).")
        if self.needs_reward and not np.isfinite(reward or 0.0):
            raise OfflineRLError(f"The previous reward is {reward}, and the policy needs a finite number.")
        taken = self._actions if action is None else spaces.stack(self.action_space, [action])
        return Batch(
            prev_actions=spaces.zeros(self.action_space, 1) if first else taken,
            prev_rewards=np.array([reward or 0.0], np.float32),
            is_first=np.array([first]),
        )
