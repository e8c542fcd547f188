"""The update step, the same for every algorithm: losses, the custom-loss hook, gradients, optimizers."""

import contextlib
import functools
import logging
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from offline_rl.algorithms.base import Algorithm, Objective, excluding
from offline_rl.core.batch import Batch, Tree
from offline_rl.core.errors import OfflineRLError, warn
from offline_rl.core.schedules import value_at
from offline_rl.data.demos import Demos
from offline_rl.learning import hook_checks
from offline_rl.learning.deferred import deferred, rewinding_randomness
from offline_rl.learning.optimizers import CustomOptimizer, FlatAdam, Optimizer
from offline_rl.learning.precision import BFloat16Products
from offline_rl.learning.team import ALONE, Team
from offline_rl.models.imitation import imitation_loss, with_imitation
from offline_rl.models.model import Losses
from offline_rl.models.modes import training_mode, training_mode_of_additions
from offline_rl.readers.reader import Reader
from offline_rl.tracing.acceleration import CALLS_BEFORE_TRACING, Accelerator
from offline_rl.tracing.promises import is_ours, is_promised, is_watched

log = logging.getLogger(__name__)

Resting = tuple[str, ...]

_LONG_RUN = 5000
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

        self._changes_losses = self.has_hooks and any(map(model.overrides, ("custom_loss", "metrics", "augmented")))
        self._hook_runs_plain = self._changes_losses and not is_promised(model)
        self._parts = [model, *(inner for part in model.networks for inner in part.modules())]
        self._has_builtin_networks = model.has_builtin_networks
        learned = [parameter for parameter in algorithm.parameters() if parameter.requires_grad]
        self._others = {name: list(excluding(learned, adam.parameters)) for name, adam in self.adams.items()}
        self._draws: list[tuple[Reader, int]] | None = None
        self.accelerator = self._make_accelerator(compile)
        self._precision = BFloat16Products() if algorithm.config.bfloat16 else None
        self._is_first_step = True
        self.advance(0)

    def _make_accelerator(self, compile: bool) -> Accelerator | None:
        algorithm, model = self.algorithm, self.algorithm.model
        is_traceable = (is_ours(algorithm) or is_promised(algorithm)) and model.has_traceable_networks
        self._could_be_promised = self._hook_runs_plain or not is_traceable
        # cuDNN's recurrent kernels have not been tried in a trace, and Inductor has none for an LSTM.
        if is_traceable and self.team.size == 1 and not (model.is_recurrent and model.device.type != "cpu"):
            promised = not is_ours(algorithm) or model.has_promised_networks or is_promised(model)
            if compile and model.is_recurrent:
                warn("--compile has no effect with memory.")
            return Accelerator(algorithm, compile and not model.is_recurrent, promised=promised)
        if compile:
            warn("--compile has no effect under torchrun, with memory, or on networks that are not `traceable`.")
        return None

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
            if self._hook_runs_plain:  # its first call is checked for what it reaches, which takes the real graph
                defers = self._calls > 1 and not is_watched(self._parts)
                result = self._step((batch, demos), resting, measured, defers)
            else:
                result = self._traced_step(self.accelerator, (batch, demos), resting, measured)
        if self.updates == _LONG_RUN and self._could_be_promised and self.team.size == 1:
            log.info(
                "If your code keeps no Python state and does not branch on values, `traceable = True` speeds it up."
            )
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

    def _traced_step(self, accelerator: Accelerator, inputs: Tree, resting: Resting, measured: bool) -> dict[str, Any]:
        """A hook's readers cannot draw inside a trace. The first step shows how many batches to draw for them."""
        if self._changes_losses and self._draws is None:
            before = {reader: reader.batches for reader in self._readers().values()}
            result = self._step(inputs, resting, measured)
            self._draws = [(reader, reader.batches - before.get(reader, 0)) for reader in self._readers().values()]
            return result
        draws = self._draws or []

        def step(everything: Tree) -> dict[str, Any]:
            for (reader, _), batches in zip(draws, everything[1:]):
                reader.drawn_ahead = list(batches)
            return self._step(everything[0], resting, measured)

        drawn = [tuple(reader.draw(reader.rows_per_batch) for _ in range(count)) for reader, count in draws]
        return accelerator(step, (inputs, *drawn), (resting, measured))

    def _step(self, inputs: Tree, resting: Resting, measured: bool, defers: bool = False) -> dict[str, Any]:
        algorithm = self.algorithm
        batch, demos = algorithm.augmented(inputs[0]), algorithm.model.augmented(inputs[1])
        # Terms are added to means over steps, so that their weights mean the same in every algorithm.
        scale = algorithm.loss_scale(batch) if demos or self.has_hooks else None
        with self._training():
            own_losses = self._deferred_losses if defers else self._own_losses
            own, metrics, td_errors = own_losses((batch, demos), resting, measured)
            with self._precision or contextlib.nullcontext():
                losses, of_hook = self._hooked(own, batch) if self.has_hooks else (own, {})
        if self._is_first_step and self._precision and not self._precision.has_acted:
            warn("The option 'bfloat16' has no effect, because no layer is 32 wide.")
        self._is_first_step = False
        if scale is not None:
            losses = losses | {name: losses[name] * scale for name in own}
        result = {"gradients": self._gradients(losses, resting), "metrics": metrics}
        if measured or self._hook_runs_plain:
            metrics |= {name: x.detach() if isinstance(x, Tensor) else x for name, x in of_hook.items()}
        if self.accelerator and self.accelerator.promised:  # a trace gives only tensors
            result["metrics"] = {name: torch.as_tensor(x) for name, x in metrics.items()}
        return result | ({} if td_errors is None else {"td_errors": td_errors})

    def _training(self) -> contextlib.AbstractContextManager[None]:
        """Our own networks are the same in both modes, and switching them all takes a tenth of a small update."""
        if self.accelerator is None or self.accelerator.promised or not self._has_builtin_networks:
            return training_mode(self.algorithm)
        return training_mode_of_additions(self.algorithm.model) if self.has_hooks else contextlib.nullcontext()

    def _gradients(self, losses: Losses, resting: Resting) -> dict[str, Tensor]:
        moving = {name: loss for name, loss in losses.items() if name not in resting and loss.requires_grad}
        return {name: self.optimizers[name].gradient(loss) for name, loss in moving.items()}

    def _own_losses(self, inputs: Tree, resting: Resting, measured: bool) -> Objective:
        """The algorithm's, with the imitation term."""
        algorithm, (batch, demos) = self.algorithm, inputs
        with self._precision or contextlib.nullcontext():
            losses, metrics, td_errors = algorithm.losses(batch, self._wanted(resting))
            if (demos or self.has_hooks) and (scale := algorithm.loss_scale(batch)) is not None:
                losses = {name: loss / scale for name, loss in losses.items()}
            if demos and self.imitation:
                term = imitation_loss(algorithm.model, demos, self.imitation.fixed_spread)
                losses, more = with_imitation(losses, term, self._imitation_weight)
                metrics = metrics | {f"model/{name}": value for name, value in more.items()}
        kept = metrics.keys() if measured else metrics.keys() & algorithm.steering_metrics
        metrics = {name: x.detach() if isinstance(x, Tensor) else x for name, x in metrics.items() if name in kept}
        return Objective(losses, metrics, td_errors)

    def _deferred_losses(self, inputs: Tree, resting: Resting, measured: bool) -> Objective:
        """The same from a trace, which also takes their gradients."""
        assert self.accelerator
        rewind = rewinding_randomness(self.algorithm.model.device)

        def differentiated(inputs: Tree) -> Tree:
            losses, metrics, td_errors = self._own_losses(inputs, resting, measured)
            values = {name: loss.detach() for name, loss in losses.items()}
            return values, self._gradients(losses, resting), metrics, () if td_errors is None else (td_errors,)

        def recomputed(name: str) -> Tensor:
            with rewind(), self._training():
                return self._own_losses(inputs, resting, measured).losses[name]

        losses, gradients, metrics, td_errors = self.accelerator(differentiated, inputs, (resting, measured))
        for name in [name for name in losses if name in gradients or name in resting]:
            own, others = self.adams[name].parameters, self._others[name]
            losses[name] = deferred(losses[name], gradients.get(name), own, others, functools.partial(recomputed, name))
        return Objective(losses, metrics, *td_errors)

    def _hooked(self, own: Losses, batch: Batch) -> tuple[Losses, dict[str, Any]]:
        model = self.algorithm.model
        losses = model.custom_loss(dict(own), batch)
        hook_checks.check_form(losses, own.keys(), self.optimizers)
        if self._is_first_step and self._calls <= 1:
            hook_checks.check_reach(self.algorithm, own, losses, self.optimizers)
        metrics = {f"model/{name}": value for name, value in model.metrics().items()}
        return dict(losses), metrics | {f"loss/{name}": loss for name, loss in losses.items()}

    def state_dict(self) -> dict[str, Any]:
        state = {"networks": self.algorithm.state_dict(), "updates": self.updates, "calls": self._calls}
        state["optimizers"] = {name: optimizer.state_dict() for name, optimizer in self.optimizers.items()}
        state["readers"] = {name: reader.state_dict() for name, reader in self._readers(with_own=True).items()}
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
        if self.accelerator and not self.accelerator.promised:  # a promise is checked anew
            self.accelerator.calls.update(state["accelerator"])

    def _readers(self, with_own: bool = False) -> dict[str, Reader]:
        return {
            f"{path}.{name}": reader
            for path, owner in self._owners_of_readers().items()
            for name, reader in vars(owner).items()
            if isinstance(reader, Reader) and (with_own or owner is not self)
        }

    def _owners_of_readers(self) -> dict[str, Any]:
        """This learner, for the imitation term, and the parts of a user's model, which may keep them as attributes."""
        own = {"": self} if self.imitation else {}
        return own | dict(self.algorithm.model.named_modules(prefix="model" if own else ""))
