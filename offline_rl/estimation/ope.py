"""All estimators for one or several policies, and their ranking."""

import os
from collections.abc import Sequence
from typing import Any

from offline_rl.acting.controllers import is_policy
from offline_rl.core.errors import OfflineRLError, suggestion, suggests_keywords, warn
from offline_rl.data.demos.gathering import digest
from offline_rl.data.loading import Sources
from offline_rl.estimation.candidates import Judged, candidates, logs_for, members
from offline_rl.estimation.judge import ALL_ESTIMATORS, Judge
from offline_rl.world.table import is_tabular

BY_PREFERENCE = ("world", "fqe", "dr", "wis", "is")


@suggests_keywords
def ope(
    runs: Judged | Sequence[Judged],
    demos: Sources,
    *,
    checkpoints: bool = False,
    estimators: Sequence[str] | None = None,
    gamma: float = 0.99,
    stochastic: bool = False,
    deterministic: bool | None = None,
    fqe_updates: int = 4000,
    seed: int = 0,
    trust: bool = False,
) -> dict[str, Any]:
    """Estimate the discounted return of policies from logs alone, which is off-policy evaluation.

    Args:
        runs: The policies. Give one or a list of: a run folder, the folder of a sweep or a group of seeds, a callable
            from one observation to one action, a model with Stable-Baselines3's `predict`, or the `module:name` of such
            a callable or model.
        demos: Logs with rewards that the policies were not trained on: a path, a `Dataset` or a stream, or a list of
            them. Use `stream` to give reading options.
        checkpoints: Whether to evaluate every checkpoint of a run, instead of only its best.
        estimators: Any of `"is"`, `"wis"`, `"fqe"`, `"dr"` and `"world"`. By default, each of the first four is used if
            the logs allow it. All but `"fqe"` and `"world"` need logged action probabilities.
        gamma: The discount factor.
        stochastic: Whether to evaluate a run's distribution over actions, instead of the actions that `load_policy`
            takes.
        deterministic: The opposite of `stochastic`, so False means `stochastic=True`. Give only one of the two.
        fqe_updates: The number of gradient updates for fitted Q evaluation, where it uses networks.
        seed: The seed of everything random.
        trust: Whether a run that someone else made may import the Python modules that it names.

    Returns:
        The dict that `offline-rl ope --json` prints. `logged_value` is the discounted return of the logs. `runs` lists
        the policies, the best first, each with its `rank`, its `gain` over the logs and the 95% `gain_interval`. Its
        `estimates` has these, with the `value` and its `interval`, for each estimator. A figure that the logs cannot
        support is None, and `reason` says why.

    Example:
        ```python
        offline_rl.record("FrozenLake-v1", "random", episodes=200, out="logs.parquet")
        result = offline_rl.ope(lambda obs: 2, "logs.parquet")  # always move right
        print(result["runs"][0]["estimates"]["fqe"])
        ```
    """
    if stochastic and deterministic:
        raise OfflineRLError("Give only one of --stochastic and --deterministic.")
    stochastic = stochastic or deterministic is False
    if unknown := [name for name in estimators or () if name not in ALL_ESTIMATORS]:
        hint = suggestion(unknown[0], ALL_ESTIMATORS)
        raise OfflineRLError(f"Unknown estimator '{unknown[0]}'.{hint} Choose from {', '.join(ALL_ESTIMATORS)}.")
    if not 0 <= gamma <= 1 or fqe_updates < 1:
        raise OfflineRLError("--gamma must lie within 0 and 1, and --fqe-updates be at least 1.")
    given: Any = [runs] if isinstance(runs, str | os.PathLike) or is_policy(runs) else runs
    groups = [list(candidates(each, checkpoints, trust)) for named in given for each in members(named, trust)]
    if not groups:
        raise OfflineRLError("Give at least one run.")
    if checkpoints and all(group[0].checkpoint is None for group in groups):
        raise OfflineRLError("--checkpoints is for runs, and a callable has none.")
    results, judge, judged = [], None, None
    for group in groups:
        logs, found = logs_for(group[0].load(), demos), []
        identity = digest(logs), logs.observation_space, logs.action_space, logs.names
        if judge is None or identity != judged:  # the logs' own value is worth keeping
            judge, judged = Judge(logs, gamma, fqe_updates, seed), identity
        for each in group:
            result = judge(
                each.load(), estimators, stochastic=stochastic, is_in_sample=each.learned_from == identity[0]
            )
            found.append({"run": each.name, "checkpoint": each.checkpoint, **result})
        _warn(found)
        results += found
    assert judge is not None
    ranked_by, results = _ranked(results)
    return {
        "gamma": gamma,
        "episodes": judge.logs.episodes,
        "time_limit": judge.endings.limit,
        "logged_value": judge.logged and judge.logged.value,
        "ranked_by": ranked_by,
        "runs": results,
        **(
            {"model": judge.simulator.accuracy()}
            if "world" in (estimators or ()) and not is_tabular(judge.logs)
            else {}
        ),
    }


def _ranked(results: list[dict[str, Any]]) -> tuple[str, list[dict[str, Any]]]:
    """By the estimator that has a figure for most of them. Those without one come last, and have no rank."""
    shared = [name for name in BY_PREFERENCE if all(name in each["estimates"] for each in results)]
    name = max(shared, key=lambda name: sum(each["estimates"][name]["value"] is not None for each in results))

    def order(each: dict[str, Any]) -> tuple[bool, float]:
        value = each["estimates"][name]["value"]
        return value is None, -(value or 0)

    results.sort(key=order)
    for rank, each in enumerate(results, 1):
        found = each["estimates"][name]
        each["rank"] = None if found["value"] is None else rank
        each.update({key: found[key] for key in ("gain", "gain_interval", "reason")})
    return name, results


def _warn(checkpoints: list[dict[str, Any]]) -> None:
    """What holds for all of a run's checkpoints is said once."""
    for message in dict.fromkeys(message for each in checkpoints for message in each["warnings"]):
        steps = [f"{each['checkpoint']}" for each in checkpoints if message in each["warnings"]]
        which = f" at step {', '.join(steps)}" if len(steps) < len(checkpoints) else ""
        warn(f"{checkpoints[0]['run']}{which}: {message}")
