"""Where an algorithm's batches can come from, and the options that each source brings."""

import enum
from collections.abc import Mapping
from typing import Any

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from offline_rl.algorithms import recipes
from offline_rl.algorithms.config import AlgorithmConfig, OnlineConfig, RewardConfig, RunConfig, idle_if
from offline_rl.algorithms.task import Task
from offline_rl.core.options import Fraction, Options, dotted


class Source(enum.Enum):
    """Where an algorithm's batches come from. An `Algorithm` names one as its `source`, which selects the training loop
    and adds that loop's options to its `Config`.

    Example:
        ```python
        from offline_rl.algorithms import SAC, Source

        assert SAC.source is Source.REPLAY
        ```
    """

    LOGS = enum.auto()
    """Recorded steps alone, without an environment."""
    ROLLOUTS = enum.auto()
    """Several passes over the steps that the current policy has just collected, as in PPO."""
    FRAGMENTS = enum.auto()
    """Short rollouts, each of which a worker turns into one gradient, as in A3C."""
    REPLAY = enum.auto()
    """A replay buffer of the algorithm's own steps, mixed with any demonstrated steps."""
    OWN_POLICY = enum.auto()
    """Rollouts for a user-written `Policy`, which makes its own updates."""

    @property
    def config(self) -> type:
        """The options that its loop reads."""
        configs = {"LOGS": LogsConfig, "ROLLOUTS": RolloutsConfig, "FRAGMENTS": FragmentsConfig, "REPLAY": ReplayConfig}
        return configs.get(self.name, RunConfig)

    @property
    def is_online(self) -> bool:
        return self is not Source.LOGS

    @property
    def usual_workers(self) -> int:
        return 2 if self is Source.FRAGMENTS else 0


class HindsightConfig(Options):
    """The options under `hindsight.`."""

    share: Fraction = 0.0
    """The fraction of each batch whose `desired_goal` is replaced by an `achieved_goal` from later in the episode
    (hindsight experience replay). 0 turns relabelling off. It is on by default for algorithms with a replay buffer in
    environments that have `compute_reward`, and for `bc` and `flow` on goal data with random actions."""


class ReplayHindsightConfig(HindsightConfig):
    """The options under `hindsight.`, for a learner from replay."""

    in_imitation: bool = False
    """Relabel the goal of every step in behaviour cloning and in the imitation loss. Use this for demonstrations that
    did not pursue their recorded goals."""


class RelabellingConfig(Options):
    """A base for the config of an offline algorithm that can learn from goals in hindsight."""

    hindsight: HindsightConfig = HindsightConfig()


class LogsConfig(AlgorithmConfig):
    fitted = recipes.LOGS_FITTED

    train_batch_size: PositiveInt = 256
    """The number of steps in the batch of each update."""


class LabellingConfig(RewardConfig):
    """The options under `imitation.`: how an offline learner makes a reward for its logs."""

    examples: str = ""
    """The path of a dataset with a few good episodes. With `imitation.reward=nearest`, an offline algorithm rewards
    each logged step for being close to the states of these episodes."""


class RewardedLogsConfig(LogsConfig):
    imitation: LabellingConfig = LabellingConfig()

    def idle_options(self, task: Task) -> dict[str, str]:
        return super().idle_options(task) | self.imitation.idle_for_reward()


class RolloutsConfig(OnlineConfig):
    fitted = recipes.ROLLOUTS_FITTED
    for_many_copies = recipes.MANY_ROLLOUTS

    train_batch_size: PositiveInt = 2048
    """The number of environment steps collected before each round of updates, over all environments and workers."""
    sgd_minibatch_size: PositiveInt = 256
    """The number of steps in the minibatch of each update."""
    num_sgd_iter: PositiveInt = 10
    """The number of passes (epochs) over each batch of collected steps."""


class FragmentsConfig(OnlineConfig):
    for_many_copies = recipes.MANY_FRAGMENTS

    rollout_fragment_length: PositiveInt = 16
    """The number of steps that a worker takes in each of its environments to compute one gradient."""
    apply_on_arrival: bool = False
    """Apply the workers' gradients in the order in which they arrive, instead of in turn. The result then depends on
    timing, and a seed does not reproduce it."""

    def idle_options(self, task: Task) -> dict[str, str]:
        return super().idle_options(task) | idle_if(task.workers < 2, "it needs two workers", "apply_on_arrival")


class BufferConfig(Options):
    """The options under `replay_buffer_config.`."""

    capacity: PositiveInt = 1_000_000
    """The number of steps that the replay buffer holds. When it is full, new steps replace the oldest."""
    prioritized_replay_alpha: Fraction = 0.0
    """The exponent on the TD error in prioritised replay. Higher values sample steps with large errors more often, and
    0 samples uniformly."""
    prioritized_replay_beta: Fraction = 0.4
    """The exponent of the importance weights that correct the bias of prioritised replay. 0 gives no correction, and 1
    a full one."""
    prioritized_replay_eps: PositiveFloat = 1e-6
    """A constant that is added to each absolute TD error in prioritised replay, so that every step can be sampled."""
    worker_side_prioritization: bool = False
    """Give each new step its own TD error as its first priority, instead of the highest priority so far."""


class ReplayConfig(OnlineConfig):
    fitted = recipes.REPLAY_FITTED
    for_many_copies = recipes.MANY_FOR_REPLAY

    train_batch_size: PositiveInt = 256
    """The number of steps in the batch of each update."""
    demo_fraction: float = Field(default=0.0, ge=0, lt=1)
    """The fraction of each batch that is drawn from the demonstrations instead of the replay buffer. The demonstrations
    must have rewards, and they stay available for the whole run."""
    normalize_rewards: bool = True
    """Adapt the factor on rewards to the size of the collected rewards, starting from `reward_scale`. Setting
    `reward_scale` yourself turns this off by default."""
    updates_per_step: PositiveFloat = 1.0
    """The number of gradient updates per environment step. It may be a fraction."""
    rollout_fragment_length: PositiveInt = 8
    """The number of steps that each environment takes between rounds of updates."""
    num_steps_sampled_before_learning_starts: NonNegativeInt = 1000
    """The number of environment steps collected before the first update."""
    replay_buffer_config: BufferConfig = BufferConfig()
    hindsight: ReplayHindsightConfig = ReplayHindsightConfig()

    @classmethod
    def inherited(cls, earlier: Mapping[str, Any]) -> dict[str, Any]:
        follows_rewards = "reward_scale" in earlier and earlier.get("normalize_rewards")
        return super().inherited(earlier) | ({"normalize_rewards": True} if follows_rewards else {})

    def idle_options(self, task: Task) -> dict[str, str]:
        lacks_rewards = task.demos is None or "rewards" not in task.demos
        idle = idle_if(lacks_rewards, "there are no demonstrations with rewards", "demo_fraction")
        idle |= idle_if(task.demos is None, "there are no demonstrations", "hindsight.in_imitation")
        idle |= idle_if(not self.hindsight.share, "hindsight.share is 0", "hindsight.in_imitation")
        if not self.replay_buffer_config.prioritized_replay_alpha:
            for key in ("prioritized_replay_beta", "prioritized_replay_eps", "worker_side_prioritization"):
                idle[f"replay_buffer_config.{key}"] = "prioritized_replay_alpha is 0"
        return super().idle_options(task) | idle


class OwnPolicyConfig(RunConfig):
    train_batch_size: PositiveInt = 2048
    """The number of environment steps collected for each call of the policy's `learn_on_batch`."""
    num_envs: PositiveInt = 1
    """The number of environment copies in each process that collects. It does not apply if `env` is a function that
    returns a vector environment."""
    vector_env: bool = False
    """Make the environment with `gymnasium.make_vec`, as one vector environment with `num_envs` copies. `--env` must be
    a Gymnasium id."""
    policy_config: dict[str, Any] = Field(default={})
    """Keyword arguments for the constructor of your policy class."""

    @classmethod
    def inherited(cls, earlier: Mapping[str, Any]) -> dict[str, Any]:
        return dotted({"policy_config": earlier["policy_config"]})
