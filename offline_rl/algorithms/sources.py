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
    LOGS = enum.auto()
    """Recorded steps alone."""
    ROLLOUTS = enum.auto()
    """Several passes over steps that the present policy has just collected."""
    FRAGMENTS = enum.auto()
    """Short rollouts, each of which a worker turns into a gradient."""
    REPLAY = enum.auto()
    """The learner's earlier steps, and demonstrated ones."""
    OWN_POLICY = enum.auto()
    """Rollouts for a user's policy, which makes its own updates."""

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
    """The share of each batch whose `desired_goal` becomes a later `achieved_goal` of its episode. Learners from replay
    turn it on in environments that have a `compute_reward`, and `bc` and `flow` on random play."""


class ReplayHindsightConfig(HindsightConfig):
    """The options under `hindsight.`, for a learner from replay."""

    in_imitation: bool = False
    """Relabel every goal in cloning and in the imitation loss. That suits demonstrations that pursue no goal."""


class RelabellingConfig(Options):
    """A base for the config of an offline algorithm that can learn from goals in hindsight."""

    hindsight: HindsightConfig = HindsightConfig()


class LogsConfig(AlgorithmConfig):
    fitted = recipes.LOGS_FITTED

    train_batch_size: PositiveInt = 256
    """Steps per update."""


class LabellingConfig(RewardConfig):
    """The options under `imitation.`: how an offline learner makes a reward for its logs."""

    examples: str = ""
    """The path of a few good episodes, whose states the reward is for being near."""


class RewardedLogsConfig(LogsConfig):
    imitation: LabellingConfig = LabellingConfig()

    def idle_options(self, task: Task) -> dict[str, str]:
        return super().idle_options(task) | self.imitation.idle_for_reward()


class RolloutsConfig(OnlineConfig):
    fitted = recipes.ROLLOUTS_FITTED
    for_many_copies = recipes.MANY_ROLLOUTS

    train_batch_size: PositiveInt = 2048
    """Steps collected between rounds of updates, over all environments and workers."""
    sgd_minibatch_size: PositiveInt = 256
    """Steps per update."""
    num_sgd_iter: PositiveInt = 10
    """Passes over each train batch."""


class FragmentsConfig(OnlineConfig):
    for_many_copies = recipes.MANY_FRAGMENTS

    rollout_fragment_length: PositiveInt = 16
    """Steps in each of a worker's environments per gradient."""
    apply_on_arrival: bool = False
    """Apply whichever worker's gradient is ready first, not each in turn. The run then depends on timing."""

    def idle_options(self, task: Task) -> dict[str, str]:
        return super().idle_options(task) | idle_if(task.workers < 2, "it needs two workers", "apply_on_arrival")


class BufferConfig(Options):
    """The options under `replay_buffer_config.`."""

    capacity: PositiveInt = 1_000_000
    """Steps kept."""
    prioritized_replay_alpha: Fraction = 0.0
    """How strongly large TD errors are preferred; 0 samples uniformly."""
    prioritized_replay_beta: Fraction = 0.4
    """How fully importance weights correct for that."""
    prioritized_replay_eps: PositiveFloat = 1e-6
    """Added to every priority."""
    worker_side_prioritization: bool = False
    """Give new rows their TD error as priority, instead of the greatest so far."""


class ReplayConfig(OnlineConfig):
    fitted = recipes.REPLAY_FITTED
    for_many_copies = recipes.MANY_FOR_REPLAY

    train_batch_size: PositiveInt = 256
    """Steps per update."""
    demo_fraction: float = Field(default=0.0, ge=0, lt=1)
    """Share of each batch drawn from the demonstrations, which are never evicted."""
    normalize_rewards: bool = True
    """Let the scale of rewards follow those collected, starting at `reward_scale`. Setting that turns this off."""
    updates_per_step: PositiveFloat = 1.0
    """Updates per step in the environment."""
    rollout_fragment_length: PositiveInt = 8
    """Steps in each environment between rounds of updates."""
    num_steps_sampled_before_learning_starts: NonNegativeInt = 1000
    """Steps collected before the first update."""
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
    """Steps collected for each call of `learn_on_batch`."""
    num_envs: PositiveInt = 1
    """Environments per process. A function that gives a vector environment decides this itself."""
    vector_env: bool = False
    """Take the id's vector environment from `gymnasium.make_vec`, with `num_envs` copies."""
    policy_config: dict[str, Any] = Field(default={})
    """Keyword arguments for the policy's class."""

    @classmethod
    def inherited(cls, earlier: Mapping[str, Any]) -> dict[str, Any]:
        return dotted({"policy_config": earlier["policy_config"]})
