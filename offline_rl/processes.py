"""Objects that live in worker processes, which are replaced when they fail and never outlive their parent."""

import collections
import contextlib
import os
import pickle
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Collection
from multiprocessing.connection import Connection, wait
from typing import Any, Self

import cloudpickle

from offline_rl import imports
from offline_rl.errors import OfflineRLError, located, warn

MAX_FAILURES = 3


class _Process:
    """A fresh interpreter: forking is unsafe beside threads and CUDA, and spawning would rerun the user's script."""

    def __init__(self, recipe: bytes) -> None:
        ours, theirs = socket.socketpair()
        single_threaded = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-c", f"from {__name__} import _serve; _serve({theirs.fileno()})"],
                stdin=subprocess.PIPE,  # closes when we end, however we end
                stdout=2,
                pass_fds=[theirs.fileno()],
                env=os.environ | single_threaded | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # Ctrl-C is for the parent to handle
            )
        self.connection = Connection(ours.detach())
        self.send(recipe)

    def send(self, message: bytes) -> None:
        with contextlib.suppress(OSError):  # a dead process is noticed when its answer is due
            self.connection.send_bytes(message)

    def stop(self, patience: float = 0.0) -> None:
        self.connection.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(patience)
        self.process.kill()
        self.process.communicate()


class WorkerPool:
    """`count` objects made by `factory(number)`, each in its own process. A replacement gets a new number."""

    def __init__(self, factory: Callable[[int], Any], count: int, names: Collection[str] = ()) -> None:
        """`names` are the `module:name` strings that the workers will resolve."""
        named = {name: thing for name, thing in imports.named_here.items() if name in names}
        self._factory, self._numbers = cloudpickle.dumps((named, factory)), 0
        self._processes = [self._start() for _ in range(count)]
        self._requests: dict[int, bytes] = {}  # unanswered, oldest first
        self._deaths = [0] * count  # in a row
        self._errors: collections.Counter[str] = collections.Counter()
        self.restarts = 0
        try:
            self.call_all("__repr__")  # wait until all are up, so that start-up is not mistaken for work
        except BaseException:
            self.close()
            raise

    def __len__(self) -> int:
        return len(self._processes)

    @property
    def busy(self) -> int:
        return len(self._requests)

    def _start(self) -> _Process:
        self._numbers += 1
        return _Process(pickle.dumps((self._factory, self._numbers)))

    def submit(self, worker: int, method: str, *arguments: Any) -> None:
        """Ask a worker that is not busy to call a method."""
        self._requests[worker] = pickle.dumps((method, arguments), pickle.HIGHEST_PROTOCOL)
        self._processes[worker].send(self._requests[worker])

    def next_result(self) -> tuple[int, Any]:
        """Wait for any worker's answer. One that fails is replaced, and its replacement is asked again."""
        while True:
            ready = wait([self._processes[worker].connection for worker in self._requests])
            worker = next(w for w in self._requests if self._processes[w].connection in ready)
            try:
                succeeded, result = pickle.loads(self._processes[worker].connection.recv_bytes())
            except (EOFError, OSError):
                self._deaths[worker] += 1
                self._replace(worker, "Its process died.", self._deaths[worker])
                continue
            if succeeded:
                self._deaths[worker] = 0
                del self._requests[worker]
                return worker, result
            self._errors[result] += 1
            self._replace(worker, result, max(self._errors[result], self._errors.total() // 4))

    def call_all(self, method: str, *arguments: Any) -> list[Any]:
        for worker in range(len(self)):
            self.submit(worker, method, *arguments)
        results = dict(self.next_result() for _ in range(len(self)))
        return [results[worker] for worker in range(len(self))]

    def _replace(self, worker: int, reason: str, failures: int) -> None:
        if failures >= MAX_FAILURES:
            raise OfflineRLError(f"Workers keep failing. {reason}")
        warn(f"Worker {worker + 1} failed and is being replaced. {reason}")
        self._processes[worker].stop()
        self._processes[worker] = self._start()
        self._processes[worker].send(self._requests[worker])
        self.restarts += 1

    def close(self) -> None:
        for worker, process in enumerate(self._processes):
            process.stop(patience=0 if worker in self._requests else 2)
        self._processes = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _serve(descriptor: int) -> None:
    def exit_with_parent() -> None:
        os.read(0, 1)
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    connection, worker = Connection(descriptor), None
    with contextlib.suppress(EOFError, OSError):
        recipe, number = pickle.loads(connection.recv_bytes())
        while True:
            method, arguments = pickle.loads(connection.recv_bytes())
            try:
                if worker is None:
                    named, factory = pickle.loads(recipe)
                    imports.named_here.update(named)
                    worker = factory(number)
                answer = pickle.dumps((True, getattr(worker, method)(*arguments)), pickle.HIGHEST_PROTOCOL)
            except Exception as error:
                answer = pickle.dumps((False, str(error) if isinstance(error, OfflineRLError) else located(error)))
            connection.send_bytes(answer)
    if worker is not None:
        worker.close()
    sys.stdout.flush()
    os._exit(0)  # unloading torch politely takes longer than all the rest
