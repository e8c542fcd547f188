"""A two-node Ray cluster on this machine that sends nothing outside it.

Even with usage statistics off, a new head node asks three cloud metadata addresses where it is, unless
`~/ray_bootstrap_config.yaml` exists, and looks for a route to a public address unless it is given its own. So it gets
a temporary home with that file, loopback addresses, and where the system allows it a network with only loopback.
"""

import contextlib
import fcntl
import importlib
import os
import secrets
import signal
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.helpers import ROOT


def run_on_cluster(function, timeout=400):
    """Call `function(cluster)` in a new process, which shares the cluster's network."""
    with tempfile.TemporaryDirectory(prefix="ray") as home:  # short, as the paths of sockets must be
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        environment = os.environ | {
            "HOME": home,
            "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]),
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_TMPDIR": home,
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


def _drive(module, name, network):
    assert Path.home().joinpath("ray_bootstrap_config.yaml").exists(), "Start it through run_on_cluster."
    from ray.cluster_utils import Cluster

    if network == "isolated":
        _bring_loopback_up()
    cluster, node = Cluster(), {"node_ip_address": "127.0.0.1", "num_cpus": 1, "object_store_memory": 10**8}
    try:
        cluster.add_node(include_dashboard=False, env_vars={"NODE": "0"}, **node)
        cluster.add_node(env_vars={"NODE": "1"}, **node)
        getattr(importlib.import_module(module), name)(cluster)
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    _drive(*sys.argv[1:])
