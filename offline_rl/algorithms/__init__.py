"""One file per algorithm: its config and its losses. `recipes` has what each sets for a task."""

from offline_rl.algorithms.a3c import A3C
from offline_rl.algorithms.base import Algorithm, Objective, OwnPolicy, ParameterGroup
from offline_rl.algorithms.bc import BC
from offline_rl.algorithms.cql import CQL
from offline_rl.algorithms.ddpg import DDPG
from offline_rl.algorithms.dqn import DQN
from offline_rl.algorithms.flow import Flow
from offline_rl.algorithms.iql import IQL
from offline_rl.algorithms.marwil import MARWIL
from offline_rl.algorithms.off_policy import OfflineCriticConfig, OffPolicy
from offline_rl.algorithms.on_policy import OnPolicy
from offline_rl.algorithms.ppo import PPO
from offline_rl.algorithms.recipes import Recipe
from offline_rl.algorithms.sac import SAC
from offline_rl.algorithms.sources import Source
from offline_rl.algorithms.task import Task
from offline_rl.algorithms.td3 import TD3
from offline_rl.algorithms.td3bc import TD3BC
from offline_rl.algorithms.world import World
from offline_rl.core import imports
from offline_rl.core.errors import OfflineRLError, suggestion

__all__ = ["A3C", "ALGORITHMS", "BC", "CQL", "DDPG", "DQN", "IQL", "MARWIL", "PPO", "SAC", "TD3", "TD3BC", "Flow"]
__all__ += ["Algorithm", "OffPolicy", "OnPolicy", "World"]
__all__ += ["Objective", "OfflineCriticConfig", "ParameterGroup", "Recipe", "Source", "Task"]

ALGORITHMS: dict[str, type[Algorithm]] = {
    "ppo": PPO,
    "a3c": A3C,
    "ddpg": DDPG,
    "td3": TD3,
    "sac": SAC,
    "dqn": DQN,
    "bc": BC,
    "flow": Flow,
    "marwil": MARWIL,
    "td3bc": TD3BC,
    "iql": IQL,
    "cql": CQL,
    "world": World,
}


def trainable_named(name: str) -> type[Algorithm]:
    """A registered algorithm, the subclass `module:name`, or what trains the policy class of that name."""
    if name in ALGORITHMS:
        return ALGORITHMS[name]
    if ":" not in name:
        hint = suggestion(name.lower(), ALGORITHMS)
        raise OfflineRLError(f"Unknown algorithm '{name}'.{hint} Choose from {', '.join(ALGORITHMS)}, or module:Class.")
    found = imports.resolve(name)
    if isinstance(found, type) and issubclass(found, Algorithm):
        for method in ("parameter_groups", "learning_rates", "losses"):
            if getattr(found, method) is getattr(Algorithm, method):
                raise OfflineRLError(f"To be trained, the algorithm {name} needs a method {method}.")
        return found
    for method in ("compute_actions", "learn_on_batch", "get_weights", "set_weights"):
        if not hasattr(found, method):
            raise OfflineRLError(f"To be trained, the policy {name} needs a method {method}, or the base Algorithm.")
    return OwnPolicy
