"""The few operations that acting needs on NumPy arrays and torch tensors alike, without importing torch."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np


def is_tensor(array: Any) -> bool:
    """Whether `array` is torch's."""
    return hasattr(array, "is_cuda")


def on_host(array: Any) -> np.ndarray:
    """`array` in NumPy, which may share its memory."""
    return array.detach().cpu().numpy() if is_tensor(array) else np.asarray(array)


def like(array: Any, other: Any) -> Any:
    """`array` where `other` is: in NumPy, or on that tensor's device. It keeps its dtype."""
    return sys.modules["torch"].as_tensor(array, device=other.device) if is_tensor(other) else on_host(array)


def copied(array: Any, dtype: Any = None) -> Any:
    """A copy of `array` where it is, in NumPy's `dtype` if one is given."""
    if not is_tensor(array):
        return np.array(array, dtype, order="C")
    return array.detach().to(getattr(sys.modules["torch"], np.dtype(dtype).name) if dtype else array.dtype, copy=True)


def joined(parts: Sequence[Any]) -> Any:
    """The rows of all `parts`, one after another."""
    return sys.modules["torch"].cat(parts) if is_tensor(parts[0]) else np.concatenate(parts)


def where(rows: np.ndarray, chosen: Any, other: Any) -> Any:
    """A new array with the `rows` of `chosen` that are marked true, and the remaining ones of `other`."""
    rows = rows.reshape(-1, *[1] * (other.ndim - 1))
    return like(chosen, other).where(like(rows, other), other) if is_tensor(other) else np.where(rows, chosen, other)


def is_finite(array: Any) -> bool:
    """Whether `array` holds no NaN and no infinity."""
    return bool((array.isfinite() if is_tensor(array) else np.isfinite(array)).all())
