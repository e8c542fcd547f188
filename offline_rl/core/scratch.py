"""Temporary files that have no name, so that none outlives its process, however that ends."""

import os
import tempfile
import weakref
from typing import Any

shared_descriptors: set[int] = set()
"""Workers on this machine inherit them, under the same numbers."""


class ScratchFile:
    """Written once, by the process that made it. Copies sent to local workers only read it."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile(prefix="offline-rl-")  # noqa: SIM115
        self.descriptor = self.file.fileno()
        shared_descriptors.add(self.descriptor)
        weakref.finalize(self, self.file.close)
        weakref.finalize(self, shared_descriptors.discard, self.descriptor)

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self.descriptor, size, offset)

    def __getstate__(self) -> dict[str, Any]:
        return {"descriptor": self.descriptor}

    def __deepcopy__(self, memo: object) -> "ScratchFile":
        return self
