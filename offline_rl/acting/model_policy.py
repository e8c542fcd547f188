"""Acting with a model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from offline_rl.acting.chunk_actor import ChunkActor
from offline_rl.acting.inputs import Inputs, Ranges
from offline_rl.acting.numpy_actor import NumpyActor
from offline_rl.acting.policy import Agent, Decision, Memory
from offline_rl.core import spaces
from offline_rl.core.batch import Batch, Tree, leaves, with_leaves
from offline_rl.core.errors import OfflineRLError
from offline_rl.models.model import Model
from offline_rl.models.preprocessing import Standardize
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
        if actor := self._chunk_actor:
            looks, plans = bool(explore or actor.looks(state[0]).any()), bool(actor.is_due(state[0]).any())
            return self._run(self._chunk_step, batch.select("obs") if looks else Batch(), state, explore, plans)
        return self._run(self._step, batch, state, explore)

    def plan(self, batch: Batch, state: Sequence[np.ndarray]) -> np.ndarray:
        """`[rows, length, ...]`: the chunk that starts at this step."""
        if not self._chunk_actor:
            raise OfflineRLError(
                "This policy takes one step at a time, and has no plan. `train flow` makes one that has."
            )
        return self._run(self._plan, batch.select("obs"), state)

    def without_plan(self, state: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
        """The same episodes, of which the next step plans afresh."""
        return self._chunk_actor.without_plan(state) if self._chunk_actor else tuple(state)

    def warm_up(self) -> None:
        """Take every kind of step on made-up observations, so that none is traced in the middle of an episode.

        Users' code that may keep state is not run. The observations differ, which lets a trace be checked.
        """
        model, actor = self.model, self._chunk_actor
        if model.traceability is Traceability.NONE and model.config.custom_model:
            return
        accelerator = self._numpy_actor.accelerator if self._numpy_actor else self._accelerator
        memory, rng = Memory(self, model.action_space, 1), np.random.default_rng(0)
        with torch.random.fork_rng(devices=[]):
            for _ in range(accelerator.patience + 1 if accelerator else 1):
                batch = Batch(memory.previous, obs=_plausible_obs(model, rng))
                if actor:
                    self.plan(batch, memory.state)
                for _ in range(actor.executed if actor else 1):
                    actions, state, _ = self.compute_actions(batch, memory.state, False)
                    memory.advance(state, spaces.clip(model.action_space, actions), np.zeros(1))

    @torch.no_grad()
    def probabilities(self, batch: Batch, state: Sequence[np.ndarray]) -> np.ndarray:
        """`[rows, n]`, for Discrete actions."""
        distribution: Any = self.model(*to_tensors((batch, tuple(state)), self.model.device)).distribution
        return to_numpy(distribution.log_probs.double().softmax(-1))

    def _run(self, step: Callable[..., Tree], batch: Batch, state: Sequence[np.ndarray], *flags: bool) -> Any:
        with torch.no_grad():
            inputs = to_tensors((batch, tuple(state)), self.model.device)
            if not self._accelerator:
                outputs = step(*inputs, *flags)  # observations that came on the GPU are answered there
                return outputs if "obs" in batch and torch.is_tensor(leaves(batch["obs"])[0]) else to_numpy(outputs)
            variant = step.__name__, flags, *(getattr(x, "dtype", None) for x in leaves(inputs[0]))
            return to_numpy(self._accelerator(lambda inputs: step(*inputs, *flags), inputs, variant))

    def _plan(self, batch: Batch, state: State) -> Tensor:
        assert self._chunk_actor
        return self._chunk_actor.plan(batch["obs"], state)

    def _chunk_step(self, batch: Batch, state: State, explore: bool, plans: bool) -> tuple[Tensor, State, Batch]:
        actor = self._chunk_actor
        assert actor
        if "obs" not in batch:
            return *actor.execute(actor.without_past(state)), Batch()
        state, decided = actor.observe(batch["obs"], state, plans, explore)
        return *actor.execute(state), decided if explore else Batch()

    def _step(self, batch: Batch, state: State, explore: bool) -> tuple[Tree, State, Mapping[str, Any]]:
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


def _plausible_obs(model: Model, rng: np.random.Generator) -> Tree:
    """One row. Vectors lie where the training data did, since any two values far from there are clipped alike."""

    def drawn(leaf: Any, part: nn.Module) -> np.ndarray:
        if isinstance(part, Standardize):
            return to_numpy(part.shift) + rng.standard_normal(leaf.shape) / to_numpy(part.scale)
        return rng.integers(*spaces.bounds(leaf), size=leaf.shape, endpoint=True)

    tree = spaces.space_tree(model.observation_space)
    parts = zip(leaves(tree), model.preprocess.parts)
    return with_leaves(tree, (np.asarray(drawn(leaf, part), leaf.dtype)[None] for leaf, part in parts))
