"""Choosing the device, and setting up the CPU."""

import contextlib
import os
import re
from collections.abc import Iterator

import torch

from offline_rl.algorithms.config import AlgorithmConfig, RunConfig, Task
from offline_rl.core import spaces
from offline_rl.core.errors import OfflineRLError
from offline_rl.learning.replicas import ALONE, Replicas


def is_heavy(config: RunConfig, task: Task) -> bool:
    """Whether arithmetic, rather than the cost of each call, sets the pace of an update."""
    if not isinstance(config, AlgorithmConfig):
        return False
    widths = [*config.model.fcnet_hiddens, *config.model.post_fcnet_hiddens, *config.critic_widths]
    return max(widths, default=0) >= 512 or spaces.has_pictures(task.observation_space)


def exists(name: str) -> bool:
    """Whether this machine has the device `cpu`, `cuda` or `cuda:N`."""
    return name == "cpu" or (torch.cuda.is_available() and int(name.partition(":")[2] or 0) < torch.cuda.device_count())


def choose_device(name: str, config: RunConfig, task: Task, replicas: Replicas = ALONE) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() and is_heavy(config, task) else "cpu"
    if not re.fullmatch("cpu|cuda(:(0|[1-9][0-9]*))?", name):
        raise OfflineRLError(f"Unknown device '{name}'. Choose auto, cpu, cuda, or cuda:N for one GPU of several.")
    if name == "cpu":
        return torch.device(name)
    if not isinstance(config, AlgorithmConfig):
        raise OfflineRLError("A user-written policy places its own networks. Pass it the device in policy_config.")
    if not torch.cuda.is_available():
        raise OfflineRLError("--device cuda needs a GPU and a CUDA build of torch. Use --device cpu or auto.")
    if not exists(name):
        raise OfflineRLError(f"There is no {name}. Give --device cuda:0 to cuda:{torch.cuda.device_count() - 1}.")
    if replicas.size > 1 and name == "cuda" and not exists(name := f"cuda:{replicas.local_rank}"):
        raise OfflineRLError("torchrun started more processes than there are GPUs. Lower --nproc-per-node.")
    return torch.device(name)


def current_device(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Streams, graphs, random states and a plain "cuda" in users' code all go by the current GPU."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextlib.contextmanager
def tuned_cpu(config: RunConfig, task: Task, replicas: Replicas) -> Iterator[None]:
    """Small networks run fastest on one thread. Adam's moments for idle units decay into slow denormals."""
    before = torch.get_num_threads()
    spare = min(max(usable_cores() - task.workers, 1), before, 8)  # `before` respects OMP_NUM_THREADS
    torch.set_num_threads(config.num_threads or (spare if is_heavy(config, task) and replicas.size == 1 else 1))
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(before)
