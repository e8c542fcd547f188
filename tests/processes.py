"""Children that start in milliseconds, because they fork from a server that has imported the package."""

import multiprocessing
import signal
import time

from tests.helpers import wait_until

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["pytest", "pandas", "offline_rl.recording", "offline_rl.training.trainer"])


def kill_soon(target, arguments, started, rng, within):
    child = PROCESSES.Process(target=target, args=arguments)
    child.start()
    try:
        wait_until(lambda: started() or not child.is_alive())
        time.sleep(rng.uniform(0, within))
    finally:
        child.kill()
        child.join()
    assert child.exitcode == -signal.SIGKILL
