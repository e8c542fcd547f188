"""The plain fully connected policy in NumPy, where choosing an action takes a fraction of torch's time."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete
from torch import nn

from offline_rl.core.batch import Batch, Tree, with_leaves
from offline_rl.models.heads import BoxHead, CategoricalHead, GaussianHead, SquashedHead
from offline_rl.models.model import Model
from offline_rl.tracing.acceleration import Accelerator
from offline_rl.tracing.traceability import Traceability

_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "tanh": np.tanh,
    "relu": functools.partial(np.maximum, np.zeros((), np.float32)),
}


def _view(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().numpy()


def _row(tensor: torch.Tensor) -> np.ndarray:
    """With a batch axis. For one observation NumPy then has nothing to broadcast, which halves the time."""
    return _view(tensor)[None]


def _standardized(x: np.ndarray, scaling: list[np.ndarray]) -> np.ndarray:
    shift, scale, limit = scaling
    return np.minimum(np.maximum((x - shift) * scale, -limit), limit)


def _has_only_vectors(model: Model) -> bool:
    """Whether the observation is a Dict of plain vectors, as that of a goal environment is."""
    space = model.observation_space
    is_plain = isinstance(space, Dict) and all(isinstance(x, Box) and len(x.shape) == 1 for x in space.values())
    has_angles = is_plain and any((*model.action_angles, *(part.angles for part in model.preprocess.parts)))
    return is_plain and not has_angles and not any(model.head.choices)


class NumpyActor:
    """Shares its memory with the model's weights, so it follows every update made in place.

    Build it after the optimizers, which move the weights into one buffer. A user's `traceable` encoder is replayed from
    a trace, and the layers around it still run here.
    """

    @staticmethod
    def supports(model: Model) -> bool:
        kind = model.traceability
        has_declared_encoder = kind is Traceability.DECLARED and model.actor.memory is None and not model.is_rewired
        if model.config.chunks.length or not (kind is Traceability.BUILT_IN or has_declared_encoder):
            return False
        obs, action, head = model.observation_space, model.action_space, model.head.parts[0]
        plain_box = (
            type(head) in (BoxHead, GaussianHead, SquashedHead)
            and isinstance(action, Box)
            and len(action.shape) == 1
            and (not head.squash or (action.is_bounded() and model.config.normalize_actions))
        )
        return (
            model.device.type == "cpu"
            and not model.is_recurrent
            and model.config.fcnet_activation in _ACTIVATIONS
            and (_has_only_vectors(model) or (isinstance(obs, Box) and not model.config.sees_picture(obs)))
            and (plain_box or isinstance(action, Discrete))
        )

    def __init__(self, model: Model) -> None:
        self.head, standardize = model.head.parts[0], model.preprocess.parts[0]
        self.input_angles: Any = standardize.angles
        self.action_angles: Any = model.action_angles[0]
        self.model = model
        parts: Any = model.preprocess.parts
        self.scalings = [[_row(part.shift), _row(part.scale), _view(part.limit)] for part in parts]
        output = self.head.logits if isinstance(self.head, CategoricalHead) else self.head.mean
        self.encode = None if model.traceability is Traceability.BUILT_IN else self._encoded
        self.accelerator = Accelerator(model.actor.encoder, declared=True)
        ours = model.actor if self.encode is None else model.actor.post
        layers: list[Any] = [*(layer for layer in ours.modules() if isinstance(layer, nn.Linear)), output]
        *self.hidden, self.output = [(_view(layer.weight).T, _row(layer.bias)) for layer in layers]
        self.layer_norm = model.config.layer_norm
        self.activation = _ACTIVATIONS[model.config.fcnet_activation]
        if isinstance(self.head, BoxHead):
            self.center, self.radius = _row(self.head.scale.center), _row(self.head.scale.radius)
            self.squashed = _view(self.head.scale.bounded) if self.head.squash else None
            self.log_std = _view(self.head.log_std) if isinstance(self.head, GaussianHead) else None
            by_state = getattr(self.head, "log_std_by_state", None)
            self.log_std_by_state = by_state and (_view(by_state.weight).T, _view(by_state.bias))
        self.start = int(model.action_space.start) if isinstance(model.action_space, Discrete) else None

    def __call__(self, obs: Tree, rng: np.random.Generator | None) -> np.ndarray:
        """Actions sampled with `rng`, or without it the modes. Angles are rare enough to be left to torch."""
        if isinstance(obs, dict):
            vectors = self.model.preprocess.inputs({key: x.astype(np.float32) for key, x in obs.items()})
            return self._actions([*map(_standardized, vectors, self.scalings)], rng)
        obs = obs.astype(np.float32, copy=False)
        turned = _view(self.input_angles(torch.tensor(obs))) if self.input_angles else obs
        actions = self._actions([_standardized(turned, self.scalings[0])], rng)
        if not self.action_angles:
            return actions
        bearings = self.model.bearings(Batch(obs=torch.tensor(obs)))
        return _view(self.action_angles.inverse(torch.from_numpy(actions), bearings))

    def _actions(self, inputs: list[np.ndarray], rng: np.random.Generator | None) -> np.ndarray:
        if self.encode:
            x = self.accelerator.on_arrays(self.encode, *inputs)
        else:
            x = inputs[0].reshape(len(inputs[0]), -1) if len(inputs) == 1 else np.concatenate(inputs, 1)
        for weight, bias in self.hidden:
            x = x.dot(weight) + bias
            if self.layer_norm:
                x -= x.mean(1, keepdims=True)
                x /= np.sqrt((x * x).mean(1, keepdims=True) + 1e-5)
            x = self.activation(x)
        outputs = x.dot(self.output[0]) + self.output[1]
        if self.start is not None:
            choices = (outputs + rng.gumbel(size=outputs.shape) if rng else outputs).argmax(1)
            return choices + self.start if self.start else choices
        noise: Any = 0
        if rng and self.log_std is not None:
            by_state = self.log_std_by_state
            log_std = self.log_std + (x.dot(by_state[0]) + by_state[1] if by_state else 0)
            noise = np.exp(log_std.clip(*GaussianHead.LOG_STD_RANGE)) * rng.standard_normal(outputs.shape, np.float32)
        if isinstance(self.head, SquashedHead):
            return self.center + self.radius * np.tanh(outputs + noise)
        if self.squashed is not None:
            outputs = np.where(self.squashed, np.tanh(outputs), outputs)
        return self.center + self.radius * (outputs + noise)

    @torch.no_grad()
    def _encoded(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model.actor.encoder(with_leaves(self.model.preprocess.structure, iter(inputs)))
