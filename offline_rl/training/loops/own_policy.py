"""The loop for a user-written policy: collect a batch, and hand it to `learn_on_batch`."""

import functools
import inspect
from typing import Any

from gymnasium.spaces import Space

from offline_rl.acting.policy import Agent
from offline_rl.core import imports
from offline_rl.core.errors import OfflineRLError, warn
from offline_rl.core.options import dotted
from offline_rl.training.collectors import start_collecting
from offline_rl.training.loops.base import Loop
from offline_rl.training.plan import Plan


def _build_policy(name: str, both: tuple[Space, Space], keywords: dict[str, Any], seed: int = 0) -> Any:
    """The process's global generators are already seeded, so `seed` is not passed on."""
    policy_class = imports.resolve(name)
    try:
        inspect.signature(policy_class).bind(*both, **keywords)
    except TypeError as error:
        call = ", ".join(["observation_space", "action_space", *(f"{key}=..." for key in keywords)])
        raise OfflineRLError(f"Cannot call {name}({call}): {error}. Check policy_config and --demos.") from None
    return policy_class(*both, **keywords)


class OwnPolicyLoop(Loop):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        keywords = self.config.policy_config
        demos = {} if plan.task.demos is None else {"demos": plan.task.demos}
        self.policy = _build_policy(plan.algorithm, plan.spaces, keywords | demos)
        if plan.init:
            self.policy.set_weights(plan.init.weights()["policy"])
        for_workers = functools.partial(_build_policy, plan.algorithm, plan.spaces, keywords)
        self.gather = start_collecting(plan, self.policy, for_workers, infos=True, stack=self.resources)

    def iterate(self) -> None:
        batch = self.collect(self.config.train_batch_size)
        metrics = dotted(self.policy.learn_on_batch(batch) or {})
        self.averages.add({name: x.detach() if hasattr(x, "detach") else x for name, x in metrics.items()})
        self.steps += batch.count

    def agent(self) -> Agent:
        return Agent(self.policy, *self.plan.spaces)

    def weights(self) -> dict[str, Any]:
        return {"policy": self.policy.get_weights()}

    def state_dict(self) -> dict[str, Any]:
        own = {"policy_state": self.policy.get_state()} if hasattr(self.policy, "get_state") else {}
        return super().state_dict() | self.weights() | own

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.policy.set_weights(state["policy"])
        if "policy_state" in state and hasattr(self.policy, "set_state"):
            self.policy.set_state(state["policy_state"])
        else:
            warn("The policy has no get_state and set_state, so only its weights are restored.")
