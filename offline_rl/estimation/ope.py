"""All estimators for one or several runs, with intervals, warnings and a ranking."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from offline_rl.acting.policy import Actor
from offline_rl.core import spaces
from offline_rl.core.errors import DataError, OfflineRLError, suggestion, suggests_keywords, warn
from offline_rl.core.seeding import borrowed_globals
from offline_rl.data.dataset import Dataset
from offline_rl.data.loading import Sources
from offline_rl.estimation import clipping, fitted_q, importance, support
from offline_rl.estimation.bootstrap import Bootstrap, interval
from offline_rl.estimation.candidates import Judged, candidates, logs_for
from offline_rl.estimation.endings import NEGLIGIBLE, discounted_returns, ending_notes, endings_of
from offline_rl.estimation.logged import Choices, choices
from offline_rl.models.model import Model

ESTIMATORS = ("is", "wis", "fqe", "dr")
_RESAMPLES = 1000
_FEW_EPISODES = 20


@suggests_keywords
def ope(
    runs: Judged | Sequence[Judged],
    demos: Sources,
    *,
    checkpoints: bool = False,
    estimators: Sequence[str] | None = None,
    gamma: float = 0.99,
    deterministic: bool = False,
    fqe_updates: int = 4000,
    seed: int = 0,
) -> dict[str, Any]:
    """Estimate each policy's discounted return from logs alone, as `offline-rl ope --json` prints it.

    Each of `runs` is a run, a callable from one observation to one action, or the `module:name` of one. With
    `checkpoints`, all of a run's are judged instead of its best, and `fqe` gives no intervals. Without `estimators`,
    all are used that the logs allow. A run's policy is its distribution, or with `deterministic` the actions that
    `load_policy` takes.
    """
    if unknown := [name for name in estimators or () if name not in ESTIMATORS]:
        hint = suggestion(unknown[0], ESTIMATORS)
        raise OfflineRLError(f"Unknown estimator '{unknown[0]}'.{hint} Choose from {', '.join(ESTIMATORS)}.")
    if not 0 <= gamma <= 1 or fqe_updates < 1:
        raise OfflineRLError("--gamma must lie within 0 and 1, and --fqe-updates be at least 1.")
    given = [runs] if isinstance(runs, str | os.PathLike) or callable(runs) else runs
    groups = [list(candidates(each, checkpoints)) for each in given]
    if not groups:
        raise OfflineRLError("Give at least one run.")
    if checkpoints and all(group[0].checkpoint is None for group in groups):
        raise OfflineRLError("--checkpoints is for runs, and a callable has none.")
    results = []
    for group in groups:
        logs, found = logs_for(group[0].load(), demos), []
        for each in group:
            result = estimate(each.load(), logs, estimators, gamma, deterministic, fqe_updates, seed, not checkpoints)
            found.append({"run": each.name, "checkpoint": each.checkpoint, **result})
        _warn(found)
        results += found
    shared = [name for name in ("fqe", "dr", "wis", "is") if all(name in result["estimates"] for result in results)]
    results.sort(key=lambda result: -result["estimates"][shared[0]]["value"])
    return {
        "gamma": gamma,
        "episodes": logs.episodes,
        "time_limit": endings_of(logs).limit,
        "logged_value": float(discounted_returns(logs, logs["rewards"], gamma).mean()),
        "ranked_by": shared[0],
        "runs": results,
    }


def _warn(checkpoints: list[dict[str, Any]]) -> None:
    """What holds for all of a run's checkpoints is said once."""
    for message in dict.fromkeys(message for each in checkpoints for message in each["warnings"]):
        steps = [f"{each['checkpoint']}" for each in checkpoints if message in each["warnings"]]
        which = f" at step {', '.join(steps)}" if len(steps) < len(checkpoints) else ""
        warn(f"{checkpoints[0]['run']}{which}: {message}")


def estimate(
    policy: Model | Actor,
    logs: Dataset,
    wanted: Sequence[str] | None,
    gamma: float,
    deterministic: bool,
    fqe_updates: int,
    seed: int,
    refits: bool = True,
) -> dict[str, Any]:
    if "rewards" not in logs:
        raise DataError("The logs have no rewards to estimate from. Give them with --map rewards=COLUMN or --reward.")
    has_memory = isinstance(policy, Model) and policy.is_recurrent
    with borrowed_globals(seed):
        chosen = choices(policy, logs, deterministic or _has_no_density(policy))
    endings, notes = endings_of(logs), []

    names = list(wanted or ESTIMATORS)
    if obstacle := _obstacle_to_weighting(logs, chosen):
        if wanted and set(wanted) != {"fqe"}:
            raise DataError(f"{obstacle} Only --estimator fqe does without.")
        notes += [] if wanted else [f"{obstacle} So is, wis and dr are left out."]
        names = ["fqe"]

    estimates: dict[str, dict[str, Any]] = {}
    sample_size = None
    if {"fqe", "dr"} & set(names):
        fit = fitted_q.fit(logs, chosen, endings, gamma, seed, fqe_updates, has_memory, refits)
        estimates["fqe"] = {"value": fit.value, "interval": fit.interval and list(fit.interval)}
        notes += fit.notes
    if set(names) != {"fqe"}:
        assert chosen.log_probs is not None
        log_ratios = chosen.log_probs - logs["action_logp"].reshape(logs.steps, -1).sum(axis=1, dtype=float)
        weights = importance.cumulative_weights(logs, log_ratios)
        estimators = {"is": importance.ordinary(logs, weights, gamma)}
        if "wis" in names:
            estimators["wis"] = importance.weighted(logs, weights, gamma)
        if "dr" in names:
            estimators["dr"] = importance.doubly_robust(logs, weights, fit.starts, fit.errors, gamma)
        estimates |= _with_intervals(estimators, Bootstrap(logs, seed))
        notes += _weighting_notes(logs, chosen, log_ratios, gamma)
        if (sample_size := importance.effective_sample_size(logs, weights)) < min(_FEW_EPISODES, logs.episodes / 2):
            notes.append(
                f"The effective sample size is {sample_size:.1f} of {logs.episodes:,} episodes. The policy "
                "strays too far from the logged one to trust is, wis and dr, and fqe has to extrapolate."
            )
    values = {name: fit.unbounded if name == "fqe" else estimates[name]["value"] for name in names}
    notes += support.range_notes(logs, endings, gamma, values) + support.distance_notes(logs, chosen)
    if not isinstance(policy, Model) and chosen.clipped is not None and chosen.clipped.mean() > NEGLIGIBLE:
        notes.append(f"{chosen.clipped.mean():.0%} of the policy's actions are clipped to {logs.action_space}.")
    notes += ending_notes(logs, endings, gamma, names)
    if logs.episodes < _FEW_EPISODES and any(each["interval"] for each in estimates.values()):
        notes.append(f"With only {logs.episodes} episodes, the intervals are too narrow.")
    return {
        "estimates": {name: estimates[name] for name in names},
        "effective_sample_size": sample_size,
        "warnings": notes,
    }


def _has_no_density(policy: Model | Actor) -> bool:
    if not isinstance(policy, Model):
        return True
    has_boxes = any(isinstance(leaf, Box) for leaf in spaces.leaf_spaces(policy.action_space))
    return (has_boxes and policy.config.action_distribution == "deterministic") or bool(policy.config.chunks.length)


def _obstacle_to_weighting(logs: Dataset, chosen: Choices) -> str | None:
    if "action_logp" not in logs:
        return "Importance weights need the column action_logp, which the logs lack."
    logged = logs["action_logp"]
    if not isinstance(logged, np.ndarray) or logged.dtype == object or not np.isfinite(logged).all():
        return "Importance weights need a finite action_logp at every step, which the logs lack."
    if not logged.any():
        return "The logs' action_logp is 0 throughout, so they show no other action than the one taken."
    has_boxes = any(isinstance(leaf, Box) for leaf in spaces.leaf_spaces(logs.action_space))
    if not has_boxes and logged.max() > 1e-4:
        return "The logs' action_logp rises above 0, which no logarithm of a probability does. Does it lack the log?"
    if chosen.log_probs is None:
        return "Importance weights need a policy with a density, and this one is deterministic."
    return None


def _weighting_notes(logs: Dataset, chosen: Choices, log_ratios: np.ndarray, gamma: float) -> list[str]:
    """Warnings where the ratios are not those of the two policies' actions as the environment gets them."""
    notes = []
    if on_bounds := int(clipping.is_on_a_bound(logs.action_space, logs["actions"]).sum()):
        notes.append(
            f"{on_bounds:,} logged actions lie on a bound. is, wis and dr hold only if action_logp there gives the "
            "probability of being clipped to that bound, and not the density before clipping. Otherwise rely on fqe."
        )
    elif chosen.clipped is not None:
        clipped = chosen.clipped[chosen.rows]
        with np.errstate(divide="ignore"):
            never_clipped = importance.cumulative_weights(logs, np.log1p(-clipped))
        kept, whole = (discounted_returns(logs, x, gamma).sum() for x in (never_clipped, np.ones(logs.steps)))
        if 1 - kept / whole > NEGLIGIBLE:
            notes.append(
                f"{clipped.mean():.1%} of the policy's actions are clipped, and the logs show no action on a bound. "
                f"So is misses about {1 - kept / whole:.0%} of the rewards, wis judges a policy that is never clipped, "
                "and dr corrects fqe only in part. Rely on fqe."
            )
    if not notes and (mean := importance.stray_mean_ratio(log_ratios)) is not None:
        notes.append(
            f"The importance ratios average {mean:.3g}, where 1 is expected, so is, wis and dr are off. Either the "
            "policy takes actions that the logged one hardly ever does, or action_logp is wrong."
        )
    return notes


def _with_intervals(estimators: dict[str, importance.Estimator], bootstrap: Bootstrap) -> dict[str, dict[str, Any]]:
    blocks = [[estimator(counts) for estimator in estimators.values()] for counts in bootstrap.blocks(_RESAMPLES)]
    return {
        name: {"value": float(values[0]), "interval": list(interval(values))}
        for name, values in zip(estimators, np.concatenate(blocks, axis=1))
    }
