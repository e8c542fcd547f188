"""Training mode, which networks are in only during an update."""

import contextlib
from collections.abc import Iterator

from torch import nn

from offline_rl.models.model import Model


@contextlib.contextmanager
def training_mode(network: nn.Module) -> Iterator[None]:
    """A frozen part stays in evaluation mode, so that its batch norm keeps its statistics and its dropout is off."""
    was_training = network.training
    _keep_frozen_parts_in_eval(network.train())
    try:
        yield
    finally:
        if not was_training:
            network.eval()


@contextlib.contextmanager
def training_mode_of_additions(model: Model) -> Iterator[None]:
    """Only of the model itself, and of the parts that a subclass added."""
    with contextlib.ExitStack() as modes:
        for part in set(model.children()).difference(model.networks):
            modes.enter_context(training_mode(part))
        modes.callback(setattr, model, "training", model.training)
        model.training = True
        yield


def _keep_frozen_parts_in_eval(network: nn.Module) -> None:
    if any(parameter.requires_grad for parameter in network.parameters()):
        for child in network.children():
            _keep_frozen_parts_in_eval(child)
    elif next(network.parameters(), None) is not None:
        for part in network.eval().modules():
            if isinstance(part, nn.RNNBase) and not part.dropout:
                part.train()  # cuDNN lets no gradient pass through one in evaluation mode
