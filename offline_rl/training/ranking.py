"""Judging the runs of a sweep alike, and putting their combinations in order."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from offline_rl.acting.evaluation import mean_interval
from offline_rl.core.seeding import derive_seed
from offline_rl.data.demos.gathering import Demos, pools
from offline_rl.estimation.candidates import logs_for
from offline_rl.estimation.judge import Judge
from offline_rl.estimation.ope import BY_PREFERENCE
from offline_rl.runs.following import was_trained_on
from offline_rl.runs.judging import action_errors
from offline_rl.runs.run import Run
from offline_rl.runs.scoring import evaluate
from offline_rl.training.plan import Plan
from offline_rl.training.trainer import Trainer

Figures = dict[str, dict[str, Any]]
"""By measure: a `value` with its `interval`, or a `reason` in their place."""
_MEASURES = ("success_rate", "return_mean", *BY_PREFERENCE, "action_error")
# Neither the episodes that chose a checkpoint, nor those of a later `evaluate`, which would flatter the winner.
_FIRST_SEED = 2**20 + derive_seed(0, "ranking") % 2**30


@dataclass(frozen=True)
class Scoring:
    """The terms on which every run of a sweep is judged."""

    episodes: int
    gamma: float
    fqe_updates: int

    def __call__(self, trainer: Trainer) -> dict[str, Any]:
        """The `figures` of a trained run's best policy or the `reason` why it has none, and the `steps` it had made."""
        run, plan = Run(trainer.run, trust=True), trainer.plan
        held_out: Any = trainer.held_out
        result: dict[str, Any] = {"steps": run.steps_of("last")}
        if reason := obstacle(plan, held_out):
            return result | {"reason": reason}
        if held_out is None or has_simulator(plan):
            return result | {"figures": self._played(run, plan)}
        figures = self._estimated(run, held_out) if _rewards_can_rank(held_out) else {}
        if _is_cloning(plan):
            figures["action_error"] = {"value": action_errors(run, held_out, ["best"])[0].relative_error}
        return result | {"figures": figures}

    def _played(self, run: Run, plan: Plan) -> Figures:
        assert plan.env
        where: dict[str, Any] = {"env": plan.env.env, "env_args": plan.env.args, "task": run.settings.get("task")}
        played = evaluate(run, episodes=self.episodes, seed=_FIRST_SEED, **where)
        return {
            "success_rate": {"value": played.success_rate or 0.0, "interval": played.success_interval},
            "return_mean": {"value": played.return_mean, "interval": played.return_interval},
        }

    def _estimated(self, run: Run, held_out: Any) -> Figures:
        model = run.load_model()
        return Judge(logs_for(model, held_out), self.gamma, self.fqe_updates)(model)["estimates"]


def has_simulator(plan: Plan) -> bool:
    """An environment whose reward ignores the task cannot judge a policy that is told its task."""
    return plan.env is not None and (plan.kind.source.is_online or not getattr(plan.env, "ignores_task", False))


def obstacle(plan: Plan, held_out: Demos | None) -> str | None:
    """Why a run cannot be judged, which is known before it trains."""
    if has_simulator(plan):
        return None
    if held_out is None:
        return "With no environment to judge them, runs are ranked on held-out episodes, and there are none."
    if not (_rewards_can_rank(held_out) or _is_cloning(plan)):
        lack = "the same reward at every step" if "rewards" in held_out else "no rewards"
        return f"The held-out logs have {lack}, and cannot judge {plan.algorithm}. Give --env, or use --reward."
    if plan.init and _has_seen(plan.init, plan, held_out):
        return (
            "The run of --init has trained on held-out episodes. Train it with the sweep's --hold-out, or give --env."
        )
    return None


def _rewards_can_rank(logs: Demos) -> bool:
    """Where every step has one reward and nothing terminates, as with an expert at balancing, all estimates agree."""
    if "rewards" not in logs:
        return False
    extremes = {float(x) for pool in pools(logs) for x in (pool["rewards"].min(), pool["rewards"].max())}
    return len(extremes) > 1 or (extremes != {0} and any(pool["terminateds"].any() for pool in pools(logs)))


def _is_cloning(plan: Plan) -> bool:
    """Only for such a learner is closeness to the logged actions the aim."""
    return "rewards" not in plan.kind.columns


def _has_seen(init: Run, plan: Plan, held_out: Demos) -> bool:
    assert plan.demos
    masks = [was_trained_on(init, episodes) for episodes in pools(held_out, whole_episodes=True)]
    if all(mask is not None for mask in masks):
        return any(map(np.any, masks))
    share = init.settings.get("hold_out", 0)
    is_held_out_too = round(share * plan.demos.data.episodes) >= held_out.episodes
    return init.settings.get("demos_digest") == plan.demos.digest and not is_held_out_too


def ranked(results: Mapping[str, Sequence[Mapping[str, Any]]]) -> tuple[str | None, list[dict[str, Any]]]:
    """The measure that has a figure for most combinations, and an entry for each, the best first.

    A combination has one of `results` for each seed. It is ranked only if all have a figure, since the mean over those
    that are left would flatter it.
    """
    scores = {measure: {name: _score(own, measure) for name, own in results.items()} for measure in _MEASURES}
    if not any(each["score"] for each in scores["success_rate"].values()):
        del scores["success_rate"]
    known = [name for name in scores if any(name in x.get("figures", ()) for own in results.values() for x in own)]
    counts = {name: sum(each["score"] is not None for each in scores[name].values()) for name in known or scores}
    measure = max(counts, key=counts.__getitem__)

    def merit(name: str) -> tuple[float, float]:
        if (score := scores[measure][name]["score"]) is None:
            return -math.inf, 0
        return -score if measure == "action_error" else score, scores["return_mean"][name]["score"] or 0

    order = sorted(results, key=merit, reverse=True)
    merits = list(map(merit, order))
    entries = [{"run": name, "rank": merits.index(merit(name)) + 1, **scores[measure][name]} for name in order]
    return measure if counts[measure] else None, [x | {"rank": None} if x["score"] is None else x for x in entries]


def _score(results: Sequence[Mapping[str, Any]], measure: str) -> dict[str, Any]:
    figures = [each.get("figures", {}).get(measure, {"reason": each.get("reason")}) for each in results]
    for each in figures:
        if each.get("value") is None or not math.isfinite(each["value"]):
            return {"score": None, "interval": None, "reason": each.get("reason") or f"It has no finite {measure}."}
    values = [each["value"] for each in figures]
    interval = mean_interval(values) if len(values) > 1 else figures[0].get("interval")
    return {"score": float(np.mean(values)), "interval": interval, "reason": None}
