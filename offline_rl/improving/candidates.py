"""Which policies are worth training on a set of logs, and which estimator judges them."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete

from offline_rl.algorithms import ALGORITHMS
from offline_rl.data.dataset import Dataset
from offline_rl.world import table, transitions

CLONE = "clone"
_WORLD_UPDATES, _CRITIC_UPDATES = 80, 3000
_SHORT_EPISODES = 10
_FEW_EPISODES, _PIECES = 12, 30


@dataclass(frozen=True)
class Candidate:
    name: str
    algorithm: str
    steps: int
    options: dict[str, Any] = field(default_factory=dict)
    init: str | None = None
    """The candidate that it goes on from."""


@dataclass(frozen=True)
class Contest:
    candidates: list[Candidate]
    """The clone comes first."""
    estimators: tuple[str, ...]
    """The first that has a figure counts."""
    held_out: float


def contest_for(logs: Dataset, gamma: float) -> Contest:
    def from_logs(name: str) -> Candidate:
        options = {} if name == "bc" else {"gamma": gamma}
        return Candidate(CLONE if name == "bc" else name, name, min(_CRITIC_UPDATES, 300 + logs.steps // 8), options)

    def world(name: str, steps: int, init: str | None = None, **options: Any) -> Candidate:
        return Candidate(name, "world", steps, {"gamma": gamma, **options}, init)

    actions = logs.action_space
    unbiased_first = ("dr", "fqe") if isinstance(actions, Discrete) and "action_logp" in logs else ("fqe",)
    if table.is_tabular(logs):
        counts = {CLONE: logs.steps + 1, "world-near": 20, "world-far": 10}
        tables = [world(name, 1, min_count=count) for name, count in counts.items()]
        return Contest([*tables, from_logs("iql")], ("fqe",), 1 / 2)
    has_model = transitions.can_imagine(actions) and not transitions.obstacle(logs.observation_space)
    is_short = logs.steps < _SHORT_EPISODES * logs.episodes
    if has_model and (isinstance(actions, Box) or not is_short):
        worlds = [world(CLONE, 1, distance=0.0)]
        for name, distance in {"world-near": 0.3, "world-middle": 1.5, "world-far": 4.0}.items():
            worlds.append(world(name, _WORLD_UPDATES, worlds[-1].name, distance=distance))
        critic = "td3bc" if ALGORITHMS["td3bc"].supports(actions) else "iql"
        others = [from_logs(critic)] if ALGORITHMS[critic].supports(actions) else []
        return Contest([*worlds, *others], unbiased_first if is_short else ("world",), 1 / 3)
    names = (
        ["iql", "cql"]
        if isinstance(actions, Discrete)
        else ["iql" if ALGORITHMS["iql"].supports(actions) else "marwil"]
    )
    return Contest([from_logs(name) for name in ("bc", *names)], unbiased_first, 1 / 2)


def in_pieces(logs: Dataset, gamma: float) -> Dataset:
    """A few long episodes as more, so that some can be held out. What follows a piece is all but discounted away."""
    if logs.episodes >= _FEW_EPISODES or gamma == 1:
        return logs
    length = max(round(5 / (1 - gamma)), logs.steps // _PIECES, _SHORT_EPISODES)
    pieces = zip(logs.offsets, logs.offsets[1:], np.maximum(logs.lengths // length, 1))
    offsets = np.unique(np.concatenate([np.linspace(a, b, count + 1).astype(int) for a, b, count in pieces]))
    is_cut = np.isin(np.arange(logs.steps) + 1, np.setdiff1d(offsets, logs.offsets))
    return Dataset(logs.with_columns(truncateds=logs["truncateds"] | is_cut).batch, offsets, logs.header)
