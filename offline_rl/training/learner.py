"""The update step, the same for every algorithm: losses, the custom-loss hook, gradients, optimizers."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from offline_rl.algorithms.base import Algorithm, Objective
from offline_rl.algorithms.config import ImitationConfig, OnlineConfig
from offline_rl.batch import Batch
from offline_rl.data.demos import Demos
from offline_rl.errors import OfflineRLError
from offline_rl.models.imitation import ImitationModel
from offline_rl.models.model import Losses, Model
from offline_rl.schedules import value_at
from offline_rl.training.optimizers import CustomOptimizer, FlatAdam, Optimizer


class Learner:
    """With `demos`, an online algorithm's model is wrapped in the built-in imitation loss."""

    def __init__(self, algorithm: Algorithm, total_steps: int, demos: Demos | None = None, seed: int = 0) -> None:
        self.algorithm, self.total_steps = algorithm, total_steps
        self.steps = self.updates = 0
        model, config = algorithm.model, algorithm.config
        self.adams = {name: FlatAdam(group) for name, group in algorithm.parameter_groups().items()}
        custom = {name: CustomOptimizer(optimizer) for name, optimizer in model.custom_optimizers().items()}
        if taken := sorted(custom.keys() & {"policy", "value"}):
            raise OfflineRLError(f"custom_optimizers cannot use the name '{taken[0]}'. Choose another.")
        self.optimizers: dict[str, Optimizer] = {**self.adams, **custom}
        self.hook: Model | ImitationModel = model
        self.imitation: ImitationConfig | None = None
        if demos is not None and isinstance(config, OnlineConfig):
            self.imitation = config.imitation
            fixed_spread = config.imitation.exploration_std > 0
            self.hook = ImitationModel(
                model, demos, batch_size=config.imitation.batch_size, fixed_spread=fixed_spread, seed=seed
            )
        # Only users' modules can behave differently in training, and switching modes is not free.
        self.is_custom = bool(model.config.custom_model) or type(model) is not Model
        self.advance(0)

    def advance(self, steps: int) -> dict[str, float]:
        """Move every schedule to a step count, and give the scheduled values for the log."""
        self.steps = steps
        rates = self.algorithm.learning_rates(steps, self.total_steps)
        for name, adam in self.adams.items():
            adam.lr.fill_(rates[name])
        scheduled = {"cur_lr": rates["policy"], **self.algorithm.advance(steps)}
        if self.imitation and isinstance(self.hook, ImitationModel):
            scheduled["imitation_weight"] = value_at(self.imitation.weight, steps)
            self.hook.set_weight(scheduled["imitation_weight"])
        return scheduled

    def update(self, batch: Batch) -> Objective:
        gradients, objective = self.gradients(batch)
        objective.metrics.update(self.apply(gradients))
        return objective

    def gradients(self, batch: Batch) -> tuple[dict[str, Tensor], Objective]:
        """Each optimizer's gradient, all at the same parameters, with the losses and metrics behind them."""
        resting = self.algorithm.resting_groups(self.steps, self.updates)
        if self.is_custom:
            self.algorithm.train()
        try:
            # A user's hook is promised every loss at every update.
            objective = self.algorithm.losses(batch, self.adams.keys() - (() if self.is_custom else resting))
            losses = self._custom_loss(objective.losses, batch)
        finally:
            if self.is_custom:
                self.algorithm.eval()
        gradients = {
            name: self.optimizers[name].gradient(loss)
            for name, loss in losses.items()
            if name not in resting and loss.requires_grad
        }
        metrics = objective.metrics | {f"model/{name}": value for name, value in self.hook.metrics().items()}
        if self.is_custom:
            metrics |= {f"loss/{name}": loss for name, loss in losses.items()}
        detached = {name: value.detach() if isinstance(value, Tensor) else value for name, value in metrics.items()}
        return gradients, Objective({}, detached, objective.td_errors)

    def apply(self, gradients: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Step the optimizers, and give the gradients' norms."""
        norms = {
            "grad_gnorm" if name == "policy" else f"{name}_grad_gnorm": self.optimizers[name].step(gradient)
            for name, gradient in gradients.items()
        }
        self.algorithm.after_update(self.updates)
        self.updates += 1
        return norms

    def _custom_loss(self, losses: Losses, batch: Batch) -> Losses:
        # The hook always sees means over steps, so that a term's weight means the same in every algorithm.
        scale = self.algorithm.loss_scale(batch)
        means = {name: loss if scale is None else loss / scale for name, loss in losses.items()}
        changed = self.hook.custom_loss(means, batch)
        if self.is_custom:
            self._check(changed, losses.keys())
        return changed if scale is None else {**changed, **{name: changed[name] * scale for name in losses}}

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

    def state_dict(self) -> dict[str, Any]:
        optimizers = {name: optimizer.state_dict() for name, optimizer in self.optimizers.items()}
        return {"networks": self.algorithm.state_dict(), "optimizers": optimizers, "updates": self.updates}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.algorithm.load_state_dict(state["networks"])
        for name, optimizer in self.optimizers.items():
            optimizer.load_state_dict(state["optimizers"][name])
        self.updates = state["updates"]
