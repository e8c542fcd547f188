"""Deep deterministic policy gradient (Lillicrap et al. 2016): TD3 without its twin, its smoothing and its delay."""

from typing import Any

from offline_rl.algorithms.config import Task
from offline_rl.algorithms.td3 import TD3


class DDPG(TD3):
    @classmethod
    def defaults(cls, task: Task) -> dict[str, Any]:
        return super().defaults(task) | {
            "twin_q": False,
            "smooth_target_policy": False,
            "policy_delay": 1,
            "exploration_config.type": "ornstein_uhlenbeck",
            "replay_buffer_config.prioritized_replay_alpha": 0.6,
        }
