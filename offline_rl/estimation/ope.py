"""All estimators for one or several runs, with intervals, warnings and a ranking."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box

from offline_rl.core import spaces
from offline_rl.core.errors import DataError, OfflineRLError, warn
from offline_rl.data.dataset import Dataset
from offline_rl.data.demos import gather, pools
from offline_rl.data.loading import Sources
from offline_rl.estimation import clipping, fitted_q, importance
from offline_rl.estimation.bootstrap import Bootstrap, interval
from offline_rl.estimation.endings import NEGLIGIBLE, discounted_returns, ending_notes, endings_of
from offline_rl.estimation.logged import Choices, choices
from offline_rl.models.model import Model
from offline_rl.runs.run import Run

ESTIMATORS = ("is", "wis", "fqe", "dr")
_RESAMPLES = 1000
_FEW_EPISODES = 20


def ope(
    runs: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    demos: Sources,
    *,
    estimators: Sequence[str] | None = None,
    gamma: float = 0.99,
    deterministic: bool = False,
    fqe_updates: int = 4000,
    seed: int = 0,
) -> dict[str, Any]:
    """Estimate each run's discounted return from logs alone, as `offline-rl ope --json` prints it.

    Without `estimators`, all are used that the logs allow. The policy is the run's distribution, or with
    `deterministic` the actions that `load_policy` takes.
    """
    if unknown := [name for name in estimators or () if name not in ESTIMATORS]:
        raise OfflineRLError(f"Unknown estimator '{unknown[0]}'. Choose from {', '.join(ESTIMATORS)}.")
    if not 0 <= gamma <= 1 or fqe_updates < 1:
        raise OfflineRLError("--gamma must lie within 0 and 1, and --fqe-updates be at least 1.")
    results = []
    for path in [runs] if isinstance(runs, str | os.PathLike) else runs:
        model = Run(Path(path)).load_model()
        gathered = gather(demos, (model.observation_space, model.action_space), model.config.kept_keys)
        logs = (
            gathered
            if isinstance(gathered, Dataset)
            else Dataset.concatenate(list(pools(gathered, whole_episodes=True)))
        )
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)  # torch.manual_seed would reseed every GPU too
            result = estimate(model, logs, estimators, gamma, deterministic, fqe_updates, seed)
        for message in result["warnings"]:
            warn(f"{os.fspath(path)}: {message}")
        results.append({"run": os.fspath(path), **result})
    if not results:
        raise OfflineRLError("Give at least one run.")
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


def estimate(
    model: Model,
    logs: Dataset,
    wanted: Sequence[str] | None,
    gamma: float,
    deterministic: bool,
    fqe_updates: int,
    seed: int,
) -> dict[str, Any]:
    if "rewards" not in logs:
        raise DataError("The logs have no rewards to estimate from. If a column holds them, use --map rewards=COLUMN.")
    has_boxes = any(isinstance(leaf, Box) for leaf in spaces.leaf_spaces(model.action_space))
    deterministic = (
        deterministic
        or (has_boxes and model.config.action_distribution == "deterministic")
        or bool(model.config.chunks.length)
    )
    chosen, endings, notes = choices(model, logs, deterministic), endings_of(logs), []

    names = list(wanted or ESTIMATORS)
    if obstacle := _obstacle_to_weighting(logs, chosen):
        if wanted and set(wanted) != {"fqe"}:
            raise DataError(f"{obstacle} Only --estimator fqe does without.")
        notes += [] if wanted else [f"{obstacle} So is, wis and dr are left out."]
        names = ["fqe"]

    estimates, sample_size = {}, None
    if {"fqe", "dr"} & set(names):
        fit = fitted_q.fit(logs, chosen, endings, gamma, seed, fqe_updates, model.is_recurrent)
        estimates["fqe"] = {"value": fit.value, "interval": list(fit.interval)}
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
    notes += ending_notes(logs, endings, gamma, names)
    if logs.episodes < _FEW_EPISODES:
        notes.append(f"With only {logs.episodes} episodes, the intervals are too narrow.")
    return {
        "estimates": {name: estimates[name] for name in names},
        "effective_sample_size": sample_size,
        "warnings": notes,
    }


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
