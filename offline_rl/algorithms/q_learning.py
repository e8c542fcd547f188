"""What the learners with action values share: the critic, target networks, and looking ahead in a batch."""

import copy
from collections.abc import Sequence

import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from offline_rl import spaces
from offline_rl.batch import Batch, tree_map
from offline_rl.models.config import Activation
from offline_rl.models.critics import Critics
from offline_rl.models.layers import MLP
from offline_rl.models.model import Model
from offline_rl.models.preprocessing import ActionScale, Preprocessor
from offline_rl.models.tower import Tower


class QFunction(nn.Module):
    """One or two critics on one tower. The action joins the tower's features at the critics' input.

    With `shared`, the tower is the actor's own encoder and memory, and training it falls to the critic.
    """

    def __init__(
        self, model: Model, count: int, widths: Sequence[int], activation: Activation, layer_norm: bool, shared: bool
    ) -> None:
        super().__init__()
        assert isinstance(model.action_space, Box)
        actor, leaves = model.actor, spaces.leaf_spaces(model.observation_space)
        if shared:
            self.tower = Tower(
                actor.encoder, actor.previous, actor.memory, MLP(actor.post.input_size, [], model.config)
            )
        else:  # plain vectors go straight to the critics
            needs_encoder = model.is_recurrent or any(map(spaces.is_image, leaves))
            self.tower = model.build_tower(model.config.fcnet_hiddens[-1:] if needs_encoder else [], [])
        self.preprocess = model.preprocess
        self.scale = ActionScale(model.action_space, model.config.normalize_actions)
        inputs = self.tower.output_size + model.action_space.shape[0]
        self.critics = Critics(count, inputs, widths, activation, layer_norm)

    def features(self, batch: Batch) -> Tensor:
        return self.tower(batch, self.preprocess)[0]

    def forward(self, features: Tensor, actions: Tensor, first_only: bool = False) -> Tensor:
        """`[critics, ...]`."""
        return self.critics(torch.cat([features, self.scale(actions)], -1), first_only).squeeze(-1)


class Targets(nn.ModuleDict):
    """Slow copies of networks. They share the originals' normalisers, which are not learned."""

    def __init__(self, **networks: nn.Module) -> None:
        online = nn.ModuleDict(networks)
        shared = {id(part): part for part in online.modules() if isinstance(part, Preprocessor | ActionScale)}
        super().__init__(dict(copy.deepcopy(online, shared).items()))
        self.requires_grad_(False)
        self._online = [online]  # in a list, so that it does not become a submodule
        self._pairs: tuple[list[Tensor], list[Tensor], list[tuple[Tensor, Tensor]]] | None = None

    def train(self, mode: bool = True) -> "Targets":
        return super().train(False)

    @torch.no_grad()
    def follow(self, tau: float) -> None:
        """`target = tau * online + (1 - tau) * target`. Buffers, such as batch norm's counters, are copied."""
        if self._pairs is None:  # found on first use, when the networks have reached their device
            buffers = [(a, b) for a, b in zip(self.buffers(), self._online[0].buffers()) if a is not b]
            self._pairs = list(self.parameters()), list(self._online[0].parameters()), buffers
        targets, sources, buffers = self._pairs
        torch._foreach_lerp_(targets, sources, tau)
        for target, source in buffers if tau else ():
            target.copy_(source)


def successors(batch: Batch) -> Batch:
    """The inputs from which to compute values of what follows. Pass those values to `at_successors`.

    A sequence runs from its first observation through all its next ones, so that memory arrives with them.
    """
    if "mask" not in batch:
        return Batch(obs=batch["new_obs"])
    following = Batch(
        obs=batch["new_obs"],
        prev_actions=batch["actions"],
        prev_rewards=batch["step_rewards"],
        is_first=torch.zeros_like(batch["is_first"]),
        mask=batch["mask"],
    )
    extended = tree_map(lambda rest, first: torch.cat([first[:, :1], rest], 1), following, batch)
    return Batch(extended, **batch.select("burn_in"))


def at_successors(batch: Batch, values: Tensor) -> Tensor:
    """For each step, the value where its n-step window ends."""
    return values[:, 1:].gather(1, batch["last_step"]) if "mask" in batch else values
