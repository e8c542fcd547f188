"""The update step, the same for every algorithm: losses, the custom-loss hook, gradients, optimizers."""

import contextlib
import functools
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from offline_rl.algorithms.base import Algorithm
from offline_rl.core.batch import Batch
from offline_rl.core.errors import OfflineRLError, warn
from offline_rl.core.schedules import value_at
from offline_rl.data.demos import Demos
from offline_rl.learning import hook_checks
from offline_rl.learning.acceleration import CALLS_BEFORE_TRACING, Accelerator
from offline_rl.learning.optimizers import CustomOptimizer, FlatAdam, Optimizer
from offline_rl.learning.precision import BFloat16Products
from offline_rl.learning.team import ALONE, Team
from offline_rl.models.imitation import imitation_loss, with_imitation
from offline_rl.models.model import Losses
from offline_rl.models.modes import training_mode
from offline_rl.readers.reader import Reader

_MEASURE_EVERY = 7  # metrics cost a quarter of a small update; a prime meets every phase of a delayed actor


class Update(NamedTuple):
    gradients: dict[str, Tensor]
    metrics: dict[str, Any]
    td_errors: Tensor | None


class Learner:
    """With `demos`, the algorithm's imitation term, if it has one, joins the policy's loss.

    Without `hooks`, the model's own custom losses are left out. In a `team`, every member is given the same batches,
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
        team: Team = ALONE,
    ) -> None:
        self.algorithm, self.total_steps, self.team = algorithm, total_steps, team
        team.copy_from_leader(algorithm.state_dict().values())
        self.steps = self.updates = self._calls = 0
        model = algorithm.model
        self.adams = {name: FlatAdam(group) for name, group in algorithm.parameter_groups().items()}
        for part in algorithm.modules():
            if isinstance(part, nn.RNNBase):
                part.flatten_parameters()  # cuDNN wants a layout of its own, and otherwise copies at every call
        self.has_hooks = hooks and not model.is_builtin
        custom = {name: CustomOptimizer(x) for name, x in model.custom_optimizers().items()} if hooks else {}
        if taken := sorted(custom.keys() & {"policy", "value"}):
            raise OfflineRLError(f"custom_optimizers cannot use the name '{taken[0]}'. Choose another.")
        self.optimizers: dict[str, Optimizer] = {**self.adams, **custom}

        self.imitation = None if demos is None else algorithm.imitation()
        if self.imitation and demos is not None:
            self.reader = model.make_reader(demos, self.imitation.batch_size, seed)
        self._imitation_weight, self._imitates = torch.zeros((), device=model.device), False

        is_ours = model.is_builtin and type(algorithm).__module__.startswith("offline_rl.")
        self.accelerator = Accelerator(compile) if is_ours and not model.is_recurrent and team.size == 1 else None
        if compile and self.accelerator is None:
            warn("--compile has no effect under torchrun, with memory, or on a model or algorithm of your own.")
        self._precision = BFloat16Products() if algorithm.config.bfloat16 else None
        self._is_first_step = True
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
            self._imitation_weight.fill_(weight)
            self._imitates = weight > 0
        return scheduled

    def update(self, batch: Batch) -> Update:
        update = self.gradients(batch)
        update.metrics.update(self.apply(update.gradients, update.metrics))
        return update

    def gradients(self, batch: Batch) -> Update:
        """Each optimizer's gradient, all at the same parameters. In a long run, only some updates are measured."""
        resting = tuple(sorted(self.algorithm.resting_groups(self.steps, self.updates)))
        demos = self.reader.next() if self._imitates and "policy" in self._wanted(resting) else Batch()
        if self.team.size > 1:
            result = self._step((self.team.share(batch), self.team.share(demos)), resting, measured=True)
            result["gradients"] = {name: self.team.average(x) for name, x in result["gradients"].items()}
            if "td_errors" in result:
                result["td_errors"] = self.team.join(result["td_errors"], batch.count)
        elif self.accelerator is None:
            result = self._step((batch, demos), resting, measured=True)
        else:
            self._calls += 1
            measured = self._calls <= CALLS_BEFORE_TRACING or self._calls % _MEASURE_EVERY == 0
            step = functools.partial(self._step, resting=resting, measured=measured)
            result = self.accelerator(step, (batch, demos), (resting, measured))
        return Update(result["gradients"], result["metrics"], result.get("td_errors"))

    def apply(self, gradients: Mapping[str, Tensor], metrics: Mapping[str, Any] | None = None) -> dict[str, Tensor]:
        """Step the optimizers, and give the gradients' norms."""
        norms = {
            "grad_gnorm" if name == "policy" else f"{name}_grad_gnorm": self.optimizers[name].step(gradient)
            for name, gradient in gradients.items()
        }
        self.algorithm.after_update(self.updates, metrics or {})
        self.updates += 1
        return norms

    def _wanted(self, resting: Collection[str]) -> set[str]:
        """A user's hook is promised every loss at every update."""
        return self.adams.keys() - (() if self.has_hooks else resting)

    def _step(self, inputs: tuple[Batch, Batch], resting: Collection[str], measured: bool) -> dict[str, Any]:
        algorithm = self.algorithm
        batch, demos = algorithm.augmented(inputs[0]), algorithm.model.augmented(inputs[1])
        with contextlib.ExitStack() as modes:
            if self.accelerator is None:  # the networks that are traced are the same in both modes
                modes.enter_context(training_mode(algorithm))
            if self._precision:
                modes.enter_context(self._precision)
            losses, metrics, td_errors = algorithm.losses(batch, self._wanted(resting))
            if demos or self.has_hooks:
                losses, more_metrics = self._with_further_terms(losses, batch, demos)
                metrics |= more_metrics
        if self._is_first_step and self._precision and not self._precision.has_acted:
            warn("The option 'bfloat16' has no effect, because no layer is 32 wide.")
        self._is_first_step = False
        gradients = {
            name: self.optimizers[name].gradient(loss)
            for name, loss in losses.items()
            if name not in resting and loss.requires_grad
        }
        kept = metrics.keys() if measured else metrics.keys() & algorithm.steering_metrics
        metrics = {name: x.detach() if isinstance(x, Tensor) else x for name, x in metrics.items() if name in kept}
        return {"gradients": gradients, "metrics": metrics} | ({} if td_errors is None else {"td_errors": td_errors})

    def _with_further_terms(self, own: Losses, batch: Batch, demos: Batch) -> tuple[Losses, dict[str, Any]]:
        """Terms are added to means over steps, so that their weights mean the same in every algorithm."""
        model, scale = self.algorithm.model, self.algorithm.loss_scale(batch)
        losses = {name: x if scale is None else x / scale for name, x in own.items()}
        metrics: dict[str, Any] = {}
        if demos and self.imitation:
            term = imitation_loss(model, demos, self.imitation.fixed_spread)
            losses, metrics = with_imitation(losses, term, self._imitation_weight)
        if self.has_hooks:
            losses = model.custom_loss(losses, batch)
            hook_checks.check_form(losses, own.keys(), self.optimizers)
            if self._is_first_step:
                hook_checks.check_reach(self.algorithm, own, losses, self.optimizers)
            metrics |= model.metrics()
        metrics = {f"model/{name}": value for name, value in metrics.items()}
        if self.has_hooks:
            metrics |= {f"loss/{name}": loss for name, loss in losses.items()}
        return losses if scale is None else {**losses, **{name: losses[name] * scale for name in own}}, metrics

    def state_dict(self) -> dict[str, Any]:
        state = {"networks": self.algorithm.state_dict(), "updates": self.updates, "calls": self._calls}
        state["optimizers"] = {name: optimizer.state_dict() for name, optimizer in self.optimizers.items()}
        state["readers"] = {
            f"{path}.{name}": reader.state_dict()
            for path, owner in self._owners_of_readers().items()
            for name, reader in vars(owner).items()
            if isinstance(reader, Reader)
        }
        return state | {"accelerator": dict(self.accelerator.calls) if self.accelerator else {}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.algorithm.load_state_dict(state["networks"])
        self.updates, self._calls = state["updates"], state["calls"]
        for name, optimizer in self.optimizers.items():
            optimizer.load_state_dict(state["optimizers"][name])
        for name, position in state["readers"].items():
            path, _, attribute = name.rpartition(".")  # looked up by name, as it may open only on first use
            if reader := getattr(self._owners_of_readers()[path], attribute, None):
                reader.load_state_dict(position)
        if self.accelerator:
            self.accelerator.calls.update(state["accelerator"])

    def _owners_of_readers(self) -> dict[str, Any]:
        """This learner, for the imitation term, and the parts of a user's model, which may keep them as attributes."""
        own = {"": self} if self.imitation else {}
        return own | dict(self.algorithm.model.named_modules(prefix="model" if own else ""))
