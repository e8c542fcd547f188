"""Independent random streams from one seed."""

import contextlib
import random
import sys
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np


def derive_seed(seed: int, *path: str | int) -> int:
    """A seed for one purpose, such as `derive_seed(seed, "worker", 3)`, unrelated to that of any other."""
    words = [zlib.crc32(part.encode()) if isinstance(part, str) else part for part in path]
    state = np.random.SeedSequence([seed, len(words), *words]).generate_state(1, np.uint64)
    return int(state[0]) % 2**31  # some environments hand their seed to C code


def seed_globals(seed: int) -> None:
    """Seed the generators that users' code may draw from: Python's, NumPy's and, if it is loaded, torch's."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


@contextlib.contextmanager
def borrowed_globals(seed: int) -> Iterator[None]:
    """Seed those generators for a while, and then put them back as they were. A GPU's is left alone."""
    torch = sys.modules["torch"]
    before = global_state(cpu := torch.device("cpu"))
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        set_global_state(before, cpu)


def global_state(device: Any) -> dict[str, Any]:
    """The state of those generators, and of that of the GPU if torch's `device` is one."""
    torch = sys.modules["torch"]
    version, words, gauss = random.getstate()
    python, numpy = (version, np.array(words), gauss), np.random.get_state(legacy=False)
    cuda = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
    return {"python": python, "numpy": numpy, "torch": torch.get_rng_state(), "cuda": cuda}


def set_global_state(state: dict[str, Any], device: Any) -> None:
    torch = sys.modules["torch"]
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if state["cuda"] is not None and device.type == "cuda":
        torch.cuda.set_rng_state(state["cuda"], device)
