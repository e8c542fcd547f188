"""A `Model` as a policy inside the process, with gradients."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from offline_rl.core.batch import Batch
from offline_rl.models.model import Model
from offline_rl.models.recurrent import History, State
from offline_rl.world.networks import minimize, spread
from offline_rl.world.process import Act, Process
from offline_rl.world.transitions import structured


class Rehearsal:
    """Starts the model at any logged step, with the history that it would have had there."""

    def __init__(self, model: Model, process: Process) -> None:
        self.model, self.process, self.data = model, process, process.data

    def clone(self, updates: int) -> None:
        """Fit the model to the logged actions."""
        data, steps = self.data, self.data.steps()
        if isinstance(memory := self.model.actor.memory, History) and data.goes_on.any():
            some = data.steps(data.goes_on, most=20_000)
            memory.change_scale.copy_(1 / spread(self._encoded(data.new_obs[some]) - self._encoded(data.obs[some])))

        def loss(rows: Tensor) -> Tensor:
            actions, _ = self._step(data.obs[steps[rows]], self._state_at(steps[rows]))
            return self.process.actions.loss(actions, data.actions[steps[rows]])

        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        minimize(loss, trained, data.draw(steps, min(updates, len(steps) // 4 + 50), 256), 3e-3)

    def acting_from(self, starts: Tensor) -> Act:
        state = self._state_at(starts.flatten())

        def act(obs: Tensor, _: Tensor) -> Tensor:
            nonlocal state
            actions, state = self._step(obs.flatten(0, 1), state)
            if self.data.has_choices:  # the likeliest choice is taken, and the gradient reaches the probabilities
                actions = functional.one_hot(actions.argmax(1), actions.shape[1]) + actions - actions.detach()
            return actions.unflatten(0, starts.shape)

        return act

    def _step(self, obs: Tensor, state: State) -> tuple[Tensor, State]:
        """Actions, or the chance of each choice."""
        distribution: Any
        distribution, _, state, _ = self.model(Batch(obs=structured(self.model.observation_space, obs)), state)
        actions = distribution.log_probs.exp() if self.data.has_choices else distribution.mode()
        return actions.reshape(len(obs), -1), state

    @torch.no_grad()
    def _state_at(self, steps: Tensor) -> State:
        if (length := self.model.config.history) == 1:
            return ()
        past = self._encoded(self.data.obs[self.data.earlier(steps, length)[:, 1:].flip(1).flatten()])
        return past.unflatten(0, (len(steps), -1)), past.new_ones(len(steps), 1)

    @torch.no_grad()
    def _encoded(self, obs: Tensor) -> Tensor:
        return self.model.actor.encoder(self.model.preprocess(structured(self.model.observation_space, obs)))
