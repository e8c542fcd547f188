"""From a batch to gradients, the same for every algorithm: its losses, the imitation term, the custom-loss hook.

It runs as written. `fast_steps` replays it from a trace, where users' code allows that.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from offline_rl.algorithms.base import Algorithm, Objective
from offline_rl.algorithms.on_policy import OnPolicy
from offline_rl.core.batch import Batch, Tree
from offline_rl.core.errors import warn
from offline_rl.learning import hook_checks
from offline_rl.learning.optimizers import Optimizer
from offline_rl.models.imitation import ImitationTerm, imitation_loss, with_imitation
from offline_rl.models.model import Losses, Model

Frozen = tuple[str, ...]
"""The parameter groups that get no gradient in an update."""


class Step:
    """Its inputs are a batch and the imitation term's, which may be empty."""

    draws: list[int] | None = None
    """How many batches a traced hook takes from each of its readers."""

    def __init__(
        self, algorithm: Algorithm, optimizers: Mapping[str, Optimizer], imitation: ImitationTerm | None, hooks: bool
    ) -> None:
        model = algorithm.model
        self.algorithm, self.optimizers, self.imitation = algorithm, optimizers, imitation
        self.imitation_weight = torch.zeros((), device=model.device)
        self.calls, self.groups = 0, frozenset(algorithm.parameter_groups())
        is_custom = type(model) is not Model or model.config.custom_model or model.config.pretrained_encoder
        self._has_hooks = hooks and bool(is_custom)
        self._precision = BFloat16Products() if algorithm.config.bfloat16 else None

    def wanted(self, frozen: Frozen) -> frozenset[str]:
        """A user's hook gets every loss at every update."""
        return self.groups if self._has_hooks else self.groups.difference(frozen)

    def __call__(self, inputs: Tree, frozen: Frozen) -> dict[str, Any]:
        """Gradients, metrics and any `td_errors`."""
        self.calls += 1
        result = self._run(inputs, frozen)
        if self.calls == 1 and self._precision and not self._precision.has_acted:
            warn("The option 'bfloat16' has no effect, because no layer is 32 wide.")
        return result

    def _run(self, inputs: Tree, frozen: Frozen) -> dict[str, Any]:
        return self.compute(inputs, frozen, measured=True)

    def compute(self, inputs: Tree, frozen: Frozen, measured: bool) -> dict[str, Any]:
        algorithm = self.algorithm
        batch = inputs[0] if isinstance(algorithm, OnPolicy) else algorithm.model.augmented(inputs[0])
        demos = algorithm.model.augmented(inputs[1])
        with self._training():
            own, metrics, td_errors = self._own_losses((batch, demos), frozen, measured)
            losses, of_hook = self._hooked(own, batch) if self._has_hooks else (own, {})
        if (scale := self._scale(batch, demos)) is not None:
            losses = losses | {name: losses[name] * scale for name in own}
        if measured:
            metrics |= _detached(of_hook)
        result = {"gradients": self._gradients(losses, frozen), "metrics": metrics}
        return result | ({} if td_errors is None else {"td_errors": td_errors})

    def _training(self) -> contextlib.AbstractContextManager[None]:
        return training_mode(self.algorithm)

    def _own_losses(self, inputs: Tree, frozen: Frozen, measured: bool) -> Objective:
        """The algorithm's, with the imitation term."""
        algorithm, (batch, demos) = self.algorithm, inputs
        with self._precision or contextlib.nullcontext():
            losses, metrics, td_errors = algorithm.losses(batch, self.wanted(frozen))
            if (scale := self._scale(batch, demos)) is not None:
                losses = {name: loss / scale for name, loss in losses.items()}
            if demos and self.imitation:
                term = imitation_loss(algorithm.model, demos, self.imitation.fixed_spread)
                losses, more = with_imitation(losses, term, self.imitation_weight)
                metrics = metrics | {f"model/{name}": value for name, value in more.items()}
        needed = getattr(algorithm, "steering_metrics", ())
        kept = {name: x for name, x in metrics.items() if measured or name in needed}
        return Objective(losses, _detached(kept), td_errors)

    def _scale(self, batch: Batch, demos: Batch) -> Tensor | float | None:
        """Terms are added to means over steps, so that their weights mean the same in every algorithm."""
        algorithm = self.algorithm
        return algorithm.loss_scale(batch) if isinstance(algorithm, OnPolicy) and (demos or self._has_hooks) else None

    def _hooked(self, own: Losses, batch: Batch) -> tuple[Losses, dict[str, Any]]:
        model = self.algorithm.model
        with self._precision or contextlib.nullcontext():
            losses = model.custom_loss(dict(own), batch)
        hook_checks.check_form(losses, own.keys(), self.optimizers)
        if self.calls == 1:
            hook_checks.check_reach(self.algorithm, own, losses, self.optimizers)
        metrics = {f"model/{name}": value for name, value in model.metrics().items()}
        return dict(losses), metrics | {f"loss/{name}": loss for name, loss in losses.items()}

    def _gradients(self, losses: Losses, frozen: Frozen) -> dict[str, Tensor]:
        moving = {name: loss for name, loss in losses.items() if name not in frozen and loss.requires_grad}
        return {name: self.optimizers[name].gradient(loss) for name, loss in moving.items()}


def _detached(metrics: Mapping[str, Any]) -> dict[str, Any]:
    return {name: x.detach() if isinstance(x, Tensor) else x for name, x in metrics.items()}


class BFloat16Products(torch.overrides.TorchFunctionMode):
    """Runs the wide matrix products and convolutions in bfloat16. Weights, output layers and losses stay float32."""

    has_acted = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.baddbmm:
            is_wide = args[2].shape[-1] >= 32
        else:
            is_wide = func is functional.conv2d or (func is functional.linear and args[1].shape[0] >= 32)
        if is_wide:
            self.has_acted = True
            return func(*[x.bfloat16() if isinstance(x, Tensor) else x for x in args], **kwargs or {}).float()
        return func(*args, **kwargs or {})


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
