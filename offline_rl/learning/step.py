"""From a batch to gradients, the same for every algorithm: its losses, the imitation term, the custom-loss hook.

As much of it is traced as users' code allows: everything, all but the hook, or nothing.
"""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from offline_rl.algorithms.base import Algorithm, Objective, excluding
from offline_rl.core.batch import Batch, Tree
from offline_rl.core.errors import warn
from offline_rl.learning import hook_checks
from offline_rl.learning.deferred import deferred, rewinding_randomness
from offline_rl.learning.optimizers import Optimizer
from offline_rl.learning.precision import BFloat16Products
from offline_rl.models.imitation import ImitationTerm, imitation_loss, with_imitation
from offline_rl.models.model import Losses
from offline_rl.models.modes import training_mode, training_mode_of_additions
from offline_rl.readers.reader import Reader
from offline_rl.tracing.acceleration import CALLS_BEFORE_TRACING, Accelerator
from offline_rl.tracing.traceability import is_declared_traceable, is_ours, is_watched

Resting = tuple[str, ...]

_MEASURE_EVERY = 7  # metrics cost a quarter of a small update


class Step:
    """Its inputs are a batch and the imitation term's, which may be empty. A `resting` group gets no gradient."""

    def __init__(
        self, algorithm: Algorithm, optimizers: Mapping[str, Optimizer], imitation: ImitationTerm | None, hooks: bool
    ) -> None:
        model = algorithm.model
        self.algorithm, self.optimizers, self.imitation = algorithm, optimizers, imitation
        self.imitation_weight = torch.zeros((), device=model.device)
        self.accelerator: Accelerator | None = None
        self.calls, self._is_first = 0, True
        self._has_hooks = hooks and not model.is_builtin
        self._changes_losses = self._has_hooks and any(map(model.overrides, ("custom_loss", "metrics", "augmented")))
        self._hook_runs_plain = self._changes_losses and not is_declared_traceable(model)
        self._is_traceable = (is_ours(algorithm) or is_declared_traceable(algorithm)) and model.has_traceable_networks
        self._has_builtin_networks = model.has_builtin_networks
        self._parts = [model, *(inner for part in model.networks for inner in part.modules())]
        learned = [parameter for parameter in algorithm.parameters() if parameter.requires_grad]
        self._others = {
            name: [*excluding(learned, optimizers[name].parameters)] for name in algorithm.parameter_groups()
        }
        self._draws: list[tuple[Reader, int]] | None = None
        self._precision = BFloat16Products() if algorithm.config.bfloat16 else None

    def accelerate(self, compile: bool) -> None:
        algorithm, model = self.algorithm, self.algorithm.model
        # cuDNN's recurrent kernels have not been tried in a trace, and Inductor has none for an LSTM.
        if self._is_traceable and not (model.is_recurrent and model.device.type != "cpu"):
            promised = not is_ours(algorithm) or model.has_declared_networks or is_declared_traceable(model)
            self.accelerator = Accelerator(algorithm, compile and not model.is_recurrent, promised=promised)

    @property
    def waits_for_a_promise(self) -> bool:
        return self._hook_runs_plain or not self._is_traceable

    def wanted(self, frozen: Resting) -> set[str]:
        """A user's hook is promised every loss at every update."""
        return self._others.keys() - (() if self._has_hooks else frozen)

    def __call__(self, inputs: Tree, frozen: Resting) -> dict[str, Any]:
        """Gradients, metrics and any `td_errors`. In a long run, only some updates are measured."""
        if self.accelerator is None:
            return self.compute(inputs, frozen, measured=True)
        self.calls += 1
        # Of any `delay` updates in a row, one moves the actor.
        delay = 1 if frozen else getattr(self.algorithm.config, "policy_delay", 1)
        measured = self.calls <= CALLS_BEFORE_TRACING or self.calls % _MEASURE_EVERY < delay
        if self._hook_runs_plain:  # its first call is checked for what it reaches, which takes the real graph
            return self.compute(inputs, frozen, measured, defers=self.calls > 1 and not is_watched(self._parts))
        if self._changes_losses and self._draws is None:
            return self._counting_draws(inputs, frozen, measured)
        draws = self._draws or []

        def traced(everything: Tree) -> dict[str, Any]:
            for (reader, _), batches in zip(draws, everything[1:]):
                reader.drawn_ahead = list(batches)
            return self.compute(everything[0], frozen, measured)

        drawn = [tuple(reader.draw(reader.rows_per_batch) for _ in range(count)) for reader, count in draws]
        return self.accelerator(traced, (inputs, *drawn), (frozen, measured))

    def _counting_draws(self, inputs: Tree, frozen: Resting, measured: bool) -> dict[str, Any]:
        """A hook's readers cannot draw inside a trace. The first step shows how many batches to draw for them."""

        def readers() -> list[Reader]:
            return [*dict.fromkeys(readers_of(dict(self.algorithm.model.named_modules())).values())]

        before = {reader: reader.batches for reader in readers()}
        result = self.compute(inputs, frozen, measured)
        self._draws = [(x, x.batches - before.get(x, 0)) for x in readers()]
        return result

    def compute(self, inputs: Tree, frozen: Resting, measured: bool, defers: bool = False) -> dict[str, Any]:
        algorithm = self.algorithm
        batch, demos = algorithm.augmented(inputs[0]), algorithm.model.augmented(inputs[1])
        with self._training():
            own_losses = self._deferred_losses if defers else self._own_losses
            own, metrics, td_errors = own_losses((batch, demos), frozen, measured)
            losses, of_hook = self._hooked(own, batch) if self._has_hooks else (own, {})
        if self._is_first and self._precision and not self._precision.has_acted:
            warn("The option 'bfloat16' has no effect, because no layer is 32 wide.")
        self._is_first = False
        if (scale := self._scale(batch, demos)) is not None:
            losses = losses | {name: losses[name] * scale for name in own}
        if measured or self._hook_runs_plain:
            metrics |= {name: x.detach() if isinstance(x, Tensor) else x for name, x in of_hook.items()}
        if self.accelerator and self.accelerator.promised and not self._hook_runs_plain:  # a trace gives only tensors
            metrics = {name: torch.as_tensor(x) if isinstance(x, int | float) else x for name, x in metrics.items()}
        result = {"gradients": self._gradients(losses, frozen), "metrics": metrics}
        return result | ({} if td_errors is None else {"td_errors": td_errors})

    def _scale(self, batch: Batch, demos: Batch) -> Tensor | float | None:
        """Terms are added to means over steps, so that their weights mean the same in every algorithm."""
        return self.algorithm.loss_scale(batch) if demos or self._has_hooks else None

    def _training(self) -> contextlib.AbstractContextManager[None]:
        """Our own networks are the same in both modes, so they are not switched at every update."""
        if self.accelerator is None or self.accelerator.promised or not self._has_builtin_networks:
            return training_mode(self.algorithm)
        return training_mode_of_additions(self.algorithm.model) if self._has_hooks else contextlib.nullcontext()

    def _gradients(self, losses: Losses, frozen: Resting) -> dict[str, Tensor]:
        moving = {name: loss for name, loss in losses.items() if name not in frozen and loss.requires_grad}
        return {name: self.optimizers[name].gradient(loss) for name, loss in moving.items()}

    def _own_losses(self, inputs: Tree, frozen: Resting, measured: bool) -> Objective:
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
        kept = metrics.keys() if measured else metrics.keys() & algorithm.steering_metrics
        metrics = {name: x.detach() if isinstance(x, Tensor) else x for name, x in metrics.items() if name in kept}
        return Objective(losses, metrics, td_errors)

    def _deferred_losses(self, inputs: Tree, frozen: Resting, measured: bool) -> Objective:
        """The same from a trace, which also takes their gradients."""
        assert self.accelerator
        rewound = rewinding_randomness(self.algorithm.model.device)

        def differentiated(inputs: Tree) -> Tree:
            losses, metrics, td_errors = self._own_losses(inputs, frozen, measured)
            values = {name: loss.detach() for name, loss in losses.items()}
            return values, self._gradients(losses, frozen), metrics, () if td_errors is None else (td_errors,)

        def recomputed(name: str) -> Tensor:
            with rewound(), self._training():
                return self._own_losses(inputs, frozen, measured).losses[name]

        losses, gradients, metrics, td_errors = self.accelerator(differentiated, inputs, (frozen, measured))
        for name in [name for name in losses if name in gradients or name in frozen]:
            own, others = self.optimizers[name].parameters, self._others[name]
            losses[name] = deferred(losses[name], gradients.get(name), own, others, functools.partial(recomputed, name))
        return Objective(losses, metrics, *td_errors)

    def _hooked(self, own: Losses, batch: Batch) -> tuple[Losses, dict[str, Any]]:
        model = self.algorithm.model
        with self._precision or contextlib.nullcontext():
            losses = model.custom_loss(dict(own), batch)
        hook_checks.check_form(losses, own.keys(), self.optimizers)
        if self._is_first and self.calls <= 1:
            hook_checks.check_reach(self.algorithm, own, losses, self.optimizers)
        metrics = {f"model/{name}": value for name, value in model.metrics().items()}
        return dict(losses), metrics | {f"loss/{name}": loss for name, loss in losses.items()}


def readers_of(owners: Mapping[str, object]) -> dict[str, Reader]:
    """Those that are kept as attributes, by their owner's name and their own."""
    attributes = {f"{path}.{name}": value for path, owner in owners.items() for name, value in vars(owner).items()}
    return {name: value for name, value in attributes.items() if isinstance(value, Reader)}
