"""Workers as processes on this machine, which never outlive their parent."""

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
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

from offline_rl.core.errors import summary
from offline_rl.workers.service import Answer, Service, Worker, WorkerLost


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

    def __init__(self, recipe: bytes, number: int) -> None:
        (ours, theirs), memory = socket.socketpair(), _shared_memory()
        single_threaded = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
        # -P keeps the working directory off the path. PYTHONPATH would not do: it has a sitecustomize.py there run.
        program = f"import sys; sys.path[:] = sys.argv[1:]; del sys.argv[1:]; from {__name__} import _serve; "
        paths = [path for path in sys.path if isinstance(path, str)]
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"{program}_serve({theirs.fileno()}, {memory})", *paths],
                stdin=subprocess.PIPE,  # closes when we end, however we end
                stdout=2,
                pass_fds=[theirs.fileno(), memory],
                env=os.environ | single_threaded,
                start_new_session=True,  # Ctrl-C is for the parent to handle
            )
        self.channel = _Channel(ours.detach(), memory)
        self.send((recipe, number))

    def send(self, message: Any) -> None:
        with contextlib.suppress(OSError):  # a dead process is noticed when its answer is due
            self.channel.send(message)

    def receive(self) -> Answer:
        try:
            return self.channel.receive()
        except (EOFError, OSError):
            raise WorkerLost("Its process died.") from None

    def stop(self, patience: float = 0.0) -> None:
        self.channel.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(patience)
        self.process.kill()
        self.process.communicate()


class LocalHost:
    def start(self, recipe: bytes, numbers: Iterator[int]) -> Worker:
        return _Process(recipe, next(numbers))

    def first_ready(self, workers: Sequence[_Process]) -> Worker:
        ready = wait([worker.channel.connection for worker in workers])
        return next(worker for worker in workers if worker.channel.connection in ready)

    def close(self) -> None:
        pass


def _serve(*descriptors: int) -> None:
    def exit_with_parent() -> None:
        os.read(0, 1)
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    channel = _Channel(*descriptors)
    with contextlib.suppress(EOFError, OSError), contextlib.closing(Service(*channel.receive())) as service:
        while True:
            answer = service.answer(*channel.receive())
            try:
                channel.send(answer)
            except (pickle.PicklingError, TypeError, AttributeError) as error:
                channel.send((False, summary(error)))
    sys.stdout.flush()
    os._exit(0)  # unloading torch politely takes longer than all the rest
