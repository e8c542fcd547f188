"""Every recipe: its name, the test that chooses it, and each option that it sets, with the reason.

A run takes the first of its algorithm's recipes whose test holds. Under that lie the `*_FITTED` options, which follow
the spaces and units, and under those the defaults of its config. The recipe `none` is those two alone.
"""

from offline_rl.algorithms.recipes.actor_critic import SAC, SAC_FITTED, TD3, TD3_FITTED
from offline_rl.algorithms.recipes.cloning import BC, CLONING
from offline_rl.algorithms.recipes.common import FITTED, LOGS_FITTED, ONLINE_FITTED, REPLAY_FITTED, ROLLOUTS_FITTED
from offline_rl.algorithms.recipes.dqn import DQN, DQN_FITTED
from offline_rl.algorithms.recipes.many_copies import MANY_FOR_REPLAY, MANY_FRAGMENTS, MANY_ROLLOUTS
from offline_rl.algorithms.recipes.offline import CQL, CQL_FITTED, IQL, OFFLINE_FITTED, TD3BC, WORLD
from offline_rl.algorithms.recipes.on_policy import A3C, PPO
from offline_rl.algorithms.recipes.recipe import If, Parts, Recipe, choose, named, worked_out
from offline_rl.algorithms.recipes.replay import OFF_POLICY, OFF_POLICY_FITTED

__all__ = [
    "A3C",
    "BC",
    "CLONING",
    "CQL",
    "CQL_FITTED",
    "DQN",
    "DQN_FITTED",
    "FITTED",
    "IQL",
    "LOGS_FITTED",
    "MANY_FOR_REPLAY",
    "MANY_FRAGMENTS",
    "MANY_ROLLOUTS",
    "OFFLINE_FITTED",
    "OFF_POLICY",
    "OFF_POLICY_FITTED",
    "ONLINE_FITTED",
    "PPO",
    "REPLAY_FITTED",
    "ROLLOUTS_FITTED",
    "SAC",
    "SAC_FITTED",
    "TD3",
    "TD3BC",
    "TD3_FITTED",
    "WORLD",
    "If",
    "Parts",
    "Recipe",
    "choose",
    "named",
    "worked_out",
]
