"""The step replayed from a trace: all of it, or all but a user's hook that has to run as written."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import torch

from offline_rl.algorithms.base import Algorithm, Objective, excluding
from offline_rl.core.batch import Tree
from offline_rl.learning.deferred import deferred, rewinding_randomness
from offline_rl.learning.step import Frozen, Step, training_mode_of_additions
from offline_rl.readers.reader import Reader
from offline_rl.tracing.acceleration import CALLS_BEFORE_TRACING, Accelerator
from offline_rl.tracing.traceability import Traceability, is_declared_traceable, is_ours, is_watched

_MEASURE_EVERY = 7  # metrics cost a quarter of a small update


def fastest_step(algorithm: Algorithm, hooks: bool) -> type[Step]:
    """The kind of step that users' code allows."""
    model = algorithm.model
    is_allowed = getattr(algorithm, "is_traced", True) and (is_ours(algorithm) or is_declared_traceable(algorithm))
    if not is_allowed or model.traceability is Traceability.NONE:
        return Step
    changes_losses = hooks and any(map(model.overrides, ("custom_loss", "metrics", "augmented")))
    return DeferredStep if changes_losses and not is_declared_traceable(model) else TracedStep


class FastStep(Step):
    def __init__(self, *arguments: Any, compile: bool) -> None:
        super().__init__(*arguments)
        model, networks = self.algorithm.model, self.algorithm.model.traceability
        declared = not is_ours(self.algorithm) or is_declared_traceable(model) or networks is Traceability.DECLARED
        self.accelerator = Accelerator(self.algorithm, compile, declared=declared)
        self._is_all_ours = networks is Traceability.BUILT_IN and not declared
        self._policy_delay = getattr(self.algorithm.config, "policy_delay", 1)

    def _is_measured(self, frozen: Frozen) -> bool:
        """In a long run, only some updates are. Of any `delay` in a row, one moves the actor."""
        delay = 1 if frozen else self._policy_delay
        return self.calls <= CALLS_BEFORE_TRACING or self.calls % _MEASURE_EVERY < delay

    def _training(self) -> contextlib.AbstractContextManager[None]:
        """Our own networks are the same in both modes, so they are not switched at every update."""
        if not self._is_all_ours:
            return super()._training()
        return training_mode_of_additions(self.algorithm.model) if self._has_hooks else contextlib.nullcontext()


class TracedStep(FastStep):
    """A hook's readers cannot draw inside a trace. The first step shows how many batches to draw for them."""

    _hook_readers: list[Reader] | None = None

    def _run(self, inputs: Tree, frozen: Frozen) -> dict[str, Any]:
        measured = self._is_measured(frozen)
        if self._hook_readers is None and self._has_hooks:
            self._hook_readers = self._readers()
            if self.draws is None or len(self.draws) != len(self._hook_readers):  # a resumed run knows them
                before = {reader: reader.batches for reader in self._hook_readers}
                result, self._hook_readers = self.compute(inputs, frozen, measured), self._readers()
                self.draws = [reader.batches - before.get(reader, 0) for reader in self._hook_readers]
                return result
        draws = [*zip(self._hook_readers or (), self.draws or ())]

        def traced(everything: Tree) -> dict[str, Any]:
            for (reader, _), batches in zip(draws, everything[1:]):
                reader.drawn_ahead = list(batches)
            return self.compute(everything[0], frozen, measured)

        drawn = [tuple(reader.draw(reader.rows_per_batch) for _ in range(count)) for reader, count in draws]
        return self.accelerator(traced, (inputs, *drawn), (frozen, measured))

    def compute(self, inputs: Tree, frozen: Frozen, measured: bool) -> dict[str, Any]:
        """A trace gives only tensors."""
        result = super().compute(inputs, frozen, measured)
        numbers = {name: x for name, x in result["metrics"].items() if isinstance(x, int | float)}
        result["metrics"].update({name: torch.as_tensor(x) for name, x in numbers.items()})
        return result

    def _readers(self) -> list[Reader]:
        return [*dict.fromkeys(readers_of(dict(self.algorithm.model.named_modules())).values())]


class DeferredStep(FastStep):
    """The algorithm's losses and their gradients come from a trace, and the hook gets them as `deferred` ones."""

    def __init__(self, *arguments: Any, compile: bool) -> None:
        super().__init__(*arguments, compile=compile)
        model, learned = self.algorithm.model, [x for x in self.algorithm.parameters() if x.requires_grad]
        self._parts = [model, *(inner for part in model.networks for inner in part.modules())]
        self._others = {name: excluding(learned, self.optimizers[name].parameters) for name in self.groups}

    def _own_losses(self, inputs: Tree, frozen: Frozen, measured: bool) -> Objective:
        measured = self._is_measured(frozen)  # the hook's own metrics are kept from every update
        plain = functools.partial(super()._own_losses, frozen=frozen, measured=measured)
        if self.calls == 1 or is_watched(self._parts):  # checking what the hook reaches takes the real graph
            return plain(inputs)
        rewound = rewinding_randomness(self.algorithm.model.device)

        def differentiated(inputs: Tree) -> Tree:
            losses, metrics, td_errors = plain(inputs)
            values = {name: loss.detach() for name, loss in losses.items()}
            return values, self._gradients(losses, frozen), metrics, () if td_errors is None else (td_errors,)

        def recomputed(name: str) -> torch.Tensor:
            with rewound(), self._training():
                return plain(inputs).losses[name]

        losses, gradients, metrics, td_errors = self.accelerator(differentiated, inputs, (frozen, measured))
        for name in [name for name in losses if name in gradients or name in frozen]:
            own, others = self.optimizers[name].parameters, self._others[name]
            losses[name] = deferred(losses[name], gradients.get(name), own, others, functools.partial(recomputed, name))
        return Objective(losses, metrics, *td_errors)


def readers_of(owners: Mapping[str, object]) -> dict[str, Reader]:
    """Those that are kept as attributes, by their owner's name and their own."""
    attributes = {f"{path}.{name}": value for path, owner in owners.items() for name, value in vars(owner).items()}
    return {name: value for name, value in attributes.items() if isinstance(value, Reader)}
