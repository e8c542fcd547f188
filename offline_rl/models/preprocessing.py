"""Raw values to the floats that networks read. It lives in the model, so it travels with the weights."""

from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Space
from torch import Tensor, nn

from offline_rl.core import spaces
from offline_rl.core.arrays import joined
from offline_rl.core.batch import Batch, Tree, leaves, named_leaves, with_leaves
from offline_rl.core.errors import OfflineRLError
from offline_rl.core.frames import Frames, loaded, pieces
from offline_rl.core.goals import ACHIEVED, DESIRED, has_continuous_goals
from offline_rl.core.pictures import Shrinker
from offline_rl.models.angles import Angles
from offline_rl.models.config import ModelConfig
from offline_rl.models.pictures import Layout, Shrink, are_features
from offline_rl.readers.tensors import to_tensors

CLIP = 10.0
_ROUNDING = 2.0**-23  # of a float32


def buffer(values: np.ndarray | float, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.tensor(np.array(values), dtype=dtype)


def winsorized(rows: np.ndarray) -> np.ndarray:
    """Each entry within its central 98%, widened by that width on either side. One that hardly ever moves is kept."""
    low, high = np.quantile(rows[:: -(-len(rows) // 100_000)].astype(np.float64), [0.01, 0.99], axis=0)
    margin = np.where(high > low, high - low, np.inf)
    return rows.clip(low - margin, high + margin).astype(rows.dtype if rows.dtype.kind == "f" else np.float32)


class RunningMoments(nn.Module):
    """The mean and variance of all that it has seen (Chan et al.'s pairwise update)."""

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.count = nn.Buffer(torch.zeros((), dtype=torch.float64))
        self.mean = nn.Buffer(torch.zeros(shape, dtype=torch.float64))
        self.variance = nn.Buffer(torch.ones(shape, dtype=torch.float64))

    def update(self, rows: np.ndarray | Tensor) -> None:
        if isinstance(rows, Tensor):
            variance, mean = torch.var_mean(rows.double(), 0, correction=0)
        else:
            moments = np.array([rows.mean(0, np.float64), rows.var(0, np.float64)])
            mean, variance = torch.from_numpy(moments).to(self.mean.device)
        self.count.add_(len(rows))
        share, shift = len(rows) / self.count, mean - self.mean
        self.mean.add_(share * shift)
        self.variance.copy_((1 - share) * (self.variance + share * shift**2) + share * variance)


class Standardize(nn.Module):
    """`(x - mean) / std`, clipped. Until it has seen data it changes nothing."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.moments, self.angles = RunningMoments(shape), Angles()
        self.shift = nn.Buffer(torch.zeros(shape))
        self.scale = nn.Buffer(torch.ones(shape))
        self.limit = nn.Buffer(torch.tensor(torch.finfo(torch.float32).max))

    def fit(self, rows: np.ndarray) -> None:
        """To demonstrations, of which a few wild rows must not set the scale."""
        self.update(winsorized(self.angles(torch.tensor(rows)).numpy() if self.angles else rows))

    def update(self, rows: np.ndarray) -> None:
        for piece in pieces(rows) if isinstance(rows, Frames) else [rows]:
            self.moments.update(piece)
        std = self.moments.variance.sqrt()
        self.shift.copy_(self.moments.mean)
        # An input that varies only by rounding has no scale to go by. Any other counts, however small its unit.
        varies = std > 1e-12 + _ROUNDING * self.moments.mean.abs()
        self.scale.copy_(torch.where(varies, 1 / (std + (std / 10).clamp(max=1e-3)), 1.0))
        self.limit.fill_(CLIP)
        if rows.dtype == np.float64 and (len(rows) > 100 or 0 <= self.moments.count - 1000 < len(rows)):
            self._check_precision(std.flatten(), self.moments.mean.abs().flatten())

    @staticmethod
    def _check_precision(std: Tensor, size: Tensor) -> None:
        """Around a small number, such as a cosine's 1, so little variation is a simulator's jitter."""
        for index in ((size > 10) & (std > 1e-12 * size) & (std < 4 * _ROUNDING * size)).nonzero()[:1, 0].tolist():
            raise OfflineRLError(
                f"Input {index} varies by {float(std[index]):.2g} around {float(size[index]):.8g}, which the networks' "
                "float32 rounds away. Subtract that offset from it, in the data and when acting, or leave it out."
            )

    def forward(self, x: Tensor) -> Tensor:
        x = self.angles(x) if self.angles else x
        return ((x - self.shift) * self.scale).clamp(-self.limit, self.limit)


class OneHot(nn.Module):
    """Discrete values as one-hot vectors; those of a MultiDiscrete are joined end to end."""

    def __init__(self, space: Space) -> None:
        super().__init__()
        counts, starts = spaces.category_counts(space).ravel(), spaces.bounds(space)[0].ravel()
        self.rank, self.components = len(space.shape or ()), len(counts)
        categories = np.concatenate([np.arange(count) + int(start) for count, start in zip(counts, starts)])
        component = np.repeat(np.arange(len(counts)), counts.astype(int))
        self.component = nn.Buffer(buffer(component, torch.int64), persistent=False)
        self.category = nn.Buffer(buffer(categories, torch.int64), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        x = x.reshape(*x.shape[: x.ndim - self.rank], self.components)
        return (x.index_select(-1, self.component) == self.category).float()


class Pixels(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x / 255


class Brightness(Standardize):
    """For pictures that are not bytes. One scale serves all pixels, so that a thing looks the same wherever it is."""

    def __init__(self, space: Box) -> None:
        super().__init__(())
        if space.is_bounded() and 0 < (span := float(space.high.max()) - float(space.low.min())) < 1e9:
            self.shift.fill_(float(space.low.min()))
            self.scale.fill_(1 / span)

    def update(self, rows: np.ndarray) -> None:
        super().update(rows[:: -(-len(rows) // 256)].reshape(-1))


class GoalOffset(Standardize):
    """For the way from the achieved goal to the desired one. It is scaled and not shifted, so arriving stays 0."""

    def update(self, rows: np.ndarray) -> None:
        super().update(joined([rows, -rows]))


class Floats(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.float()


class Preprocessor(nn.Module):
    """Keeps an observation's structure: vectors standardised, byte images in [0, 1], discrete leaves one-hot.

    It takes pictures at the camera's size or at `model.image_size`, and gives the latter, which `space` describes.
    """

    def __init__(self, space: Space, config: ModelConfig | None = None) -> None:
        super().__init__()
        config = config or ModelConfig()
        self.shrinker = Shrinker(config.image_size, space)
        """For arrays. `shrunk` gives the same pixels for tensors."""
        self.space = self.shrinker.space(space)
        self.structure = spaces.space_tree(self.space)
        sizes = enumerate(zip(spaces.leaf_spaces(space), leaves(self.structure)))
        self.shrinks = nn.ModuleDict({str(i): Shrink(own, new.shape) for i, (own, new) in sizes if own is not new})
        self.parts = nn.ModuleList(self._part(leaf, config) for leaf in leaves(self.structure))
        self.layouts = [Layout(leaf.shape) if config.sees_picture(leaf) else None for leaf in leaves(self.structure)]
        self._flattens_shrunk = not all(self.layouts[int(i)] for i in self.shrinks)
        self.relative_goal = config.relative_goal and has_continuous_goals(space)
        if self.relative_goal:
            names = [name for name, _ in named_leaves(self.structure)]
            self.parts[names.index(DESIRED)] = GoalOffset(self.structure[DESIRED].shape)

    def inputs(self, obs: Tree) -> list[Any]:
        """The leaves of raw `obs`, one for each of the `parts`."""
        return leaves({**obs, DESIRED: obs[DESIRED] - obs[ACHIEVED]} if self.relative_goal else obs)

    @staticmethod
    def _part(leaf: Any, config: ModelConfig) -> nn.Module:
        if spaces.is_categorical(leaf):
            return OneHot(leaf)
        if config.sees_picture(leaf) and leaf.dtype == np.uint8:
            return Pixels()
        if config.sees_picture(leaf) and config.image_encoder == "spatial_softmax":
            return Brightness(leaf)
        return Standardize(leaf.shape) if isinstance(leaf, Box) else Floats()

    def fit(self, obs: Tree) -> None:
        """Take the statistics from demonstrations."""
        for part, rows, layout in zip(self.parts, self.inputs(self.shrinker(obs)), self.layouts):
            if isinstance(part, Standardize):
                (part.update if layout else part.fit)(rows if layout else loaded(rows))

    def find_angles(self, obs: Tree, offsets: np.ndarray) -> None:
        for part, rows, layout in zip(self.parts, leaves(obs), self.layouts):
            if isinstance(part, Standardize) and not (layout or isinstance(part, GoalOffset)):
                part.angles.fit(loaded(rows), offsets)

    def update(self, obs: Tree) -> None:
        """Take a column of raw observations into the statistics. Leaves that have none may hold features instead."""
        columns = zip(self.parts, leaves(obs), leaves(self.structure))
        needed = (x if isinstance(part, Standardize) else np.empty((0, *leaf.shape)) for part, x, leaf in columns)
        for part, rows in zip(self.parts, self.inputs(self.shrinker(with_leaves(obs, needed)))):
            if isinstance(part, Standardize):
                part.update(rows)

    def shrunk(self, obs: Tree) -> Tree:
        """Raw observations with their pictures at `model.image_size`. Any leading axes stay, and so do the dtypes."""
        if not self.shrinks:
            return obs
        parts = (self.shrinks[str(i)](x) if str(i) in self.shrinks else x for i, x in enumerate(leaves(obs)))
        return with_leaves(self.structure, parts)

    def without_pictures(self, obs: Tree) -> Tree:
        """Arrays as tensors for `vectors` and `bearings`, which read no picture. So none is loaded."""
        kept = (np.empty((len(x), 0)) if layout else x for x, layout in zip(leaves(obs), self.layouts))
        return to_tensors(with_leaves(self.structure, kept))

    def jittered(self, obs: Tree, std: float) -> Tree:
        """Raw observations with Gaussian noise on the vectors, `std` being in standardised units."""
        noisy = (
            x + torch.randn(x.shape, device=x.device) * (std / part.scale)
            if isinstance(part, Standardize) and not (layout and are_features(x))
            else x
            for part, x, layout in zip(self.parts, leaves(self.shrunk(obs)), self.layouts)
        )
        return with_leaves(self.structure, noisy)

    def shifted(self, batch: Batch, fraction: float) -> Batch:
        """Each row's raw pictures, past and next ones too, moved at random by up to a fraction of their side."""
        device = leaves(batch["obs"])[0].device
        reaches = [int(fraction * layout.side) if layout else 0 for layout in self.layouts]
        offsets = [torch.randint(-x, x + 1, (batch.count, 2), device=device) if x else None for x in reaches]

        def moved(name: str, column: Tree) -> Tree:
            if name == "burn_in":
                return Batch(column, obs=moved("obs", column["obs"]))
            parts = zip(leaves(self.shrunk(column)), self.layouts, offsets)
            return with_leaves(
                column, (x if by is None or not layout else layout.shifted(x, by) for x, layout, by in parts)
            )

        names = [name for name in ("obs", "past_obs", "new_obs", "burn_in") if name in batch]
        return type(batch)(batch, **{name: moved(name, batch[name]) for name in names})

    def vectors(self, obs: Tree) -> list[Tensor]:
        """The preprocessed leaves that are not pictures, each flat behind its first axis."""
        parts = zip(self.parts, self.inputs(self.shrunk(obs) if self._flattens_shrunk else obs), self.layouts)
        return [part(x).reshape(x.shape[0], -1) for part, x, layout in parts if not layout]

    def bearings(self, obs: Tree) -> Tensor:
        """`[B, F]`, from which a linear map can read a direction: 1, the vectors, and angles as sine and cosine."""
        parts = zip(self.parts, leaves(obs))
        angular = [(part.angles, x) for part, x in parts if isinstance(part, Standardize) and part.angles]
        circles = [y for angles, x in angular for y in angles.on_circle(x)]
        first = leaves(obs)[0]
        ones = torch.ones(first.shape[0], 1, device=first.device)
        return torch.cat([ones, *self.vectors(obs), *(x.reshape(x.shape[0], -1) for x in circles)], 1)

    def forward(self, obs: Tree) -> Tree:
        parts = zip(self.parts, self.inputs(self.shrunk(obs)), self.layouts)
        return with_leaves(self.structure, (x if layout and are_features(x) else part(x) for part, x, layout in parts))


class ActionScale(nn.Module):
    """The one map between the environment's units and the networks', which span [-1, 1] where bounded."""

    def __init__(self, space: Box, normalize: bool) -> None:
        super().__init__()
        low, high = (np.clip(bound.astype(np.float64), -1e30, 1e30) for bound in (space.low, space.high))
        # Some environments write "no bound" as the greatest float.
        bounded = (high > low) & (high - low < 1e9)
        scaled = bounded & normalize
        self.center = nn.Buffer(buffer(np.where(scaled, (low + high) / 2, 0)))
        self.radius = nn.Buffer(buffer(np.where(scaled, (high - low) / 2, 1)))
        # Bounds belong to the environment, not to the weights.
        self.low = nn.Buffer(buffer(low), persistent=False)
        self.high = nn.Buffer(buffer(high), persistent=False)
        self.half_range = nn.Buffer(buffer(np.where(bounded, (high - low) / 2, 1)), persistent=False)
        self.bounded = nn.Buffer(buffer(bounded, torch.bool), persistent=False)
        self.normalize, self.all_bounded = normalize, bool(bounded.all())

    def fit(self, actions: np.ndarray) -> None:
        """Dimensions without bounds take their scale from demonstrated actions."""
        if self.normalize:
            mean, std = (buffer(x).to(self.center.device) for x in (actions.mean(0), actions.std(0)))
            self.center.copy_(torch.where(self.bounded, self.center, mean))
            self.radius.copy_(torch.where(self.bounded | (std == 0), self.radius, 2 * std))

    def to_env(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.center, x, self.radius)

    def squash(self, x: Tensor) -> Tensor:
        """To the environment's units through tanh, in the dimensions that have bounds."""
        if self.all_bounded and self.normalize:
            return self.to_env(x.tanh())
        squashed = (self.low + self.high) / 2 + self.half_range * x.tanh()
        return torch.where(self.bounded, squashed, self.to_env(x))

    def clip(self, actions: Tensor) -> Tensor:
        return actions.clamp(self.low, self.high)

    def forward(self, actions: Tensor) -> Tensor:
        """From the environment's units."""
        return (actions - self.center) / self.radius
