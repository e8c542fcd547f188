"""Numbers such as -9999, which loggers write where they have no reading."""

from typing import Any

import numpy as np

from offline_rl.core.batch import Tree, extremes

_NINES = (999, 9999, 99_999, 999_999, 9_999_999, 999.9, 9999.9, 999.99, 9999.99, 99_999.9)
_EITHER_SIGN = (*_NINES, 32_767, 3276.7, 2**31 - 1, 1e20, 1e30, 1e38, 9.9e37, 9.96921e36, 3.4028235e38)
_ONE_SIGN = (-99, -99.9, -99.99, -999.25, -32_768, -3276.8, 65_535, 6553.5)
_CODES = np.array([*_EITHER_SIGN, *(-code for code in _EITHER_SIGN), *_ONE_SIGN], np.float32)
_FAR = 3  # times the range of the other values


@np.errstate(over="ignore")
def find(column: Tree) -> tuple[np.ndarray, dict[str, Any]] | None:
    """The rows that hold a code, and the facts for `MISSING_CODE`. A switch between 0 and 65535 has none."""
    if not isinstance(column, np.ndarray) or column.dtype.kind not in "iuf" or column.ndim > 2 or not column.size:
        return None
    entries, rows, facts = column.reshape(len(column), -1), np.zeros(len(column), bool), dict[str, Any]()
    if np.isnan(bounds := extremes(entries)).any():
        bounds = np.stack([np.fmin.reduce(entries), np.fmax.reduce(entries)])
    for index in np.flatnonzero((np.isinf(bounds) | np.isin(bounds.astype(np.float32), _CODES)).any(axis=0)):
        is_code = np.isin(entry := entries[:, index].astype(np.float32), _CODES)
        if is_code.any() and len(others := np.unique(entry[~is_code & np.isfinite(entry)]).tolist()) >= 3:
            low, high = others[0], others[-1]
            beyond = np.maximum(np.float64(low) - entry, entry - np.float64(high))
            only_negative = (entry <= -999) & (low >= 0)
            if (found := is_code & ((beyond > _FAR * (high - low)) | only_negative)).any():
                rows, facts = rows | found, facts or {"code": entry[found][0], "low": low, "high": high}
    return (rows, facts) if facts else None
