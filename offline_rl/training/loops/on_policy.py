"""PPO's loop: collect a batch, then pass over it several times."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Space

from offline_rl.acting.model_policy import ModelPolicy
from offline_rl.algorithms.ppo import PPO
from offline_rl.core.batch import Batch, leaves, with_leaves
from offline_rl.core.seeding import derive_seed
from offline_rl.models.config import ModelConfig
from offline_rl.models.model import build_model
from offline_rl.readers.tensors import gather
from offline_rl.training.collectors import make_collector
from offline_rl.training.loops.base import OnlineLoop
from offline_rl.training.loops.rollouts import training_batch
from offline_rl.training.plan import Plan


def model_policy(both: tuple[Space, Space], config: ModelConfig, seed: int) -> ModelPolicy:
    return ModelPolicy(build_model(*both, config), seed)


class OnPolicyLoop(OnlineLoop):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.rng = np.random.default_rng(derive_seed(plan.seed, "minibatches"))
        policy = ModelPolicy(self.model, derive_seed(plan.acting_seed, "policy"))
        for_workers = functools.partial(model_policy, plan.spaces, self.config.model)
        self.collector = make_collector(plan, policy, for_workers, infos=self.learner.is_custom)

    def iterate(self) -> None:
        ppo, config = self.learner.algorithm, self.config
        assert isinstance(ppo, PPO)
        self.advance_schedules()
        collected = self.collector.collect(min(config.train_batch_size, self.remaining))
        self.count_episodes(self.collector.take_finished())
        ppo.observe_rewards(collected)
        batch = training_batch(ppo.postprocess(collected), self.model)

        kls = []
        for minibatch in self._minibatches(batch, collected.count):
            metrics = self.learner.update(minibatch).metrics
            self.averages.add(metrics)
            kls.append(metrics["kl"])
            if config.kl_stop and float(kls[-1]) > config.kl_stop:
                break
        if config.kl_coeff and "policy" not in ppo.resting_groups(self.steps, 0):
            ppo.adapt_kl_coeff(float(torch.stack(kls).mean()))
        self.latest["cur_kl_coeff"] = float(ppo.kl_coeff)
        self.track_observations(collected)
        self.steps += collected.count

    def _minibatches(self, batch: Batch, steps: int) -> Iterator[Batch]:
        """Shuffled minibatches of one size. The rows that are left over differ from pass to pass."""
        size = int(np.clip(self.config.sgd_minibatch_size * batch.count // steps, 1, batch.count))
        for _ in range(self.config.num_sgd_iter):
            rows = self.rng.permutation(batch.count)[: batch.count // size * size].reshape(-1, size)
            for columns in zip(*leaves(gather(batch, rows, self.model.device))):
                yield with_leaves(batch, iter(columns))

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"rng": self.rng.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.rng.bit_generator.state = state["rng"]

    def close(self) -> None:
        self.collector.close()
