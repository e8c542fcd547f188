"""Playing a run's policy during training, from the same seeds every time, and judging how the run ended."""

import contextlib
import logging
from collections.abc import Callable, Sequence

import numpy as np

from offline_rl.acting.evaluation import Evaluation, score
from offline_rl.acting.vector_env import VectorEnv, make_vector_env
from offline_rl.algorithms.config import AlgorithmConfig
from offline_rl.core.environments import make_env
from offline_rl.core.errors import warn
from offline_rl.core.seeding import derive_seed
from offline_rl.core.tasks import tasks_of
from offline_rl.core.vectorized import Step, Vectorized
from offline_rl.runs.run import IMITATION_RETURN, OF_TASKS, Row, Run
from offline_rl.training.loops.base import Loop
from offline_rl.training.plan import Plan

log = logging.getLogger(__name__)

_FREE_CALLS = 20_000  # of the policy: ten evaluations of Gymnasium's tasks, side by side, stay within them


def evaluation_envs(plan: Plan, stack: contextlib.ExitStack) -> VectorEnv:
    """Someone's own environment may be a robot, or hold a licence, so it is not copied unasked."""
    assert plan.env
    config = plan.config
    first = make_env(plan.env.with_copies(min(config.evaluation_envs or 256, config.evaluation_duration)))
    is_cheap = (
        isinstance(plan.env.env, str)
        and isinstance(config, AlgorithmConfig)
        and type(first.unwrapped).__module__.startswith("gymnasium.")
    )
    count = min(config.evaluation_envs or (20 if is_cheap and not first.render_mode else 1), config.evaluation_duration)
    envs = stack.enter_context(contextlib.closing(make_vector_env(plan.env, count, first)))
    if isinstance(envs, Vectorized):
        envs.keeps_tensors = plan.keeps_tensors
    return envs


class Evaluator:
    """Keeps evaluation to its share by counting steps, so that the same rows are evaluated on any machine."""

    def __init__(self, loop: Loop, envs: VectorEnv, earlier: Sequence[Row]) -> None:
        self.loop, self.envs = loop, envs
        self._steps: list[int] = [row["evaluation/steps"] for row in earlier if "evaluation/steps" in row]
        self._has_skipped = False

    def row(self) -> Row:
        """The metrics of an evaluation that is due, if its share allows for it."""
        if not self._is_affordable():
            if not self._has_skipped:
                log.info("Evaluating less often, as it takes many steps here. evaluation_share=0 skips no evaluation.")
            self._has_skipped = True
            return {}
        row = self._evaluated()
        self._steps.append(row["evaluation/steps"])
        return row

    def _is_affordable(self) -> bool:
        """The first and the last always take place, so steps are put by for the last. Copies step as one."""
        loop, share = self.loop, self.loop.config.evaluation_share
        if not share or not self._steps or loop.remaining <= 0:
            return True
        copies = min(self.envs.num_envs, loop.config.evaluation_duration)
        spent, cost = sum(self._steps) / copies, self._steps[-1] / copies
        calls = loop.steps / (getattr(loop.config, "num_envs", 1) if isinstance(self.envs, Vectorized) else 1)
        earned, progress = share / (1 - share) * calls, loop.steps / loop.plan.task.steps
        free = self._steps[0] / copies + _FREE_CALLS * progress  # spread over the run, whose late policies matter most
        return spent + cost <= max(earned - cost * progress, free)

    def _evaluated(self) -> Row:
        """The last evaluation is preceded by those that the algorithm makes its choices by."""
        loop, plan, played, imitation_rewards = self.loop, self.loop.plan, [], []
        seeds = [derive_seed(plan.seed, "evaluation", i) for i in range(plan.config.evaluation_duration)]
        if count := len(tasks_of(plan.spaces[0])):  # the seed decides whose turn it is
            seeds = [seed - seed % count + i % count for i, seed in enumerate(seeds)]

        def add_imitation_reward(step: Step, real: np.ndarray) -> None:
            if plan.reward:
                imitation_rewards.append(plan.reward(step.new_obs, step.terminateds)[real].sum(dtype=float))

        def evaluate(on_step: Callable[[Step, np.ndarray], None] | None = None) -> Evaluation:
            played.append(score(self.envs, loop.agent(), seeds, on_step=on_step))
            return played[-1]

        if loop.remaining <= 0:
            loop.finish(None if getattr(plan.env, "ignores_task", False) else evaluate)
        result = evaluate(add_imitation_reward).as_dict()
        names = ("return_mean", "return_std", "length_mean", "success_rate")
        row = {f"evaluation/{name}": result[name] for name in names if result[name] is not None}
        for own in result.get("tasks", ()):
            kept = (name for name in ("return_mean", "success_rate") if own[name] is not None)
            row |= {f"{OF_TASKS}{own['task']}/{name}": own[name] for name in kept}
        row["evaluation/steps"] = sum(sum(each.lengths) for each in played)
        return row | ({IMITATION_RETURN: float(sum(imitation_rewards)) / len(seeds)} if plan.reward else {})


def warn_of_decline(run: Run, episodes: int) -> None:
    """Where the last policy is well below the clone, or the policy of --init, that the run began with."""
    (first, *_), last, (best, measure) = run.metrics(), run.metrics()[-1], run.best()
    if first["steps"] or not measure.startswith("evaluation/") or None in (first.get(measure), last.get(measure)):
        return
    if measure == "evaluation/success_rate":
        margin = max(0.2 * first[measure], episodes**-0.5)
    else:
        spreads = (row["evaluation/return_std"] if measure != IMITATION_RETURN else 0 for row in (first, last))
        margin = max(0.1 * abs(first[measure]), 2 * (sum(x**2 for x in spreads) / episodes) ** 0.5)
    if last[measure] < first[measure] - margin:
        warn(
            f"The run ends well below the policy that it started from: {measure} fell from {first[measure]:.4g} to "
            f"{last[measure]:.4g}. Use checkpoint {best['steps']}, which is its best, and not the last."
        )
