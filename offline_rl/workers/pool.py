"""A pool of workers, the same wherever they run."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Collection
from typing import Any

import cloudpickle
import gymnasium

from offline_rl.core import imports
from offline_rl.core.errors import OfflineRLError, warn
from offline_rl.workers import local, on_ray
from offline_rl.workers.service import Request, Worker, WorkerLost

MAX_FAILURES = 3


class KeepsFailing(OfflineRLError):
    """A request has failed too often. The pool can go on once its `worker` is restarted."""

    def __init__(self, worker: int, reason: str) -> None:
        super().__init__(f"Workers keep failing. {reason}")
        self.worker = worker


def worker_count(given: int | None, ray: str | None, default: int = 0) -> int:
    if ray is not None:
        on_ray.check_address(ray)
        if given == 0:
            raise OfflineRLError("--ray runs workers on a cluster, so --workers must be at least 1.")
    return given if given is not None else default if ray is None else 2


class WorkerPool(contextlib.ExitStack):
    """`count` objects made by `factory(number)`, each in its own process. A replacement gets a new number."""

    def __init__(
        self, factory: Callable[[int], Any], count: int, names: Collection[str] = (), ray: str | None = None
    ) -> None:
        """`names` are the ids and `module:name` strings that workers will resolve. `ray` is a cluster's address."""
        named = {name: thing for name, thing in imports.named_here.items() if name in names}
        specs = {name: gymnasium.registry[name] for name in names if name in gymnasium.registry}
        script = imports.parent_script or imports.script_name()
        recipe = cloudpickle.dumps((named, specs, script, factory))
        super().__init__()
        kind: Any = local.Process if ray is None else functools.partial(on_ray.Actor, on_ray.connect(ray, self))
        self._start: Callable[[], Worker] = functools.partial(kind, recipe, itertools.count(1))
        self._workers: list[Worker] = []
        self._requests: dict[int, Request] = {}  # unanswered, oldest first
        self._deaths = [0] * count  # in a row
        self._errors: collections.Counter[str] = collections.Counter()
        self.restarts = 0
        self.callback(self._stop_all)
        try:
            self._workers.extend(self._start() for _ in range(count))
            self.call_all("__repr__")  # wait until all are up, so that start-up is not mistaken for work
        except BaseException:
            self.close()
            raise

    def __len__(self) -> int:
        return len(self._workers)

    def submit(self, worker: int, method: str, *arguments: Any) -> None:
        """Ask a worker that is not busy to call a method."""
        self._requests[worker] = method, arguments
        self._workers[worker].send(self._requests[worker])

    def next_result(self, only: int | None = None) -> tuple[int, Any]:
        """Wait for any worker's answer, or `only` for that one's. One that fails is replaced and asked again."""
        while True:
            awaited = [self._workers[busy] for busy in self._requests if only in (None, busy)]
            worker = self._workers.index(awaited[0].first_ready(awaited))
            try:
                succeeded, result = self._workers[worker].receive()
            except WorkerLost as loss:
                self._deaths[worker] += 1
                self._replace(worker, str(loss), self._deaths[worker])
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
            raise KeepsFailing(worker, reason)
        warn(f"Worker {worker + 1} failed and is being replaced. {reason}")
        self._start_anew(worker)
        self._workers[worker].send(self._requests[worker])

    def restart(self, worker: int) -> None:
        """Give up a worker's request, and put a new worker in its place."""
        del self._requests[worker]
        self._deaths[worker] = 0
        self._start_anew(worker)

    def _start_anew(self, worker: int) -> None:
        self._workers[worker].stop()
        self._workers[worker] = self._start()
        self.restarts += 1

    def _stop_all(self) -> None:
        for index, worker in enumerate(self._workers):
            worker.stop(patience=0 if index in self._requests else 2)
