"""Starting from another run's policy, whatever algorithm trained it."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from offline_rl.algorithms import ALGORITHMS
from offline_rl.algorithms.base import Algorithm
from offline_rl.algorithms.policy_gradient import PolicyGradient
from offline_rl.algorithms.q_learning import CRITIC_OPTIONS, QLearning
from offline_rl.core.errors import OfflineRLError, warn
from offline_rl.core.options import dotted
from offline_rl.models.heads import GaussianHead
from offline_rl.models.model import Model
from offline_rl.runs.run import Run

log = logging.getLogger(__name__)

_STARTING_STD = 0.15  # of half the action range, for a policy that had no deviation


def inherited_options(source: Run, algorithm: str) -> dict[str, Any]:
    """The options that give the new run the source's networks."""
    if source.has_custom_policy or ":" in algorithm:
        if source.settings["algorithm"] != algorithm:
            raise OfflineRLError("--init passes a user-written policy only to a run of the same class.")
        return dotted({"policy_config": source.options["policy_config"]})
    options = dotted({"model": source.options["model"]})
    del options["model.vf_share_layers"], options["model.weight_init"]
    if options["model.action_distribution"] in ("gaussian", "deterministic"):  # these two share their weights
        del options["model.action_distribution"]
    if issubclass(ALGORITHMS[algorithm], QLearning):
        options |= {key: source.options[key] for key in CRITIC_OPTIONS if key in source.options}
    return options


def carry_policy(model: Model, source: Run) -> None:
    weights = source.weights()["model"]
    wanted = {name: tensor for name, tensor in model.state_dict().items() if not name.startswith("value_")}
    fitting = {name: weights[name] for name in wanted if name in weights and weights[name].shape == wanted[name].shape}
    model.load_state_dict(fitting, strict=False)
    for name, head in model.head.named_modules(prefix="head"):
        if isinstance(head, GaussianHead) and f"{name}.log_std" not in fitting:
            head.set_std(_STARTING_STD * np.asarray(head.scale.half_range.cpu()))
            log.info("The source has no deviation to carry over, so exploration starts at %s.", _STARTING_STD)
    if fresh := [name for name in wanted if name not in fitting and "log_std" not in name]:
        warn(f"These weights are missing from {source.path} or have other shapes, so they start anew: {_brief(fresh)}.")
    if unused := [name for name in weights if name not in wanted and not name.startswith("value_")]:
        log.info("The new policy has no use for these weights of the source: %s.", _brief(unused))


def carry_critic(algorithm: Algorithm, source: Run) -> bool:
    """Carry the critic over where the source trained one of the same kind and size, and say what happened."""
    saved, parts = source.weights(), critic_parts(algorithm)
    if not parts:
        return False
    if isinstance(algorithm, PolicyGradient):
        own = algorithm.model.state_dict()
        values = {name: tensor for name, tensor in saved["model"].items() if name.startswith("value_")}
        if carried := "return_moments" in saved and _fits(
            values, {k: v for k, v in own.items() if k.startswith("value_")}
        ):
            algorithm.model.load_state_dict(values, strict=False)
    else:
        carried = all(name in saved and _fits(saved[name], part.state_dict()) for name, part in parts.items())
        carried &= all(source.options.get(key) == getattr(algorithm.config, key) for key in CRITIC_OPTIONS)
    if carried:
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        log.info("Carried over the policy and the critic of %s. Optimizers start anew.", source.path)
    else:
        log.info(
            "Carried over the policy of %s. It has no critic of this kind and size, so ours starts anew.", source.path
        )
    return carried


def critic_parts(algorithm: Algorithm) -> dict[str, nn.Module]:
    """What a checkpoint keeps of an algorithm besides its model."""
    return {name: part for name, part in algorithm.named_children() if name not in ("model", "targets")}


def _fits(saved: Mapping[str, Tensor], own: Mapping[str, torch.Tensor]) -> bool:
    return {name: x.shape for name, x in saved.items()} == {name: x.shape for name, x in own.items()}


def _brief(names: list[str]) -> str:
    return ", ".join(sorted({name.rpartition(".")[0] or name for name in names}))
