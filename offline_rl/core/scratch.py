"""Temporary files and folders, none of which outlives its process, however that ends."""

import contextlib
import os
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Iterator
from typing import Any

shared_descriptors: set[int] = set()
"""Workers on this machine inherit them, under the same numbers."""


class ScratchFile:
    """It has no name, and is written once, by the process that made it. Copies sent to local workers only read it."""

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


@contextlib.contextmanager
def folder() -> Iterator[str]:
    """A folder cannot go without a name. If this process is killed, another sees its pipe close, and removes it."""
    script = "import shutil, sys; sys.stdin.read(1); shutil.rmtree(sys.argv[1], ignore_errors=True)"
    with tempfile.TemporaryDirectory(prefix="offline-rl-") as name:
        command = [sys.executable, "-I", "-S", "-c", script, name]
        remover = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
        try:
            yield name
        finally:
            remover.communicate(b"\n")
