"""Nested state on disk without pickle: arrays go into safetensors, and the structure into its JSON header."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch

from offline_rl import files
from offline_rl.data import objects
from offline_rl.errors import OfflineRLError


def save(path: Path, state: Any) -> None:
    tensors: dict[str, torch.Tensor] = {}

    def describe(value: Any, name: str) -> Any:
        if isinstance(value, torch.Tensor):
            tensors[name] = value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
            return {"tensor": name}
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            tensors[name] = torch.from_numpy(value.copy())
            return {"array": name}
        prefix = f"{name}/" if name else ""
        if isinstance(value, Mapping):
            return {"dict": [[key, describe(member, f"{prefix}{key}")] for key, member in value.items()]}
        if isinstance(value, list | tuple):
            kind = "list" if isinstance(value, list) else "tuple"
            return {kind: [describe(member, f"{prefix}{i}") for i, member in enumerate(value)]}
        return {"value": objects.encode(value)}

    structure = json.dumps(describe(state, ""))
    files.write_whole(path, safetensors.torch.save(tensors, {"structure": structure}))


def load(path: Path) -> Any:
    """What `save` wrote, with tensors on the CPU."""

    def rebuild(description: dict[str, Any]) -> Any:
        ((kind, content),) = description.items()
        if kind in ("tensor", "array"):
            tensor = file.get_tensor(content).clone()
            return tensor if kind == "tensor" else tensor.numpy()
        if kind == "dict":
            return {key: rebuild(member) for key, member in content}
        if kind == "value":
            return objects.decode(content)
        return (list if kind == "list" else tuple)(map(rebuild, content))

    try:
        with safetensors.safe_open(path, "pt") as file:
            return rebuild(json.loads(file.metadata()["structure"]))
    except (OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise OfflineRLError(f"The checkpoint {path} is missing or damaged ({error}). Copy the run again.") from None
