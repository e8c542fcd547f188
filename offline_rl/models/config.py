"""The shape of a model."""

from typing import Annotated, Any, Literal, Self

import numpy as np
from gymnasium.spaces import Box, Space
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from offline_rl.core import imports, spaces
from offline_rl.core.goals import has_continuous_goals
from offline_rl.core.options import Options
from offline_rl.core.pictures import Shrinker, is_depth_map

Activation = Literal["tanh", "relu", "elu", "silu"]
_OF_PICTURES = ("conv_filters", "image_encoder", "image_channels", "pretrained_encoder")


class ChunksConfig(Options):
    """The options under `model.chunks.`: a policy that plans several actions at once."""

    length: NonNegativeInt = 0
    """Actions predicted at once. It is 0 for a policy that takes one step at a time."""
    executed: NonNegativeInt = 0
    """How many of them are taken before the next plan. 0 chooses: by evaluation, or without that by the data."""
    smooth: bool = True
    """Whether each plan continues the one before and is faded in while it is executed, so that commands do not jump."""
    history: PositiveInt = 2
    """Observations seen, the newest included."""
    sampling_steps: NonNegativeInt = 10
    """Euler steps from noise to a chunk. 0 learns the mean chunk instead, by regression."""
    width: PositiveInt = 256
    """Of the head's residual blocks."""
    blocks: PositiveInt = 3
    """Their number."""
    steered: bool = False
    """Freeze the policy, and learn the noise that its plans start from. `ppo --init` of a `flow` run sets it."""


class ModelConfig(Options):
    """The options under `model.`."""

    obs_keys: list[str] = Field(default=[])
    """The entries of a Dict observation to use, a nested one as `a.b`; empty uses all. An action mask is kept."""
    fcnet_hiddens: list[PositiveInt] = Field(default=[64, 64])
    """Widths of the encoder's layers."""
    fcnet_activation: Activation = "tanh"
    """Activation after each of them."""
    layer_norm: bool = False
    """Normalise each layer before its activation."""
    post_fcnet_hiddens: list[PositiveInt] = Field(default=[])
    """Widths of further layers, after the encoder and the memory."""
    conv_filters: list[list[PositiveInt]] = Field(default=[])
    """`[channels, kernel, stride]` per convolution of an image; empty chooses by its size."""
    image_size: list[Annotated[int, Field(ge=8)]] = Field(default=[])
    """`[height, width]` to which larger pictures are shrunk, as they are read and inside the policy. Empty keeps their
    size. It is [96, 128] by default if a camera has over 128x128 pixels, or [224, 224] for a pretrained encoder."""
    image_encoder: Literal["spatial_softmax", "flatten"] = "flatten"
    """How convolutions end: in the places of what they find, or flattened."""
    image_channels: PositiveInt = 16
    """Points that a spatial softmax finds, and the width of the first convolution before it."""
    random_shift: float = Field(default=0.0, ge=0, lt=0.5)
    """In training, move pictures at random by up to this fraction of their shorter side. Above 0, a pretrained encoder
    has to run at every update, and not once for each frame."""
    pretrained_encoder: str = ""
    """`module:name` of a function that gives a network for pictures, which stays frozen."""
    weight_init: Literal["orthogonal", "xavier"] = "orthogonal"
    """How layers start. `orthogonal` also starts the action head near zero."""
    vf_share_layers: bool = False
    """Whether the value head reads the policy's network, memory included, instead of its own."""

    action_distribution: Literal["gaussian", "squashed", "mixture", "beta", "deterministic"] = "gaussian"
    """For Box actions. Discrete kinds are categorical, and a Simplex is Dirichlet."""
    mixture_components: PositiveInt = 5
    """Gaussians in a `mixture`, which can hold several right answers for one state."""
    free_log_std: bool = True
    """Whether a Gaussian's deviation is a parameter of its own, instead of depending on the state."""
    squash_actions: bool = False
    """Pass the mean of bounded actions through tanh. Otherwise actions are clipped."""
    normalize_actions: bool = True
    """Let networks read and write bounded actions in [-1, 1]. Batches hold environment units either way."""
    normalize_observations: bool = True
    """Standardise vectors: by the demonstrations if there are any, otherwise by running statistics."""
    relative_goal: bool = False
    """Show the networks `desired_goal` less `achieved_goal`, in place of the desired goal itself."""
    wrap_angles: bool = True
    """Find the inputs and actions that wrap around in the demonstrations, and learn them as angles."""
    remove_spikes: bool = True
    """Leave out single demonstrated values that lie far from the steps before and after."""
    action_mask_key: str = "action_mask"
    """The entry of a Dict observation that marks legal discrete actions with 1."""

    history: PositiveInt = 1
    """Observations that the policy sees: the newest, and the changes that led to it. It is a memory without weights."""
    use_lstm: bool = False
    """Put an LSTM after the encoder."""
    lstm_cell_size: PositiveInt = 64
    """Its width."""
    lstm_use_prev_action: bool = False
    """Feed the memory the previous action."""
    lstm_use_prev_reward: bool = False
    """Feed the memory the previous reward."""
    max_seq_len: PositiveInt = 20
    """Length of the sequences that a recurrent model trains on."""
    burn_in: NonNegativeInt = 10
    """Steps that rebuild the state before a sequence from demonstrations or replay; at most `max_seq_len` are used."""
    time_major: bool = Field(default=False, alias="_time_major")
    """Give `forward_rnn` its inputs as `[T, B, F]`."""

    chunks: ChunksConfig = ChunksConfig()

    custom_model: str = ""
    """`module:name` of a `Model`, a `RecurrentNetwork`, or any `nn.Module` to use as the encoder."""
    custom_model_config: dict[str, Any] = Field(default={})
    """Keyword arguments for it."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if any(len(layer) != 3 for layer in self.conv_filters):
            raise ValueError("each entry of model.conv_filters is [channels, kernel, stride]")
        if len(self.image_size) not in (0, 2):
            raise ValueError("model.image_size is [height, width], or [] to keep each camera's own")
        if self.custom_model_config and not self.custom_model:
            raise ValueError("model.custom_model_config needs model.custom_model")
        if (self.lstm_use_prev_action or self.lstm_use_prev_reward) and not (self.use_lstm or self.custom_model):
            raise ValueError("lstm_use_prev_action and lstm_use_prev_reward feed a memory, so set model.use_lstm=true")
        if self.history > 1 and (self.use_lstm or self.replaced_part == "memory"):
            raise ValueError("a model has one memory, so leave model.history at 1 beside a recurrent network")
        if self.chunks.length and (self.use_lstm or self.history > 1 or self.replaced_part == "memory"):
            raise ValueError("a chunked policy has no memory but model.chunks.history, so raise that instead")
        if self.chunks.steered and not (self.chunks.executed and self.chunks.sampling_steps):
            raise ValueError(
                "steering needs a flow run from --init that samples, with model.chunks.sampling_steps above 0"
            )
        if self.chunks.executed > self.chunks.length > 0:
            raise ValueError("model.chunks.executed cannot exceed model.chunks.length")
        return self

    @property
    def kept_keys(self) -> list[str]:
        return [*self.obs_keys, self.action_mask_key] if self.obs_keys else []

    def sees_picture(self, leaf: Space) -> bool:
        """Whether a leaf of the observation is convolved."""
        if self.image_size and is_depth_map(leaf):
            return True
        return spaces.is_image(leaf) if self.image_encoder == "flatten" else spaces.is_picture(leaf)

    @property
    def replaced_part(self) -> str | None:
        return replaced_part(self.custom_model)

    def has_gaussian(self, action_space: Space) -> bool:
        return (
            self.action_distribution in ("gaussian", "squashed")
            and not self.chunks.length
            and bool(_plain_boxes(action_space))
        )

    def idle_options(self, observation_space: Space, action_space: Space) -> dict[str, str]:
        """Keys that have no effect on this model, each with the reason."""
        idle = self._idle_for_observations(observation_space) | self._idle_for_actions(action_space)
        if self.replaced_part == "encoder":
            idle |= dict.fromkeys(("fcnet_hiddens", *_OF_PICTURES), "model.custom_model is the encoder")
        if not self.post_fcnet_hiddens and (self.replaced_part == "encoder" or not self.fcnet_hiddens):
            idle |= dict.fromkeys(("fcnet_activation", "layer_norm"), "there are no built-in layers")
        if self.chunks.length:
            of_steps = (
                "action_distribution",
                "free_log_std",
                "squash_actions",
                "normalize_actions",
                "mixture_components",
            )
            idle |= dict.fromkeys(of_steps, "actions come in chunks")
            if "fcnet_activation" in idle and self.replaced_part != "model":
                idle["weight_init"] = idle["fcnet_activation"]
        else:
            idle["chunks."] = "actions do not come in chunks"
        if not self.use_lstm:
            idle["lstm_cell_size"] = "model.use_lstm is off"
        if (self.use_lstm or self.history > 1) and self.replaced_part != "model":
            idle["_time_major"] = "the built-in memory computes the same either way"
        if min(self.burn_in, ModelConfig.model_fields["burn_in"].default) >= self.max_seq_len:  # as with the default
            idle["burn_in"] = "no more than model.max_seq_len steps are used"
        if not self.use_lstm and self.history == 1 and self.replaced_part in (None, "encoder"):
            idle |= dict.fromkeys(("max_seq_len", "burn_in", "_time_major"), "the model has no memory")
        return {f"model.{key}": reason for key, reason in idle.items()}

    def idle_without_value(self) -> dict[str, str]:
        """For an algorithm that does not train the model's value. A custom loss still may."""
        return {} if self.replaced_part == "model" else {"model.vf_share_layers": "no state value is learned"}

    def _idle_for_observations(self, space: Space) -> dict[str, str]:
        idle, tree, shrinker = {}, spaces.space_tree(space), Shrinker(self.image_size, space)
        sides = [
            sorted(leaf.shape)[-2] for leaf in spaces.leaf_spaces(shrinker.space(space)) if spaces.is_picture(leaf)
        ]
        if not shrinker.small:
            idle["image_size"] = "no picture is larger"
        if self.image_encoder == "flatten" and not self.pretrained_encoder:
            idle["image_channels"] = "model.image_encoder is flatten"
        if self.pretrained_encoder:
            idle["conv_filters"] = "model.pretrained_encoder reads the pictures"
        if 0 < self.random_shift * max(sides, default=0) < 1:
            idle["random_shift"] = "it comes to less than a pixel"
        if not sides:
            idle |= dict.fromkeys((*_OF_PICTURES, "random_shift", "image_size"), "the observations hold no picture")
        if not has_continuous_goals(space):
            idle["relative_goal"] = "the observations hold no continuous achieved_goal and desired_goal"
        if not isinstance(tree, dict):
            idle["obs_keys"] = "the observation is no Dict"
        if not has_vectors(space):
            idle["normalize_observations"] = "the observations hold no vector"
        if spaces.action_mask(tree, self.action_mask_key) is None and spaces.action_mask(tree) is None:
            idle["action_mask_key"] = "the observations have no such entry"
        return idle

    def _idle_for_actions(self, space: Space) -> dict[str, str]:
        idle, boxes = {}, _plain_boxes(space)
        if self.action_distribution == "squashed":
            idle["squash_actions"] = "a squashed distribution always does so"
        elif self.action_distribution != "gaussian":
            idle["free_log_std"] = "the distribution is not Gaussian"
        if self.action_distribution != "mixture":
            idle["mixture_components"] = "the distribution is not a mixture"
        if self.action_distribution == "beta":
            idle["squash_actions"] = "a Beta distribution keeps within the bounds by itself"
        if not any((box.bounded_below & box.bounded_above).any() for box in boxes):
            idle["squash_actions"] = "the actions have no bounds"
        if all((box.low == -1).all() and (box.high == 1).all() for box in boxes):
            idle["normalize_actions"] = "the actions lie in [-1, 1] already"
        if not boxes:
            for_boxes = ("action_distribution", "free_log_std", "mixture_components", "squash_actions")
            idle |= dict.fromkeys((*for_boxes, "normalize_actions"), "the actions are discrete or a Simplex")
        if all(isinstance(leaf, Box) for leaf in spaces.leaf_spaces(space)):
            idle["action_mask_key"] = "only discrete actions are masked"
        return idle


def replaced_part(custom_model: str | None) -> str | None:
    """What a user's class stands in for: the "encoder", the "memory" or the whole "model"."""
    return getattr(imports.resolve(custom_model), "replaces", "encoder") if custom_model else None


def has_vectors(space: Space) -> bool:
    """Whether any part of an observation is standardised."""
    boxes = [leaf for leaf in spaces.leaf_spaces(space) if isinstance(leaf, Box)]
    return not all(spaces.is_picture(box) and box.dtype == np.uint8 for box in boxes)


def _plain_boxes(space: Space) -> list[Box]:
    return [x for x in spaces.leaf_spaces(space) if isinstance(x, Box) and not isinstance(x, spaces.Simplex)]
