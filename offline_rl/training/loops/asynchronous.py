"""The loop for fragments: workers collect and compute gradients, while the learner applies those of the others."""

from typing import NamedTuple

import numpy as np
import torch
from torch.nn.utils import parameters_to_vector

from offline_rl.core.batch import Batch
from offline_rl.core.seeding import derive_seed, seed_globals
from offline_rl.learning.learner import Learner
from offline_rl.models.model import build_model
from offline_rl.readers.tensors import to_numpy, to_tensors
from offline_rl.training.collectors import local_collector
from offline_rl.training.loops.base import OnlineLoop, tracks_observations
from offline_rl.training.loops.on_policy import training_batch
from offline_rl.training.plan import Plan
from offline_rl.training.preparation import build_algorithm


class Contribution(NamedTuple):
    gradients: dict[str, np.ndarray]
    metrics: dict[str, float]
    steps: Batch
    """The columns that feed the running statistics."""
    finished: list[tuple[float, int]]
    buffers: list[np.ndarray]
    """A user's buffers, such as batch norm's statistics, which change in the pass that the worker made."""


class GradientWorker:
    """Has its own environments, seed and reader of demonstrations. Without a `learner` it builds one."""

    def __init__(self, plan: Plan, number: int, learner: Learner | None = None) -> None:
        if learner is None:
            seed_globals(derive_seed(plan.acting_seed, "worker", number))
            algorithm = build_algorithm(plan, build_model(*plan.spaces, plan.config.model, plan.names))
            seed = derive_seed(plan.acting_seed, "imitation", number)
            learner = Learner(algorithm, plan.task.steps, plan.task.demos, seed, compile=plan.compile)
        self.learner, self.tracks_observations = learner, tracks_observations(plan)
        model = learner.algorithm.model
        policy = plan.kind.explorer(plan.config, model, derive_seed(plan.acting_seed, "policy", number))
        self.collector = local_collector(plan, policy, number, model.reads_whole_batch)
        self.close = self.collector.close

    def contribute(self, weights: list[np.ndarray], steps_so_far: int, steps: int) -> Contribution:
        for tensor, array in zip(_shared_tensors(self.learner) if weights else (), weights):
            tensor.copy_(torch.from_numpy(array))
        self.learner.advance(steps_so_far)
        collected = self.collector.collect(steps)
        if self.tracks_observations and not steps_so_far:  # so that no gradient is taken on raw observations
            self.learner.algorithm.model.preprocess.update(collected["obs"])
        batch = training_batch(self.learner.algorithm, collected)
        gradients, metrics, _ = self.learner.gradients(batch)
        return Contribution(
            to_numpy(gradients),
            {name: float(value) for name, value in metrics.items()},
            collected.select("obs", "rewards", "terminateds", "truncateds", "eps_id"),
            self.collector.take_finished(),
            [to_numpy(buffer) for buffer in _learned_buffers(self.learner)],
        )


class AsynchronousLoop(OnlineLoop):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.requested = plan.resumed_at or 0
        self.asked_at: dict[int, int] = {}  # the update whose weights each worker has
        self.local = None if plan.task.workers else GradientWorker(plan, 0, self.learner)
        if not self.local:
            self.pool = plan.pool(GradientWorker, with_demos=True)
        self.resources.callback((self.local or self.pool).close)

    def iterate(self) -> None:
        self.advance_schedules()
        if self.local:
            contribution = self.local.contribute([], self.steps, self._next_fragment())
        else:
            contribution = self._next_gradient()
        norms = self.learner.apply(to_tensors(contribution.gradients, self.model.device))
        self.averages.add(contribution.metrics | norms)
        for buffer, array in zip(_learned_buffers(self.learner), contribution.buffers):
            buffer.copy_(torch.from_numpy(array))
        self.track_rewards(contribution.steps)
        self.track_observations(contribution.steps)
        self.count_episodes(contribution.finished)
        self.steps += contribution.steps.count

    def _next_gradient(self) -> Contribution:
        """Give the current weights to the workers that have reported, and wait for the next gradient."""
        for worker in range(len(self.pool)):
            if worker not in self.asked_at and self.requested < self.plan.task.steps:
                weights = [to_numpy(tensor) for tensor in _shared_tensors(self.learner)]
                self.pool.submit(worker, "contribute", weights, self.steps, self._next_fragment())
                self.asked_at[worker] = self.learner.updates
        in_turn = None if self.config.apply_on_arrival else next(iter(self.asked_at))
        worker, contribution = self.pool.next_result(only=in_turn)
        self.averages.add({"gradient_staleness": self.learner.updates - self.asked_at.pop(worker)})
        self.latest["worker_restarts"] = self.pool.restarts
        return contribution

    def _next_fragment(self) -> int:
        envs = self.config.num_envs
        steps = envs * min(self.config.rollout_fragment_length, -(-(self.plan.task.steps - self.requested) // envs))
        self.requested += steps
        return steps

    def report(self) -> dict[str, float]:
        norm = torch.linalg.vector_norm(parameters_to_vector(self.model.parameters()).detach())
        return super().report() | {"var_gnorm": float(norm)}


def _shared_tensors(learner: Learner) -> list[torch.Tensor]:
    """All that a worker needs in order to act and to compute gradients as the learner would."""
    return [*(parameter.data for parameter in learner.algorithm.parameters()), *learner.algorithm.buffers()]


def _learned_buffers(learner: Learner) -> list[torch.Tensor]:
    parts = learner.algorithm.model.modules()
    foreign = (part for part in parts if not type(part).__module__.startswith("offline_rl."))
    return [buffer for part in foreign for buffer in part.buffers(recurse=False)]
