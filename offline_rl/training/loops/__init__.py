"""Where batches come from, and how often to update: one loop for each kind of algorithm."""

from offline_rl.algorithms import ALGORITHMS
from offline_rl.algorithms.a3c import A3C
from offline_rl.algorithms.ddpg import DDPG
from offline_rl.algorithms.ppo import PPO
from offline_rl.training.loops.asynchronous import AsynchronousLoop
from offline_rl.training.loops.base import Loop
from offline_rl.training.loops.custom_policy import CustomPolicyLoop
from offline_rl.training.loops.off_policy import OffPolicyLoop
from offline_rl.training.loops.offline import OfflineLoop
from offline_rl.training.loops.on_policy import OnPolicyLoop
from offline_rl.training.plan import Plan

_ONLINE_LOOPS: dict[type, type[Loop]] = {PPO: OnPolicyLoop, A3C: AsynchronousLoop, DDPG: OffPolicyLoop}


def make_loop(plan: Plan) -> Loop:
    if plan.algorithm not in ALGORITHMS:
        return CustomPolicyLoop(plan)
    for kind, loop in _ONLINE_LOOPS.items():
        if issubclass(ALGORITHMS[plan.algorithm], kind):
            return loop(plan)
    return OfflineLoop(plan)
