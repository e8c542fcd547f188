"""One file per algorithm: a frozen config, then the losses."""

from offline_rl.algorithms.a3c import A3C
from offline_rl.algorithms.base import Algorithm
from offline_rl.algorithms.bc import BC
from offline_rl.algorithms.cql import CQL
from offline_rl.algorithms.ddpg import DDPG, TD3
from offline_rl.algorithms.iql import IQL
from offline_rl.algorithms.marwil import MARWIL
from offline_rl.algorithms.ppo import PPO
from offline_rl.algorithms.td3bc import TD3BC

ALGORITHMS: dict[str, type[Algorithm]] = {
    "ppo": PPO,
    "a3c": A3C,
    "ddpg": DDPG,
    "td3": TD3,
    "bc": BC,
    "marwil": MARWIL,
    "td3bc": TD3BC,
    "iql": IQL,
    "cql": CQL,
}
