"""Collecting in this process, in workers, or in several learners, behind one interface."""

import contextlib
from collections.abc import Callable
from typing import Any

from offline_rl.acting.collector import Collector
from offline_rl.acting.policy import TrainablePolicy
from offline_rl.core.batch import Batch, concatenate
from offline_rl.core.seeding import derive_seed, seed_globals
from offline_rl.training.plan import Plan

PolicyFactory = Callable[[int], TrainablePolicy]
"""Makes a policy on the CPU from a seed. Its weights are set before it acts."""
Share = tuple[Batch, list[tuple[float, int]]]
"""Steps, and the return and length of each episode that ended in them."""


def local_collector(plan: Plan, policy: TrainablePolicy, number: int, infos: bool) -> Collector:
    """The collector of process `number`, with seeds and episode ids that no other process has."""
    assert plan.env
    seed, first_id = derive_seed(plan.acting_seed, "collector", number), plan.first_episode_id(number)
    size = plan.config.model.image_size if hasattr(plan.config, "model") else ()
    settings: dict[str, Any] = {"keep_infos": infos, "reward": plan.reward, "image_size": size}
    settings["keeps_tensors"] = plan.keeps_tensors
    return Collector(plan.env, policy, plan.config.num_envs, seed, first_id=first_id, **settings)


class _CollectingWorker:
    def __init__(self, plan: Plan, make_policy: PolicyFactory, infos: bool, number: int) -> None:
        seed_globals(derive_seed(plan.acting_seed, "worker", number))
        self.policy = make_policy(derive_seed(plan.acting_seed, "policy", number))
        self.collector = local_collector(plan, self.policy, number, infos)
        self.close = self.collector.close

    def collect(self, weights: Any, steps: int) -> Share:
        self.policy.set_weights(weights)
        return self.collector.collect(steps), self.collector.take_finished()


def start_collecting(
    plan: Plan, policy: TrainablePolicy, make_policy: PolicyFactory, infos: bool, stack: contextlib.ExitStack
) -> Callable[[int], Share]:
    """Each worker acts with its own copy of the policy. Each of several learners gathers a share, and gets them all."""
    workers, replicas = plan.task.workers, plan.replicas
    source: Any
    source = plan.pool(_CollectingWorker, make_policy, infos) if workers else local_collector(plan, policy, 0, infos)
    stack.callback(source.close)

    def own_share(steps: int) -> Share:
        if workers:
            return _joined(source.call_all("collect", policy.get_weights(), -(-steps // workers)))
        return source.collect(steps), source.take_finished()

    if replicas.size == 1:
        return own_share
    return lambda steps: _joined(replicas.gather(own_share(-(-steps // replicas.size))))


def _joined(shares: list[Share]) -> Share:
    return concatenate([batch for batch, _ in shares]), [episode for _, finished in shares for episode in finished]
