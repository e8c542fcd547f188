"""Angles that wrap around. Networks see them turned, so that their seam lies where the data does not."""

import math
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor, nn

# The least value and the full turn of each way to log an angle.
_CONVENTIONS = ((-math.pi, 2 * math.pi), (0.0, 2 * math.pi), (-180.0, 360.0), (0.0, 360.0))
_SECTORS = 72
_BUFFERS = ("low", "turn", "centre", "readout")


class Angles(nn.Module):
    """Of the entries of one Box. Its buffers exist only where some entry is an angle, so that others cost nothing."""

    low: Tensor
    turn: Tensor
    """0 for an entry that is no angle."""
    centre: Tensor
    """The angle that is turned to the middle of the range."""
    readout: Tensor | None
    """For actions that go all the way round: from inputs to the sine and cosine of a centre that follows them."""

    def __init__(self) -> None:
        super().__init__()
        for name in _BUFFERS:
            self.register_buffer(name, None)

    def __bool__(self) -> bool:
        return self._buffers["turn"] is not None  # asked at every step, and an attribute is slower to find

    def make_room(self, state: Mapping[str, Tensor], prefix: str, device: torch.device) -> None:
        """Have the buffers that this state has, and no others."""
        for name in _BUFFERS:
            if prefix + name not in state:
                setattr(self, name, None)
            elif getattr(self, name) is None:
                setattr(self, name, state[prefix + name].to(device, copy=True))

    def fit(self, column: np.ndarray, offsets: np.ndarray, bearings: Callable[[], Tensor] | None = None) -> None:
        """`offsets` bound the unbroken sequences. Actions come with the `bearings` of their observations."""
        entries = column.reshape(len(column), -1).T
        low, turn = np.array([convention_of(values, offsets) for values in entries]).reshape(-1, 2).T
        if not turn.any():
            return
        inputs = bearings() if bearings else None
        centre, readout = low + turn / 2, np.zeros((1 if inputs is None else inputs.shape[1], 2, len(turn)))
        for i in np.flatnonzero(turn):
            emptiest, is_empty = _emptiest_place((entries[i] - low[i]) / turn[i] % 1)
            if is_empty or inputs is not None:
                centre[i] = low[i] + turn[i] * (emptiest + 0.5)
            if not is_empty and inputs is not None:
                readout[..., i] = _readout(inputs.double().numpy(), entries[i] * (2 * math.pi / turn[i]))
        for name, values in zip(_BUFFERS, (low, turn, centre, readout)):
            if name != "readout" or readout.any():
                setattr(self, name, torch.tensor(values.reshape((*values.shape[:-1], *column.shape[1:]))).float())

    def shift(self, inputs: Tensor | None = None) -> Tensor:
        """By how much logged angles exceed the networks'."""
        centre = self.centre
        if self.readout is not None and inputs is not None:
            sine, cosine = (
                (inputs @ self.readout.flatten(1)).unflatten(-1, self.readout.shape[1:]).unbind(inputs.ndim - 1)
            )
            follows = self.readout.abs().sum((0, 1)) > 0
            centre = torch.where(follows, sine.atan2(cosine + ~follows) * self.turn / (2 * math.pi), centre)
        return centre - (self.low + self.turn / 2)

    def wrapped(self, x: Tensor) -> Tensor:
        """Within the range in which it is logged."""
        return x - self.turn * ((x - self.low) / self.turn.clamp(min=1)).floor()

    def nearest(self, x: Tensor, other: Tensor) -> Tensor:
        """`x`, give or take the whole turns that bring it closest to `other`."""
        return x - self.turn * ((x - other.detach()) / self.turn.clamp(min=1)).round() if self else x

    def continuous(self, chunks: Tensor) -> Tensor:
        """Sequences `[B, T, ...]` that go the short way from each step to the next."""
        turns = ((chunks[:, 1:] - chunks[:, :-1]) / self.turn.clamp(min=1)).round().cumsum(1)
        return torch.cat([chunks[:, :1], chunks[:, 1:] - self.turn * turns], 1)

    def on_circle(self, x: Tensor) -> list[Tensor]:
        """The sines and the cosines, and zeros for other entries."""
        radians = x * (2 * math.pi / self.turn.clamp(min=1))
        return [radians.sin() * (self.turn > 0), radians.cos() * (self.turn > 0)]

    def forward(self, x: Tensor, inputs: Tensor | None = None) -> Tensor:
        """From logged values to the networks'."""
        return self.wrapped(x - self.shift(inputs)) if self else x

    def inverse(self, x: Tensor, inputs: Tensor | None = None) -> Tensor:
        return self.wrapped(x + self.shift(inputs)) if self else x


def convention_of(values: np.ndarray, offsets: np.ndarray) -> tuple[float, float]:
    """The least value and the full turn of an angle that wraps, and zeros for anything else.

    It fills the range of a turn to both ends, and either crosses them in short steps or keeps away from the middle.
    """
    least, most = float(values.min()), float(values.max())
    for low, turn in _CONVENTIONS:
        if least > low + 0.05 * turn or most < low + 0.95 * turn:
            continue
        places = (values - low) / turn
        is_inside = np.abs(places - 0.5) < 0.501
        if is_inside.mean() < 0.998 or min(np.mean(values == least), np.mean(values == most)) > 0.1:
            continue  # a switch, or a control that saturates, sits on both ends
        places, moves = places[is_inside], np.abs(np.delete(np.diff(places), offsets[1:-1] - 1))
        crosses = (moves > 0.5).sum() > 1 and np.median(moves[moves > 0.5]) > 0.875
        keeps_to_seam = np.mean(np.abs(places - 0.5) < 1 / 6) < 0.002 and np.ptp(places) > 0.99
        if np.ptp(places) > 0.9 and (crosses or keeps_to_seam):
            return low, turn
    return 0.0, 0.0


def _emptiest_place(places: np.ndarray) -> tuple[float, bool]:
    """The place in [0, 1) that is furthest from the data, and whether a twelfth of the turn around it is empty."""
    counts, sectors = np.histogram(places, _SECTORS, (0, 1))[0], np.arange(_SECTORS)
    distances = np.abs((sectors[:, None] - sectors + _SECTORS // 2) % _SECTORS - _SECTORS // 2)
    emptiest = (0.25**distances @ counts).argmin()
    return (emptiest + 0.5) / _SECTORS, counts[distances[emptiest] <= _SECTORS // 24].sum() <= len(places) // 2000


def _readout(inputs: np.ndarray, radians: np.ndarray) -> np.ndarray:
    """Least squares from the inputs to the sine and the cosine, or zeros if that does not tell the angle."""
    ridge = 1e-3 * len(inputs) * np.eye(inputs.shape[1])
    weights = np.linalg.solve(inputs.T @ inputs + ridge, inputs.T @ np.c_[np.sin(radians), np.cos(radians)])
    return weights * (np.cos(np.arctan2(*(inputs @ weights).T) - radians).mean() > 0.8)
