"""Collecting in this process or in workers, behind one interface."""

import functools
from collections.abc import Callable
from typing import Any

from offline_rl.acting.collector import Collector
from offline_rl.acting.policy import TrainablePolicy
from offline_rl.batch import Batch, concatenate
from offline_rl.processes import WorkerPool
from offline_rl.seeding import derive_seed, seed_globals
from offline_rl.training.plan import Plan

PolicyFactory = Callable[[int], TrainablePolicy]
"""Makes a policy on the CPU from a seed. Its weights are set before it acts."""


def local_collector(env: str, policy: TrainablePolicy, num_envs: int, seed: int, number: int, infos: bool) -> Collector:
    """The collector of process `number`, with seeds and episode ids that no other process has."""
    return Collector(
        env, policy, num_envs, derive_seed(seed, "collector", number), first_id=number << 40, keep_infos=infos
    )


class _CollectingWorker:
    def __init__(
        self, env: str, make_policy: PolicyFactory, num_envs: int, seed: int, infos: bool, number: int
    ) -> None:
        seed_globals(derive_seed(seed, "worker", number))
        self.policy = make_policy(derive_seed(seed, "policy", number))
        self.collector = local_collector(env, self.policy, num_envs, seed, number, infos)

    def collect(self, weights: Any, steps: int) -> tuple[Batch, list[tuple[float, int]]]:
        self.policy.set_weights(weights)
        return self.collector.collect(steps), self.collector.take_finished()

    def close(self) -> None:
        self.collector.close()


class ParallelCollector:
    """Each worker gathers its share of a batch with its own copy of the policy."""

    def __init__(self, plan: Plan, policy: TrainablePolicy, make_policy: PolicyFactory, infos: bool) -> None:
        factory = functools.partial(
            _CollectingWorker, str(plan.env), make_policy, plan.config.num_envs, plan.seed, infos
        )
        self.policy, self.pool = policy, WorkerPool(factory, plan.task.workers, plan.python_names)
        self.finished: list[tuple[float, int]] = []

    def collect(self, steps: int) -> Batch:
        results = self.pool.call_all("collect", self.policy.get_weights(), -(-steps // len(self.pool)))
        self.finished += [episode for _, finished in results for episode in finished]
        return concatenate([batch for batch, _ in results])

    def take_finished(self) -> list[tuple[float, int]]:
        finished, self.finished = self.finished, []
        return finished

    def close(self) -> None:
        self.pool.close()


def make_collector(
    plan: Plan, policy: TrainablePolicy, make_policy: PolicyFactory, infos: bool
) -> Collector | ParallelCollector:
    if plan.task.workers:
        return ParallelCollector(plan, policy, make_policy, infos)
    return local_collector(str(plan.env), policy, plan.config.num_envs, plan.seed, 0, infos)
