"""Moving batches between NumPy and a device. Text and other objects stay on the host."""

from typing import Any

import numpy as np
import torch

from offline_rl.batch import Tree, tree_map

# Torch computes in float32, and has few kernels for the wider unsigned integers.
_DEVICE_DTYPES = {"f2": np.float32, "f8": np.float32, "u2": np.int64, "u4": np.int64, "u8": np.int64}


def to_tensors(tree: Tree, device: torch.device | str = "cpu") -> Tree:
    """Numeric leaves as tensors. Images stay uint8, so that they are small until a model reads them."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.to(device)
        if leaf.dtype.kind not in "biuf":
            return leaf
        array = np.asarray(leaf, _DEVICE_DTYPES.get(leaf.dtype.str[1:], leaf.dtype), order="C")
        return torch.from_numpy(array if array.flags.writeable else array.copy()).to(device)

    return tree_map(convert, tree)


def to_numpy(tree: Tree) -> Tree:
    return tree_map(lambda leaf: leaf.detach().cpu().numpy() if torch.is_tensor(leaf) else leaf, tree)


def gather(tree: Tree, rows: np.ndarray, device: torch.device) -> Tree:
    """The given rows of every leaf; `rows` may have any shape."""
    index = torch.from_numpy(rows.reshape(-1)).to(device)

    def pick(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray):
            return leaf[rows]
        picked = leaf.index_select(0, index)
        return picked if rows.ndim == 1 else picked.view(*rows.shape, *leaf.shape[1:])

    return tree_map(pick, tree)
