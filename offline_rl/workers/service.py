"""What runs inside a worker, and what a pool asks of one."""

import pickle
from collections.abc import Sequence
from typing import Any, Protocol

import gymnasium

from offline_rl.core import imports
from offline_rl.core.errors import OfflineRLError, located

Request = tuple[str, tuple[Any, ...]]
"""The name of a method, and its arguments."""
Answer = tuple[bool, Any]
"""Whether the call succeeded, and its result or its error's message."""


class Service:
    """Builds its object at the first request, so that a failure to build is reported like any other."""

    def __init__(self, recipe: bytes, number: int) -> None:
        self._recipe, self._number = recipe, number
        self._object: Any = None

    def answer(self, method: str, arguments: tuple[Any, ...]) -> Answer:
        try:
            if self._object is None:
                named, specs, imports.parent_script, factory = pickle.loads(self._recipe)
                imports.named_here.update(named)
                gymnasium.registry.update(specs)  # the parent's script may have registered them
                self._object = factory(self._number)
            return True, getattr(self._object, method)(*arguments)
        except Exception as error:
            return False, str(error) if isinstance(error, OfflineRLError) else located(error)

    def close(self) -> None:
        if self._object is not None:
            self._object.close()


class WorkerLost(Exception):
    """Its process, or its machine, is gone."""


class Worker(Protocol):
    """The near end of a `Service`. Requests and answers alternate."""

    def send(self, request: Request) -> None: ...

    def receive(self) -> Answer:
        """Raises `WorkerLost` if no answer will come."""

    def stop(self, patience: float = 0.0) -> None:
        """Give it `patience` seconds to close its object, then end it."""

    def first_ready(self, workers: Sequence[Any]) -> "Worker":
        """Wait until one of these, which are of its kind, has answered or is lost."""
