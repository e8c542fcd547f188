"""The loop of DDPG and TD3: act, store, and update from replayed and demonstrated steps."""

import functools
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Space

from offline_rl.acting.exploration import NoisyPolicy
from offline_rl.acting.model_policy import ModelPolicy
from offline_rl.algorithms.ddpg import DDPG
from offline_rl.algorithms.ddpg_config import DDPGConfig
from offline_rl.core.batch import Batch, tree_map
from offline_rl.core.seeding import derive_seed
from offline_rl.models.model import Model, build_model
from offline_rl.readers.reader import Reader
from offline_rl.readers.replay import ReplayBuffer
from offline_rl.training.collectors import make_collector
from offline_rl.training.loops.base import OnlineLoop
from offline_rl.training.plan import Plan


def noisy_policy(model: Model, config: DDPGConfig, seed: int) -> NoisyPolicy:
    assert isinstance(model.action_space, Box)
    return NoisyPolicy(ModelPolicy(model), model.action_space, config.exploration_config, seed)


def _policy_for_worker(both: tuple[Space, Space], config: DDPGConfig, seed: int) -> NoisyPolicy:
    return noisy_policy(build_model(*both, config.model), config, seed)


class OffPolicyLoop(OnlineLoop):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        config, replay, demos = self.config, self.config.replay_buffer_config, plan.task.demos
        self.columns = DDPG.columns + ("infos",) * self.learner.is_custom
        self.fragment = config.rollout_fragment_length * config.num_envs * max(plan.task.workers, 1) * plan.team.size
        shape = self.learner.algorithm.batch_shape()
        self.replay = ReplayBuffer(
            min(replay.capacity, plan.task.steps + self.fragment),
            shape,
            seed=derive_seed(plan.seed, "replay"),
            device=plan.device,
            alpha=replay.prioritized_replay_alpha,
            beta=replay.prioritized_replay_beta,
            eps=replay.prioritized_replay_eps,
        )
        self.replay_rows, self.demo_reader = shape.rows_for(config.train_batch_size), None
        if demos is not None and "rewards" in demos and config.demo_fraction:
            steps = max(int(config.demo_fraction * config.train_batch_size), 1)
            seed = derive_seed(plan.seed, "demo rows")
            self.demo_reader = Reader(demos, steps, seed=seed, device=plan.device, shape=shape, columns=self.columns)
            self.replay_rows = max(self.replay_rows - self.demo_reader.rows_per_batch, 1)
        self.policy = noisy_policy(self.model, config, derive_seed(plan.acting_seed, "policy"))
        for_workers = functools.partial(_policy_for_worker, plan.spaces, config)
        self.collector = make_collector(plan, self.policy, for_workers, infos=self.learner.is_custom)
        self.updates_due = 0.0

    def iterate(self) -> None:
        ddpg, config = self.learner.algorithm, self.config
        assert isinstance(ddpg, DDPG)
        self.advance_schedules()
        self.policy.steps = self.steps
        collected = self.collector.collect(min(self.fragment, self.remaining))
        self.count_episodes(self.collector.take_finished())
        self.track_observations(collected)
        rows = self.replay.add(collected.select(*self.columns, "eps_id", "t"))
        if config.replay_buffer_config.worker_side_prioritization and len(rows):
            first_errors = ddpg.td_errors(self.replay.steps.batch(rows, self.replay.shape))
            self.replay.update_priorities(rows, self.plan.team.average(first_errors))
        self.steps += collected.count

        learning_steps = min(collected.count, self.steps - config.num_steps_sampled_before_learning_starts)
        self.updates_due += max(learning_steps, 0) * config.updates_per_step
        while self.updates_due >= 1:
            self.updates_due -= 1
            batch, rows = self.sample()
            _, metrics, td_errors = self.learner.update(batch)
            assert td_errors is not None
            self.replay.update_priorities(rows, td_errors[: len(rows)])
            self.averages.add(metrics)

    def sample(self) -> tuple[Batch, np.ndarray]:
        """Replayed rows, then demonstrated ones, and where the replayed ones lie."""
        batch, rows = self.replay.sample(self.replay_rows)
        if self.demo_reader:
            demos = self.demo_reader.next()
            demos["weights"] = batch["weights"].new_ones(demos.count, *batch["weights"].shape[1:])
            if self.replay.priorities:  # importance weights and padding would otherwise shift the shares
                _weigh_by_share(batch, demos, self.config.demo_fraction)
            batch = tree_map(_join, batch, demos)
        return batch, rows

    def state_dict(self) -> dict[str, Any]:
        own = {"replay": self.replay.state_dict(), "updates_due": self.updates_due}
        return super().state_dict() | own | {"demo_reader": self.demo_reader and self.demo_reader.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.replay.load_state_dict(state["replay"])
        self.updates_due = state["updates_due"]
        if self.demo_reader:
            self.demo_reader.load_state_dict(state["demo_reader"])

    def report(self) -> dict[str, float]:
        return super().report() | {"exploration_scale": self.policy.scale, "replay_size": len(self.replay)}

    def close(self) -> None:
        self.collector.close()


def _weigh_by_share(own: Batch, demos: Batch, demo_fraction: float) -> None:
    """Scale the weights to a mean of 1 over all steps, of whose sum the demonstrations have their fraction."""
    steps = sum(part.sum(torch.ones_like(part["rewards"])) for part in (own, demos))
    for part, share in ((own, 1 - demo_fraction), (demos, demo_fraction)):
        part["weights"] = part["weights"] * (share * steps / part.sum(part["weights"]).clamp(min=1e-30))


def _join(first: Any, second: Any) -> Any:
    return np.concatenate([first, second]) if isinstance(first, np.ndarray) else torch.cat([first, second])
