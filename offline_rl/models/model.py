"""The model that every algorithm trains."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from gymnasium.spaces import Box, Space
from torch import Tensor, nn

from offline_rl.core import imports, spaces
from offline_rl.core.batch import Batch, Tree, leaves, take, tree_map, with_leaves
from offline_rl.core.errors import OfflineRLError, summary
from offline_rl.core.names import Names
from offline_rl.core.pictures import Shrinker
from offline_rl.data.dataset import Dataset
from offline_rl.data.demos.corrections import INTERVENED, WEIGHT_COLUMNS, with_own_steps_masked
from offline_rl.data.demos.gathering import Demos, gather, unbroken
from offline_rl.data.loading import Sources
from offline_rl.models.angles import Angles
from offline_rl.models.chunks import STEERING_WIDTH, ChunkHead, Chunks, Steering, steering_layers
from offline_rl.models.config import ModelConfig
from offline_rl.models.distributions import Distribution, Wrapped
from offline_rl.models.encoders import Encoder
from offline_rl.models.frozen_features import with_features
from offline_rl.models.heads import ActionHead, output_layer
from offline_rl.models.layers import MLP
from offline_rl.models.preprocessing import Preprocessor
from offline_rl.models.recurrent import LSTM, History, PreviousStep, RecurrentNetwork, State
from offline_rl.models.tower import Tower
from offline_rl.readers.reader import Reader
from offline_rl.readers.steps import BatchShape
from offline_rl.readers.tensors import to_numpy, to_tensors
from offline_rl.tracing.traceability import Traceability, is_declared_traceable, is_traceable, is_watched

Losses = dict[str, Tensor]

_OF_COMPUTING = ("forward", "__call__", "distribution", "action_mask", "initial_state", "train", "_choices", "_frame")
# A subclass's constructor takes no names, and may already call make_reader.
_names_of_new_model: ContextVar[Names] = ContextVar("names")


class ModelOutput(NamedTuple):
    """The results of one forward pass of a `Model`. Tensors start with the batch's shape, `[B]` or `[B, T]`.

    Attributes:
        distribution: The policy's distribution over actions, in the environment's units.
        value: The state value of each step.
        state: The recurrent state after the last step, as a tuple of tensors. It is empty for a model without memory.
        features: The policy network's last hidden layer, `[B, features]` or `[B, T, features]`.

    Example:
        ```python
        import torch

        model = offline_rl.Run("run").load_model()
        distribution, value, state, features = model(offline_rl.Batch(obs=torch.zeros(8, 4)))
        ```
    """

    distribution: Distribution
    value: Tensor
    state: State
    features: Tensor


class Model(nn.Module):
    """A policy and a value function. It takes raw observations, and gives actions in the environment's units.

    Subclass it to change the losses (`custom_loss`, `custom_optimizers`, `metrics`) or the networks (`build_encoder`,
    `build_memory`, `forward`), and give the subclass as the option `model.custom_model`. Its constructor then also
    receives `model.custom_model_config` as keyword arguments.

    Args:
        observation_space: The space of the observations.
        action_space: The space of the actions.
        config: The architecture. The default is `ModelConfig()`.

    Example:
        ```python
        class Regularised(offline_rl.Model):
            def custom_loss(self, losses, batch):
                activity = batch.mean(self(batch).features.square().mean(-1))
                return {**losses, "policy": losses["policy"] + 0.01 * activity}


        offline_rl.train("ppo", env="CartPole-v1", steps=20_000, out="run", options={"model.custom_model": Regularised})
        ```
    """

    replaces = "model"
    traceable = False
    """Set this to True in a subclass that keeps no Python state and never branches on values. Its code is then traced,
    and runs faster."""

    def __init__(self, observation_space: Space, action_space: Space, config: ModelConfig | None = None) -> None:
        super().__init__()
        self.config = config = config or ModelConfig()
        self.observation_space, self.action_space = spaces.narrowed(observation_space, config.kept_keys), action_space
        self.data_names = _names_of_new_model.get(Names())
        self.preprocess = Preprocessor(self.observation_space, config)
        self.action_angles: Any = nn.ModuleList(Angles() for _ in spaces.leaf_spaces(action_space))
        self.actor = self.build_tower(config.fcnet_hiddens, config.post_fcnet_hiddens)
        self.head: Any = (
            self._chunk_head() if config.chunks.length else ActionHead(self.actor.output_size, action_space, config)
        )
        self.value_tower = (
            None
            if config.vf_share_layers or config.chunks.steered
            else self.build_tower(config.fcnet_hiddens, config.post_fcnet_hiddens)
        )
        value_features = (self.value_tower or self.actor).output_size
        if config.chunks.steered:
            assert isinstance(self.head, ChunkHead)
            self.requires_grad_(False)
            self.steering, self.value_layers = Steering(self.head), steering_layers(self.head.seen_size)
            value_features = STEERING_WIDTH
        self.value_head = output_layer(value_features, 1, config, gain=1.0)
        self._actor_states = len(self.actor.initial_state())
        self._masked = not config.chunks.length and self._has_action_mask()
        self._critic: Callable[[Batch, Tensor | None], Tensor] | None = None
        self._part_names = tuple(self._modules)
        self._built_layout = self._layout()

    # Networks

    def build_encoder(self, widths: Sequence[int]) -> nn.Module:
        """Build the network that turns observations into features. Override it to use your own.

        It is called once for the policy, and again for each value function or critic with its own network.

        Args:
            widths: The widths of the fully connected layers that the options ask for.

        Returns:
            A module from preprocessed observations, with one batch axis, to `[B, features]`.
        """
        custom = _custom_class(self.config)
        if custom and not issubclass(custom, Model | RecurrentNetwork):
            return _construct(custom, self.config, self.preprocess.space)
        return Encoder(self.observation_space, widths, self.config)

    def build_memory(self, input_size: int) -> RecurrentNetwork | None:
        """Build the recurrent network that follows the encoder. Override it to use your own.

        Args:
            input_size: The width of the encoder's features, plus any previous action and reward.

        Returns:
            The network, or None for a model without memory.
        """
        config, custom = self.config, _custom_class(self.config)
        if custom and issubclass(custom, RecurrentNetwork):
            if config.use_lstm:
                raise OfflineRLError(f"{config.custom_model} is recurrent already. Leave model.use_lstm off.")
            memory = _construct(custom, config, input_size)
            memory.time_major = memory.time_major or config.time_major
            return memory
        if config.history > 1:
            return History(input_size, config.history)
        return LSTM(input_size, config.lstm_cell_size, config.time_major) if config.use_lstm else None

    def build_tower(self, widths: Sequence[int], post_widths: Sequence[int]) -> Tower:
        """A new network from observations to features, of the kind that the actor has."""
        device = self.device if hasattr(self, "value_head") else torch.device("cpu")  # a critic's tower comes later
        encoder, previous = self.build_encoder(widths).to(device), PreviousStep(self.action_space, self.config)
        with torch.no_grad():  # one pass finds the widths, so that users' modules need not state them
            features = encoder.eval()(self.preprocess(to_tensors(spaces.zeros(self.observation_space, 2), device)))
            if features.ndim != 2:
                raise OfflineRLError(f"An encoder must give [batch, features], not {list(features.shape)}.")
            if memory := self.build_memory(features.shape[1] + previous.output_size):
                state = tuple(torch.stack([part, part]).to(device) for part in memory.initial_state())
                inputs = features.new_zeros(2, features.shape[1] + previous.output_size)
                features, _ = memory.to(device).eval()(inputs, state, inputs.new_ones(2, dtype=torch.int64))
            elif previous.output_size:
                raise OfflineRLError("lstm_use_prev_action and lstm_use_prev_reward need model.use_lstm=true.")
        return Tower(encoder, previous, memory, MLP(features.shape[1], post_widths, self.config)).to(device)

    def _chunk_head(self) -> ChunkHead:
        assert isinstance(self.action_space, Box)
        known = sum(x.shape[1] for x in self.preprocess.vectors(to_tensors(spaces.zeros(self.observation_space, 1))))
        # An encoder without weights only repeats the vectors, which the head sees anyway.
        self._learns_frames = any(True for _ in self.actor.parameters()) or bool(self.config.custom_model) or not known
        frame_size = known + self.actor.output_size * self._learns_frames
        return ChunkHead(frame_size, known, self.action_space, self.config.chunks)

    def _has_action_mask(self) -> bool:
        key, choices = self.config.action_mask_key, sum(self.head.choices)
        mask = spaces.action_mask(spaces.space_tree(self.observation_space), key)
        if mask is not None and choices and getattr(mask, "shape", None) != (choices,):
            raise OfflineRLError(
                f"The observation's '{key}' is {mask}, but a mask for {self.action_space} has shape ({choices},). "
                "If it is no mask, set model.action_mask_key to another name."
            )
        return mask is not None and choices > 0

    # Scales

    def fit_scales(self, episodes: Dataset) -> None:
        """Take from demonstrations which entries are angles, and the scales of inputs and of unbounded actions."""
        offsets = unbroken(episodes).offsets
        if self.config.wrap_angles:
            self.preprocess.find_angles(episodes["obs"], offsets)
        if self.config.normalize_observations:
            self.preprocess.fit(episodes["obs"])
        if self.config.wrap_angles:
            parts = zip(self.action_angles, spaces.leaf_spaces(self.action_space), leaves(episodes["actions"]))
            for angles, leaf, column in parts:
                if isinstance(leaf, Box):
                    angles.fit(column, offsets, lambda: self.preprocess.bearings(self._vector_obs(episodes)))
        if not self.config.chunks.length:
            self.head.fit(self.turned_actions(episodes))

    def _vector_obs(self, episodes: Demos) -> Tree:
        return self.preprocess.without_pictures(episodes["obs"])

    def expect_angles(self, state: Mapping[str, Tensor], prefix: str = "") -> None:
        """Which entries are angles, and which planned actions are switches, is part of a policy's weights."""
        if isinstance(self.head, ChunkHead) and (self.head.gaps is None) == (f"{prefix}head.gaps" in state):
            self.head.gaps = torch.zeros(self.head.shape, device=self.device) if self.head.gaps is None else None
        for path, part in self.named_modules():
            if isinstance(part, Angles):
                part.make_room(state, f"{prefix}{path}.", self.device)

    def _load_from_state_dict(self, state: Any, prefix: str, *others: Any) -> None:
        if any(name.startswith(f"{prefix}head.") for name in state):  # and not a critic's weights alone
            self.expect_angles(state, prefix)
        super()._load_from_state_dict(state, prefix, *others)

    def turned_actions(self, episodes: Demos) -> Tree:
        """Demonstrated actions as the head learns them, with angles turned away from their seam."""
        if not any(self.action_angles):
            return episodes["actions"]
        bearings, actions = self.bearings(Batch(obs=self._vector_obs(episodes))), to_tensors(episodes["actions"])
        return to_numpy(with_leaves(actions, (own(x, bearings) for own, x in zip(self.action_angles, leaves(actions)))))

    def bearings(self, batch: Batch) -> Tensor | None:
        """What the centre of an angle among the actions follows, if any does."""
        if all(angles.readout is None for angles in self.action_angles):
            return None
        if "mask" not in batch:
            return self.preprocess.bearings(batch["obs"])
        steps = tree_map(lambda x: x.flatten(0, 1), batch["obs"])
        return self.preprocess.bearings(steps).unflatten(0, batch["mask"].shape)

    # Forward

    def initial_state(self) -> State:
        """Give the recurrent state at the start of an episode.

        Returns:
            A tuple of tensors without a batch axis. It is empty for a model without memory.
        """
        return self.actor.initial_state() + (self.value_tower.initial_state() if self.value_tower else ())

    def forward(self, batch: Batch, state: State | None = None) -> ModelOutput:
        """Run the policy and the value function on a batch. Nothing is cached between calls.

        Args:
            batch: Steps `[B]`, or sequences `[B, T]` with a `mask`, as tensors. `obs` holds raw observations.
            state: The recurrent state to start from. Without it, the model starts from the batch's `state_in` or
                `burn_in`, or else as at the start of an episode.

        Returns:
            The distribution, the value, the next state and the features. For sequences the next state is empty unless
            you pass `state`, because finding it takes one call per step.
        """
        wants_state = state is not None or "mask" not in batch
        state = tuple(state or batch.get("state_in", ()))
        features, after = self.actor(batch, self.preprocess, state[: self._actor_states], stop_at_padding=wants_state)
        value_features = features
        if self.value_tower:
            value_features, value_after = self.value_tower(
                batch, self.preprocess, state[self._actor_states :], stop_at_padding=wants_state
            )
            after += value_after
        distribution = self._choices(features, batch)
        if isinstance(distribution, Chunks) and distribution.steering:
            value_features = self.value_layers(distribution.seen)
        value = self.value_head(value_features)
        return ModelOutput(distribution, value.squeeze(-1), after if wants_state else (), features)

    def distribution(self, batch: Batch) -> Distribution:
        """Compute `self(batch).distribution` without the cost of the value network.

        Args:
            batch: Steps or sequences, as for `forward`.

        Returns:
            The policy's distribution over actions at each step.
        """
        if self.overrides("forward"):
            return self(batch).distribution
        features, _ = self.actor(batch, self.preprocess, tuple(batch.get("state_in", ()))[: self._actor_states])
        return self._choices(features, batch)

    def _choices(self, features: Tensor, batch: Batch) -> Distribution:
        if not self.config.chunks.length:
            choices = self.head(features, self.action_mask(batch["obs"]))
            return Wrapped(choices, self.action_angles, self.bearings(batch)) if any(self.action_angles) else choices
        frames = [self._frame(batch["obs"], features)]
        for age in range(self.config.chunks.history - 1):  # without a past, as at an episode's start, nothing has moved
            frames.append(
                self._frame(take(batch["past_obs"], (slice(None), age))) if "past_obs" in batch else frames[0]
            )
        chunks = self.head(torch.stack(frames, 1), batch.get("future_actions"))
        chunks.steering = self.steering(chunks.seen) if self.config.chunks.steered else None
        bearings = self.bearings(batch)
        chunks.angles, chunks.bearings = self.action_angles[0], None if bearings is None else bearings[:, None]
        return chunks

    def _frame(self, obs: Tree, features: Tensor | None = None) -> Tensor:
        """What a chunked head sees of one observation."""
        parts = self.preprocess.vectors(obs)
        if self._learns_frames:
            parts.append(self.actor(Batch(obs=obs), self.preprocess)[0] if features is None else features)
        return torch.cat(parts, 1)

    def augmented(self, batch: Batch) -> Batch:
        """The batch as training sees it."""
        return self.preprocess.shifted(batch, self.config.random_shift) if batch and self.config.random_shift else batch

    def action_mask(self, obs: Any) -> Tensor | None:
        return obs[self.config.action_mask_key] if self._masked else None

    # Hooks

    def custom_loss(self, losses: Losses, batch: Batch) -> Losses:
        """Change or add losses. Every algorithm calls this once per update.

        Args:
            losses: One scalar loss per optimizer. "policy" trains the policy and any parameters that you add to the
                model. "value" is present if the critic has its own network, and trains only the critic.
            batch: The batch of this update.

        Returns:
            The losses to minimise. A new name needs an optimizer of that name from `custom_optimizers`.
        """
        return losses

    def custom_optimizers(self) -> Mapping[str, torch.optim.Optimizer]:
        """Make optimizers for the losses that `custom_loss` adds. It is called once, when training starts.

        Returns:
            An optimizer for each added loss, by the loss's name. The names "policy" and "value" are reserved.
        """
        return {}

    def metrics(self) -> Mapping[str, Tensor | float]:
        """Report numbers after each update. They are averaged, and logged under `model/`.

        Returns:
            Numbers or scalar tensors, by name. Return tensors as they are, because `.item()` waits for the GPU.
        """
        return {}

    def critic_values(self, batch: Batch, actions: Tensor | None = None) -> Tensor:
        """Evaluate the algorithm's Q-networks, for use in `custom_loss`.

        Args:
            batch: The steps whose observations to use.
            actions: One action per step, in the environment's units. The default is the batch's own actions.

        Returns:
            Each Q-network's value at each step, `[critics, B]`.

        Raises:
            OfflineRLError: If the algorithm has no Q-networks.
        """
        if self._critic is None:
            raise OfflineRLError(
                "critic_values needs an algorithm with Q-networks, such as td3. Use self(batch).value."
            )
        return self._critic(batch, actions)

    def lend_critic(self, critic: Callable[[Batch, Tensor | None], Tensor]) -> None:
        """It belongs to the algorithm, so it does not become a submodule."""
        self._critic = critic

    # Conveniences

    @property
    def device(self) -> torch.device:
        """The device that holds the model's parameters."""
        return self.value_head.weight.device

    @property
    def is_recurrent(self) -> bool:
        return bool(self.initial_state())

    @property
    def networks(self) -> list[nn.Module]:
        """The parts that acting and the algorithm's own losses use, without those that a subclass added."""
        return [part for name in self._part_names if isinstance(part := getattr(self, name, None), nn.Module)]

    @property
    def traceability(self) -> Traceability:
        """That of the `networks`, whatever `custom_loss` does."""
        has_foreign_part = self.config.replaced_part in ("encoder", "memory") or self.config.pretrained_encoder
        if not (has_foreign_part or self.overrides("build_encoder") or self.is_rewired):
            return Traceability.BUILT_IN
        is_plain = not any(map(self.overrides, _OF_COMPUTING)) and not is_watched([self])
        if not (is_declared_traceable(self) or (is_plain and all(map(is_traceable, self.networks)))):
            return Traceability.NONE
        return Traceability.DECLARED if any(map(is_declared_traceable, self.modules())) else Traceability.KNOWN_LAYERS

    @property
    def is_rewired(self) -> bool:
        """Whether users' code has changed how its parts are joined, or listens to them."""
        parts = [inner for part in self.networks for inner in part.modules()]
        is_changed = any(map(self.overrides, (*_OF_COMPUTING, "build_memory", "build_tower")))
        return is_changed or self._layout() != self._built_layout or is_watched([self, *parts])

    def _layout(self) -> list[type]:
        return [type(inner) for part in self.networks for inner in part.modules()]

    @property
    def reads_whole_batch(self) -> bool:
        """Whether users' code sees its batches, and so may want any column."""
        return self.overrides("custom_loss") or self.overrides("forward")

    @property
    def has_separate_value(self) -> bool:
        """Whether the value can be trained without moving the policy."""
        return (self.value_tower is not None or self.config.chunks.steered) and not self.overrides("forward")

    def overrides(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Model, method)

    def value_parameters(self) -> list[nn.Parameter]:
        layers = self.value_layers if self.config.chunks.steered else self.value_tower
        return [*(layers.parameters() if layers else ()), *self.value_head.parameters()]

    def batch_shape(self, n_step: int = 0, gamma: float = 1.0) -> BatchShape:
        """How this model reads steps that hold no states: singly, as sequences with burn-in, or as windows."""
        if (chunks := self.config.chunks).length:
            return BatchShape(n_step=n_step, gamma=gamma, history=chunks.history, chunk=chunks.length)
        seq_len = self.config.max_seq_len if self.is_recurrent else 0
        return BatchShape(seq_len, min(self.config.burn_in, seq_len), n_step, gamma)

    def make_reader(self, input_files: Sources | Demos, batch_size: int = 256, seed: int | None = None) -> Reader:
        """Open demonstrations as a source of batches for this model.

        The data is checked against the model's spaces. Batches are on the model's device, and hold sequences or chunks
        if the model needs them.

        Args:
            input_files: A path, a `Dataset` or a stream, or a list of them.
            batch_size: The number of steps in a batch.
            seed: The seed for drawing steps. By default it comes from torch's generator, which a run seeds.

        Returns:
            A `Reader`, whose `next()` draws a new batch.
        """
        both = self.observation_space, self.action_space
        shrinker = Shrinker(self.config.image_size)
        demos = gather(input_files, both, self.config.kept_keys, self.data_names, checks_units=True, shrinker=shrinker)
        needed = ("obs", "actions", "rewards") if self.is_recurrent else ("obs", "actions")
        masked = with_own_steps_masked if INTERVENED in demos else None
        columns = None if self.reads_whole_batch else (*needed, *(WEIGHT_COLUMNS if masked else ()))
        shape, prepare = self.batch_shape(), with_features(self, masked)
        return Reader(demos, batch_size, seed=seed, device=self.device, shape=shape, columns=columns, prepare=prepare)


def build_model(
    observation_space: Space, action_space: Space, config: ModelConfig, names: Names | None = None
) -> Model:
    custom, token = _custom_class(config), _names_of_new_model.set(names or Names())
    try:
        if custom and issubclass(custom, Model):
            return _construct(custom, config, observation_space, action_space, config).eval()
        return Model(observation_space, action_space, config).eval()
    finally:
        _names_of_new_model.reset(token)


def overrides_forward(config: ModelConfig) -> bool:
    custom = _custom_class(config)
    return custom is not None and issubclass(custom, Model) and custom.forward is not Model.forward


def _custom_class(config: ModelConfig) -> type[nn.Module] | None:
    if not config.custom_model:
        return None
    custom = imports.resolve(config.custom_model)
    if not (isinstance(custom, type) and issubclass(custom, nn.Module)):
        raise OfflineRLError(
            f"model.custom_model must name a subclass of nn.Module, and {config.custom_model} is none."
        )
    return custom


def _construct(custom: type, config: ModelConfig, *arguments: Any) -> Any:
    try:
        return custom(*arguments, **config.custom_model_config)
    except TypeError as error:
        given = ", ".join([*(type(argument).__name__ for argument in arguments), *config.custom_model_config])
        raise OfflineRLError(
            f"Cannot build {config.custom_model}({given}): {summary(error)}. Check model.custom_model_config."
        ) from error
