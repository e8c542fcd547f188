"""The loop for replay: act, store, and update from replayed and demonstrated steps."""

from typing import Any

import numpy as np
import torch

from offline_rl.algorithms.base import batch_shape
from offline_rl.core.batch import Batch, tree_map, unstacked
from offline_rl.core.errors import OfflineRLError
from offline_rl.core.schedules import crosses
from offline_rl.core.seeding import derive_seed
from offline_rl.core.spaces import has_pictures
from offline_rl.readers.replay import ReplayBuffer
from offline_rl.readers.steps import chained
from offline_rl.runs import migrations
from offline_rl.training import goals
from offline_rl.training.loops.base import OnlineLoop
from offline_rl.training.plan import Plan
from offline_rl.training.preparation import reader_for

_STEPS_BETWEEN_SCALINGS = 1000


class OffPolicyLoop(OnlineLoop):
    saved = (*OnlineLoop.saved, "replay", "updates_due", "demo_reader", "goal_rules")

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        config, replay, demos = self.config, self.config.replay_buffer_config, plan.task.demos
        algorithm = self.learner.algorithm
        self.columns = algorithm.columns + ("infos",) * self.model.reads_whole_batch
        self.goal_rules = self.hindsight.rules if self.hindsight else None
        if self.hindsight:
            self.columns += self.hindsight.columns
        envs = config.num_envs * max(plan.task.workers, 1) * plan.replicas.size
        self.fragment = config.rollout_fragment_length * envs
        self.stops_at_rows = self.fragment == config.rollout_fragment_length and not plan.task.workers
        shape = batch_shape(algorithm)
        self.replay = ReplayBuffer(
            min(replay.capacity, plan.task.steps + self.fragment),
            shape,
            seed=derive_seed(plan.seed, "replay"),
            device=plan.device,
            alpha=replay.prioritized_replay_alpha,
            beta=replay.prioritized_replay_beta,
            eps=replay.prioritized_replay_eps,
            transform=chained(self.hindsight, algorithm.batch_transform()),
        )
        self.replay_rows, self.demo_reader = shape.rows_for(config.train_batch_size), None
        if demos is not None and "rewards" in demos and config.demo_fraction:
            steps = max(int(config.demo_fraction * config.train_batch_size), 1)
            self.demo_reader = reader_for(algorithm, demos, steps, derive_seed(plan.seed, "demo rows"), self.columns)
            self.demo_reader.relabel(self.hindsight)
            self.replay_rows = max(self.replay_rows - self.demo_reader.rows_per_batch, 1)
        self.start_collecting(keeps_infos="infos" in self.columns)
        self.updates_due = 0.0
        # Drawing costs much the same for several batches as for one. But priorities change with every update.
        self.batches_per_draw = 1 if self.replay.priorities or has_pictures(plan.spaces[0]) else 16

    def iterate(self) -> None:
        algorithm, config = self.learner.algorithm, self.config
        self.advance_schedules()
        collected = self.collect(self._steps_to_collect())
        self.track_observations(collected)
        if self.goal_rules:
            goals.follow(self.goal_rules, collected)
        rows = self.replay.add(algorithm.postprocess(collected).select(*self.columns, "eps_id", "t"))
        self._follow_rewards(collected)
        if config.replay_buffer_config.worker_side_prioritization and len(rows):
            errors = algorithm.losses(self.replay.batch(rows, np.ones(len(rows))), ("value",)).td_errors
            self._prioritize(rows, errors if errors is None else self.plan.replicas.average(errors))
        self.steps += collected.count

        learning_steps = min(collected.count, self.steps - config.num_steps_sampled_before_learning_starts)
        self.updates_due += max(learning_steps, 0) * config.updates_per_step
        if self.stops_at_rows and self.steps % self.fragment and self.remaining > 0:
            return  # updates wait for the end of the fragment, so that rows do not change them
        due, self.updates_due = int(self.updates_due), self.updates_due % 1
        while due:
            count = min(due, self.batches_per_draw)
            for batch, rows in self.sample(count):
                _, metrics, td_errors = self.learner.update(batch)
                self._prioritize(rows, td_errors)
                self.averages.add(metrics)
            due -= count

    def _follow_rewards(self, collected: Batch) -> None:
        """From the first update on, now and then, and at once for a reward of a size not seen before."""
        algorithm: Any = self.learner.algorithm
        steps, start = self.steps + collected.count, self.config.num_steps_sampled_before_learning_starts
        if not (normalizer := getattr(algorithm, "reward_normalizer", None)) or steps <= start:
            return
        is_due = self.steps <= start or crosses(_STEPS_BETWEEN_SCALINGS, self.steps, steps)
        if is_due or normalizer.is_outgrown_by(collected["rewards"]):
            if (factor := normalizer.update(self.replay.steps.rewards[: len(self.replay)])) != 1:
                with torch.no_grad():
                    algorithm.rescale_values(factor)
            self.latest["reward_scale"] = float(normalizer.scale)

    def _steps_to_collect(self) -> int:
        """With one environment, rows and checkpoints fall on the very steps that were asked for."""
        periods = (self.fragment, self.config.report_interval, self.config.evaluation_interval)
        return min(each - self.steps % each for each in periods if each) if self.stops_at_rows else self.fragment

    def _prioritize(self, rows: np.ndarray, td_errors: torch.Tensor | None) -> None:
        if td_errors is not None:
            self.replay.update_priorities(rows, td_errors[: len(rows)].detach())
        elif self.replay.alpha:
            raise OfflineRLError(f"Prioritised replay needs td_errors in the Objective of {self.plan.algorithm}.")

    def sample(self, count: int = 1) -> list[tuple[Batch, np.ndarray]]:
        """Batches of replayed rows and then demonstrated ones, each with where its replayed ones lie."""
        drawn, rows = self.replay.sample(count * self.replay_rows)
        if self.demo_reader:
            demos = self.demo_reader.draw(count * self.demo_reader.rows_per_batch)
            demos["weights"] = drawn["weights"].new_ones(demos.count, *drawn["weights"].shape[1:])
            if self.replay.priorities:  # importance weights and padding would otherwise shift the shares
                _weigh_by_share(drawn, demos, self.config.demo_fraction)
            drawn = tree_map(lambda *parts: _join([x.reshape(count, -1, *x.shape[1:]) for x in parts]), drawn, demos)
        else:
            drawn = tree_map(lambda x: x.reshape(count, -1, *x.shape[1:]), drawn)
        return list(zip(unstacked(drawn), rows.reshape(count, -1)))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)  # first, as the features must be those of the run's own encoder
        if replay := migrations.replay_with_features(state["replay"], self.encoded):
            self.replay.load_state_dict(replay)

    def report(self) -> dict[str, float]:
        return super().report() | {"replay_size": len(self.replay)}


def _weigh_by_share(own: Batch, demos: Batch, demo_fraction: float) -> None:
    """Scale the weights to a mean of 1 over all steps, of whose sum the demonstrations have their fraction."""
    steps = sum(part.sum(torch.ones_like(part["rewards"])) for part in (own, demos))
    for part, share in ((own, 1 - demo_fraction), (demos, demo_fraction)):
        part["weights"] = part["weights"] * (share * steps / part.sum(part["weights"]).clamp(min=1e-30))


def _join(parts: list[Any]) -> Any:
    return np.concatenate(parts, 1) if isinstance(parts[0], np.ndarray) else torch.cat(parts, 1)
