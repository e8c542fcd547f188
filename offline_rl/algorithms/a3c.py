"""Asynchronous advantage actor-critic (Mnih et al. 2016, algorithm S3). Losses are sums over steps.

policy loss = -sum(log pi(a | s) * A) - entropy_coeff * sum(H)
value loss = vf_loss_coeff * 0.5 * sum((V - target)^2)
"""

from collections.abc import Collection
from typing import Any, ClassVar

import torch
from torch import Tensor

from offline_rl.algorithms import recipes
from offline_rl.algorithms.base import Objective
from offline_rl.algorithms.on_policy import OnPolicy, OnPolicyConfig, explained_variance
from offline_rl.algorithms.sources import FragmentsConfig, Source
from offline_rl.core.batch import Batch


class A3CConfig(FragmentsConfig, OnPolicyConfig):
    defaults: ClassVar[dict[str, Any]] = {
        "grad_clip": 40.0,
        "vf_loss_coeff": 0.5,
        "entropy_coeff": 0.001,
        "lr": 2e-3,
        "vf_lr": 2e-3,
    }
    recipes = recipes.A3C


class A3C(OnPolicy):
    """Asynchronous advantage actor-critic (Mnih et al. 2016), whose workers compute the gradients. Its name is `a3c`.

    Args:
        config: The run's options.
        model: The policy and the value function to train.

    Example:
        ```python
        offline_rl.train("a3c", env="CartPole-v1", steps=50_000, out="run", workers=0)  # or in worker processes
        ```
    """

    Config = A3CConfig
    source = Source.FRAGMENTS
    config: A3CConfig

    def losses(self, batch: Batch, wanted: Collection[str] = ()) -> Objective:
        distribution, value, _, _ = self.model(batch)
        policy_loss = -batch.sum(distribution.log_prob(batch["actions"]) * batch["advantages"])
        entropy = batch.sum(distribution.entropy())
        squared_errors = batch.sum((value - batch["value_targets"]).square())
        vf_loss = 0.5 * squared_errors if self.config.use_critic else torch.zeros_like(policy_loss)

        loss, value_loss = policy_loss - self.entropy_coeff * entropy, self.config.vf_loss_coeff * vf_loss
        metrics = {"policy_loss": policy_loss, "policy_entropy": entropy, "vf_loss": vf_loss}
        metrics |= {"total_loss": loss + value_loss, "vf_explained_var": explained_variance(batch, value)}
        return Objective(self.by_group(loss, value_loss), metrics)

    def loss_scale(self, batch: Batch) -> Tensor | float:
        return batch["mask"].sum() if "mask" in batch else float(batch.count)
