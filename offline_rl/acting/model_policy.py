"""Acting with a model."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from offline_rl.acting.chunk_actor import ChunkActor
from offline_rl.acting.inputs import Inputs, Ranges
from offline_rl.acting.numpy_actor import NumpyActor
from offline_rl.acting.policy import Agent, Decision
from offline_rl.core.batch import Batch, Tree
from offline_rl.models.model import Model
from offline_rl.models.recurrent import State
from offline_rl.readers.tensors import to_numpy, to_tensors
from offline_rl.tracing.acceleration import Accelerator
from offline_rl.tracing.traceability import Traceability


class ModelPolicy:
    """Samples from a model's distribution when exploring, and takes its mode otherwise.

    Where NumPy cannot stand in for the networks, they are traced after `patience` calls.
    """

    def __init__(self, model: Model, seed: int = 0, patience: int | None = None) -> None:
        self.model = model
        self.rng = np.random.default_rng(seed)
        self._numpy_actor = NumpyActor(model) if NumpyActor.supports(model) else None
        self._accelerator = None
        if (kind := model.traceability) is not Traceability.NONE and model.device.type == "cpu":
            self._accelerator = Accelerator(model, declared=kind is Traceability.DECLARED, patience=patience)
        self._chunk_actor = ChunkActor(model) if model.config.chunks.length else None

    def initial_state(self) -> Sequence[np.ndarray]:
        return to_numpy((self._chunk_actor or self.model).initial_state())

    def compute_actions(self, batch: Batch, state: Sequence[np.ndarray], explore: bool) -> Decision:
        if self._numpy_actor:
            return self._numpy_actor(batch["obs"], self.rng if explore else None), (), {}
        plans = bool(self._chunk_actor and self._chunk_actor.is_due(state[0]).any())
        step = functools.partial(self._step, explore=explore, plans=plans)
        with torch.no_grad():
            inputs = to_tensors((batch, tuple(state)), self.model.device)
            return to_numpy(self._accelerator(step, inputs, (explore, plans)) if self._accelerator else step(inputs))

    @torch.no_grad()
    def probabilities(self, batch: Batch, state: Sequence[np.ndarray]) -> np.ndarray:
        """`[rows, n]`, for Discrete actions."""
        distribution: Any = self.model(*to_tensors((batch, tuple(state)), self.model.device)).distribution
        return to_numpy(distribution.log_probs.double().softmax(-1))

    def _step(self, inputs: tuple[Batch, State], explore: bool, plans: bool) -> tuple[Tree, State, Mapping[str, Any]]:
        batch, state = inputs
        if self._chunk_actor:
            return self._chunk_actor(batch["obs"], state, explore, plans)
        if state:
            distribution, _, state, _ = self.model(batch, state)
        else:
            distribution = self.model.distribution(batch)
        return distribution.sample() if explore else distribution.mode(), tuple(state), {}

    def get_weights(self) -> dict[str, np.ndarray]:
        return {name: to_numpy(tensor).copy() for name, tensor in self.model.state_dict().items()}

    def set_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        self.model.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})

    def agent(self, ranges: Ranges | None = None) -> Agent:
        model = self.model
        inputs = Inputs(model.observation_space, model.data_names, ranges)
        return Agent(self, model.observation_space, model.action_space, model.config.lstm_use_prev_reward, inputs)
