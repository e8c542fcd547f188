"""The `info` of a vector environment's step, which has one array per key, as one dict per copy."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from offline_rl.core.arrays import is_tensor, on_host

FINAL_OBS = ("final_obs", "final_observation")
"""Where same-step autoreset puts an episode's last observation: Gymnasium's key, and the one before its version 1."""
_FINAL_INFO = "final_info"


class Infos(Sequence[dict[str, Any]]):
    """A copy's dict is made only when it is asked for, so that infos which nobody reads cost nothing.

    Args:
        columns: Gymnasium's `info`, where the mask `_key` marks the copies that have `key`.
        ended: For every copy, whether its episode has just ended. It then has its `final_info`, if there is one.
        count: How many of the first copies are in use.
    """

    def __init__(self, columns: Mapping[str, Any], ended: np.ndarray, count: int) -> None:
        self._columns, self._ended, self._count = columns, ended, count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        if index >= self._count:
            raise IndexError(index)
        if self._ended[index] and (final := self._columns.get(_FINAL_INFO)) is not None:
            return self._row(final, index) if isinstance(final, Mapping) else dict(final[index] or {})
        return self._row(self._columns, index)

    def __deepcopy__(self, memo: Any) -> "Infos":
        columns = {key: x for key, x in self._columns.items() if key not in FINAL_OBS}
        return Infos(_copied_to_host(columns), self._ended, self._count)

    def flags(self, key: str) -> np.ndarray:
        """Each copy's `key` as 1 or 0, or NaN where it has none."""
        flags = self._flags(self._columns, key)
        if isinstance(final := self._columns.get(_FINAL_INFO), Mapping):
            flags = np.where(self._ended, self._flags(final, key), flags)
        elif final is not None:  # one dict per copy, as before Gymnasium 1
            flags[self._ended] = [(info or {}).get(key, np.nan) for info in np.asarray(final)[self._ended]]
        return flags[: self._count]

    def _flags(self, columns: Mapping[str, Any], key: str) -> np.ndarray:
        if key not in columns:
            return np.full(len(self._ended), np.nan)
        return np.where(on_host(columns.get(f"_{key}", True)), on_host(columns[key]).ravel().astype(bool), np.nan)

    def _row(self, columns: Mapping[str, Any], index: int) -> dict[str, Any]:
        row = {}
        for key, column in columns.items():
            is_mask = str(key).startswith("_") and (key[1:] in columns or key[1:] in FINAL_OBS)
            if is_mask or key in (*FINAL_OBS, _FINAL_INFO) or (f"_{key}" in columns and not columns[f"_{key}"][index]):
                continue
            if isinstance(column, Mapping):
                value: Any = self._row(column, index)
            else:  # anything that has no row per copy is true of them all
                length = (len(column),) if isinstance(column, list | tuple) else getattr(column, "shape", ())[:1]
                value = column[index] if length == self._ended.shape else column
            value = on_host(value)[()] if is_tensor(value) else value
            row[key] = value.item() if isinstance(value, np.generic) else value
        return row


def _copied_to_host(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _copied_to_host(member) for key, member in value.items()}
    return on_host(value).copy()[()] if is_tensor(value) else copy.deepcopy(value)


def kept(infos: Sequence[dict[str, Any]]) -> Sequence[dict[str, Any]]:
    """A copy of a step's `infos`, since an environment may go on changing its own."""
    return copy.deepcopy(infos) if isinstance(infos, Infos) else [copy.deepcopy(x) if x else {} for x in infos]


def successes(infos: Sequence[dict[str, Any]]) -> np.ndarray | None:
    """Each copy's `is_success` or `success` as 1 or 0, and NaN where it has neither. None where no copy has one."""
    if isinstance(infos, Infos):
        first, second = infos.flags("is_success"), infos.flags("success")
        flags = np.where(np.isnan(first), second, first)
        return None if np.isnan(flags).all() else flags
    outcomes = [info.get("is_success", info.get("success")) for info in infos] if any(infos) else []
    if all(outcome is None for outcome in outcomes):
        return None
    return np.array([np.nan if outcome is None else bool(outcome) for outcome in outcomes], float)
