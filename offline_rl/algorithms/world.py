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
    """Discount."""
    distance: NonNegativeFloat = 1.0
    """How far the policy may go from the logs. It divides both penalties, and 0 keeps the clone."""
    train_batch_size: PositiveInt = 96
    """Rollouts per update, half of them from the first steps of episodes."""
    horizon: PositiveInt = 60
    """Steps per rollout."""
    lr: PositiveFloat = 1e-3
    """Learning rate, which falls to 0."""
    clone_updates: NonNegativeInt = 2000
    """Updates of behaviour cloning before the first rollout. Small logs get fewer."""
    ensemble_size: PositiveInt = 4
    """Networks in the model of the process."""
    window: PositiveInt = 1
    """Observations from which that model predicts the next."""
    window_has_actions: bool = False
    """Whether it also reads the actions between them, as it must where controls act after a delay."""
    process_updates: PositiveInt = 3000
    """Updates of that model. Small logs get fewer."""
    tabular: bool = False
    """Model the process as a table of the logged frequencies, for Discrete actions in states that recur."""
    min_count: PositiveInt = 10
    """An action that was logged less often than this in a state keeps its logged probability there."""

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
