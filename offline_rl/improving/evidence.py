"""What a report shows of the judging model and of the chosen policy in it: summaries, and no logged row."""

from typing import Any

import numpy as np
from torch import Tensor

from offline_rl.estimation.rollouts import Simulator
from offline_rl.models.model import Model
from offline_rl.world.transitions import entry_names

_MOST_ENTRIES, _MOST_STEPS, _EPISODES = 12, 200, 2


def evidence(simulator: Simulator, policy: Model) -> dict[str, Any]:
    logs, data = simulator.logs, simulator.process.data
    sensors = entry_names(logs.observation_space, logs.names, "obs")
    controls = entry_names(logs.action_space, logs.names, "actions")
    own, logged = simulator.play(policy).rollout, simulator.of_logs.rollout

    def by_name(obs: Tensor, actions: Tensor) -> dict[str, np.ndarray]:
        return dict(zip(sensors, obs.movedim(-1, 0).numpy())) | dict(zip(controls, actions.movedim(-1, 0).numpy()))

    ours, theirs, rows = (
        by_name(own.obs, own.actions),
        by_name(logged.obs, logged.actions),
        by_name(data.obs, data.actions),
    )
    ranges = []
    for name, values in ours.items():
        low, high = np.quantile(rows[name], [0.01, 0.99])
        outside = float(np.mean((values < low - 1e-6 * abs(low)) | (values > high + 1e-6 * abs(high))))
        ranges.append([name, *_rounded([low, high, *np.quantile(values, [0.01, 0.99])]), outside])

    varying = [name for name in ours if np.ptp(rows[name])]
    shown = [name for name in varying if name in sensors][:_MOST_ENTRIES]
    compared = {"Reward": (own.rewards.numpy(), logged.rewards.numpy())}
    compared |= {
        name: (ours[name], theirs[name]) for name in (*shown, *[x for x in varying if x in controls][:_MOST_ENTRIES])
    }
    replay = simulator.replay
    predictions = [
        {
            "eps_id": str(logs["eps_id"][step]),
            "t": int(logs["t"][step]),
            "sensors": {name: _band(replay.obs[1:, :, row, sensors.index(name)].numpy()) for name in shown},
        }
        for row, step in enumerate(replay.starts[:_EPISODES].tolist())
    ]
    return {
        "model": simulator.accuracy(),
        "predictions": predictions,
        "comparison": {name: {"policy": _band(a), "logs": _band(b)} for name, (a, b) in compared.items()},
        "ranges": ranges,
    }


def _band(values: np.ndarray) -> list[list[float]]:
    """The 10th percentile, the mean and the 90th percentile at each step of `[time, ...]`."""
    values = values[:_MOST_STEPS].reshape(min(len(values), _MOST_STEPS), -1)
    low, high = np.quantile(values, [0.1, 0.9], axis=1)
    return [_rounded(each) for each in (low, values.mean(1), high)]


def _rounded(values: Any) -> list[float]:
    return [float(f"{value:.5g}") for value in values]
