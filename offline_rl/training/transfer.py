"""Starting from another run's policy, whatever algorithm trained it."""

import logging
import re
from typing import Any

import numpy as np

from offline_rl.algorithms.base import Algorithm
from offline_rl.core.errors import warn
from offline_rl.models.heads import GaussianHead
from offline_rl.models.model import Model
from offline_rl.runs.run import Run

log = logging.getLogger(__name__)

_STARTING_STD = 0.15  # of half the action range, for a policy that had no deviation


def _final_options(source: Run) -> dict[str, Any]:
    """With the scale of rewards that its critic has learned, which may have moved since the start."""
    normalizer = source.weights().get("reward_normalizer")
    return source.options | ({"reward_scale": float(normalizer["scale"])} if normalizer else {})


def inherited_options(kind: type[Algorithm], source: Run) -> dict[str, Any]:
    options = kind.Config.inherited(_final_options(source))
    if options.get("model.chunks.steered") and not options["model.chunks.executed"]:  # steering builds on the choice
        options["model.chunks.executed"] = int(source.weights()["model"]["head.chosen_length"])
    return options


def carry_policy(model: Model, source: Run) -> None:
    weights = source.weights()["model"]
    model.expect_angles(weights)
    wanted = {name: tensor for name, tensor in model.state_dict().items() if not name.startswith("value_")}
    fitting = {name: weights[name] for name in wanted if name in weights and weights[name].shape == wanted[name].shape}
    model.load_state_dict(fitting, strict=False)
    for name, head in model.head.named_modules(prefix="head"):
        if isinstance(head, GaussianHead) and f"{name}.log_std" not in fitting:
            head.set_std(_STARTING_STD * np.asarray(head.scale.half_range.cpu()))
            log.info("The source has no deviation to carry over, so exploration starts at %s.", _STARTING_STD)
    if fresh := [name for name in wanted if name not in fitting and not re.search("log_std|^steering", name)]:
        warn(f"These weights are missing from {source.path} or have other shapes, so they start anew: {_brief(fresh)}.")
    if unused := [name for name in weights if name not in wanted and not name.startswith("value_")]:
        log.info("The new policy has no use for these weights of the source: %s.", _brief(unused))


def carry_critic(algorithm: Algorithm, source: Run) -> None:
    if not (take_critic := getattr(algorithm, "take_critic", None)):
        return
    weights = source.weights()
    if not take_critic(weights, _final_options(source)):
        reason = "It has no critic of this kind and size, so ours starts anew"
        log.info("Carried over the policy of %s. %s.", source.path, reason)
        return
    if normalizer := getattr(algorithm, "reward_normalizer", None):
        normalizer.take_over(weights)
    log.info("Carried over the policy and the critic of %s. Optimizers start anew.", source.path)


def _brief(names: list[str]) -> str:
    return ", ".join(sorted({name.rpartition(".")[0] or name for name in names}))
