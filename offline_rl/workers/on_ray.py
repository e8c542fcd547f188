"""Workers as actors on a Ray cluster that is already running. Nothing here starts one."""

import contextlib
import logging
import os
import pickle
import re
import socket
import sys
import sysconfig
import time
import urllib.parse
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from offline_rl.core import imports, private
from offline_rl.core.addresses import without_credentials
from offline_rl.core.errors import OfflineRLError, summary, warn
from offline_rl.workers.service import Answer, Request, WorkerLost

_PLACEMENT_SECONDS = 10.0
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_REMEDY = "Start a cluster with `ray start --head`, and give the HOST:PORT that it prints."


def check_address(address: str) -> None:
    """Ray would start a cluster for an empty address or `local`, and retry for minutes where nothing listens."""
    if address == "auto":
        return
    shown = without_credentials(address)
    try:
        parts = urllib.parse.urlsplit(address if "://" in address else f"//{address}")
        if not parts.hostname or not parts.port:
            raise ValueError
        socket.create_connection((parts.hostname, parts.port), timeout=10).close()
    except ValueError:
        raise OfflineRLError(f"--ray '{shown}' is not the address of a cluster. {_REMEDY}") from None
    except OSError as error:
        raise OfflineRLError(f"Nothing answers at --ray {shown} ({error.strerror or error}). {_REMEDY}") from None


def stored_address(address: str | None) -> str | None:
    """The address as a config may hold it. Anything beyond a scheme, a host and a port may be a token."""
    return address if address is None or re.fullmatch(r"(\w+://)?[\w.:\[\]-]+", address) else private.WITHHELD


def _actor_class() -> type:
    """A local class travels by value, so a worker imports nothing of ours until its path is in order."""
    folder, paths = str(Path.cwd()), [path for path in sys.path if isinstance(path, str)]
    library = paths.index(_STANDARD_LIBRARY) if _STANDARD_LIBRARY in paths else 0

    class Remote:
        """Requests arrive as bytes, so that they are unpacked only once the user's modules can be found."""

        def __init__(self, recipe: bytes, number: int) -> None:
            # The node's own libraries stand where the parent has its own.
            own = [path for path in sys.path if path not in ("", folder)]
            sys.path[:] = dict.fromkeys([*paths[:library], *own, *paths[library:]])
            with contextlib.suppress(OSError):
                os.chdir(folder)
            from offline_rl.workers.service import Service

            self.service = Service(recipe, number)

        def answer(self, request: bytes) -> bytes:
            return pickle.dumps(self.service.answer(*pickle.loads(request)), 5)

        def close(self) -> None:
            self.service.close()

    return Remote


class Actor:
    """Where no CPU is free, as after the loss of a node, it shares one and keeps asking for its own.

    That request is what an autoscaler sees. Once it is met, the work moves there, under the next of `numbers`.
    """

    def __init__(self, ray: Any, recipe: bytes, numbers: Iterator[int]) -> None:
        self._ray, self._class, self._recipe, self._numbers = ray, ray.remote(_actor_class()), recipe, numbers
        self._number, self._started = next(numbers), time.monotonic()
        self._handle = self._start(self._number, cpus=1)
        self._placed = self._handle.__ray_ready__.remote()
        self._successor: Any = None

    def _start(self, number: int, cpus: int) -> Any:
        return self._class.options(num_cpus=cpus, scheduling_strategy="SPREAD").remote(self._recipe, number)

    def _is_placed(self) -> bool:
        return bool(self._ray.wait([self._placed], timeout=0)[0])

    def squeeze_in(self) -> None:
        if self._successor is not None or time.monotonic() - self._started < _PLACEMENT_SECONDS or self._is_placed():
            return
        if self._ray.available_resources().get("CPU", 0) < 1:
            warn("The cluster has no free CPU, so a worker shares one until it has.")
            self.stop()
            self._handle = self._start(self._number, cpus=0)
            self.send(self._request)
            self._successor = self._start(next(self._numbers), cpus=1)
            self._placed = self._successor.__ray_ready__.remote()

    def send(self, request: Request) -> None:
        if self._successor is not None and self._is_placed():
            successor, self._successor = self._successor, None
            self.stop(patience=2)
            self._handle = successor
        self._request = request
        self.pending = self._handle.answer.remote(pickle.dumps(request, 5))

    def receive(self) -> Answer:
        try:
            return pickle.loads(self._ray.get(self.pending))
        except self._ray.exceptions.RayError as error:
            raise WorkerLost(f"Ray lost it: {str(error).strip().splitlines()[-1].strip()}") from None

    def stop(self, patience: float = 0.0) -> None:
        if patience:
            self._ray.wait([self._handle.close.remote()], timeout=patience)
        self._ray.kill(self._handle)
        if self._successor is not None:
            self._ray.kill(self._successor)

    def first_ready(self, workers: Sequence["Actor"]) -> "Actor":
        while not (ready := self._ray.wait([worker.pending for worker in workers], timeout=1)[0]):
            for worker in workers:
                worker.squeeze_in()
        return next(worker for worker in workers if worker.pending == ready[0])


def connect(address: str, cleanup: contextlib.ExitStack) -> Any:
    """Gives Ray, on the program's own connection if it has made one. Actors end with the program that owns them."""
    if address.rpartition(":")[0] in ("127.0.0.1", "localhost"):
        # Ray otherwise swaps loopback for the machine's outward address, where such a cluster does not listen.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    if not (ray := imports.optional("ray", "ray")).is_initialized():
        try:
            with contextlib.chdir(_STANDARD_LIBRARY):  # Ray puts this folder first on every worker's path
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except (OSError, RuntimeError, ValueError, ImportError, ray.exceptions.RayError) as error:
            message = f"Cannot join the Ray cluster at {address}. {summary(error)}"
            raise OfflineRLError(message.replace(address, without_credentials(address))) from None
        cleanup.callback(ray.shutdown)
    return ray
