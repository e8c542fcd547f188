"""Nested state on disk without pickle: arrays go into safetensors, and the structure into its JSON header."""

import functools
import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch

from offline_rl.core import files
from offline_rl.core.errors import OfflineRLError
from offline_rl.data.schema import objects


def fingerprint(tensor: torch.Tensor) -> str:
    content = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    return f"{_form(tensor)} {hashlib.sha256(content.data).hexdigest()[:32]}"


def _form(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def save(path: Path, state: Any, frozen: Path | None = None) -> None:
    """A tensor that the file `frozen` holds under its fingerprint is only referred to."""
    stored: set[str] = set()
    if frozen and frozen.exists():
        with safetensors.safe_open(frozen, "pt") as file:
            stored = set(file.keys())
    forms = {key.rpartition(" ")[0] for key in stored}
    tensors: dict[str, torch.Tensor] = {}
    storages: set[int] = set()

    def keep(name: str, tensor: torch.Tensor) -> None:
        """Written from where it lies, as it may be a whole replay buffer. Safetensors refuses shared memory."""
        tensor = tensor.detach().cpu().contiguous()
        address = tensor.untyped_storage().data_ptr()
        tensors[name] = tensor.clone() if address in storages else tensor
        storages.add(tensors[name].untyped_storage().data_ptr())

    def describe(value: Any, name: str) -> Any:
        if isinstance(value, torch.Tensor):
            if _form(value) in forms and (key := fingerprint(value)) in stored:
                return {"frozen": key}
            keep(name, value)
            return {"tensor": name}
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            keep(name, torch.from_numpy(np.require(value, requirements=["C", "W"])))
            return {"array": name}
        prefix = f"{name}/" if name else ""
        if isinstance(value, Mapping):
            return {"dict": [[key, describe(member, f"{prefix}{key}")] for key, member in value.items()]}
        if isinstance(value, list | tuple):
            kind = "list" if isinstance(value, list) else "tuple"
            return {kind: [describe(member, f"{prefix}{i}") for i, member in enumerate(value)]}
        return {"value": objects.encode(value)}

    structure = json.dumps(describe(state, ""))
    with files.replacing(path) as partial:
        partial.touch()
        mode = partial.stat().st_mode  # safetensors may leave a file that only its owner can read
        try:
            safetensors.torch.save_file(tensors, partial, {"structure": structure})
        except safetensors.SafetensorError as error:
            raise OfflineRLError(f"Cannot write {path}: {error}. Free some space, or choose another --out.") from None
        partial.chmod(mode)


def load(path: Path, frozen: Path | None = None) -> Any:
    """What `save` wrote, with tensors on the CPU."""
    stored: Callable[[], Any] = functools.cache(lambda: load(frozen) if frozen else {})

    def rebuild(description: dict[str, Any]) -> Any:
        ((kind, content),) = description.items()
        if kind in ("tensor", "array"):
            tensor = file.get_tensor(content).clone()
            return tensor if kind == "tensor" else tensor.numpy()
        if kind == "frozen":
            return stored()[content]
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
