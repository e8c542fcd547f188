"""Holding back Ctrl-C and SIGTERM until training is at a point that can be saved."""

import signal
import threading
import time
from typing import Any, Self

GRACE_SECONDS = 20.0  # schedulers commonly allow 30 between SIGTERM and SIGKILL


class HeldSignals:
    """A signal in the block only sets `received`, and takes effect when the block ends.

    It takes effect at once when it is repeated, or when the block has not ended after `GRACE_SECONDS`.
    """

    def __init__(self) -> None:
        self.received: int | None = None
        self._received_at = 0.0
        self._previous: dict[int, Any] = {}
        self._timer: threading.Timer | None = None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._hold) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def _hold(self, number: int, frame: object) -> None:
        if self.received is None:
            self.received, self._received_at = number, time.monotonic()
            self._timer = threading.Timer(GRACE_SECONDS, signal.pthread_kill, (threading.get_ident(), number))
            self._timer.daemon = True
            self._timer.start()
        elif time.monotonic() - self._received_at > 0.5:  # `timeout` and torchrun deliver one signal twice
            raise ending(number)

    def cancel_deadline(self) -> None:
        if self._timer:
            self._timer.cancel()

    def __exit__(self, kind: type | None, *details: object) -> None:
        self.cancel_deadline()
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self.received is not None and kind is None:
            raise ending(self.received)


def ending(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
