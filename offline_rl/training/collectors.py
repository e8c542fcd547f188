"""Collecting in this process, in workers, or in several learners, behind one interface."""

import functools
from collections.abc import Callable
from typing import Any

from offline_rl.acting.collector import Collector
from offline_rl.acting.policy import TrainablePolicy
from offline_rl.core.batch import Batch, concatenate
from offline_rl.core.seeding import derive_seed, seed_globals
from offline_rl.learning.replicas import Replicas
from offline_rl.training.plan import Plan
from offline_rl.workers.pool import WorkerPool

PolicyFactory = Callable[[int], TrainablePolicy]
"""Makes a policy on the CPU from a seed. Its weights are set before it acts."""
Share = tuple[Batch, list[tuple[float, int]]]
"""Steps, and the return and length of each episode that ended in them."""


def local_collector(plan: Plan, policy: TrainablePolicy, number: int, infos: bool) -> Collector:
    """The collector of process `number`, with seeds and episode ids that no other process has."""
    assert plan.env
    seed, first_id = derive_seed(plan.acting_seed, "collector", number), plan.first_episode_id(number)
    return Collector(
        plan.env, policy, plan.config.num_envs, seed, first_id=first_id, keep_infos=infos, reward=plan.reward
    )


class _CollectingWorker:
    def __init__(self, plan: Plan, make_policy: PolicyFactory, infos: bool, number: int) -> None:
        seed_globals(derive_seed(plan.acting_seed, "worker", number))
        self.policy = make_policy(derive_seed(plan.acting_seed, "policy", number))
        self.collector = local_collector(plan, self.policy, number, infos)

    def collect(self, weights: Any, steps: int) -> Share:
        self.policy.set_weights(weights)
        return self.collector.collect(steps), self.collector.take_finished()

    def close(self) -> None:
        self.collector.close()


class JoiningCollector:
    """Joins the shares that several processes collect."""

    def __init__(self) -> None:
        self._finished: list[tuple[float, int]] = []

    def _shares(self, steps: int) -> list[Share]:
        raise NotImplementedError

    def collect(self, steps: int) -> Batch:
        shares = self._shares(steps)
        self._finished += [episode for _, finished in shares for episode in finished]
        return concatenate([batch for batch, _ in shares])

    def take_finished(self) -> list[tuple[float, int]]:
        finished, self._finished = self._finished, []
        return finished

    def close(self) -> None:
        raise NotImplementedError


class ParallelCollector(JoiningCollector):
    """Each worker gathers its share of a batch with its own copy of the policy."""

    def __init__(self, plan: Plan, policy: TrainablePolicy, make_policy: PolicyFactory, infos: bool) -> None:
        super().__init__()
        factory = functools.partial(_CollectingWorker, plan.for_workers(with_demos=False), make_policy, infos)
        self.policy, self.pool = policy, WorkerPool(factory, plan.task.workers, plan.python_names, plan.ray)

    def _shares(self, steps: int) -> list[Share]:
        return self.pool.call_all("collect", self.policy.get_weights(), -(-steps // len(self.pool)))

    def close(self) -> None:
        self.pool.close()


class ReplicasCollector(JoiningCollector):
    """Each learner gathers its share, and all get the whole."""

    def __init__(self, own: Collector | JoiningCollector, replicas: Replicas) -> None:
        super().__init__()
        self.own, self.replicas = own, replicas

    def _shares(self, steps: int) -> list[Share]:
        return self.replicas.gather((self.own.collect(-(-steps // self.replicas.size)), self.own.take_finished()))

    def close(self) -> None:
        self.own.close()


def make_collector(
    plan: Plan, policy: TrainablePolicy, make_policy: PolicyFactory, infos: bool
) -> Collector | JoiningCollector:
    own = (
        ParallelCollector(plan, policy, make_policy, infos)
        if plan.task.workers
        else local_collector(plan, policy, 0, infos)
    )
    return own if plan.replicas.size == 1 else ReplicasCollector(own, plan.replicas)
