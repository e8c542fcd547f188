"""From features to a distribution, with one head for each leaf of the action space."""

import math

import numpy as np
import torch
from gymnasium.spaces import Box, Space
from torch import Tensor, nn
from torch.nn import functional

from offline_rl.core import spaces
from offline_rl.core.batch import Tree, leaves
from offline_rl.core.errors import OfflineRLError
from offline_rl.models import distributions
from offline_rl.models.config import ModelConfig
from offline_rl.models.layers import linear
from offline_rl.models.preprocessing import ActionScale, buffer

ILLEGAL = -1e8  # the logit of a masked action: finite, so that 0 * logit is 0


def output_layer(inputs: int, outputs: int, config: ModelConfig, gain: float = 0.01) -> nn.Linear:
    return linear(inputs, outputs, "xavier" if config.use_lstm else config.weight_init, gain)


class CategoricalHead(nn.Module):
    """For Discrete, MultiDiscrete and MultiBinary. Components with fewer choices mask the rest."""

    start: Tensor | None
    exists: Tensor | None

    def __init__(self, inputs: int, space: Space, config: ModelConfig) -> None:
        super().__init__()
        low, high = (np.asarray(bound, np.int64) for bound in spaces.bounds(space))
        counts = high - low + 1
        self.shape, self.choices = (*counts.shape, int(counts.max())), int(counts.sum())
        self.logits = output_layer(inputs, math.prod(self.shape), config)
        exists = np.arange(self.shape[-1]) < counts[..., None]
        self.register_buffer("start", buffer(low, torch.int64) if low.any() else None, persistent=False)
        self.register_buffer("exists", None if exists.all() else buffer(exists, torch.bool), persistent=False)
        self.mask_index = nn.Buffer(buffer(exists.cumsum() - 1, torch.int64), persistent=False)

    def legal(self, mask: Tensor | None) -> Tensor | None:
        """Which logits stand for an action that may be taken; None if all do."""
        if mask is None:
            return self.exists
        legal = mask.index_select(-1, self.mask_index).unflatten(-1, self.shape) > 0
        return legal if self.exists is None else legal & self.exists

    def forward(self, features: Tensor, mask: Tensor | None = None) -> distributions.Categorical:
        logits = self.logits(features)
        if len(self.shape) > 1:
            logits = logits.unflatten(-1, self.shape)
        if (legal := self.legal(mask)) is not None:
            logits = torch.where(legal, logits, ILLEGAL)
        return distributions.Categorical(logits, len(self.shape) - 1, self.start)


class BoxHead(nn.Module):
    """A deterministic action. A Gaussian head extends it, so that weights pass between the two."""

    def __init__(self, inputs: int, space: Box, config: ModelConfig) -> None:
        super().__init__()
        self.shape, self.squash = space.shape, config.squash_actions
        self.scale = ActionScale(space, config.normalize_actions)
        self.mean = output_layer(inputs, math.prod(space.shape), config)

    def shaped(self, vectors: Tensor) -> Tensor:
        return vectors if len(self.shape) == 1 else vectors.view((*vectors.shape[:-1], *self.shape))

    def action(self, outputs: Tensor) -> Tensor:
        return self.scale.squash(outputs) if self.squash else self.scale.to_env(outputs)

    def forward(self, features: Tensor) -> distributions.Distribution:
        return distributions.Deterministic(self.action(self.shaped(self.mean(features))), self.scale)


class GaussianHead(BoxHead):
    LOG_STD_RANGE = (-7.0, 3.0)  # the floor keeps the likelihood finite where demonstrations never vary

    def __init__(self, inputs: int, space: Box, config: ModelConfig) -> None:
        super().__init__(inputs, space, config)
        self.log_std = nn.Parameter(torch.zeros(space.shape))
        self.log_std_by_state = None if config.free_log_std else output_layer(inputs, self.mean.out_features, config)

    def set_std(self, std: np.ndarray) -> None:
        """Set the deviation, given in the environment's units."""
        with torch.no_grad():
            self.log_std.copy_((buffer(std).to(self.log_std.device) / self.scale.radius).log())

    def spread(self, features: Tensor) -> Tensor:
        """The log deviation, in the networks' units."""
        log_std: Tensor = self.log_std
        if self.log_std_by_state:
            log_std = log_std + self.shaped(self.log_std_by_state(features))
        return log_std.clamp(*self.LOG_STD_RANGE)

    def forward(self, features: Tensor) -> distributions.Distribution:
        log_std = self.spread(features) + self.scale.radius.log()
        return distributions.Gaussian(self.action(self.shaped(self.mean(features))), log_std, len(self.shape))


class SquashedHead(GaussianHead):
    def __init__(self, inputs: int, space: Box, config: ModelConfig) -> None:
        super().__init__(inputs, space, config)
        if not self.scale.all_bounded:
            raise OfflineRLError(f"A squashed distribution needs bounds, which {space} lacks. Use 'gaussian'.")
        self.squash = True

    def forward(self, features: Tensor) -> distributions.Distribution:
        inner = distributions.Gaussian(self.shaped(self.mean(features)), self.spread(features), len(self.shape))
        return distributions.Squashed(inner, self.scale)


class MixtureHead(nn.Module):
    def __init__(self, inputs: int, space: Box, config: ModelConfig) -> None:
        super().__init__()
        self.shape, self.count, self.squash = space.shape, config.mixture_components, config.squash_actions
        self.scale = ActionScale(space, config.normalize_actions)
        self.logits = output_layer(inputs, self.count, config)
        self.means, self.log_stds = (output_layer(inputs, self.count * math.prod(self.shape), config) for _ in range(2))
        nn.init.uniform_(self.means.bias, -0.5, 0.5)  # components that start alike stay alike
        nn.init.constant_(self.log_stds.bias, -1)

    def forward(self, features: Tensor) -> distributions.Distribution:
        means, log_stds = (x(features).unflatten(-1, (self.count, *self.shape)) for x in (self.means, self.log_stds))
        means = self.scale.squash(means) if self.squash else self.scale.to_env(means)
        log_stds = log_stds.clamp(-4, 2) + self.scale.radius.log()  # the floor keeps one from collapsing on a point
        rows = (*features.shape[:-1], self.count, -1)
        return distributions.Mixture(self.logits(features), means.reshape(rows), log_stds.reshape(rows), self.shape)


class BetaHead(nn.Module):
    def __init__(self, inputs: int, space: Box, config: ModelConfig) -> None:
        super().__init__()
        self.shape = space.shape
        self.scale = ActionScale(space, normalize=True)
        if not self.scale.all_bounded:
            raise OfflineRLError(f"A Beta distribution needs bounds, which {space} lacks. Use 'gaussian'.")
        self.concentrations = output_layer(inputs, 2 * math.prod(space.shape), config)

    def forward(self, features: Tensor) -> distributions.Distribution:
        both = functional.softplus(self.concentrations(features)) + 1  # above 1, the density has one peak
        alpha, beta = (half.reshape((*features.shape[:-1], *self.shape)) for half in both.chunk(2, -1))
        center, radius = self.scale.center, self.scale.radius
        return distributions.Beta(alpha, beta, center - radius, center + radius)


class DirichletHead(nn.Module):
    def __init__(self, inputs: int, space: Box, config: ModelConfig) -> None:
        super().__init__()
        self.log_concentration = output_layer(inputs, space.shape[0], config)

    def forward(self, features: Tensor) -> distributions.Distribution:
        return distributions.Dirichlet((7 * (self.log_concentration(features) / 7).tanh()).exp())


_BOX_HEADS = {
    "gaussian": GaussianHead,
    "squashed": SquashedHead,
    "mixture": MixtureHead,
    "beta": BetaHead,
    "deterministic": BoxHead,
}


class ActionHead(nn.Module):
    """The heads of all leaves. A mask lists the choices of the discrete leaves end to end."""

    def __init__(self, inputs: int, space: Space, config: ModelConfig) -> None:
        super().__init__()
        self.structure = spaces.space_tree(space)
        self.parts = nn.ModuleList(self._part(inputs, leaf, config) for leaf in leaves(self.structure))
        self.choices = [part.choices if isinstance(part, CategoricalHead) else 0 for part in self.parts]

    @staticmethod
    def _part(inputs: int, leaf: Space, config: ModelConfig) -> nn.Module:
        if isinstance(leaf, spaces.Simplex):
            return DirichletHead(inputs, leaf, config)
        if isinstance(leaf, Box):
            return _BOX_HEADS[config.action_distribution](inputs, leaf, config)
        return CategoricalHead(inputs, leaf, config)

    def fit(self, actions: Tree) -> None:
        for part, column in zip(self.parts, leaves(actions)):
            if isinstance(part, BoxHead | MixtureHead):
                part.scale.fit(column)

    def set_exploration(self, actions: Tree, fraction: float) -> None:
        """Set each Gaussian's deviation to a fraction of that of the demonstrated actions, per dimension."""
        for part, column in zip(self.parts, leaves(actions)):
            if isinstance(part, GaussianHead):
                floor = 0.02 * part.scale.radius.cpu().numpy()
                part.set_std(fraction * np.maximum(column.std(axis=0), floor))

    def forward(self, features: Tensor, mask: Tensor | None = None) -> distributions.Distribution:
        if mask is None:
            parts = [part(features) for part in self.parts]
        else:
            masks = mask.split(self.choices, -1)
            parts = [part(features, m) if m.shape[-1] else part(features) for part, m in zip(self.parts, masks)]
        nested = isinstance(self.structure, dict | tuple)
        return distributions.Composite(parts, self.structure) if nested else parts[0]
