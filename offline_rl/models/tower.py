"""A tower turns observations into features: an encoder, then memory if there is any, then more layers."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from offline_rl.core.batch import Batch, Tree, tree_map
from offline_rl.models.layers import MLP
from offline_rl.models.recurrent import PreviousStep, RecurrentNetwork, State, select_state

Preprocess = Callable[[Tree], Tree]


class Tower(nn.Module):
    def __init__(self, encoder: nn.Module, previous: PreviousStep, memory: RecurrentNetwork | None, post: MLP) -> None:
        super().__init__()
        self.encoder, self.previous, self.memory, self.post = encoder, previous, memory, post
        self.output_size = post.output_size

    def initial_state(self) -> State:
        return tuple(self.memory.initial_state()) if self.memory else ()

    def forward(
        self, batch: Batch, preprocess: Preprocess, state: State = (), *, stop_at_padding: bool = False
    ) -> tuple[Tensor, State]:
        """Features `[B, F]` or `[B, T, F]`. An empty `state` means the start of an episode, or of the burn-in."""
        obs, mask = preprocess(batch["obs"]), batch.get("mask")
        features = self.encoder(obs if mask is None else tree_map(lambda x: x.flatten(0, 1), obs))
        if self.memory:
            rows = features.shape[0]
            if self.previous.output_size:
                features = torch.cat([features, self.previous(batch, rows)], dim=1)
            seq_lens = features.new_ones(rows, dtype=torch.int64) if mask is None else mask.sum(1).long()
            state = state or self._starting_state(batch, preprocess, seq_lens)
            stop_at_padding = stop_at_padding and mask is not None
            features, state = self.memory(features, state, seq_lens, stop_at_padding=stop_at_padding)
        features = self.post(features)
        return features if mask is None else features.unflatten(0, mask.shape), state

    def _starting_state(self, batch: Batch, preprocess: Preprocess, seq_lens: Tensor) -> State:
        initial = tuple(x.to(seq_lens.device).expand(len(seq_lens), *x.shape) for x in self.initial_state())
        if "burn_in" not in batch:
            return initial
        with torch.no_grad():
            _, warmed = self(batch["burn_in"], preprocess, initial)
        return select_state(batch["burn_in"]["mask"][:, 0] > 0, warmed, initial)
