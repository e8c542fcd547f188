"""Collecting in this process, in workers, or in several learners, behind one interface."""

import functools
from collections.abc import Callable
from typing import Any

from offline_rl.acting.collector import Collector
from offline_rl.acting.policy import TrainablePolicy
from offline_rl.core.batch import Batch, concatenate
from offline_rl.core.seeding import derive_seed, seed_globals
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
    """Joins the shares that `count` processes collect. `gather(steps)` has each of them take that many."""

    def __init__(self, gather: Callable[[int], list[Share]], count: int, close: Callable[[], None]) -> None:
        self._gather, self._count, self.close = gather, count, close
        self._finished: list[tuple[float, int]] = []

    def collect(self, steps: int) -> Batch:
        shares = self._gather(-(-steps // self._count))
        self._finished += [episode for _, finished in shares for episode in finished]
        return concatenate([batch for batch, _ in shares])

    def take_finished(self) -> list[tuple[float, int]]:
        finished, self._finished = self._finished, []
        return finished


def make_collector(
    plan: Plan, policy: TrainablePolicy, make_policy: PolicyFactory, infos: bool
) -> Collector | JoiningCollector:
    """Each worker acts with its own copy of the policy. Each of several learners gathers a share, and gets them all."""
    own: Collector | JoiningCollector
    if plan.task.workers:
        factory = functools.partial(_CollectingWorker, plan.for_workers(with_demos=False), make_policy, infos)
        pool = WorkerPool(factory, plan.task.workers, plan.python_names, plan.ray)
        own = JoiningCollector(lambda n: pool.call_all("collect", policy.get_weights(), n), len(pool), pool.close)
    else:
        own = local_collector(plan, policy, 0, infos)
    if (replicas := plan.replicas).size == 1:
        return own
    return JoiningCollector(lambda n: replicas.gather((own.collect(n), own.take_finished())), replicas.size, own.close)
