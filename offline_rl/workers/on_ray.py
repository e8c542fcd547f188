"""Workers as actors on a Ray cluster that is already running. Nothing here starts one."""

import contextlib
import logging
import os
import pickle
import socket
import sys
import time
import urllib.parse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from offline_rl import imports
from offline_rl.errors import OfflineRLError, summary, warn
from offline_rl.workers.service import Answer, Request, Service, Worker, WorkerLost

_PLACEMENT_SECONDS = 10.0
_REMEDY = "Start a cluster with `ray start --head`, and give the HOST:PORT that it prints."


def check_address(address: str) -> None:
    """Ray would start a cluster for an empty address or `local`, and retry for minutes where nothing listens."""
    if address == "auto":
        return
    try:
        parts = urllib.parse.urlsplit(address if "://" in address else f"//{address}")
        if not parts.hostname or not parts.port:
            raise ValueError
        socket.create_connection((parts.hostname, parts.port), timeout=10).close()
    except ValueError:
        raise OfflineRLError(f"--ray '{address}' is not the address of a cluster. {_REMEDY}") from None
    except OSError as error:
        raise OfflineRLError(f"Nothing answers at --ray {address} ({error.strerror or error}). {_REMEDY}") from None


class _Remote:
    """Requests arrive as bytes, so that they are unpacked only once the user's modules can be found."""

    def __init__(self, recipe: bytes, number: int, paths: list[str], folder: str) -> None:
        sys.path.extend(path for path in paths if path not in sys.path)
        with contextlib.suppress(OSError):
            os.chdir(folder)
        self.service = Service(recipe, number)

    def answer(self, request: bytes) -> bytes:
        return pickle.dumps(self.service.answer(*pickle.loads(request)), 5)

    def close(self) -> None:
        self.service.close()


class _Actor:
    def __init__(self, ray: Any, recipe: bytes, number: int) -> None:
        self._ray, self._arguments = ray, (recipe, number, sys.path, str(Path.cwd()))
        self._start(cpus=1)

    def _start(self, cpus: int) -> None:
        options = {"num_cpus": cpus, "scheduling_strategy": "SPREAD"}
        self._handle = self._ray.remote(_Remote).options(**options).remote(*self._arguments)
        self._placed = self._handle.__ray_ready__.remote() if cpus else None
        self._started = time.monotonic()

    def squeeze_in(self) -> None:
        """An actor waits for ever where no CPU is free, as after the loss of a node. Then it shares one."""
        if self._placed is None or time.monotonic() - self._started < _PLACEMENT_SECONDS:
            return
        if self._ray.wait([self._placed], timeout=0)[0]:
            self._placed = None
        elif self._ray.available_resources().get("CPU", 0) < 1:
            warn("The cluster has no free CPU, so a worker shares one.")
            self.stop()
            self._start(cpus=0)
            self.send(self._request)

    def send(self, request: Request) -> None:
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


class RayHost:
    """Uses the program's own connection, if it has made one. Actors end with the program that owns them."""

    def __init__(self, address: str) -> None:
        if address.rpartition(":")[0] in ("127.0.0.1", "localhost"):
            # Ray otherwise swaps loopback for the machine's outward address, where such a cluster does not listen.
            os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        self._ray = ray = imports.optional("ray", "ray")
        self._connected_here = not ray.is_initialized()
        if self._connected_here:
            try:
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
            except (OSError, RuntimeError, ValueError, ImportError, ray.exceptions.RayError) as error:
                raise OfflineRLError(f"Cannot join the Ray cluster at {address}. {summary(error)}") from None

    def start(self, recipe: bytes, number: int) -> Worker:
        return _Actor(self._ray, recipe, number)

    def first_ready(self, workers: Sequence[_Actor]) -> Worker:
        while not (ready := self._ray.wait([worker.pending for worker in workers], timeout=1)[0]):
            for worker in workers:
                worker.squeeze_in()
        return next(worker for worker in workers if worker.pending == ready[0])

    def close(self) -> None:
        if self._connected_here:
            self._ray.shutdown()
