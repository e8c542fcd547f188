"""Independent random streams from one seed."""

import random
import sys
import zlib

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
