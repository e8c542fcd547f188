"""Workers as processes on this machine, which never outlive their parent."""

import contextlib
import io
import os
import pickle
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from multiprocessing.connection import wait
from typing import Any

from offline_rl.core.errors import summary
from offline_rl.core.scratch import shared_descriptors
from offline_rl.workers.service import Answer, Service, WorkerLost

_BROKEN = (EOFError, OSError, pickle.UnpicklingError)  # the other end is gone, perhaps in the middle of a message


def _send(pipe: io.BufferedRWPair, message: Any) -> None:
    pipe.write(pickle.dumps(message, 5))
    pipe.flush()


class Process:
    """A fresh interpreter: forking is unsafe beside threads and CUDA, and spawning would rerun the user's script."""

    def __init__(self, recipe: bytes, numbers: Iterator[int]) -> None:
        ours, theirs = socket.socketpair()
        single_threaded = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
        # -P keeps the working directory off the path. PYTHONPATH would not do: it has a sitecustomize.py there run.
        program = f"import sys; sys.path[:] = sys.argv[1:]; del sys.argv[1:]; from {__name__} import _serve; "
        paths = [path for path in sys.path if isinstance(path, str)]
        with ours, theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"{program}_serve({theirs.fileno()})", *paths],
                stdin=subprocess.PIPE,  # closes when we end, however we end
                stdout=2,
                pass_fds=[theirs.fileno(), *shared_descriptors],
                env=os.environ | single_threaded,
                start_new_session=True,  # Ctrl-C is for the parent to handle
            )
            self.descriptor, self.pipe = ours.fileno(), ours.makefile("rwb")
        self.send((recipe, next(numbers)))

    def send(self, message: Any) -> None:
        with contextlib.suppress(OSError):  # a dead process is noticed when its answer is due
            _send(self.pipe, message)

    def receive(self) -> Answer:
        try:
            return pickle.load(self.pipe)
        except _BROKEN:
            raise WorkerLost("Its process died.") from None

    def stop(self, patience: float = 0.0) -> None:
        with contextlib.suppress(OSError):
            self.pipe.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(patience)
        self.process.kill()
        self.process.communicate()

    def first_ready(self, workers: Sequence["Process"]) -> "Process":
        ready = wait([worker.descriptor for worker in workers])
        return next(worker for worker in workers if worker.descriptor in ready)


def _serve(descriptor: int) -> None:
    def exit_with_parent() -> None:
        os.read(0, 1)
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    pipe = socket.socket(fileno=descriptor).makefile("rwb")
    with contextlib.suppress(*_BROKEN), contextlib.closing(Service(*pickle.load(pipe))) as service:
        while True:
            answer = service.answer(*pickle.load(pipe))
            try:
                _send(pipe, answer)
            except (pickle.PicklingError, TypeError, AttributeError) as error:
                _send(pipe, (False, summary(error)))
    sys.stdout.flush()
    os._exit(0)  # unloading torch politely takes longer than all the rest
