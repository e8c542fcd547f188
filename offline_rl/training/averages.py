"""Averaging metrics between rows without waiting for the device."""

import collections
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from offline_rl.core.errors import OfflineRLError


class Averages:
    def __init__(self) -> None:
        self._pending: dict[str, list[Any]] = collections.defaultdict(list)
        self._sums: dict[str, float] = collections.defaultdict(float)
        self._counts: collections.Counter[str] = collections.Counter()
        self._added = 0

    def add(self, metrics: Mapping[str, Any]) -> None:
        for name, value in metrics.items():
            self._pending[name].append(value)
        self._added += 1
        if self._added % 100 == 0:  # more small tensors than this, kept alive, fragment the heap
            self.flush()

    def flush(self) -> None:
        """Read what has been added, and stop the run if a loss is not finite."""
        pending, self._pending = self._pending, collections.defaultdict(list)
        for name, values in pending.items():
            try:
                numbers = (
                    torch.stack(values).double().cpu().numpy()
                    if torch.is_tensor(values[0])
                    else np.array(values, float)
                )
            except (TypeError, ValueError):
                raise OfflineRLError(f"The metric '{name}' must be a number, not {values[0]!r}.") from None
            # In order, so that a sum does not depend on when it was flushed.
            self._sums[name] = float(np.append(self._sums[name], numbers).cumsum()[-1])
            self._counts[name] += numbers.size
        broken = [
            name for name, total in self._sums.items() if re.search("loss|gnorm", name) and not math.isfinite(total)
        ]
        if broken:
            raise OfflineRLError(
                f"Training diverged: {', '.join(broken)} is no longer finite. The run keeps its last good "
                "checkpoint. Lower the learning rate, or set grad_clip."
            )

    def take(self) -> dict[str, float]:
        """The means since the last call."""
        self.flush()
        means = {name: total / self._counts[name] for name, total in self._sums.items()}
        self._sums.clear()
        self._counts.clear()
        return means

    def state_dict(self) -> dict[str, Any]:
        self.flush()
        return {"sums": dict(self._sums), "counts": dict(self._counts)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._sums.update(state["sums"])
        self._counts.update(state["counts"])
