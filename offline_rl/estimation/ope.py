"""All estimators for one or several runs, with intervals, warnings and a ranking."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box

from offline_rl import spaces
from offline_rl.data.dataset import Dataset
from offline_rl.data.demos import gather, pools
from offline_rl.data.loading import Sources
from offline_rl.errors import DataError, OfflineRLError, warn
from offline_rl.estimation import fitted_q, importance
from offline_rl.estimation.logged import Choices, choices
from offline_rl.models.model import Model
from offline_rl.training.run import Run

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
        gathered = gather(demos, (model.observation_space, model.action_space))
        logs = (
            gathered
            if isinstance(gathered, Dataset)
            else Dataset.concatenate(list(pools(gathered, whole_episodes=True)))
        )
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            result = estimate(model, logs, estimators, gamma, deterministic, fqe_updates, seed)
        for message in result["warnings"]:
            warn(f"{os.fspath(path)}: {message}")
        results.append({"run": os.fspath(path), **result})
    if not results:
        raise OfflineRLError("Give at least one run.")
    shared = [name for name in ("fqe", "dr", "wis", "is") if all(name in result["estimates"] for result in results)]
    results.sort(key=lambda result: -result["estimates"][shared[0]]["value"])
    logged = float(np.mean(_padded(logs, logs["rewards"]) @ gamma ** np.arange(logs.lengths.max())))
    return {"gamma": gamma, "episodes": logs.episodes, "logged_value": logged, "ranked_by": shared[0], "runs": results}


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
    deterministic = deterministic or (has_boxes and model.config.action_distribution == "deterministic")
    chosen, notes = choices(model, logs, deterministic), []
    resamples = np.random.default_rng(seed).multinomial(
        logs.episodes, np.full(logs.episodes, 1 / logs.episodes), _RESAMPLES
    )
    counts = np.vstack([np.ones(logs.episodes), resamples])

    names = list(wanted or ESTIMATORS)
    if obstacle := _obstacle_to_weighting(logs, chosen):
        if wanted and set(wanted) != {"fqe"}:
            raise DataError(f"{obstacle} Only --estimator fqe does without.")
        notes += [] if wanted else [f"{obstacle} So is, wis and dr are left out."]
        names = ["fqe"]

    estimates, sample_size, rewards = {}, None, _padded(logs, logs["rewards"])
    if {"fqe", "dr"} & set(names):
        fit = fitted_q.fit(logs, chosen, gamma, counts, fqe_updates, model.is_recurrent)
        estimates["fqe"] = {"value": fit.value, "interval": list(fit.interval)}
        if fit.unseen > 0.01:
            notes.append(
                f"{fit.unseen:.0%} of the policy's actions never occur in the logs in that state; fqe counts them as 0."
            )
    if names != ["fqe"]:
        assert chosen.log_probs is not None
        behaviour = logs["action_logp"].reshape(logs.steps, -1).sum(axis=1)
        weights = importance.cumulative_weights(_padded(logs, chosen.log_probs - behaviour))
        estimates["is"] = _with_interval(importance.ordinary(counts, weights, rewards, gamma))
        estimates["wis"] = _with_interval(importance.weighted(counts, weights, rewards, gamma))
        if "dr" in names:
            q, v = _padded(logs, fit.q), _padded(logs, fit.v)
            estimates["dr"] = _with_interval(importance.doubly_robust(counts, weights, rewards, q, v, gamma))
        if (sample_size := importance.effective_sample_size(weights)) < min(_FEW_EPISODES, logs.episodes / 2):
            notes.append(
                f"The effective sample size is {sample_size:.1f} of {logs.episodes:,} episodes. The policy "
                "strays too far from the logged one to trust is, wis and dr, and fqe has to extrapolate."
            )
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
    if chosen.log_probs is None:
        return "Importance weights need a policy with a density, and this one is deterministic."
    return None


def _padded(logs: Dataset, values: np.ndarray) -> np.ndarray:
    table = np.zeros((logs.episodes, logs.lengths.max()))
    table[np.arange(table.shape[1]) < logs.lengths[:, None]] = values
    return table


def _with_interval(values: np.ndarray) -> dict[str, Any]:
    return {"value": float(values[0]), "interval": np.percentile(values[1:], [2.5, 97.5]).tolist()}
