"""The update step, the same for every algorithm: losses, the custom-loss hook, gradients, optimizers."""

import contextlib
import functools
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from offline_rl.algorithms.base import Algorithm
from offline_rl.algorithms.config import ImitationConfig, OnlineConfig
from offline_rl.core.batch import Batch
from offline_rl.core.errors import OfflineRLError, warn
from offline_rl.core.schedules import value_at
from offline_rl.data.demos import Demos
from offline_rl.learning.acceleration import CALLS_BEFORE_TRACING, Accelerator, BFloat16Products
from offline_rl.learning.optimizers import CustomOptimizer, FlatAdam, Optimizer
from offline_rl.learning.team import ALONE, Team
from offline_rl.models.imitation import ImitationModel
from offline_rl.models.model import Losses
from offline_rl.models.modes import training_mode
from offline_rl.readers.reader import Reader

_MEASURE_EVERY = 7  # metrics cost a quarter of a small update; a prime meets every phase of a delayed actor


class Update(NamedTuple):
    gradients: dict[str, Tensor]
    metrics: dict[str, Any]
    td_errors: Tensor | None


class Learner:
    """With `demos`, an online algorithm's model is wrapped in the built-in imitation loss.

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
        self.algorithm, self.total_steps, self.hooks, self.team = algorithm, total_steps, hooks, team
        team.copy_from_leader(algorithm.state_dict().values())
        self.steps = self.updates = self._calls = 0
        model, config = algorithm.model, algorithm.config
        self.adams = {name: FlatAdam(group) for name, group in algorithm.parameter_groups().items()}
        for part in algorithm.modules():
            if isinstance(part, nn.RNNBase):
                part.flatten_parameters()  # cuDNN wants a layout of its own, and otherwise copies at every call
        custom = {name: CustomOptimizer(x) for name, x in model.custom_optimizers().items()} if hooks else {}
        if taken := sorted(custom.keys() & {"policy", "value"}):
            raise OfflineRLError(f"custom_optimizers cannot use the name '{taken[0]}'. Choose another.")
        self.optimizers: dict[str, Optimizer] = {**self.adams, **custom}
        self.imitation: ImitationModel | None = None
        if demos is not None and isinstance(config, OnlineConfig):
            self.imitation = _with_imitation(algorithm, demos, config.imitation, seed)
        # Users' code may keep state or branch on values, so it runs as written.
        self.is_custom = model.is_custom
        as_written = self.is_custom or not type(algorithm).__module__.startswith("offline_rl.")
        self.accelerator = None if as_written or model.is_recurrent or team.size > 1 else Accelerator(compile)
        self._has_checked_reach = False
        if compile and self.accelerator is None:
            warn("--compile has no effect under torchrun, with memory, or on a model or algorithm of your own.")
        self.advance(0)

    @property
    def compile_seconds(self) -> float:
        return self.accelerator.seconds if self.accelerator else 0.0

    def advance(self, steps: int) -> dict[str, float]:
        """Move every schedule to a step count, and give the scheduled values for the log."""
        self.steps = steps
        rates = self.algorithm.learning_rates(steps, self.total_steps)
        for name, adam in self.adams.items():
            adam.lr = rates[name]
        scheduled = {"cur_lr": rates["policy"], **self.algorithm.advance(steps)}
        if self.imitation:
            scheduled["imitation_weight"] = value_at(self.algorithm.config.imitation.weight, steps)
            self.imitation.set_weight(scheduled["imitation_weight"])
        return scheduled

    def update(self, batch: Batch) -> Update:
        update = self.gradients(batch)
        update.metrics.update(self.apply(update.gradients, update.metrics))
        return update

    def gradients(self, batch: Batch) -> Update:
        """Each optimizer's gradient, all at the same parameters. In a long run, only some updates are measured."""
        resting = tuple(sorted(self.algorithm.resting_groups(self.steps, self.updates)))
        imitates = self.imitation is not None and self.imitation.active and (self.is_custom or "policy" not in resting)
        demos = self.imitation.reader.next() if self.imitation and imitates else Batch()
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

    def _step(self, inputs: tuple[Batch, Batch], resting: Collection[str], measured: bool) -> dict[str, Any]:
        (batch, demos), algorithm = inputs, self.algorithm
        with contextlib.ExitStack() as modes:
            if self.accelerator is None:  # the networks that are traced are the same in both modes
                modes.enter_context(training_mode(algorithm))
            if algorithm.config.bfloat16:
                modes.enter_context(BFloat16Products())
            # A user's hook is promised every loss at every update.
            losses, metrics, td_errors = algorithm.losses(
                batch, self.adams.keys() - (() if self.is_custom else resting)
            )
            if self.hooks:
                losses, hook_metrics = self._custom_loss(losses, batch, demos)
                metrics |= hook_metrics
        gradients = {
            name: self.optimizers[name].gradient(loss)
            for name, loss in losses.items()
            if name not in resting and loss.requires_grad
        }
        kept = metrics.keys() if measured else metrics.keys() & algorithm.steering_metrics
        metrics = {name: x.detach() if isinstance(x, Tensor) else x for name, x in metrics.items() if name in kept}
        return {"gradients": gradients, "metrics": metrics} | ({} if td_errors is None else {"td_errors": td_errors})

    def _custom_loss(self, losses: Losses, batch: Batch, demos: Batch) -> tuple[Losses, dict[str, Any]]:
        hook = self.imitation or self.algorithm.model
        if self.imitation:
            self.imitation.drawn = demos or None
        # The hook always sees means over steps, so that a term's weight means the same in every algorithm.
        scale = self.algorithm.loss_scale(batch)
        changed = hook.custom_loss({name: x if scale is None else x / scale for name, x in losses.items()}, batch)
        metrics = {f"model/{name}": value for name, value in hook.metrics().items()}
        if self.is_custom:
            self._check(changed, losses.keys())
            if not self._has_checked_reach:
                self._check_reach(losses, changed)
            metrics |= {f"loss/{name}": loss for name, loss in changed.items()}
        return changed if scale is None else {**changed, **{name: changed[name] * scale for name in losses}}, metrics

    def _check(self, losses: Any, given: Collection[str]) -> None:
        if not isinstance(losses, Mapping) or not set(given) <= losses.keys():
            raise OfflineRLError(f"custom_loss must return a dict that keeps the losses {sorted(given)}.")
        for name, loss in losses.items():
            if name not in self.optimizers:
                raise OfflineRLError(
                    f"custom_loss returned '{name}', which no optimizer minimises. "
                    f"Add it to losses['policy'], or return an optimizer named '{name}' from custom_optimizers."
                )
            if not isinstance(loss, Tensor) or loss.ndim:
                raise OfflineRLError(f"The loss '{name}' from custom_loss must be a scalar tensor. Take its mean.")

    def _check_reach(self, given: Losses, changed: Losses) -> None:
        """Warn of networks that the hook's terms depend on, and that no loss of their own optimizer does."""
        self._has_checked_reach = True
        named = {parameter: name for name, parameter in self.algorithm.named_parameters() if parameter.requires_grad}
        reach = {name: _reached_by(loss, list(named)) for name, loss in changed.items()}
        moved = {p for name, reached in reach.items() for p in self.optimizers[name].parameters if p in reached}
        before = {p for loss in given.values() for p in _reached_by(loss, list(named))}
        if stuck := set().union(*reach.values()) - moved - before:
            owners = [name for name, optimizer in self.optimizers.items() if stuck & set(optimizer.parameters)]
            remedy = f"Add the term to losses['{owners[0]}']" if owners else "Give them one of custom_optimizers"
            layers = ", ".join(sorted({named[parameter].rpartition(".")[0] for parameter in stuck}))
            warn(f"custom_loss depends on {layers}, which no loss trains. {remedy}, or detach them.")

    def state_dict(self) -> dict[str, Any]:
        state = {"networks": self.algorithm.state_dict(), "updates": self.updates, "calls": self._calls}
        state["optimizers"] = {name: optimizer.state_dict() for name, optimizer in self.optimizers.items()}
        state["readers"] = {name: reader.state_dict() for name, reader in self._readers().items()}
        return state | {"accelerator": dict(self.accelerator.calls) if self.accelerator else {}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.algorithm.load_state_dict(state["networks"])
        self.updates, self._calls = state["updates"], state["calls"]
        for name, optimizer in self.optimizers.items():
            optimizer.load_state_dict(state["optimizers"][name])
        for name, position in state["readers"].items():
            path, _, attribute = name.rpartition(".")  # looked up by name, as it may open only on first use
            if reader := getattr((self.imitation or self.algorithm.model).get_submodule(path), attribute, None):
                reader.load_state_dict(position)
        if self.accelerator:
            self.accelerator.calls.update(state["accelerator"])

    def _readers(self) -> dict[str, Reader]:
        """That of the imitation loss, and any that a user's model keeps as an attribute."""
        modules = (self.imitation or self.algorithm.model).named_modules()
        return {
            f"{path}.{name}": x for path, module in modules for name, x in vars(module).items() if isinstance(x, Reader)
        }


def _reached_by(loss: Tensor, parameters: list[nn.Parameter]) -> set[nn.Parameter]:
    gradients = (
        torch.autograd.grad(loss, parameters, retain_graph=True, allow_unused=True) if loss.requires_grad else ()
    )
    return {parameter for parameter, gradient in zip(parameters, gradients) if gradient is not None}


def _with_imitation(algorithm: Algorithm, demos: Demos, config: ImitationConfig, seed: int) -> ImitationModel:
    fixed_spread = config.exploration_std > 0
    return ImitationModel(algorithm.model, demos, batch_size=config.batch_size, fixed_spread=fixed_spread, seed=seed)
