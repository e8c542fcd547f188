"""The options of DDPG and TD3, and the defaults that they share."""

from typing import Any, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from offline_rl.acting.exploration import ExplorationConfig
from offline_rl.algorithms.config import OnlineConfig, Task
from offline_rl.algorithms.q_learning import SmoothingConfig, action_correlation
from offline_rl.core import spaces
from offline_rl.core.options import Fraction, Options


class ReplayConfig(Options):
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


class DDPGConfig(SmoothingConfig, OnlineConfig):
    actor_hiddens: list[PositiveInt] = Field(default=[])
    """The actor's layers. They replace the default encoder, or follow one that is asked for."""
    use_state_preprocessor: bool = False
    """Share the encoder between actor and critic. Only the critic's loss trains it."""
    use_huber: bool = False
    """Use the Huber error instead of the squared one."""
    huber_threshold: PositiveFloat = 1.0
    """Where it turns linear."""
    l2_reg: NonNegativeFloat = 0.0
    """Weight of `0.5 * sum(w^2)` over each network's weights; 0 turns it off."""
    normalize_q: bool = False
    """Divide the policy loss by the mean of |Q|, so that other terms weigh the same at any reward scale."""
    demo_fraction: float = Field(default=0.0, ge=0, lt=1)
    """Share of each batch drawn from the demonstrations, which are never evicted."""
    updates_per_step: PositiveFloat = 1.0
    """Updates per step in the environment."""
    rollout_fragment_length: PositiveInt = 1
    """Steps in each environment between rounds of updates."""
    num_steps_sampled_before_learning_starts: NonNegativeInt = 1000
    """Steps collected before the first update."""
    exploration_config: ExplorationConfig = ExplorationConfig()
    replay_buffer_config: ReplayConfig = ReplayConfig()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.actor_hiddens != self.model.post_fcnet_hiddens:
            raise ValueError("actor_hiddens and model.post_fcnet_hiddens are the same layers, so set only one")
        return self

    def idle_options(self, task: Task) -> dict[str, str]:
        idle = super().idle_options(task)
        idle["imitation.exploration_std"] = "exploration_config sets the noise here"
        if task.demos is None or "rewards" not in task.demos:
            idle["demo_fraction"] = "there are no demonstrations with rewards"
        if not self.use_huber:
            idle["huber_threshold"] = "use_huber is off"
        if not self.replay_buffer_config.prioritized_replay_alpha:
            for key in ("prioritized_replay_beta", "prioritized_replay_eps", "worker_side_prioritization"):
                idle[f"replay_buffer_config.{key}"] = "prioritized_replay_alpha is 0"
        return idle | self.exploration_config.idle_options(task.action_space)


def shared_defaults(task: Task) -> dict[str, Any]:
    given = task.given
    head = given.get("actor_hiddens", given.get("model.post_fcnet_hiddens", []))
    has_encoder = given.get("use_state_preprocessor") or given.get("model.use_lstm")
    warm_up = min(1000, task.steps // 10)
    defaults = {
        "actor_hiddens": head,
        "model.post_fcnet_hiddens": head,
        "model.fcnet_hiddens": [] if head and not has_encoder else [128, 128],
        "model.action_distribution": "deterministic",
        "model.normalize_observations": task.demos is not None,
        "n_step": 3,
        "rollout_fragment_length": 16 if task.workers else 1,
        "num_steps_sampled_before_learning_starts": warm_up,
        "exploration_config.random_timesteps": 0 if task.starts_skilled else warm_up,
    }
    if given.get("model.use_lstm"):
        defaults["model.fcnet_hiddens"] = [64]
    if task.starts_skilled:
        defaults |= {"normalize_q": True, "critic_warmup_steps": warm_up + warm_up // 4}
        defaults["critic_layer_norm"] = spaces.flat_size(task.action_space) > 1  # exploration covers one dimension
        defaults |= {"num_steps_sampled_before_learning_starts": warm_up // 4}
        defaults |= {"n_step": 5, "tau": 0.02, "actor_lr": 3e-4}  # values have to spread faster than the actor moves
    if task.demos is not None:
        defaults |= {
            "demo_fraction": 0.5 if "rewards" in task.demos else 0.0,
            "imitation.clone_updates": 0 if task.initialized else min(4000, max(task.steps // 2, 1)),
            "imitation.weight": [[0, 0.2], [task.steps, 0.05]],
        }
        if action_correlation(task) < 0.1:  # a lasting weight would hold the actor at the mean of random actions
            defaults |= {"imitation.weight": [[0, 0.2], [max(task.steps // 4, 1), 0.0]], "n_step": 1}
    return defaults
