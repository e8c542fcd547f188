"""What it takes to act."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import gymnasium
import numpy as np
from gymnasium.spaces import Discrete, Space

from offline_rl.acting.answers import Answers
from offline_rl.acting.inputs import Inputs, is_pandas
from offline_rl.acting.vector_env import VectorEnv
from offline_rl.core import arrays, spaces
from offline_rl.core.batch import Batch, Tree, concatenate, leaves, take, tree_map
from offline_rl.core.errors import OfflineRLError
from offline_rl.core.names import Names
from offline_rl.core.tasks import number_of, tasks_of, with_task, with_tasks, without_task

_NUMBERS_AT_ONCE = 2**22
_UNKNOWN_REWARD = np.zeros(1)  # until the next call gives it

Actor = Callable[[Any], Any]
"""From one raw observation to one action. If it has a `reset()`, that is called before each episode."""
Decision = tuple[Tree, Sequence[np.ndarray], Mapping[str, Any]]


class Policy(Protocol):
    """The protocol of a user-written policy, which chooses actions for several environments at once.

    A policy class needs no base class. `train` calls it with the observation space, the action space and the keywords
    of the option `policy_config`. To be trained, it also needs `learn_on_batch(batch)`, which returns a dict of
    metrics, and `get_weights()` and `set_weights(weights)`. A recurrent policy also has `initial_state()`, which
    returns a list of arrays without a batch axis.

    Example:
        ```python
        import numpy as np


        class AlwaysLeft:
            def __init__(self, observation_space, action_space):
                pass

            def compute_actions(self, batch, state, explore):
                return np.zeros(batch.count, int), state, {}

            def learn_on_batch(self, batch):
                return {"mean_reward": batch["rewards"].mean()}

            def get_weights(self):
                return {}

            def set_weights(self, weights):
                pass


        offline_rl.train(AlwaysLeft, env="CartPole-v1", steps=100, out="always-left")
        ```
    """

    def compute_actions(self, batch: Batch, state: Sequence[np.ndarray], explore: bool) -> Decision:
        """Choose one action for each environment.

        Args:
            batch: NumPy columns with one row per environment. `obs` holds the raw observations. A recurrent policy
                also gets `prev_actions`, `prev_rewards` and `is_first`.
            state: The recurrent state, as arrays with one row per environment. It is empty without `initial_state`.
            explore: True while steps are collected for training, and False in evaluation and recording.

        Returns:
            The actions in the environment's units, the next state, and a dict of extra outputs, each with one row per
            environment. Every extra output becomes a column of the batches that `learn_on_batch` gets.
        """


class TrainablePolicy(Policy, Protocol):
    """A policy whose weights can be saved, and sent to workers."""

    def get_weights(self) -> Any: ...

    def set_weights(self, weights: Any) -> None: ...


def initial_state(policy: Policy | None, count: int) -> tuple[np.ndarray, ...]:
    parts: Sequence[Any] = getattr(policy, "initial_state", tuple)()
    return tuple(np.repeat(np.asarray(part)[None], count, axis=0) for part in parts)


class Memory:
    """A policy's `state` and the `previous` step, in `count` episodes at once. Without state, both stay empty.

    They are kept where the array `beside` is, which may be a tensor on a GPU.
    """

    def __init__(self, policy: Policy | None, action_space: Space, count: int, beside: Any = None) -> None:
        self.state, self.previous, self._beside = initial_state(policy, count), Batch(), beside
        if self.state:
            self.advance(self.state, spaces.zeros(action_space, count), np.zeros(count))
            self.previous["is_first"][:] = True
        self._at_start = tree_map(self._kept, (self.state, self.previous))

    def advance(self, state: Sequence[np.ndarray], actions: Tree, rewards: np.ndarray) -> None:
        """Keeps copies, since a policy may reuse its arrays."""
        if self.state:
            is_first = np.zeros(len(rewards), bool)
            previous = Batch(prev_actions=actions, prev_rewards=rewards.astype(np.float32), is_first=is_first)
            self.state, self.previous = tree_map(self._kept, (tuple(state), previous))

    def drop_plan(self, policy: Policy) -> None:
        if hasattr(policy, "without_plan"):
            self.state = policy.without_plan(self.state)

    def restart(self, rows: np.ndarray) -> None:
        if self.state:
            restarted = functools.partial(arrays.where, rows)
            self.state, self.previous = tree_map(restarted, self._at_start, (self.state, self.previous))

    def _kept(self, array: Any) -> Any:
        return arrays.like(arrays.copied(array), self._beside)


class Agent:
    """A trained policy that controls one environment, as `load_policy` returns it.

    Call `policy.reset()` at the start of each episode, and `policy(obs)` at each step. The policy keeps any memory and
    any planned actions between calls.

    Attributes:
        observation_space: The space of the observations that the policy takes.
        action_space: The space of its actions.
        names: The names of the inputs as `names.obs` and of the actions as `names.actions`, if the data had any.

    Example:
        ```python
        import gymnasium

        env, policy = gymnasium.make("CartPole-v1"), offline_rl.load_policy("run")
        (obs, info), done = env.reset(seed=0), False
        policy.reset()
        while not done:
            obs, reward, terminated, truncated, info = env.step(policy(obs))
            done = terminated or truncated
        ```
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
        self.observation_space, self.action_space = without_task(observation_space), action_space
        self.input_space = observation_space
        """Of the observations that `policy` is given, which hold the task too."""
        self.known_tasks = tasks_of(observation_space)
        """Those that it may be told. A policy that learned one task accepts its text, and has no need of it."""
        self._inputs = inputs or Inputs(observation_space, Names())
        self.names = self._inputs.names
        self._answers = Answers(action_space, self.names)
        self._memory = Memory(policy, action_space, 1)
        self._task: int | None = None

    def for_env(self, env: gymnasium.Env | VectorEnv) -> "Agent":
        """The same policy, answering in the codes, dtypes and bounds of an environment that it fits."""
        own = self.observation_space
        seen = spaces.narrowed(without_task(env.observation_space), spaces.entry_paths(own))
        spaces.check_fit("The policy", (own, self.action_space), (seen, env.action_space))
        inputs = Inputs(seen, Names(), allows_nan=self._inputs.allows_nan)
        return Agent(self.policy, with_tasks(seen, self.tasks), env.action_space, self.needs_reward, inputs)

    @property
    def has_memory(self) -> bool:
        return bool(self._memory.state)

    @property
    def tasks(self) -> list[str]:
        """The tasks that `reset` chooses from, in alphabetical order. It is empty unless the training data had
        several."""
        return tasks_of(self.input_space)

    def reset(self, task: str | None = None) -> None:
        """Start an episode, clearing any memory and any planned actions.

        Args:
            task: The task of the episode, as one of `tasks`. A policy that has `tasks` requires it.
        """
        self._task = self._number_of(task)
        self._memory = Memory(self.policy, self.action_space, 1)

    def __call__(self, obs: Any, reward: float | None = None, action: Any = None) -> Any:
        """Choose the deterministic action for one step, and advance the episode.

        Args:
            obs: One raw observation. If the training data had column names, it may be a mapping or a pandas row by
                those names, with text for the columns that held text.
            reward: The previous step's reward. Only a policy with `model.lstm_use_prev_reward` needs it.
            action: The action that was taken at the previous step, if it was not the policy's own. Only a policy with
                `model.lstm_use_prev_action` reads it.

        Returns:
            The action, in the environment's units and bounds. It is text if the logged actions were text.
        """
        actions, state, _ = self.policy.compute_actions(self._batch(obs, reward, action), self._memory.state, False)
        actions = spaces.clip(self.action_space, actions)
        self._memory.advance(state, actions, _UNKNOWN_REWARD)
        return take(self._answers.labelled(actions), 0)

    def predict(self, table: Any, task: str | Sequence[str] | None = None) -> Any:
        """Choose actions for many unrelated observations at once. The current episode is not affected.

        A policy with memory or action chunks treats each row as the first step of an episode.

        Args:
            table: The observations, one per row, as an array, a mapping of columns or a DataFrame.
            task: For a policy that has `tasks`, one task for all rows or one for each. The default is the DataFrame's
                column `task`, or else the task of the last `reset`.

        Returns:
            One action per row: a DataFrame for a DataFrame, and otherwise an array.

        Example:
            ```python
            observations = offline_rl.load("datasets/cartpole-expert.parquet")["obs"][:10]
            assert offline_rl.load_policy("run").predict(observations).shape == (10,)
            ```
        """
        if task is None and self.tasks and is_pandas(table, "DataFrame") and "task" in table:
            task = table["task"]
        actions = self.first_actions(self._told(self._inputs.many(table), task))
        if is_pandas(table, "DataFrame"):
            return self._answers.frame(actions, table.index)
        return self._answers.labelled(actions)

    def probabilities(self, obs: Any, reward: float | None = None, action: Any = None) -> np.ndarray:
        """Compute the probability of each Discrete action, without advancing the episode.

        Args:
            obs: One raw observation, as for calling the policy.
            reward: The previous step's reward, for a policy that reads it.
            action: The action that was taken at the previous step, if it was not the policy's own.

        Returns:
            One probability per action. `policy(obs)` takes the most probable action.

        Example:
            ```python
            left, right = offline_rl.load_policy("run").probabilities([0.0, 0.0, 0.1, 0.0])
            ```
        """
        if not isinstance(self.action_space, Discrete):
            raise OfflineRLError(f"Only Discrete actions have probabilities, and these are {self.action_space}.")
        if not hasattr(self.policy, "probabilities"):
            raise OfflineRLError("A user-written policy needs a method probabilities(batch, state) for this.")
        return self.policy.probabilities(self._batch(obs, reward, action), self._memory.state)[0]

    def plan(self, obs: Any) -> np.ndarray:
        """Predict the chunk of actions that starts at this step, without advancing the episode. It needs a `flow`
        policy.

        The chunk begins with the actions that the policy will take before it next plans. The later ones are
        provisional.

        Args:
            obs: The observation that the next call of the policy will get.

        Returns:
            An array `[model.chunks.length, ...]` in the environment's units and bounds.
        """
        if not hasattr(self.policy, "plan"):
            raise OfflineRLError("A user-written policy needs a method plan(batch, state) for this.")
        return spaces.clip(self.action_space, self.policy.plan(self._batch(obs, 0.0, None), self._memory.state)[0])

    def drop_plan(self) -> None:
        """Discard the planned actions, after a step on which something else was in control. The episode continues.

        The next call predicts a new chunk, and does not blend it with the discarded one. A policy without action chunks
        is not affected.
        """
        self._memory.drop_plan(self.policy)

    def first_actions(self, obs: Tree) -> Tree:
        """For a column of observations of its `input_space`."""
        parts = [spaces.zeros(self.action_space, 0)]
        size = max(1, _NUMBERS_AT_ONCE // max(spaces.flat_size(self.observation_space), 1024))
        for start in range(0, len(leaves(obs)[0]), size):
            batch = Batch(obs=take(obs, slice(start, start + size)))
            memory = Memory(self.policy, self.action_space, batch.count)
            actions, _, _ = self.policy.compute_actions(Batch(memory.previous | batch), memory.state, False)
            parts.append(spaces.clip(self.action_space, actions))
        return concatenate(parts)

    def _number_of(self, task: Any) -> int | None:
        if task is None and not self.tasks:
            return None
        return number_of(task, self.known_tasks, "Call policy.reset(task=...)." * (task is None))

    def _told(self, obs: Tree, task: Any = None) -> Tree:
        """A column of observations as `policy` takes it. Without `task`, they have that of the episode."""
        if task is None and not self.known_tasks:
            return obs
        if task is None and self._task is not None:
            numbers: list[int | None] = [self._task]
        else:
            numbers = [self._number_of(each) for each in np.array(task, object).ravel()]
        if len(numbers) not in (1, rows := len(leaves(obs)[0])):
            raise OfflineRLError(f"There are {len(numbers):,} tasks for {rows:,} rows. Give one, or one for each row.")
        return with_task(obs, np.resize(np.array(numbers, np.int64), rows)) if self.tasks else obs

    def _batch(self, obs: Any, reward: float | None, action: Any) -> Batch:
        batch = Batch(self._memory.previous, obs=self._told(self._inputs.one(obs)))
        if not self.has_memory:
            return batch
        is_first = batch["is_first"][0]
        if self.needs_reward and reward is None and not is_first:
            raise OfflineRLError("This policy reads the previous reward. Call it as policy(obs, reward).")
        if self.needs_reward and not np.isfinite(reward or 0.0):
            raise OfflineRLError(f"The previous reward is {reward}, and the policy needs a finite number.")
        batch["prev_rewards"] = np.array([reward or 0.0], np.float32)
        if action is not None and not is_first:
            batch["prev_actions"] = spaces.stack(self.action_space, [self._answers.coded(action)])
        return batch
