"""From the candidates' estimates to a choice, and to what more the logs would need."""

import math
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from offline_rl.data.dataset import Dataset
from offline_rl.world.process import Process
from offline_rl.world.transitions import entry_names

Entry = dict[str, Any]
_UNEXPLORED = 0.05


def choose(entries: list[Entry]) -> Entry | None:
    """Of those whose gain is shown, the one with the most to show."""
    shown = [each for each in entries if each["gain_interval"] and each["gain_interval"][0] > 0]
    return max(shown, key=lambda each: each["gain_interval"][0], default=None)


def needs(entries: list[Entry], logs: Dataset, process: Process | None) -> list[str]:
    """Sentences on what would let a gain be shown."""
    found = [*_exploration(logs, process)]
    hopeful = [each for each in entries if each["gain_interval"] and each["gain"] > 0]
    if best := min(hopeful, key=lambda each: -each["gain_interval"][0] / each["gain"], default=None):
        factor = (1 - best["gain_interval"][0] / best["gain"]) ** 2
        amount = f"at least {max(math.ceil(factor), 2)} times as many" if factor < 100 else "over 100 times as many"
        where = f", especially in the states that {best['name']} visits" if process else ""
        found.append(
            f"More episodes{where}. {best['name']} may gain {best['gain']:.3g}, but {logs.episodes:,} episodes cannot "
            f"tell that from no gain. It would take {amount}."
        )
    elif any(each["gain_interval"] for each in entries):
        found.append(
            "More episodes, with more exploration. No candidate that the logs can judge looks better than they do."
        )
    else:
        found.append(f"More episodes. The {logs.episodes:,} that there are can judge no candidate.")
    return found


def _exploration(logs: Dataset, process: Process | None) -> list[str]:
    names = entry_names(logs.action_space, logs.names, "actions")
    if isinstance(space := logs.action_space, Discrete):
        shares = np.bincount(logs["actions"] - space.start, minlength=int(space.n)) / logs.steps
        rare = [name for name, share in zip(names, shares) if share < _UNEXPLORED / space.n]
        found = [f"More exploration of {', '.join(rare[:10])}, which the logs hardly ever try."] if rare else []
        if process and process.confidence < 1:
            found.append("More exploration of the action: the logs nearly always make the same choice in a state.")
        return found
    explored = zip(names, process.actions.exploration.tolist() if process else [])
    is_enough = process and process.confidence == 1
    narrow = [f"{name} ({share:.0%})" for name, share in explored if share < _UNEXPLORED or not is_enough]
    reason = "Only that share of the variance is independent of the observations, which is too little to learn from."
    return [f"More exploration of {', '.join(narrow)}. {reason}"] if narrow else []
