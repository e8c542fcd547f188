"""A head that plans several actions at once, from a short history, by flow matching (Lipman et al. 2023)."""

import math

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from offline_rl.core.errors import OfflineRLError
from offline_rl.models.angles import Angles
from offline_rl.models.config import ChunksConfig
from offline_rl.models.distributions import Distribution, Gaussian
from offline_rl.models.layers import linear
from offline_rl.models.preprocessing import CLIP

STEERING_WIDTH = 128
_STORED_NOISES = 97  # a prime, so that every stride visits them all


class ResidualBlock(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(nn.LayerNorm(width), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class ChunkHead(nn.Module):
    """Reads frames `[B, history, F]`, the newest first, whose first `known` numbers are not learned.

    Least squares on those explain part of a chunk, and the flow models the rest. Where actions are positions, that
    finds relative actions without being told which input is the position.
    """

    def __init__(self, frame_size: int, known: int, space: Box, config: ChunksConfig) -> None:
        super().__init__()
        self.config, self.shape, self.known = config, space.shape, known
        size, width = config.length * math.prod(space.shape), config.width
        self.change_scale = nn.Buffer(torch.ones(config.history - 1, frame_size))
        self.periods = nn.Buffer(torch.zeros(frame_size))
        """Of the inputs that wrap around, as angles do; 0 for the others."""
        self.linear = nn.Buffer(torch.zeros((config.history + 1) * known, size))
        self.offset = nn.Buffer(torch.zeros(size))
        self.spread = nn.Buffer(torch.ones(size))
        self.noises = nn.Buffer(torch.randn(_STORED_NOISES, size))
        """For acting, so that this package and an export plan alike. An episode's first plan starts from the first."""
        self.chosen_length = nn.Buffer(torch.zeros(()))
        """How many actions to execute, where the config leaves it open. It is 0 until the head has seen data."""
        self.gaps: Tensor | None
        """For each action that jumps between levels, as a gripper does, the width of a jump. 0 for the others."""
        self.register_buffer("gaps", None)
        self.context_layer = nn.Linear((config.history + 1) * frame_size, width)
        self.chunk_layer = nn.Linear(size + 1, width, bias=False)
        blocks = (ResidualBlock(width) for _ in range(config.blocks))
        self.trunk = nn.Sequential(*blocks, nn.LayerNorm(width), nn.Linear(width, size))
        self.seen_size = self.context_layer.in_features

    @property
    def executed(self) -> int:
        return self.config.executed or max(int(self.chosen_length), 1)

    def _changes(self, frames: Tensor) -> Tensor:
        changes, periods = frames[:, :-1] - frames[:, 1:], self.periods[: frames.shape[-1]]
        return changes - periods * (changes / periods.clamp(min=1e-3)).round()

    def _context(self, frames: Tensor) -> Tensor:
        """The newest frame, with angles as sine and cosine, and each change, which gets a scale of its own."""
        newest, periods = frames[:, :1], self.periods[: frames.shape[-1]]
        angles, wraps = newest * (2 * math.pi / periods.clamp(min=1e-3)), periods > 0
        changes = (self._changes(frames) * self.change_scale[:, : frames.shape[-1]]).clamp(-CLIP, CLIP)
        return torch.cat([torch.where(wraps, 1.4 * angles.sin(), newest), 1.4 * angles.cos() * wraps, changes], 1)

    @torch.no_grad()
    def fit(self, known_frames: Tensor, chunks: Tensor, periods: Tensor) -> None:
        self.periods[: self.known] = periods
        deviations = self._changes(known_frames).square().mean(0).sqrt()
        self.change_scale[:, : self.known] = torch.where(deviations > 1e-4, 1 / deviations, 1.0)
        inputs = self._context(known_frames).flatten(1).double().numpy()
        targets = chunks.flatten(1).double().numpy()
        centred, ridge = inputs - inputs.mean(0), 1e-3 * len(inputs) * np.eye(inputs.shape[1])
        linear = np.linalg.solve(centred.T @ centred + ridge, centred.T @ (targets - targets.mean(0)))
        residuals = targets - inputs @ linear
        spread = np.maximum(residuals.std(0), 0.01 * targets.std(0) + 1e-6 * np.abs(targets).mean(0) + 1e-12)
        for buffer, values in ((self.linear, linear), (self.offset, residuals.mean(0)), (self.spread, spread)):
            buffer.copy_(torch.from_numpy(values))

    def forward(self, frames: Tensor, future_actions: Tensor | None = None) -> "Chunks":
        context = self._context(frames)
        explained = context[..., : self.known].flatten(1) @ self.linear + self.offset
        return Chunks(self, context.flatten(1), explained, future_actions)

    def velocity(self, context: Tensor, point: Tensor, time: Tensor) -> Tensor:
        return self.trunk(context + self.chunk_layer(torch.cat([point, 4 * time - 2], -1)))


def steering_layers(inputs: int) -> nn.Sequential:
    hidden = (linear(inputs, STEERING_WIDTH, "orthogonal"), linear(STEERING_WIDTH, STEERING_WIDTH, "orthogonal"))
    return nn.Sequential(hidden[0], nn.Tanh(), hidden[1], nn.Tanh())


class Steering(nn.Module):
    """A policy over the noise from which a frozen head plans (Wagenmaker et al. 2025). It starts as standard noise."""

    def __init__(self, head: ChunkHead) -> None:
        super().__init__()
        size = head.config.executed * math.prod(head.shape)
        self.layers, self.mean = steering_layers(head.seen_size), linear(STEERING_WIDTH, size, "orthogonal", gain=0.0)
        self.log_std = nn.Parameter(torch.zeros(size))

    def forward(self, seen: Tensor) -> Gaussian:
        return Gaussian(self.mean(self.layers(seen)), self.log_std)


class Chunks(Distribution):
    """Plans that start at each step. As a distribution it is that of their first actions, and has no likelihood."""

    def __init__(self, head: ChunkHead, seen: Tensor, explained: Tensor, future_actions: Tensor | None) -> None:
        self.head, self.seen, self.explained, self.future_actions = head, seen, explained, future_actions
        self.steering: Gaussian | None = None
        """Where the policy is steered, the distribution of the noise for the actions that are executed."""
        self.angles: Angles | None = None
        self.bearings: Tensor | None = None
        """`[B, 1, F]`, as a whole plan is turned by the centre of its first step."""

    def steered(self, noise: Tensor) -> Tensor:
        """Standard noise as the policy would have it."""
        if self.steering is None:
            return noise
        mean, deviation = self.steering.mean, self.steering.log_std.exp()
        return torch.cat([mean + deviation * noise[:, : mean.shape[1]], noise[:, mean.shape[1] :]], 1)

    def plan(self, noise: Tensor) -> Tensor:
        """`[B, length, ...]` in the environment's units: Euler steps along the flow from `noise`."""
        head, steps, context = self.head, self.head.config.sampling_steps, self.head.context_layer(self.seen)
        point = noise if steps else torch.zeros_like(noise)
        for step in range(steps or 1):
            time = torch.full_like(point[:, :1], step / (steps or 1))
            point = point + head.velocity(context, point, time) / (steps or 1)
        plans = (self.explained + head.spread * point).reshape(-1, head.config.length, *head.shape)
        return self.angles.inverse(plans, self.bearings) if self.angles else plans

    def sample(self) -> Tensor:
        return self.plan(self.steered(torch.randn_like(self.explained)))[:, 0]

    def mode(self) -> Tensor:
        return self.plan(self.steered(self.head.noises[0].expand_as(self.explained)))[:, 0]

    def imitation_loss(self, actions: Tensor, lengths: Tensor | None = None) -> Tensor:
        """`|v(x_t, t) - (x_1 - x_0)|^2` on the line from noise x_0 to x_1: these actions, and those that followed.

        Args:
            actions: `[B, ...]`, the first action of each chunk.
            lengths: `[B]`, how many of each chunk's actions count. By default all do.

        Returns:
            The loss of each chunk, `[B]`.
        """
        if self.future_actions is None:
            raise OfflineRLError("A chunked policy imitates batches that have future_actions. Use its make_reader.")
        chunk = torch.cat([actions[:, None], self.future_actions], 1)
        chunk = self.angles.continuous(self.angles(chunk, self.bearings)) if self.angles else chunk
        end = (chunk.flatten(1) - self.explained) / self.head.spread
        start, time = torch.randn_like(end), torch.rand_like(end[:, :1])
        if not self.head.config.sampling_steps:
            start, time = 0 * start, 0 * time
        velocity = self.head.velocity(self.head.context_layer(self.seen), torch.lerp(start, end, time), time)
        errors = (velocity - (end - start)).square()
        if lengths is None:
            return errors.mean(-1)
        counts = torch.arange(self.head.config.length, device=errors.device) < lengths[:, None]
        return (errors.unflatten(1, (self.head.config.length, -1)).mean(-1) * counts).mean(-1)

    def log_prob(self, actions: Tensor) -> Tensor:
        raise OfflineRLError("A chunked policy has no likelihood. Use imitation_loss(actions), mode() or sample().")

    def entropy(self) -> Tensor:
        return self.log_prob(self.explained)
