"""Behaviour cloning as a term of another algorithm's loss."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from offline_rl.core.batch import Batch
from offline_rl.data.demos.gathering import Demos
from offline_rl.data.loading import Sources
from offline_rl.models.chunks import Chunks
from offline_rl.models.model import Losses, Model, ModelOutput
from offline_rl.models.recurrent import State


class ImitationTerm(NamedTuple):
    weight: float | Sequence[Sequence[float]]
    """A constant, or a schedule."""
    batch_size: int
    fixed_spread: bool
    """Leave a Gaussian's standard deviation alone, so that noisy demonstrations do not widen it."""


def step_losses(model: Model, demos: Batch, fixed_spread: bool = False) -> Tensor:
    """`-log pi(a_demo | s_demo)`, the squared error of a deterministic policy, or the flow loss of a chunked one.

    Args:
        model: The policy.
        demos: Demonstrated steps. Where they have `cloned_ahead`, each chunk counts for only so many actions.
        fixed_spread: Leave a Gaussian's deviation alone.

    Returns:
        One loss for each step.
    """
    distribution = model.distribution(demos)
    if fixed_spread:
        distribution = distribution.with_fixed_spread()
    if isinstance(distribution, Chunks) and "cloned_ahead" in demos:
        distribution.future_actions = _held_at_last_cloned(demos)
        return distribution.imitation_loss(demos["actions"], demos["cloned_ahead"])
    return distribution.imitation_loss(demos["actions"])


def _held_at_last_cloned(demos: Batch) -> Tensor:
    """The flow is shown the whole noisy chunk, so actions that do not count are replaced, as at an episode's end."""
    chunks = torch.cat([demos["actions"][:, None], demos["future_actions"]], 1)
    places = torch.arange(1, chunks.shape[1], device=chunks.device)
    held = torch.minimum(places, (demos["cloned_ahead"][:, None] - 1).clamp(min=0)).long()
    return chunks.gather(1, held.reshape(*held.shape, *[1] * (chunks.ndim - 2)).expand_as(demos["future_actions"]))


def imitation_loss(model: Model, demos: Batch, fixed_spread: bool = False) -> Tensor:
    """Average `step_losses`.

    Args:
        model: The policy.
        demos: Demonstrated steps, which count by their `step_weights` if they have any.
        fixed_spread: Leave a Gaussian's deviation alone.

    Returns:
        The mean loss.
    """
    losses = step_losses(model, demos, fixed_spread)
    if "step_weights" not in demos:
        return demos.mean(losses)
    return demos.sum(demos["step_weights"] * losses) / demos.sum(demos["step_weights"]).clamp(min=1e-12)


def with_imitation(losses: Losses, term: Tensor, weight: Tensor) -> tuple[Losses, dict[str, Tensor]]:
    """Only the policy's loss gets the term: on the critic's too, it would count twice. Also gives the two apart."""
    metrics = {"policy_loss": losses["policy"].detach(), "imitation_loss": term.detach()}
    return {**losses, "policy": losses["policy"] + weight * term}, metrics


class ImitationModel(nn.Module):
    """A wrapper that adds a behaviour cloning term to a model's policy loss, for a training loop of your own.

    Each call of `custom_loss` adds `weight * imitation_loss` on a new batch of demonstrations. You do not need this
    class with `train`, where `demos=` adds the same term.

    Args:
        model: The model to wrap.
        input_files: The demonstrations: a path, a `Dataset` or a stream, or a list of them.
        weight: The weight of the imitation loss.
        batch_size: The number of demonstrated steps in each imitation loss.
        fixed_spread: Whether to fit only the mean of a Gaussian policy, and not its standard deviation.
        seed: The seed for drawing demonstrated steps. By default it comes from torch's generator.

    Example:
        ```python
        import torch

        model = offline_rl.ImitationModel(offline_rl.Run("run").load_model(), "datasets/cartpole-expert.parquet")
        losses = model.custom_loss({"policy": torch.zeros(())}, offline_rl.Batch())
        losses["policy"].backward()
        ```
    """

    def __init__(
        self,
        model: Model,
        input_files: Sources | Demos,
        weight: float = 10.0,
        *,
        batch_size: int = 256,
        fixed_spread: bool = False,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        self.model, self.fixed_spread = model, fixed_spread
        self.reader = model.make_reader(input_files, batch_size, seed)
        self.weight = nn.Buffer(torch.tensor(weight, device=model.device))
        self._metrics: dict[str, Tensor] = {}

    def forward(self, batch: Batch, state: State | None = None) -> ModelOutput:
        return self.model(batch, state)

    def imitation_loss(self) -> Tensor:
        return imitation_loss(self.model, self.reader.next(), self.fixed_spread)

    def custom_loss(self, losses: Losses, batch: Batch) -> Losses:
        """Add the imitation term to the policy loss, and then call the wrapped model's `custom_loss`.

        Args:
            losses: Your losses by name. The one named "policy" gets the term.
            batch: Your training batch, which is passed on to the wrapped model.

        Returns:
            The losses to minimise.
        """
        self._metrics = {}
        if "policy" in losses:
            losses, self._metrics = with_imitation(losses, self.imitation_loss(), self.weight)
        return self.model.custom_loss(losses, batch)

    def metrics(self) -> Mapping[str, Tensor | float]:
        """Report the parts of the latest policy loss.

        Returns:
            `policy_loss` and the unweighted `imitation_loss`, with the wrapped model's own metrics.
        """
        return {**self._metrics, **self.model.metrics()}
