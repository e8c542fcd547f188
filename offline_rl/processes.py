"""Objects that live in worker processes, which are replaced when they fail and never outlive their parent."""

import collections
import contextlib
import itertools
import mmap
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Collection
from multiprocessing.connection import Connection, wait
from typing import Any, Self

import cloudpickle

from offline_rl import imports
from offline_rl.errors import OfflineRLError, located, warn

MAX_FAILURES = 3


class _Channel:
    """Messages over a socket, with their large arrays in shared memory. The two ends take turns, so one region does."""

    def __init__(self, socket_descriptor: int, memory_descriptor: int) -> None:
        self.connection, self.memory_descriptor = Connection(socket_descriptor), memory_descriptor
        self._memory = memoryview(b"")

    def send(self, message: Any) -> None:
        large: list[memoryview] = []

        def stays_in_band(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes < 4096:
                return True
            large.append(buffer.raw())
            return False

        data = pickle.dumps(message, 5, buffer_callback=stays_in_band)
        for view, part in zip(self._parts([view.nbytes for view in large]), large):
            view[:] = part
        self.connection.send(([view.nbytes for view in large], data))

    def receive(self) -> Any:
        sizes, data = self.connection.recv()
        return pickle.loads(data, buffers=[bytearray(view) for view in self._parts(sizes)])

    def _parts(self, sizes: list[int]) -> list[memoryview]:
        if (total := sum(sizes)) > len(self._memory):
            if os.fstat(self.memory_descriptor).st_size < total:
                os.ftruncate(self.memory_descriptor, 2 * total)
            self._memory = memoryview(mmap.mmap(self.memory_descriptor, 0))
        return [self._memory[end - size : end] for size, end in zip(sizes, itertools.accumulate(sizes))]

    def close(self) -> None:
        if not self.connection.closed:
            self.connection.close()
            os.close(self.memory_descriptor)


def _shared_memory() -> int:
    """A file without a name, so that no crash can leave it behind."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("offline-rl")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class _Process:
    """A fresh interpreter: forking is unsafe beside threads and CUDA, and spawning would rerun the user's script."""

    def __init__(self, recipe: tuple[bytes, int]) -> None:
        (ours, theirs), memory = socket.socketpair(), _shared_memory()
        single_threaded = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-c", f"from {__name__} import _serve; _serve({theirs.fileno()}, {memory})"],
                stdin=subprocess.PIPE,  # closes when we end, however we end
                stdout=2,
                pass_fds=[theirs.fileno(), memory],
                env=os.environ | single_threaded | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # Ctrl-C is for the parent to handle
            )
        self.channel = _Channel(ours.detach(), memory)
        self.send(recipe)

    def send(self, message: Any) -> None:
        with contextlib.suppress(OSError):  # a dead process is noticed when its answer is due
            self.channel.send(message)

    def stop(self, patience: float = 0.0) -> None:
        self.channel.close()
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
        self._requests: dict[int, tuple[str, Any]] = {}  # unanswered, oldest first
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
        return _Process((self._factory, self._numbers))

    def submit(self, worker: int, method: str, *arguments: Any) -> None:
        """Ask a worker that is not busy to call a method."""
        self._requests[worker] = method, arguments
        self._processes[worker].send(self._requests[worker])

    def next_result(self) -> tuple[int, Any]:
        """Wait for any worker's answer. One that fails is replaced, and its replacement is asked again."""
        while True:
            ready = wait([self._processes[worker].channel.connection for worker in self._requests])
            worker = next(w for w in self._requests if self._processes[w].channel.connection in ready)
            try:
                succeeded, result = self._processes[worker].channel.receive()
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


def _serve(*descriptors: int) -> None:
    def exit_with_parent() -> None:
        os.read(0, 1)
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    channel, worker = _Channel(*descriptors), None
    with contextlib.suppress(EOFError, OSError):
        recipe, number = channel.receive()
        while True:
            method, arguments = channel.receive()
            try:
                if worker is None:
                    named, factory = pickle.loads(recipe)
                    imports.named_here.update(named)
                    worker = factory(number)
                channel.send((True, getattr(worker, method)(*arguments)))
            except Exception as error:
                channel.send((False, str(error) if isinstance(error, OfflineRLError) else located(error)))
    if worker is not None:
        worker.close()
    sys.stdout.flush()
    os._exit(0)  # unloading torch politely takes longer than all the rest
