"""Small networks that are fitted side by side, as one batched product."""

import itertools
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional


class Ensemble(nn.Module):
    """Fully connected networks of one shape, from `[members, rows, inputs]` to `[members, rows, outputs]`."""

    def __init__(self, members: int, sizes: Sequence[int], activation: Callable = functional.silu) -> None:
        super().__init__()
        shapes = list(itertools.pairwise(sizes))
        self.weights = nn.ParameterList(torch.randn(members, a, b) * a**-0.5 for a, b in shapes)
        self.biases = nn.ParameterList(torch.zeros(members, 1, b) for _, b in shapes)
        self.weights[-1].data *= 0.1
        self._layers, self._activation = list(zip(self.biases, self.weights)), activation

    def forward(self, x: Tensor) -> Tensor:
        for bias, weight in self._layers[:-1]:
            x = self._activation(torch.baddbmm(bias, x, weight))
        return torch.baddbmm(self._layers[-1][0], x, self._layers[-1][1])

    def keep(self, member: int) -> None:
        for parameter in self.parameters():
            parameter.data = parameter.data[member : member + 1].clone()


@torch.enable_grad()
def minimize(loss: Callable[[Tensor], Tensor], parameters: Iterable[nn.Parameter], batches: Tensor, lr: float) -> None:
    """One update for each of the `batches` of row numbers, at a rate that falls to 0."""
    trained = list(parameters)
    adam = torch.optim.AdamW(trained, lr, fused=True)
    for update, rows in enumerate(batches):
        adam.param_groups[0]["lr"] = lr * min(1, (update + 1) / 20, 1.5 * (1 - update / len(batches)))
        loss(rows).backward()
        adam.step()
        adam.zero_grad()


class Linear:
    """A least-squares fit. With `[members, rows, inputs]` there is one for each member."""

    def __init__(self, x: Tensor, y: Tensor, ridge: float = 1e-5) -> None:
        x = functional.pad(x, (0, 1), value=1.0).double()
        gram = x.mT @ x / x.shape[-2] + ridge * torch.eye(x.shape[-1], device=x.device)
        solution = torch.linalg.solve(gram, x.mT @ y.double() / x.shape[-2]).float()
        self.weight, self.bias = solution[..., :-1, :], solution[..., -1:, :]

    def __call__(self, x: Tensor) -> Tensor:
        return x @ self.weight + self.bias


def spread(x: Tensor) -> Tensor:
    """Each column's standard deviation, or 1 for a column that does not vary."""
    deviation = x.std(0, correction=0)
    return torch.where(deviation > 1e-6 * x.abs().mean(0), deviation, 1.0)
