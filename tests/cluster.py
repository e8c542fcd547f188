"""A two-node Ray cluster on this machine that sends nothing outside it.

Even with usage statistics off, a new head node asks three cloud metadata addresses where it is, unless
`~/ray_bootstrap_config.yaml` exists, and looks for a route to a public address unless it is given its own. So it gets
a temporary home with that file, loopback addresses, and where the system allows it a network with only loopback.
"""

import contextlib
import fcntl
import importlib
import os
import signal
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.helpers import ROOT, wait_until

RAY = [sys.executable, "-m", "ray.scripts.scripts"]


def run_on_cluster(function, timeout=400):
    """Call `function(cluster)` in a new process, which shares the cluster's network."""
    with tempfile.TemporaryDirectory(prefix="ray") as home:  # short, as the paths of sockets must be
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        environment = os.environ | {
            "HOME": home,
            "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps 127.0.0.1 as it is given
        }
        isolation = _isolation()
        arguments = [function.__module__, function.__name__, "isolated" if isolation else "shared"]
        with subprocess.Popen([*isolation, sys.executable, "-m", __name__, *arguments], env=environment) as driver:
            try:
                assert driver.wait(timeout) == 0
            finally:
                driver.terminate()


def _isolation():
    for command in (["unshare", "-n"], ["unshare", "-rn"]):
        with contextlib.suppress(OSError):
            if subprocess.run([*command, "true"], capture_output=True).returncode == 0:
                return command
    return []


def _bring_loopback_up():
    set_flags, up = 0x8914, 1
    with socket.socket() as handle:
        fcntl.ioctl(handle, set_flags, struct.pack("16sH22x", b"lo", up))


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Cluster:
    def __init__(self):
        self.port, self.nodes = _free_port(), []
        self.address = f"127.0.0.1:{self.port}"

    def start(self):
        self.add_node("--head", f"--port={self.port}", "--include-dashboard=false", f"--temp-dir={Path.home()}/r")
        self.add_node(f"--address={self.address}")

    def add_node(self, *flags):
        """Its processes know its number from the variable NODE."""
        log = Path.home() / f"node-{len(self.nodes)}.log"
        common = ["--block", "--node-ip-address=127.0.0.1", "--num-cpus=1", "--object-store-memory=100000000"]
        common += [
            "--disable-usage-stats",
            "--dashboard-agent-listen-port=0",
            "--min-worker-port=0",
            "--max-worker-port=0",
        ]
        with log.open("w") as output:
            environment = os.environ | {"NODE": str(len(self.nodes)), "PYTHONUNBUFFERED": "1"}
            node = subprocess.Popen(
                [*RAY, "start", *common, *flags], stdout=output, stderr=output, env=environment, start_new_session=True
            )
        self.nodes.append(node)
        wait_until(lambda: "runtime started" in log.read_text() or node.poll() is not None)
        assert node.poll() is None, log.read_text()

    def kill_node(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.nodes[number].pid, signal.SIGKILL)
        self.nodes[number].wait()

    def close(self):
        for number in reversed(range(len(self.nodes))):
            self.kill_node(number)


if __name__ == "__main__":
    module, name, network = sys.argv[1:]
    assert Path.home().joinpath("ray_bootstrap_config.yaml").exists(), "Start it through run_on_cluster."
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    if network == "isolated":
        _bring_loopback_up()
    with contextlib.closing(Cluster()) as cluster:
        cluster.start()
        getattr(importlib.import_module(module), name)(cluster)
