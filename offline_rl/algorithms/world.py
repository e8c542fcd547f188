"""A policy trained through a model of the process, after MOOSE and LION (Swazinna et al. 2021 and 2023).

It starts as a clone, and follows the gradient of its return through rollouts in an ensemble:

loss = sum_t gamma^t * alive_t * ((0.015 * departure_t + 0.6 * excess_t) / distance - reward_t / std(reward))

`departure` is the squared distance from the logged policy's action, over the share of the actions that was
exploration. `excess` is how far the step lies outside the logs. Logs that explore too little shorten the distance.
Where states are few, a table and SPIBB take over.
"""

from collections.abc import Collection
from typing import Any, ClassVar, Self

import torch
from gymnasium.spaces import Box, Space
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from offline_rl.algorithms import recipes
from offline_rl.algorithms.base import Algorithm, Objective, ParameterGroup
from offline_rl.algorithms.sources import RewardedLogsConfig
from offline_rl.algorithms.task import Task
from offline_rl.core.batch import Batch
from offline_rl.core.options import Fraction
from offline_rl.data.demos.gathering import Demos, unbroken
from offline_rl.readers.demonstrations import sample
from offline_rl.world import table, transitions
from offline_rl.world.dynamics import Window
from offline_rl.world.policies import Rehearsal
from offline_rl.world.process import fitted_process

_DEPARTURE_WEIGHT, _EXCESS_WEIGHT = 0.015, 0.6
_OF_ENSEMBLES = ("distance", "horizon", "ensemble_size", "window", "window_has_actions", "process_updates")


class WorldConfig(RewardedLogsConfig):
    recipes = recipes.WORLD
    defaults: ClassVar[dict[str, Any]] = {
        "model.fcnet_hiddens": [],
        "model.post_fcnet_hiddens": [64, 64],
        "model.fcnet_activation": "silu",
        "model.vf_share_layers": True,
        "model.action_distribution": "deterministic",
        "model.squash_actions": True,
    }

    gamma: Fraction = 0.99
    """The discount factor on future rewards, per step."""
    distance: NonNegativeFloat = 1.0
    """How far the policy may depart from the logs. The penalties for leaving the logged actions and the logged states
    are both divided by this number. 0 keeps the policy that behaviour cloning gave."""
    train_batch_size: PositiveInt = 96
    """The number of simulated rollouts in each update. Half of them start at the first step of a logged episode, and
    half at a random logged step."""
    horizon: PositiveInt = 60
    """The number of steps in each simulated rollout."""
    lr: PositiveFloat = 1e-3
    """The peak learning rate of the policy. It falls linearly to 0 over the last two thirds of the run."""
    clone_updates: NonNegativeInt = 2000
    """The number of behaviour cloning updates before the first simulated rollout. Small datasets get fewer."""
    ensemble_size: PositiveInt = 4
    """The number of networks in the ensemble that models the dynamics."""
    window: PositiveInt = 1
    """The number of consecutive observations from which the dynamics model predicts the next one."""
    window_has_actions: bool = False
    """Also give the dynamics model the past actions within its `window`. It needs them if actions take effect after a
    delay."""
    process_updates: PositiveInt = 3000
    """The number of updates that train the dynamics model. Small datasets get fewer."""
    tabular: bool = False
    """Model the dynamics as a table of logged transition frequencies instead of with networks. This needs Discrete
    actions and a small number of recurring states."""
    min_count: PositiveInt = 10
    """With `tabular`, an action that was logged fewer times than this in a state keeps its logged probability in that
    state."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.model.use_lstm or self.model.replaced_part == "memory" or self.model.lstm_use_prev_reward:
            raise ValueError("world cannot train a recurrent network. Its policy remembers through model.history")
        if self.tabular and self.model.history > 1:
            raise ValueError("a table knows only the present state, so leave model.history at 1")
        return self

    def idle_options(self, task: Task) -> dict[str, str]:
        idle = super().idle_options(task) | self.model.idle_without_value()
        idle |= dict.fromkeys(("model.max_seq_len", "model.burn_in"), "world trains on rollouts")
        if self.model.squash_actions and isinstance(task.action_space, Box) and task.action_space.is_bounded():
            idle["model.normalize_actions"] = "the actions are squashed into their bounds"
        if self.tabular:
            return idle | dict.fromkeys((*_OF_ENSEMBLES, "train_batch_size"), "the model is a table")
        return (
            idle | {"min_count": "tabular is off"} | ({"window_has_actions": "window is 1"} if self.window == 1 else {})
        )


class World(Algorithm):
    """Model-based offline RL: a policy trained on rollouts in a learned model of the dynamics. Its name is `world`.

    Args:
        config: The run's options.
        model: The policy to train.

    Example:
        ```python
        offline_rl.train("world", demos="datasets/pendulum-noisy.parquet", steps=1000, out="run")
        ```
    """

    Config = WorldConfig
    config: WorldConfig
    is_traced = False  # a trace of a whole rollout takes longer to record than it would save

    @classmethod
    def supports(cls, action_space: Space) -> bool:
        return transitions.can_imagine(action_space)

    def fit(self, demos: Demos) -> None:
        config, logs = self.config, unbroken(sample(demos))
        if config.tabular:
            self.table = table.Lesson(self.model, table.improved(logs, config.gamma, config.min_count))
            self.table.teach(config.clone_updates)
            return
        window = Window(config.window, config.window_has_actions)
        self.process = fitted_process(
            logs, config.gamma, window, config.ensemble_size, config.process_updates, self.model.device
        )
        self.rehearsal = Rehearsal(self.model, self.process)
        if config.clone_updates:
            self.rehearsal.clone(config.clone_updates)

    def parameter_groups(self) -> dict[str, ParameterGroup]:
        return {"policy": ParameterGroup(list(self.model.parameters()), grad_clip=1.0)}

    def learning_rates(self, steps: int, total_steps: int) -> dict[str, float]:
        share = min(1, (steps + 1) / 10, 1.5 * (1 - steps / total_steps))
        return {"policy": self.config.lr * share if self.config.distance or self.config.tabular else 0.0}

    def losses(self, batch: Batch, wanted: Collection[str] = ()) -> Objective:
        config = self.config
        if config.tabular:
            return Objective({"policy": (loss := self.table.loss())}, {"policy_loss": loss})
        starts = self.process.starts(config.train_batch_size)
        rollout = self.process.rollout(self.rehearsal.acting_from(starts), starts, config.horizon)
        discounts = config.gamma ** torch.arange(len(rollout.alive), device=starts.device)
        weights = rollout.alive * (discounts / discounts.sum())[:, None, None] / starts.numel()
        reward = (weights * rollout.rewards).sum()
        # Ending the episode must be no way to escape the penalties.
        departure, excess = ((weights.detach() * x).sum() for x in (rollout.departure, rollout.excess))
        penalty = (_DEPARTURE_WEIGHT * departure + _EXCESS_WEIGHT * excess) / max(
            config.distance * self.process.confidence, 1e-3
        )
        loss = penalty - reward / self.process.reward_unit
        metrics = {"policy_loss": loss, "imagined_reward": reward, "departure": departure, "excess": excess}
        return Objective({"policy": loss}, metrics)
