"""Finding the mistakes in a user's `custom_loss` that would otherwise train the wrong thing, or nothing."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from offline_rl.core.errors import OfflineRLError
from offline_rl.learning.optimizers import Optimizer
from offline_rl.models.model import Losses


def check_form(losses: Any, given: Collection[str], optimizers: Mapping[str, Optimizer]) -> None:
    if not isinstance(losses, Mapping) or not set(given) <= losses.keys():
        raise OfflineRLError(f"custom_loss must return a dict that keeps the losses {sorted(given)}.")
    for name, loss in losses.items():
        if name not in optimizers:
            raise OfflineRLError(
                f"custom_loss returned '{name}', which no optimizer minimises. "
                f"Add it to losses['policy'], or return an optimizer named '{name}' from custom_optimizers."
            )
        if not isinstance(loss, Tensor) or loss.ndim:
            raise OfflineRLError(f"The loss '{name}' from custom_loss must be a scalar tensor. Take its mean.")


def check_reach(networks: nn.Module, given: Losses, changed: Losses, optimizers: Mapping[str, Optimizer]) -> None:
    """Refuse parameters that the hook's terms depend on, and that no loss of their own optimizer does."""
    named = {parameter: name for name, parameter in networks.named_parameters() if parameter.requires_grad}
    reach = {name: _reached_by(loss, list(named)) for name, loss in changed.items()}
    moved = {p for name, reached in reach.items() for p in optimizers[name].parameters if p in reached}
    before = {p for loss in given.values() for p in _reached_by(loss, list(named))}
    if stuck := set().union(*reach.values()) - moved - before:
        owners = [name for name, optimizer in optimizers.items() if stuck & set(optimizer.parameters)]
        remedy = f"Add the term to losses['{owners[0]}']" if owners else "Give them one of custom_optimizers"
        layers = ", ".join(sorted({named[parameter].rpartition(".")[0] for parameter in stuck}))
        raise OfflineRLError(
            f"custom_loss depends on {layers}, which no loss trains. {remedy}. If they are meant to stay as they are, "
            "detach their output or call requires_grad_(False) on them."
        )


def _reached_by(loss: Tensor, parameters: list[nn.Parameter]) -> set[nn.Parameter]:
    if not loss.requires_grad:
        return set()
    gradients = torch.autograd.grad(loss, parameters, retain_graph=True, allow_unused=True)
    return {parameter for parameter, gradient in zip(parameters, gradients) if gradient is not None}
