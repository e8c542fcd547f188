"""Deep deterministic policy gradient (Lillicrap et al. 2016): TD3 without its twin, its smoothing and its delay."""

from typing import Any, ClassVar

from offline_rl.algorithms.td3 import TD3, TD3Config


class DDPGConfig(TD3Config):
    defaults: ClassVar[dict[str, Any]] = {
        "twin_q": False,
        "smooth_target_policy": False,
        "policy_delay": 1,
        "exploration_config.type": "ornstein_uhlenbeck",
        "replay_buffer_config.prioritized_replay_alpha": 0.6,
    }


class DDPG(TD3):
    """Deep deterministic policy gradient (Lillicrap et al. 2016), for Box actions. Its name is `ddpg`.

    It is `TD3` with other defaults: one critic, no target smoothing, no delay, Ornstein-Uhlenbeck noise and prioritised
    replay.

    Args:
        config: The run's options.
        model: The actor.

    Example:
        ```python
        offline_rl.train("ddpg", env="Pendulum-v1", steps=20_000, out="run")
        ```
    """

    Config = DDPGConfig
