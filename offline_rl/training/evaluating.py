"""Playing a run's policy during training, from the same seeds every time, and judging how the run ended."""

import contextlib
import logging
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np

from offline_rl.acting.evaluation import Evaluation, score_side_by_side
from offline_rl.algorithms.config import AlgorithmConfig
from offline_rl.core import spaces
from offline_rl.core.environments import make_env
from offline_rl.core.errors import warn
from offline_rl.core.seeding import derive_seed
from offline_rl.readers.nearest import NearestReward
from offline_rl.runs.run import IMITATION_RETURN, Row, Run
from offline_rl.training.loops.base import Loop
from offline_rl.training.plan import Plan

log = logging.getLogger(__name__)

_FREE_CALLS = 20_000  # of the policy: ten evaluations of Gymnasium's tasks, side by side, stay within them


class _AlsoNearest(gymnasium.Wrapper):
    """Adds up the reward that the run learns from, beside the environment's."""

    def __init__(self, env: gymnasium.Env, reward: NearestReward) -> None:
        super().__init__(env)
        self.reward, self.total = reward, 0.0

    def step(self, action: Any) -> Any:
        outcome = self.env.step(action)
        self.total += float(self.reward(spaces.stack(self.observation_space, [outcome[0]]), np.array([outcome[2]]))[0])
        return outcome


def evaluation_envs(plan: Plan, stack: contextlib.ExitStack) -> list[gymnasium.Env]:
    """Someone's own environment may be a robot, or hold a licence, so it is not copied unasked."""
    assert plan.env
    config, first = plan.config, stack.enter_context(make_env(plan.env))
    is_cheap = (
        isinstance(plan.env.env, str)
        and isinstance(config, AlgorithmConfig)
        and type(first.unwrapped).__module__.startswith("gymnasium.")
    )
    count = min(config.evaluation_envs or (20 if is_cheap and not first.render_mode else 1), config.evaluation_duration)
    return [first, *(stack.enter_context(make_env(plan.env)) for _ in range(count - 1))]


class Evaluator:
    """Keeps evaluation to its share by counting steps, so that the same rows are evaluated on any machine."""

    def __init__(self, loop: Loop, envs: Sequence[gymnasium.Env], earlier: Sequence[Row]) -> None:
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
        spent, cost = sum(self._steps) / len(self.envs), self._steps[-1] / len(self.envs)
        earned = share / (1 - share) * loop.steps
        return spent + cost <= max(earned - cost * loop.steps / loop.plan.task.steps, _FREE_CALLS)

    def _evaluated(self) -> Row:
        """The last evaluation is preceded by those that the algorithm makes its choices by."""
        loop, envs, plan, played = self.loop, self.envs, self.loop.plan, []
        seeds = [derive_seed(plan.seed, "evaluation", i) for i in range(plan.config.evaluation_duration)]

        def evaluate(scored_in: Sequence[gymnasium.Env] = envs) -> Evaluation:
            played.append(score_side_by_side(scored_in, loop.agent(), seeds))
            return played[-1]

        if loop.remaining <= 0:
            loop.settle(evaluate)
        nearest = [_AlsoNearest(env, plan.reward) for env in envs] if plan.reward else []
        result = evaluate(nearest or envs).as_dict()
        names = ("return_mean", "return_std", "length_mean", "success_rate")
        row = {f"evaluation/{name}": result[name] for name in names if result[name] is not None}
        row["evaluation/steps"] = sum(sum(each.lengths) for each in played)
        return row | ({IMITATION_RETURN: sum(env.total for env in nearest) / len(seeds)} if nearest else {})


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
