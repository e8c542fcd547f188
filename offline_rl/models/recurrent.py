"""Memory: the base class for users' recurrent networks, and the built-in LSTM."""

from collections.abc import Sequence

import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Space, Tuple
from torch import Tensor, nn

from offline_rl.core import spaces
from offline_rl.core.batch import Batch, leaves
from offline_rl.models.config import ModelConfig
from offline_rl.models.preprocessing import ActionScale, Floats, OneHot

State = tuple[Tensor, ...]
"""A model's memory: tensors with one row per environment or sequence. Empty without memory."""


class RecurrentNetwork(nn.Module):
    """The base class for a recurrent network of your own, which follows the model's encoder.

    A subclass takes the width of its input as its first argument, and writes `initial_state` and `forward_rnn`. The
    base class adds and removes the time axis, and keeps padding out of the final state. Give the subclass as the option
    `model.custom_model`.

    Example:
        ```python
        import torch


        class GRU(offline_rl.RecurrentNetwork):
            def __init__(self, input_size):
                super().__init__()
                self.gru = torch.nn.GRU(input_size, 32, batch_first=True)

            def initial_state(self):
                return [self.gru.weight_hh_l0.new_zeros(32)]

            def forward_rnn(self, inputs, state, seq_lens):
                outputs, hidden = self.gru(inputs, state[0][None].contiguous())
                return outputs, [hidden[0]]


        demos = "datasets/cartpole-expert.parquet"
        offline_rl.train("bc", demos=demos, steps=2000, out="run", options={"model.custom_model": GRU})
        ```
    """

    replaces = "memory"
    time_major = False

    def initial_state(self) -> Sequence[Tensor]:
        """Give the state at the start of an episode.

        Returns:
            The tensors of the state, without a batch axis.
        """
        raise NotImplementedError

    def forward_rnn(self, inputs: Tensor, state: State, seq_lens: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        """Run the network over sequences.

        Args:
            inputs: The features `[B, T, F]`, or `[T, B, F]` if the attribute `time_major` is True.
            state: The tensors of the state before the first step, each `[B, ...]`.
            seq_lens: The number of steps in each sequence that are not padding, `[B]`.

        Returns:
            The outputs, with the same first two axes as `inputs`, and the state after step T.
        """
        raise NotImplementedError

    def forward(
        self, inputs: Tensor, state: State, seq_lens: Tensor | np.ndarray, *, stop_at_padding: bool = True
    ) -> tuple[Tensor, State]:
        """Map `[B * T, F]` to `[B * T, outputs]`, and give the state after each sequence's last real step.

        That state takes one call per time step. Without `stop_at_padding` there is one call in all, and the
        state is right only for sequences of full length.
        """
        seq_lens = torch.as_tensor(seq_lens, device=inputs.device)
        sequences = inputs.unflatten(0, (seq_lens.shape[0], -1))
        if not stop_at_padding:
            outputs, state = self._batch_major(sequences, state, seq_lens)
            return outputs.flatten(0, 1), state
        steps = []
        for t in range(sequences.shape[1]):
            output, following = self._batch_major(sequences[:, t : t + 1], state, torch.ones_like(seq_lens))
            state = select_state(t < seq_lens, following, state)
            steps.append(output)
        return torch.cat(steps, dim=1).flatten(0, 1), state

    def _batch_major(self, inputs: Tensor, state: State, seq_lens: Tensor) -> tuple[Tensor, State]:
        outputs, after = self.forward_rnn(inputs.transpose(0, 1) if self.time_major else inputs, state, seq_lens)
        return outputs.transpose(0, 1) if self.time_major else outputs, tuple(after)


def select_state(condition: Tensor, chosen: State, otherwise: State) -> State:
    return tuple(torch.where(condition.view(-1, *[1] * (a.ndim - 1)), a, b) for a, b in zip(chosen, otherwise))


class LSTM(RecurrentNetwork):
    def __init__(self, input_size: int, cell_size: int, time_major: bool = False) -> None:
        super().__init__()
        self.time_major = time_major
        self.lstm = nn.LSTM(input_size, cell_size, batch_first=not time_major)

    def initial_state(self) -> State:
        zeros = next(self.parameters()).new_zeros(self.lstm.hidden_size)
        return zeros, zeros

    def forward_rnn(self, inputs: Tensor, state: State, seq_lens: Tensor) -> tuple[Tensor, State]:
        outputs, (h, c) = self.lstm(inputs, tuple(part.unsqueeze(0).contiguous() for part in state))
        return outputs, (h[0], c[0])


class History(RecurrentNetwork):
    """The newest input and the changes that led to it, as one vector. The first input stands in for earlier ones."""

    change_scale: Tensor

    def __init__(self, input_size: int, length: int) -> None:
        super().__init__()
        self.length = length
        self.register_buffer("change_scale", torch.ones(input_size))

    def initial_state(self) -> State:
        """The earlier inputs, the oldest first, and whether there are any."""
        return self.change_scale.new_zeros(self.length - 1, len(self.change_scale)), self.change_scale.new_zeros(1)

    def forward_rnn(self, inputs: Tensor, state: State, seq_lens: Tensor) -> tuple[Tensor, State]:
        (past, has_begun), steps = state, inputs.shape[1]
        every = torch.cat([torch.where(has_begun[:, None] > 0, past, inputs[:, :1]), inputs], 1)
        changes = every.diff(dim=1) * self.change_scale
        windows = torch.stack([changes[:, t : t + self.length - 1].flatten(1) for t in range(steps)], 1)
        return torch.cat([inputs, windows], 2), (every[:, steps:], torch.ones_like(has_begun))


class PreviousStep(nn.Module):
    """The previous action and then the previous reward as inputs. Both are all zero at an episode's start."""

    def __init__(self, action_space: Space, config: ModelConfig) -> None:
        super().__init__()
        self.action_space, self.use_reward = action_space, config.lstm_use_prev_reward
        leaf_spaces = spaces.leaf_spaces(action_space) if config.lstm_use_prev_action else []
        self.parts = nn.ModuleList(self._part(leaf, config) for leaf in leaf_spaces)
        self.output_size = sum(map(spaces.flat_size, leaf_spaces)) + self.use_reward

    @staticmethod
    def _part(leaf: Space, config: ModelConfig) -> nn.Module:
        if isinstance(leaf, Box):
            return ActionScale(leaf, config.normalize_actions)
        return OneHot(leaf) if spaces.is_categorical(leaf) else Floats()

    def forward(self, batch: Batch, rows: int) -> Tensor:
        columns = []
        if self.parts:
            actions = batch["prev_actions"]
            if isinstance(self.action_space, Dict | Tuple) and isinstance(actions, Tensor):
                actions = spaces.unflatten(self.action_space, actions, one_hot=False)
            # The environment received, and files hold, the clipped action.
            columns = [
                part(part.clip(x) if isinstance(part, ActionScale) else x)
                for part, x in zip(self.parts, leaves(actions))
            ]
        if self.use_reward:
            columns.append(batch["prev_rewards"])
        inputs = torch.cat([column.reshape(rows, -1) for column in columns], dim=1)
        return inputs * ~batch["is_first"].reshape(rows, 1) if "is_first" in batch else inputs
