"""Moving batches between NumPy and a device. Text and other objects stay on the host."""

from typing import Any

import numpy as np
import torch

from offline_rl.core.batch import Tree, leaves, tree_map
from offline_rl.core.frames import Frames, pieces

# Torch computes in float32, and has few kernels for the wider unsigned integers.
_DEVICE_DTYPES = {"f2": np.float32, "f8": np.float32, "u2": np.int64, "u4": np.int64, "u8": np.int64}
_OF_TENSORS = {getattr(torch, np.dtype(a).name): getattr(torch, np.dtype(b).name) for a, b in _DEVICE_DTYPES.items()}
_MOST_PINNED_BYTES = 2**26  # torch keeps what it pins, which is worth it for batches and not for whole datasets


def to_tensors(tree: Tree, device: torch.device | str = "cpu") -> Tree:
    """Numeric leaves as tensors. Images stay uint8, so that they are small until a model reads them."""
    device = torch.device(device)

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return send(leaf.to(_OF_TENSORS[leaf.dtype]) if leaf.dtype in _OF_TENSORS else leaf, device)
        if leaf.dtype.kind not in "biuf":
            return leaf
        array = np.asarray(leaf, _DEVICE_DTYPES.get(leaf.dtype.str[1:], leaf.dtype), order="C")
        return send(torch.from_numpy(array if array.flags.writeable else array.copy()), device)

    return tree_map(convert, tree)


def to_stored(tree: Tree, device: torch.device) -> Tree:
    """As `to_tensors`, for columns to `gather` from. `Frames` on the host stay in their store, each frame once."""

    def convert(leaf: Any) -> Any:
        if not isinstance(leaf, Frames):
            return to_tensors(leaf, device)
        if device.type == "cpu":
            return leaf
        stored, start = to_tensors(leaf[:0], device).new_empty(leaf.shape), 0
        for piece in pieces(leaf):
            stored[start : (start := start + len(piece))] = to_tensors(piece, device)
        return stored

    return tree_map(convert, tree)


def send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """From pinned memory a copy joins the GPU's queue. From any other, the host waits for that queue to empty."""
    if device.type == "cuda" and tensor.is_cpu and tensor.nbytes <= _MOST_PINNED_BYTES:
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def spare_bytes(device: torch.device) -> float:
    """What one store of steps may take. The rest is for the other store, the networks and their activations."""
    return torch.cuda.mem_get_info(device)[0] / 3 if device.type == "cuda" else float("inf")


def home_for(tree: Tree, device: torch.device) -> torch.device:
    """Where to keep these arrays for a learner on `device`."""
    return device if sum(leaf.nbytes for leaf in leaves(tree)) <= spare_bytes(device) else torch.device("cpu")


def to_numpy(tree: Tree) -> Tree:
    return tree_map(lambda leaf: leaf.detach().cpu().numpy() if torch.is_tensor(leaf) else leaf, tree)


def gather(tree: Tree, rows: np.ndarray, device: torch.device) -> Tree:
    """The given rows of every leaf; `rows` may have any shape."""
    index = send(torch.from_numpy(rows.reshape(-1)), device)

    def pick(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray):
            return leaf[rows]
        if isinstance(leaf, Frames):
            return to_tensors(leaf[rows], device)
        picked = leaf.index_select(0, index)
        return picked if rows.ndim == 1 else picked.view(*rows.shape, *leaf.shape[1:])

    return tree_map(pick, tree)
