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
    """The options under `model.chunks.`, for a policy that predicts a chunk of several actions at once."""

    length: NonNegativeInt = 0
    """The number of consecutive actions in a chunk, which the policy predicts at once. 0 means a policy that predicts
    one action at a time."""
    executed: NonNegativeInt = 0
    """How many actions of each chunk are executed before the policy predicts the next chunk. With 0 the run chooses: by
    evaluating several values if it has an environment, and otherwise by how long the demonstrated actions stay
    correlated."""
    smooth: bool = True
    """Correct the start of each chunk so that it continues the actions just executed, and commands do not jump between
    chunks. It needs at least 3 executed actions per chunk."""
    history: PositiveInt = 2
    """The number of consecutive observations that a chunk is predicted from, including the newest."""
    sampling_steps: NonNegativeInt = 10
    """The number of Euler steps that turn noise into a chunk. 0 replaces flow matching with regression to the mean
    chunk."""
    width: PositiveInt = 256
    """The width of the residual blocks in the network that predicts a chunk."""
    blocks: PositiveInt = 3
    """The number of residual blocks in the network that predicts a chunk."""
    steered: bool = False
    """Freeze the flow policy, and train only a small network that chooses the noise from which each chunk is sampled.
    `ppo` sets this when `--init` names a `flow` run."""


class ModelConfig(Options):
    """The architecture of a `Model`. These are the options under `model.`, and each is a keyword argument.

    `train` builds one from its options, so you need this class only to build a model by hand. An instance is immutable.

    Example:
        ```python
        import gymnasium

        env = gymnasium.make("CartPole-v1")
        config = offline_rl.ModelConfig(fcnet_hiddens=[32, 32], use_lstm=True)
        model = offline_rl.Model(env.observation_space, env.action_space, config)
        ```
    """

    obs_keys: list[str] = Field(default=[])
    """The entries of a Dict observation that the policy uses, with a nested entry written as `a.b`. An empty list uses
    all entries. An action mask is always kept."""
    fcnet_hiddens: list[PositiveInt] = Field(default=[64, 64])
    """The widths of the encoder's fully connected layers. An empty list gives no such layers."""
    fcnet_activation: Activation = "tanh"
    """The activation function after each layer of `model.fcnet_hiddens` and `model.post_fcnet_hiddens`."""
    layer_norm: bool = False
    """Apply layer normalisation before the activation in each layer of `model.fcnet_hiddens` and
    `model.post_fcnet_hiddens`."""
    post_fcnet_hiddens: list[PositiveInt] = Field(default=[])
    """The widths of further fully connected layers, which follow the encoder and any recurrent network."""
    conv_filters: list[list[PositiveInt]] = Field(default=[])
    """The convolutions that encode an image, as one `[channels, kernel, stride]` for each layer. An empty list chooses
    them from the image's size."""
    image_size: list[Annotated[int, Field(ge=8)]] = Field(default=[])
    """The `[height, width]` in pixels to which larger images are shrunk, both when data is read and inside the policy.
    An empty list keeps their size. If a camera has more than 128x128 pixels, the default is `[96, 128]`, or `[224,
    224]` with `model.pretrained_encoder`."""
    image_encoder: Literal["spatial_softmax", "flatten"] = "flatten"
    """How the convolutions' feature maps become a vector. `spatial_softmax` gives the coordinates of keypoints, and
    `flatten` keeps every value. Runs with images default to `spatial_softmax`, unless you give `model.conv_filters` or
    your own encoder."""
    image_channels: PositiveInt = 16
    """The number of keypoints that a spatial softmax finds in each image. Unless you give `model.conv_filters`, the
    first convolution before it has this many channels too."""
    random_shift: float = Field(default=0.0, ge=0, lt=0.5)
    """During training, shift each image at random by up to this fraction of its shorter side. 0 turns this augmentation
    off. Above 0, a pretrained encoder has to run at every update instead of once per frame."""
    pretrained_encoder: str = ""
    """The `module:name` of a function without arguments that returns a pretrained `nn.Module` for images. The network
    stays frozen. An empty string trains convolutions from scratch."""
    weight_init: Literal["orthogonal", "xavier"] = "orthogonal"
    """How the weights of fully connected layers are initialised. `orthogonal` also starts the action head near zero."""
    vf_share_layers: bool = False
    """Compute the state value from the policy's network, including any recurrent layer, instead of from a separate
    network."""

    action_distribution: Literal["gaussian", "squashed", "mixture", "beta", "deterministic"] = "gaussian"
    """The policy's distribution over Box actions. `squashed` is a Gaussian passed through tanh, and `mixture` is a
    mixture of Gaussians. Discrete actions always use a categorical distribution, and a `Simplex` uses a Dirichlet."""
    mixture_components: PositiveInt = 5
    """The number of Gaussians when `model.action_distribution` is `mixture`. A mixture can represent several good
    actions in one state."""
    free_log_std: bool = True
    """Learn a Gaussian policy's standard deviation as a parameter that is the same in every state. Otherwise the
    network computes it from the state."""
    squash_actions: bool = False
    """Keep the mean of bounded Box actions within the bounds with tanh. Otherwise actions are clipped to the bounds."""
    normalize_actions: bool = True
    """Scale bounded Box actions to [-1, 1] inside the networks. Batches, files and the policy's outputs are in the
    environment's units either way."""
    normalize_observations: bool = True
    """Standardise vector observations to mean 0 and standard deviation 1. The statistics come from the run in `--init`,
    or else from the demonstrations, or else from the steps collected so far."""
    relative_goal: bool = False
    """Give the networks the difference `desired_goal - achieved_goal` in place of the observation's `desired_goal`."""
    wrap_angles: bool = True
    """Detect the observation and action entries that wrap around in the demonstrations, such as angles at ±π, and treat
    them as circular."""
    remove_spikes: bool = True
    """Replace each isolated value in the demonstrations that lies far from the steps before and after it with the
    median of the steps around it. The files are not changed."""
    action_mask_key: str = "action_mask"
    """The entry of a Dict observation that marks each legal discrete action with 1 and each illegal one with 0."""

    history: PositiveInt = 1
    """The number of consecutive observations that the policy sees, as the newest one and the differences between them.
    1 gives only the current observation. This is an alternative to `model.use_lstm`."""
    use_lstm: bool = False
    """Put an LSTM after the encoder, so that the policy remembers earlier steps of the episode."""
    lstm_cell_size: PositiveInt = 64
    """The size of the LSTM's hidden state, when `model.use_lstm` is on."""
    lstm_use_prev_action: bool = False
    """Give the previous action to the recurrent network as a further input."""
    lstm_use_prev_reward: bool = False
    """Give the previous reward to the recurrent network as a further input. The trained policy is then called as
    `policy(obs, reward)`."""
    max_seq_len: PositiveInt = 20
    """The length, in steps, of the sequences that a recurrent model trains on."""
    burn_in: NonNegativeInt = 10
    """The number of earlier steps that a recurrent model reads to rebuild its state before each training sequence from
    demonstrations or replay. At most `model.max_seq_len` steps are used, and 0 starts from the initial state."""
    time_major: bool = Field(default=False, alias="_time_major")
    """Pass inputs to a custom `RecurrentNetwork.forward_rnn` as `[T, B, F]` instead of `[B, T, F]`."""

    chunks: ChunksConfig = ChunksConfig()

    custom_model: str = ""
    """The `module:name` of your own class: a `Model` replaces the whole model, a `RecurrentNetwork` follows the
    encoder, and any other `nn.Module` replaces the encoder. From Python, you can give the class itself. An empty string
    uses the built-in model."""
    custom_model_config: dict[str, Any] = Field(default={})
    """Keyword arguments for the constructor of the class in `model.custom_model`."""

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
