"""Where batches come from, and how often to update: one loop for each source."""

import logging

from offline_rl.algorithms.sources import Source
from offline_rl.training.loops.asynchronous import AsynchronousLoop
from offline_rl.training.loops.base import Loop
from offline_rl.training.loops.off_policy import OffPolicyLoop
from offline_rl.training.loops.offline import OfflineLoop
from offline_rl.training.loops.on_policy import OnPolicyLoop
from offline_rl.training.loops.own_policy import OwnPolicyLoop
from offline_rl.training.plan import Plan

log = logging.getLogger(__name__)

_LOOPS: dict[Source, type[Loop]] = {
    Source.LOGS: OfflineLoop,
    Source.ROLLOUTS: OnPolicyLoop,
    Source.FRAGMENTS: AsynchronousLoop,
    Source.REPLAY: OffPolicyLoop,
    Source.OWN_POLICY: OwnPolicyLoop,
}


def make_loop(plan: Plan) -> Loop:
    log.info("Recipe: %s. `train --explain` lists the options that the run sets, with the reasons.", plan.recipe)
    return _LOOPS[plan.kind.source](plan)
