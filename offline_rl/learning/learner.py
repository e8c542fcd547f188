"""The update, the same for every algorithm: schedules, a step's gradients, optimizers."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from offline_rl.algorithms.base import Algorithm
from offline_rl.core.batch import Batch
from offline_rl.core.errors import OfflineRLError, warn
from offline_rl.core.schedules import value_at
from offline_rl.data.demos.gathering import Demos
from offline_rl.learning.fast_steps import FastStep, TracedStep, fastest_step, readers_of
from offline_rl.learning.optimizers import CustomOptimizer, FlatAdam, Optimizer
from offline_rl.learning.replicas import ALONE, Replicas
from offline_rl.learning.step import Step

log = logging.getLogger(__name__)

_LONG_RUN = 5000


class Update(NamedTuple):
    gradients: dict[str, Tensor]
    metrics: dict[str, Any]
    td_errors: Tensor | None


class Learner:
    """With `demos`, the algorithm's imitation term, if it has one, joins the policy's loss.

    Without `hooks`, the model's own custom losses are left out. Each of several `replicas` is given the same batches,
    and computes the gradient of its share of their rows.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        total_steps: int,
        demos: Demos | None = None,
        seed: int = 0,
        *,
        hooks: bool = True,
        compile: bool = False,
        replicas: Replicas = ALONE,
    ) -> None:
        self.algorithm, self.total_steps, self.replicas = algorithm, total_steps, replicas
        replicas.copy_from_leader(algorithm.state_dict().values())
        self.steps = self.updates = 0
        model = algorithm.model
        self.adams = {name: FlatAdam(group) for name, group in algorithm.parameter_groups().items()}
        for part in algorithm.modules():
            if isinstance(part, nn.RNNBase):
                part.flatten_parameters()  # cuDNN wants a layout of its own, and otherwise copies at every call
        custom = {name: CustomOptimizer(x) for name, x in model.custom_optimizers().items()} if hooks else {}
        if taken := sorted(custom.keys() & {"policy", "value"}):
            raise OfflineRLError(f"custom_optimizers cannot use the name '{taken[0]}'. Choose another.")
        self.optimizers: dict[str, Optimizer] = {**self.adams, **custom}

        self.imitation = None if demos is None else algorithm.config.imitation_term
        if self.imitation and demos is not None:
            self.reader = model.make_reader(demos, self.imitation.batch_size, seed)
        self._imitates = False
        kind, parts = fastest_step(algorithm, hooks), (algorithm, self.optimizers, self.imitation, hooks)
        self._could_be_faster = kind is not TracedStep and replicas.size == 1
        self.step, self.accelerator = Step(*parts), None
        # cuDNN's recurrent kernels have not been tried in a trace, and Inductor has none for an LSTM.
        if issubclass(kind, FastStep) and replicas.size == 1 and (model.device.type == "cpu" or not model.is_recurrent):
            self.step = kind(*parts, compile=compile and not model.is_recurrent)
            self.accelerator = self.step.accelerator
        if compile and not (self.accelerator and self.accelerator.compile):
            warn("--compile has no effect under torchrun, with memory, or on networks that are not `traceable`.")
        self.advance(0)

    @property
    def compile_seconds(self) -> float:
        return self.accelerator.seconds if self.accelerator else 0.0

    def advance(self, steps: int, rates_at: int | None = None) -> dict[str, float]:
        """Move every schedule to a step count, or the learning rates to another. Gives the values for the log."""
        self.steps = steps
        rates = self.algorithm.learning_rates(steps if rates_at is None else rates_at, self.total_steps)
        for name, adam in self.adams.items():
            adam.lr = rates[name]
        scheduled = {"cur_lr": rates["policy"], **self.algorithm.advance(steps)}
        if self.imitation:
            weight = scheduled["imitation_weight"] = value_at(self.imitation.weight, steps)
            self.step.imitation_weight.fill_(weight)
            self._imitates = weight > 0
        return scheduled

    def update(self, batch: Batch) -> Update:
        update = self.gradients(batch)
        update.metrics.update(self.apply(update.gradients, update.metrics))
        return update

    def gradients(self, batch: Batch) -> Update:
        """Each optimizer's gradient, all at the same parameters."""
        frozen = tuple(sorted(self.algorithm.frozen_groups(self.steps, self.updates)))
        demos = self.reader.next() if self._imitates and "policy" in self.step.wanted(frozen) else Batch()
        result = self.step((self.replicas.share(batch), self.replicas.share(demos)), frozen)
        gradients = {name: self.replicas.average(x) for name, x in result["gradients"].items()}
        td_errors = self.replicas.join(result["td_errors"], batch.count) if "td_errors" in result else None
        if self.updates == _LONG_RUN and self._could_be_faster:
            log.info(
                "If your code keeps no Python state and never branches on values, `traceable = True` speeds it up."
            )
        return Update(gradients, result["metrics"], td_errors)

    def apply(self, gradients: Mapping[str, Tensor], metrics: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Step the optimizers, and give the gradients' norms."""
        norms = {
            "grad_gnorm" if name == "policy" else f"{name}_grad_gnorm": self.optimizers[name].step(gradient)
            for name, gradient in gradients.items()
        }
        self.algorithm.after_update(self.updates, metrics or {})
        self.updates += 1
        return norms

    def state_dict(self) -> dict[str, Any]:
        state = {"networks": self.algorithm.state_dict(), "updates": self.updates, "calls": self.step.calls}
        state["draws"] = self.step.draws
        state["optimizers"] = {name: optimizer.state_dict() for name, optimizer in self.optimizers.items()}
        state["readers"] = {name: reader.state_dict() for name, reader in readers_of(self._owners_of_readers()).items()}
        return state | {"accelerator": dict(self.accelerator.calls) if self.accelerator else {}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.algorithm.load_state_dict(state["networks"])
        self.updates, self.step.calls = state["updates"], state["calls"]
        for name, optimizer in self.optimizers.items():
            optimizer.load_state_dict(state["optimizers"][name])
        for name, position in state["readers"].items():
            path, _, attribute = name.rpartition(".")  # looked up by name, as it may open only on first use
            if reader := getattr(self._owners_of_readers()[path], attribute, None):
                reader.load_state_dict(position)
        self.step.draws = state.get("draws")
        if self.accelerator:
            self.accelerator.calls.update(state["accelerator"])

    def _owners_of_readers(self) -> dict[str, Any]:
        """This learner, for the imitation term, and the parts of a user's model, which may keep them as attributes."""
        own = {"": self} if self.imitation else {}
        return own | dict(self.algorithm.model.named_modules(prefix="model" if own else ""))
